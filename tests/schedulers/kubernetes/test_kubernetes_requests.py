"""What needs no cluster: the manifest, refusals, and the reading of a pod's status."""

import importlib.util
import json
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import yaml
from gang.played import gang_spec
from gang_flow import gang_flow
from harness import ROOT

from metaflow_extensions.multinode.gang.spec import Supply
from metaflow_extensions.multinode.schedulers.kubernetes import kueue, pod_watch
from metaflow_extensions.multinode.schedulers.kubernetes.api import PERMISSIONS, Refused
from metaflow_extensions.multinode.schedulers.kubernetes.pods import INDEX, Pod

needs_client = pytest.mark.skipif(not importlib.util.find_spec("kubernetes"), reason="pip install kubernetes")
NO_CLUSTER = {"KUBECONFIG": "/dev/null"}


def planned(cloud, kubernetes="", *arguments, env=None, **options):
    flow = gang_flow(cloud, above=[f"@metaflow.kubernetes({kubernetes})"], **options)
    raw = cloud.run(
        flow, "--quiet", "multinode", "plan", "--json", *arguments, env=NO_CLUSTER | (env or {})
    ).raw
    return [choice["manifest"]["spec"] for choice in json.loads(raw[raw.index("[") :])[0]["choices"]]


@needs_client
@pytest.mark.slow
def test_instance_type_selects_nodes_and_brings_their_devices(cloud):
    given = "node_selector='pool=a', tolerations=[{'key': 'gpu'}], persistent_volume_claims={'data': '/data'}"
    options = {"instance_type": ["p4d.24xlarge", "p3.16xlarge"], "spare_nodes": 1, "max_restarts": 1}
    p4d, p3 = planned(cloud, given, "--nodes", "4", **options)
    assert (p4d["completionMode"], p4d["completions"], p4d["parallelism"]) == ("Indexed", 5, 5)
    pod = p4d["template"]["spec"]
    assert pod["nodeSelector"] == {"pool": "a", "node.kubernetes.io/instance-type": "p4d.24xlarge"}
    assert pod["tolerations"] == [{"key": "gpu"}]
    assert pod["containers"][0]["resources"]["limits"] == {
        "nvidia.com/gpu": "8",
        "vpc.amazonaws.com/efa": "4",
    }
    (together,) = pod["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert (
        together["topologyKey"] == "topology.kubernetes.io/zone" and "affinity" not in p3["template"]["spec"]
    )
    assert together["labelSelector"]["matchLabels"].items() < p4d["template"]["metadata"]["labels"].items()
    annotations = p4d["template"]["metadata"]["annotations"]
    assert annotations["karpenter.sh/do-not-disrupt"] == "true"
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert "ephemeral-storage" in pod["containers"][0]["resources"]["requests"]
    shared_memory, claim = pod["volumes"]
    assert shared_memory["emptyDir"] == {"medium": "Memory", "sizeLimit": "560332Mi"}
    assert claim["persistentVolumeClaim"] == {"claimName": "data"}
    assert p3["template"]["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "8"}


@needs_client
@pytest.mark.slow
def test_what_the_step_asks_for_wins_over_the_instance_type(cloud):
    given = "gpu=2, memory=8000, extended_resources={'vpc.amazonaws.com/efa': 0}"
    (job,) = planned(cloud, given, instance_type="p4d.24xlarge", env={"METAFLOW_MULTINODE_KUEUE_QUEUE": "q"})
    pod = job["template"]["spec"]
    assert "ephemeral-storage" not in pod["containers"][0]["resources"]["requests"]
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert pod["volumes"][0]["emptyDir"]["sizeLimit"] == "4000Mi"


@needs_client
@pytest.mark.slow
@pytest.mark.parametrize(
    ("datastore", "words"), [("s3", "no Kubernetes cluster is configured"), ("local", "Use --datastore s3")]
)
def test_run_is_refused_before_its_first_step(cloud, datastore, words):
    flow = gang_flow(cloud, start="print('BODY')", above=["@metaflow.kubernetes"])
    output = cloud.run(flow, "--datastore", datastore, "run", env=NO_CLUSTER, ok=False).output
    assert words in output and "BODY" not in output and "Traceback" not in output


def test_role_grants_what_the_preflight_asks_for_and_no_more():
    rules = yaml.safe_load((ROOT / "infra/kubernetes/role.yaml").read_text())["rules"]
    rules = [rule for rule in rules if rule["apiGroups"] != [kueue.GROUP]]
    assert {kind: tuple(rule["verbs"]) for rule in rules for kind in rule["resources"]} == PERMISSIONS


def pod_with(status):
    metadata = {"name": "job-3-abcde", "uid": "1", "labels": {"job-name": "job"}, "annotations": {INDEX: "3"}}
    return Pod({"metadata": metadata, "spec": {"nodeName": "host"}, "status": status})


def ended(**terminated):
    return {"containerStatuses": [{"name": "node", "ready": False, "state": {"terminated": terminated}}]}


PREEMPTED = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}


@pytest.mark.parametrize(
    ("status", "words", "is_replaced"),
    [
        (
            ended(exitCode=137, reason="OOMKilled"),
            "running out of memory (OOMKilled). Raise @kubernetes(",
            False,
        ),
        (
            {"reason": "Evicted", "message": "local storage usage exceeds"},
            "local storage usage exceeds",
            False,
        ),
        (ended(exitCode=143) | {"conditions": [PREEMPTED]}, "evicted (PreemptionByScheduler", True),
    ],
    ids=["memory", "its own disk limit", "preempted"],
)
def test_end_of_a_pod_is_named(status, words, is_replaced):
    pod = pod_with({"phase": "Failed"} | status)
    assert pod.end().report().startswith("Root cause: node 3, host host: its pod job-3-abcde")
    assert words in pod.end().summary and pod.is_taken_away == is_replaced


@pytest.mark.parametrize(
    ("containers_ready", "reason", "is_lost"),
    [("True", "", True), ("False", "ContainersNotReady", False), ("True", "ReadinessGatesNotReady", False)],
    ids=["silent node", "unready sidecar", "gate"],
)
def test_only_a_silent_node_loses_its_pod(containers_ready, reason, is_lost):
    conditions = [
        {"type": "Ready", "status": "False", "reason": reason},
        {"type": "ContainersReady", "status": containers_ready},
    ]
    assert pod_with({"phase": "Running", "conditions": conditions}).is_cut_off == is_lost


@pytest.mark.parametrize(
    ("code", "succeeded", "crashed"), [(0, True, False), (1, False, True), (75, False, False)]
)
def test_pod_ends_with_our_container_whatever_its_sidecar_does(code, succeeded, crashed):
    containers = [*ended(exitCode=code)["containerStatuses"], {"name": "proxy", "state": {"running": {}}}]
    pod = pod_with({"phase": "Running", "containerStatuses": containers})
    assert (pod.has_ended, pod.has_succeeded, pod.has_crashed) == (True, succeeded, crashed)


@pytest.mark.parametrize(
    ("machine", "has_enlisted", "seconds", "failed"),
    [(1, False, 0, (1,)), (3, True, 0, (3,)), (3, False, 600, ()), (3, False, 3600, (3,))],
    ids=["a first pod", "after its set-up", "a replacement in an outage", "past the limit"],
)
def test_only_a_replacement_may_fail_its_set_up(monkeypatch, machine, has_enlisted, seconds, failed):
    spec = gang_spec(max_restarts=1, supply=Supply(brings_new=True))
    records = Mock(spec=["machine_of", "relay", "launch_id", "get", "generation"])
    records.spec, records.machine_of.return_value = spec, (machine, has_enlisted)
    monkeypatch.setattr(pod_watch, "time", clock := Mock(**{"monotonic.return_value": 0}))
    watch = pod_watch.PodWatch(records, Mock(), Mock())
    for uid, clock.monotonic.return_value in enumerate([0, seconds]):
        pod = pod_with({"phase": "Failed"} | ended(exitCode=1))
        pod.uid = str(uid)
        status = watch.review({"spec": {}, "metadata": {"labels": {}}}, [pod], "it is about to be replaced")
    assert status.failed_machines == failed


KUEUE = "/apis/kueue.x-k8s.io/v1beta2"
UNAVAILABLE = (
    "couldn't assign flavors to pod set main: resource ephemeral-storage unavailable in ClusterQueue"
)


def kueue_with(covered):
    """Objects as Kueue's v1beta2 defines them."""
    unreserved = {"type": "QuotaReserved", "status": "False", "message": UNAVAILABLE}
    objects = {
        "/apis": {"groups": [{"name": "kueue.x-k8s.io", "preferredVersion": {"groupVersion": KUEUE[6:]}}]},
        f"{KUEUE}/namespaces/ml/workloads": {"items": [{"status": {"conditions": [unreserved]}}]},
        f"{KUEUE}/namespaces/ml/localqueues/research": {"spec": {"clusterQueue": "all"}},
        f"{KUEUE}/clusterqueues/all": {
            "metadata": {"name": "all"},
            "spec": {"resourceGroups": [{"coveredResources": covered}]},
        },
    }

    def call(method, path, **query):
        if path not in objects:
            raise Refused(404, "not found")
        return objects[path]

    return SimpleNamespace(namespace="ml", call=call)


def test_suspended_job_shows_its_workloads_reason():
    assert kueue.why_suspended(kueue_with([]), {"metadata": {"uid": "1"}}).endswith(UNAVAILABLE)


@pytest.mark.parametrize(
    ("queue", "covered", "status", "words"),
    [
        ("research", ["cpu", "ephemeral-storage"], "ok", "every resource"),
        ("research", ["cpu"], "warn", "no quota for ephemeral-storage,"),
        ("reserch", [], "FAIL", "admits nothing"),
    ],
)
def test_doctor_sees_a_queue_that_would_never_admit_the_gang(queue, covered, status, words):
    resources = {"requests": {"cpu": "1", "ephemeral-storage": "10G"}, "limits": {"nvidia.com/gpu": "0"}}
    job = {
        "metadata": {"labels": {kueue.QUEUE_LABEL: queue}},
        "spec": {"template": {"spec": {"containers": [{"resources": resources}]}}},
    }
    finding = kueue.examine_queue(kueue_with(covered), job)
    assert finding.status == status and words in finding.text
