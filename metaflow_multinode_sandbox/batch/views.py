"""Jobs as DescribeJobs and ListJobs show them, and as the sandbox's own API does."""

import copy

from ..records import Json
from .job import BatchJob, BatchNode, Progress

_SUMMARY = (
    *("jobArn", "jobId", "jobName", "jobDefinition", "status", "statusReason"),
    *("createdAt", "startedAt", "stoppedAt", "shareIdentifier"),
)


def describe_job(job: BatchJob) -> Json:
    mains = [nodes[job.main_index] for nodes in job.attempts]
    description = _shared(job) | _progress(job) | {"attempts": _attempts(mains)}
    if job.node_properties:
        return description | {"nodeProperties": job.node_properties}
    return description | {"container": job.containers[0] | (_container(mains[-1]) if mains else {})}


def describe_node(job: BatchJob, index: int) -> Json:
    node = job.nodes[index]
    return {
        **_shared(job),
        **_progress(node),
        "jobId": f"{job.id}#{index}",
        "jobArn": f"{job.arn}#{index}",
        "attempts": _attempts([nodes[index] for nodes in job.attempts]),
        "container": _present(node.properties) | _container(node),
        "nodeDetails": {"nodeIndex": index, "isMainNode": index == job.main_index},
    }


def summarise(description: Json) -> Json:
    summary = {field: description[field] for field in _SUMMARY if field in description}
    if "exitCode" in description.get("container", {}):
        summary["container"] = {"exitCode": description["container"]["exitCode"]}
    if "nodeProperties" in description:
        summary["nodeProperties"] = {"numNodes": description["nodeProperties"]["numNodes"]}
    if "nodeDetails" in description:
        summary["nodeProperties"] = description["nodeDetails"]
    return summary


def as_record(job: BatchJob) -> Json:
    """The fields of `records.Job`."""
    return {
        "id": job.id,
        "name": job.name,
        "status": job.status,
        "reason": job.reason,
        "request": job.request,
        "definition": job.definition,
        "description": copy.deepcopy(describe_job(job)),
        "attempts": [[_node_record(node) for node in nodes] for nodes in job.attempts],
    }


def _node_record(node: BatchNode) -> Json:
    container = node.container
    return {
        "index": node.index,
        "attempt": node.attempt,
        "status": node.status,
        "exit_code": node.exit_code,
        "pid": container.pid if container else None,
        "folder": str(container.folder) if container else None,
        "address": container.link.address if container else None,
    }


def _shared(job: BatchJob) -> Json:
    return _present(
        {
            "jobId": job.id,
            "jobArn": job.arn,
            "jobName": job.name,
            "jobQueue": job.queue["jobQueueArn"],
            "jobDefinition": job.definition["jobDefinitionArn"],
            "parameters": job.parameters,
            "tags": dict(job.tags),
            "dependsOn": [],
            "retryStrategy": job.setting("retryStrategy") or None,
            "timeout": job.setting("timeout") or None,
            "shareIdentifier": job.request.get("shareIdentifier"),
            "schedulingPriority": job.request.get(
                "schedulingPriorityOverride", job.definition.get("schedulingPriority")
            ),
            "propagateTags": job.request.get("propagateTags", job.definition.get("propagateTags")),
            "platformCapabilities": job.definition.get("platformCapabilities", []),
            "isCancelled": job.cancelled or None,
            "isTerminated": job.terminated or None,
        }
    )


def _progress(progress: Progress) -> Json:
    times = {
        "createdAt": progress.created_at,
        "startedAt": progress.started_at,
        "stoppedAt": progress.stopped_at,
    }
    return _present({"status": progress.status, "statusReason": progress.reason, **times})


def _attempts(nodes: list[BatchNode]) -> list[Json]:
    return [
        {
            "container": _container(node),
            "startedAt": node.started_at,
            "stoppedAt": node.stopped_at,
            "statusReason": node.reason,
        }
        for node in nodes
        if node.ended and node.container
    ]


def _container(node: BatchNode) -> Json:
    if node.container is None:
        return {}
    interfaces = [{"privateIpv4Address": node.container.link.address}]
    return _present(
        {"logStreamName": node.log_stream, "exitCode": node.exit_code, "networkInterfaces": interfaces}
    )


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
