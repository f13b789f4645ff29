"""What needs no cluster: the manifest, refusals, and the reading of a pod's status."""

import importlib.util
import json

import pytest
import yaml
from gang_flow import gang_flow
from harness import ROOT

from metaflow_extensions.multinode.schedulers.kubernetes.api import PERMISSIONS
from metaflow_extensions.multinode.schedulers.kubernetes.pods import INDEX, Pod

needs_client = pytest.mark.skipif(not importlib.util.find_spec("kubernetes"), reason="pip install kubernetes")
NO_CLUSTER = {"KUBECONFIG": "/dev/null"}


def planned(cloud, kubernetes="", *arguments, **options):
    flow = gang_flow(cloud, above=[f"@metaflow.kubernetes({kubernetes})"], **options)
    raw = cloud.run(flow, "--quiet", "multinode", "plan", "--json", *arguments, env=NO_CLUSTER).raw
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
    shared_memory, claim = pod["volumes"]
    assert shared_memory["emptyDir"] == {"medium": "Memory", "sizeLimit": "560332Mi"}
    assert claim["persistentVolumeClaim"] == {"claimName": "data"}
    assert p3["template"]["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "8"}


@needs_client
@pytest.mark.slow
def test_what_the_step_asks_for_wins_over_the_instance_type(cloud):
    given = "gpu=2, memory=8000, extended_resources={'vpc.amazonaws.com/efa': 0}"
    (job,) = planned(cloud, given, instance_type="p4d.24xlarge")
    pod = job["template"]["spec"]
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
    assert {kind: tuple(rule["verbs"]) for rule in rules for kind in rule["resources"]} == PERMISSIONS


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
    metadata = {"name": "job-3-abcde", "uid": "1", "labels": {"job-name": "job"}, "annotations": {INDEX: "3"}}
    pod = Pod({"metadata": metadata, "spec": {"nodeName": "host"}, "status": {"phase": "Failed"} | status})
    assert pod.end().report().startswith("Root cause: node 3, host host: its pod job-3-abcde")
    assert words in pod.end().summary and pod.is_taken_away == is_replaced
