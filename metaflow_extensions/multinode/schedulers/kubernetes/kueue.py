"""Asks Kueue why a Job waits, and whether a queue could ever admit it."""

from contextlib import suppress

from ...gang.plain import Json
from ..findings import Finding, failure, ok, warning
from .api import KubernetesApi, Refused

GROUP = "kueue.x-k8s.io"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def why_suspended(api: KubernetesApi, job: Json) -> str:
    reasons = []
    with suppress(Refused):  # Someone else may have suspended it, on a cluster without Kueue.
        selector = f"kueue.x-k8s.io/job-uid={job['metadata']['uid']}"
        path = f"{_root(api)}/namespaces/{api.namespace}/workloads"
        for workload in api.call("GET", path, labelSelector=selector)["items"]:
            for each in workload.get("status", {}).get("conditions", ()):
                if (each["type"], each["status"]) in (("Evicted", "True"), ("QuotaReserved", "False")):
                    reasons.append(each["message"])
    return ": ".join(["the Job is suspended until Kueue admits it", *dict.fromkeys(reasons)])


def examine_queue(api: KubernetesApi, job: Json) -> Finding:
    name = job["metadata"]["labels"][QUEUE_LABEL]
    try:
        local = api.call("GET", f"{(root := _root(api))}/namespaces/{api.namespace}/localqueues/{name}")
        queue = api.call("GET", f"{root}/clusterqueues/{local['spec']['clusterQueue']}")
    except Refused as refusal:
        if refusal.status != 404:
            return Finding("skip", f"not checked. {refusal}", "Kueue")
        text = f"queue {name!r} admits nothing. {refusal}. Check METAFLOW_MULTINODE_KUEUE_QUEUE"
        return failure(text, "Kueue")
    covered = {
        each for group in queue["spec"].get("resourceGroups", ()) for each in group["coveredResources"]
    }
    resources = job["spec"]["template"]["spec"]["containers"][0]["resources"]
    asked = {each for amounts in resources.values() for each, amount in amounts.items() if amount != "0"}
    if not (missing := sorted(asked - covered)):
        return ok(f"queue {name!r} has quota for every resource that a pod asks for", "Kueue")
    return warning(
        f"ClusterQueue {queue['metadata']['name']} has no quota for {', '.join(missing)}, so it will never "
        "admit the gang, unless Kueue is set to ignore that. Add it to coveredResources",
        "Kueue",
    )


def _root(api: KubernetesApi) -> str:
    for group in api.call("GET", "/apis")["groups"]:
        if group["name"] == GROUP:
            return f"/apis/{group['preferredVersion']['groupVersion']}"
    raise Refused(404, "Kueue is not installed")
