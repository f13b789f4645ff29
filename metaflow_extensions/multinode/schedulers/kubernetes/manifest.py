"""Turns the Job that Metaflow would make for one task into a gang's. Sends nothing."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from metaflow.util import get_username

from ... import internals, settings
from ...gang.plain import Json
from ...gang.spec import GangSpec, Hardware
from ...internals import find_decorator
from ..containers import INSTRUCTIONS_TO_COME, INSTRUCTIONS_VARIABLE, container_command
from ..instance_types import KNOWN
from .kueue import QUEUE_LABEL
from .pods import IP_VARIABLE

CONTAINER_MODULE = "metaflow_extensions.multinode.schedulers.kubernetes.container"
GANG_LABEL = "metaflow/multinode-gang"
TYPE_LABEL = "node.kubernetes.io/instance-type"
ZONE_LABEL = "topology.kubernetes.io/zone"
NOT_TO_BE_MOVED = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
EFA = "vpc.amazonaws.com/efa"
# The launcher decides when to give up, since only it can tell an eviction from a failure.
PODS_AN_INDEX = 1000
# What a pod has for storing its log and its task, after its ranks have had their time.
WIND_UP_SECONDS = 30
# How long a Job stays with no launcher, before its gang has formed and after it has finished.
IDLE_SECONDS = 300


def gang_label(spec: GangSpec) -> str:
    """Shared by the Jobs of all of a gang's attempts, and by no other."""
    whole = f"{spec.step.datastore_root} {spec.step.flow_name}/{spec.task_paths[0]}"
    readable = re.sub(r"[^a-z0-9]+", "-", f"{spec.step.flow_name}-{spec.step.name}".lower())[:28].strip("-")
    return f"{readable}-{hashlib.sha256(whole.encode()).hexdigest()[:12]}".lstrip("-")


def choices(step: Any, spec: GangSpec, package: internals.CodePackage) -> list[Json]:
    """For each entry of `instance_type`: its `machines`, `hardware`, Job `manifest` and `network_policy`."""
    types: tuple[str | None, ...] = spec.step.options.instance_type or (None,)
    return [_choice(step, spec, package, index, name) for index, name in enumerate(types)]


def _choice(
    step: Any, spec: GangSpec, package: internals.CodePackage, index: int, instance_type: str | None
) -> Json:
    attributes, efa = _sized(step, instance_type)
    declared = find_decorator(step.decorators, "environment")
    variables = (declared.attributes["vars"] if declared else {}) | {
        "METAFLOW_MULTINODE_REHEARSAL": settings.is_rehearsal() or None,
        "METAFLOW_FLOW_FILENAME": spec.step.flow_command[0],
        INSTRUCTIONS_VARIABLE: INSTRUCTIONS_TO_COME,
    }
    job = internals.stock_kubernetes_job(
        attributes, package, spec.task_paths[0], spec.attempt, user=get_username(), env=variables
    )
    _make_gang(job, spec, f"{gang_label(spec)}-{spec.attempt}-{index}")
    environment = internals.command_state().environment
    setup = internals.setup_commands(package, environment, step.__name__)
    python = environment.executable(step.__name__, attributes["executable"])
    command = container_command(['eval "$METAFLOW_INIT_SCRIPT"', *setup], python, CONTAINER_MODULE)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    container |= {"name": "node", "command": list(map(_literal, command))}
    for variable in container["env"]:
        if "value" in variable:
            variable["value"] = _literal(variable["value"])
    container["env"].append({"name": IP_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}})
    if efa:
        container["resources"]["limits"][EFA] = str(efa)
        # EFA's traffic does not leave its zone.
        together = {
            "labelSelector": {"matchLabels": {GANG_LABEL: gang_label(spec)}},
            "topologyKey": ZONE_LABEL,
        }
        affinity = job["spec"]["template"]["spec"].setdefault("affinity", {})
        affinity["podAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": [together]}
    if job["spec"]["suspend"] and not (
        _is_given(step, "disk") or internals.configured("KUBERNETES_DISK", None)
    ):
        # Metaflow asks for some by default, and a queue that has no quota for it admits no such pod.
        for amounts in container["resources"].values():
            amounts.pop("ephemeral-storage", None)
    gpus = int(float(attributes["gpu"] or 0)) if attributes["gpu_vendor"].lower() == "nvidia" else 0
    hardware = Hardware(gpus, efa, int(attributes["shared_memory"]))
    machines = f"{instance_type or 'any node'} in namespace {attributes['namespace']}"
    return {
        "price": settings.price(instance_type),
        "machines": machines,
        "hardware": asdict(hardware),
        "manifest": job,
        "network_policy": policy(job),
    }


def policy(job: Json) -> Json:
    """torch's ports have no authentication, and whoever reaches them can run code in a rank."""
    label = {GANG_LABEL: job["metadata"]["labels"][GANG_LABEL]}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {
            "name": job["metadata"]["name"],
            "namespace": job["metadata"]["namespace"],
            "labels": label,
        },
        "spec": {
            "podSelector": {"matchLabels": label},
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"podSelector": {"matchLabels": label}}]}],
        },
    }


def owned_policy(job: Json, pod_uids: Mapping[str, str]) -> Json:
    """The cluster deletes it with the last of its owners. Pods outlast a deleted Job while they save."""
    owners = [
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "name": job["metadata"]["name"],
            "uid": job["metadata"]["uid"],
        },
        *({"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid} for name, uid in pod_uids.items()),
    ]
    owned = policy(job)
    owned["metadata"]["ownerReferences"] = owners
    return owned


def _is_given(step: Any, attribute: str) -> bool:
    sizing = filter(None, (find_decorator(step.decorators, name) for name in ("kubernetes", "resources")))
    return any(attribute in internals.user_defined(each) for each in sizing)


def _sized(step: Any, instance_type: str | None) -> tuple[Json, int]:
    """@kubernetes with what follows from the instance type, and the number of EFA devices."""
    decorator = find_decorator(step.decorators, "kubernetes")
    attributes, known = dict(decorator.attributes), KNOWN.get(instance_type or "")
    is_memory_given = _is_given(step, "memory")
    memory = known.usable_memory_mib if known and not is_memory_given else float(attributes["memory"])
    # A container's own 64 MiB kills data loader workers. This is a ceiling, not a reservation.
    attributes["shared_memory"] = attributes["shared_memory"] or max(int(memory) // 2, 1)
    if known and attributes["gpu"] is None:
        attributes["gpu"] = known.gpus
    if instance_type:
        attributes["node_selector"] = (attributes["node_selector"] or {}) | {TYPE_LABEL: instance_type}
    attributes["extended_resources"] = others = dict(attributes.get("extended_resources") or {})
    return attributes, int(others.pop(EFA, known.efa_interfaces if known else 0))


def _make_gang(job: Json, spec: GangSpec, name: str) -> None:
    queue, tuning = settings.setting("KUEUE_QUEUE"), spec.step.tuning
    template, label = job["spec"]["template"], {GANG_LABEL: gang_label(spec)}
    job["metadata"]["name"] = name
    job["metadata"]["labels"] |= label | ({QUEUE_LABEL: queue} if queue else {})
    template["metadata"]["labels"] |= label
    template["metadata"]["annotations"] = NOT_TO_BE_MOVED | template["metadata"].get("annotations", {})
    template["spec"]["terminationGracePeriodSeconds"] = (
        int(tuning.save_grace + tuning.stop_grace) + WIND_UP_SECONDS
    )
    # Process 1 would ignore a SIGTERM that comes while Python starts, and keep its GPUs for the whole grace.
    template["spec"]["shareProcessNamespace"] = True
    job["spec"] = {
        "completionMode": "Indexed",
        "completions": spec.num_machines,
        "parallelism": spec.num_machines,
        # A limit for each index also keeps the pause before a new pod from growing with the gang's size.
        "backoffLimitPerIndex": PODS_AN_INDEX,
        # The launcher moves this on until the gang has formed, and then sets it from the time limit.
        "activeDeadlineSeconds": IDLE_SECONDS,
        "ttlSecondsAfterFinished": IDLE_SECONDS,
        "suspend": bool(queue),
        "template": template,
    }


def with_instructions(manifest: Json, url: str) -> None:
    for variable in manifest["spec"]["template"]["spec"]["containers"][0]["env"]:
        if variable["name"] == INSTRUCTIONS_VARIABLE:
            variable["value"] = _literal(url)


def _literal(text: str) -> str:
    """Kubernetes would expand `$(NAME)`, and turn `$$` into `$`."""
    return text.replace("$", "$$")
