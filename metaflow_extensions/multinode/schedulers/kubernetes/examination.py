"""What can be known before a gang is started: the preflight, `plan` and `doctor`."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from ...gang.errors import GangError
from ...gang.options import Options
from ...gang.plain import Json
from ..findings import Finding, failure, ok, warning
from ..steps import ASSUMED_NODES, STAND_IN_PACKAGE, stand_in_spec
from . import kueue, manifest
from .api import KubernetesApi, Refused

OLDEST = (1, 29)  # with backoffLimitPerIndex


def plan_step(step: Any, options: Options, nodes: int, warn: Callable[[str], None] = print) -> list[Json]:
    return manifest.choices(step, stand_in_spec(step, options, nodes), STAND_IN_PACKAGE)


def render(entry: Json) -> Iterator[str]:
    for position, choice in enumerate(entry["choices"]):
        title = f"Step {entry['step']}" + (", if there is no capacity for that" if position else "")
        count = entry["nodes"] + entry["spare_nodes"]
        manifests = (json.dumps(choice[key], indent=2) for key in ("manifest", "network_policy"))
        yield "\n".join([f"{title}: {count} x {choice['machines']}.", *manifests])


def refuse_what_cannot_run(step: Any, options: Options) -> None:
    list(_required(plan_step(step, options, ASSUMED_NODES)))


def examine(steps: list[tuple[Any, Options]], nodes: int | None) -> Iterator[Finding]:
    for step, options in steps:
        try:
            choices = plan_step(step, options, nodes or ASSUMED_NODES)
            yield from _required(choices)
            yield from map(_room_for, choices)
            for job in (choice["manifest"] for choice in choices if choice["manifest"]["spec"]["suspend"]):
                yield kueue.examine_queue(KubernetesApi(job["metadata"]["namespace"]), job)
        except GangError as error:
            yield failure(str(error), f"step {step.__name__}")


def _required(choices: list[Json]) -> Iterator[Finding]:
    """Raises at the first thing that is missing."""
    api = KubernetesApi(choices[0]["manifest"]["metadata"]["namespace"])
    version = api.call("GET", "/version")["gitVersion"]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        raise GangError(f"the cluster runs Kubernetes {version}, and a gang needs 1.{OLDEST[1]} or newer")
    yield ok(f"{api.server} runs Kubernetes {version}", "cluster")
    if missing := api.missing_permissions():
        raise GangError(
            f"you may not {', '.join(missing)} in namespace {api.namespace}. Ask for the Role in "
            "infra/kubernetes/role.yaml, or choose another with @kubernetes(namespace=...)"
        )
    yield ok(f"you may run gangs in namespace {api.namespace}", "your permissions")
    for choice in choices:
        api.create("jobs", choice["manifest"], dryRun="All")
        api.create("networkpolicies", choice["network_policy"], dryRun="All")
        yield ok(f"the cluster accepts a Job and its NetworkPolicy for {choice['machines']}", "manifest")


def _room_for(choice: Json) -> Finding:
    """Only a warning, since an autoscaler may add nodes."""
    job = choice["manifest"]
    pod, wanted = job["spec"]["template"]["spec"], job["spec"]["parallelism"]
    selector = ",".join(f"{label}={value}" for label, value in pod.get("nodeSelector", {}).items())
    try:
        nodes = KubernetesApi("").call("GET", "/api/v1/nodes", labelSelector=selector)["items"]
    except Refused:
        return Finding("skip", "not checked, because you may not list nodes", "nodes")
    limits = pod["containers"][0]["resources"].get("limits", {})
    devices = {name: int(count) for name, count in limits.items() if "/" in name and int(count)}
    room = sum(
        min(
            (int(node["status"]["allocatable"].get(name, 0)) // count for name, count in devices.items()),
            default=wanted,
        )
        for node in nodes
    )
    if room >= wanted:
        return ok(f"{len(nodes)} nodes match, and have the devices for {wanted} pods", "nodes")
    text = f"{len(nodes)} nodes match, with the devices for {room} of {wanted} pods. The gang will wait"
    return warning(text, "nodes")
