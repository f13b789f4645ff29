"""Turns a SubmitJob request into a job, or refuses it."""

import re

from ..records import Json
from . import capacity, nodes, rules
from .definitions import Definitions
from .job import BatchJob
from .rules import require

_MAX_BYTES = 30 * 1024
_MAX_OVERRIDES = 8192
_SHARE = re.compile(r"[A-Za-z0-9]{1,255}\*?")


def accept(region: str, request: Json, definitions: Definitions) -> BatchJob:
    size = rules.size_of(request)
    require(size <= _MAX_BYTES, f"Job size must be at most 30 KiB, got {size} bytes.")
    rules.check_name("Job", request["jobName"])
    rules.check_shared_fields(request)
    if "nodeOverrides" in request:
        for field in ("containerOverrides", "arrayProperties"):
            require(field not in request, f"{field} and nodeOverrides are mutually exclusive.")
    rules.check_supported(
        request, "arrayProperties", "dependsOn", "ecsPropertiesOverride", "eksPropertiesOverride"
    )
    definition = definitions.active(region, request["jobDefinition"])
    queue = capacity.find_queue(region, request["jobQueue"])
    _check_queue(region, queue, request, definition)

    properties = None
    if definition["type"] == "multinode":
        require(
            "containerOverrides" not in request, "containerOverrides is not applicable to multi-node jobs."
        )
        properties = nodes.override_nodes(definition["nodeProperties"], request.get("nodeOverrides", {}))
        ranges = nodes.ranges_by_node(properties)
        instance_type = next(filter(None, map(nodes.instance_type_of, ranges)), None)
        containers = [each["container"] | {"instanceType": instance_type} for each in ranges]
    else:
        require("nodeOverrides" not in request, "nodeOverrides is only applicable to multi-node jobs.")
        overrides = request.get("containerOverrides", {})
        require("instanceType" not in overrides, "instanceType is only applicable to multi-node jobs.")
        containers = [nodes.override_container(definition["containerProperties"], overrides)]
    return BatchJob(
        region=region,
        request=request,
        definition=definition,
        queue=queue,
        containers=containers,
        node_properties=properties,
        tags=dict(request.get("tags", {})),
    )


def late_refusal(job: BatchJob) -> str | None:
    """Why ECS will not start a job that Batch has accepted."""
    overrides = job.request.get("nodeOverrides", {}).get("nodePropertyOverrides", [job.request])
    if any(rules.size_of(each.get("containerOverrides", {})) > _MAX_OVERRIDES for each in overrides):
        return f"Container Overrides length must be at most {_MAX_OVERRIDES}"
    propagated = job.request.get("propagateTags", job.definition.get("propagateTags"))
    if propagated and len(job.definition["tags"] | job.tags) > rules.MAX_TAGS:
        return f"Too many tags: at most {rules.MAX_TAGS} can be propagated"
    return None


def _check_queue(region: str, queue: Json, request: Json, definition: Json) -> None:
    name = queue["jobQueueName"]
    require(queue["state"] != "DISABLED", f"JobQueue {name} is not in ENABLED state.")
    if queue.get("schedulingPolicyArn"):
        require("shareIdentifier" in request, f"shareIdentifier is required on the fair-share queue {name}.")
        require(_SHARE.fullmatch(request["shareIdentifier"]), "shareIdentifier must be alphanumeric.")
        require(
            "schedulingPriorityOverride" in request or "schedulingPriority" in definition,
            "Either schedulingPriority in job definition or schedulingPriorityOverride is required.",
        )
    else:
        require("shareIdentifier" not in request, f"shareIdentifier is not allowed on the FIFO queue {name}.")
    require(0 <= request.get("schedulingPriorityOverride", 0) <= 9999, "Priority must be between 0 and 9999.")
    kinds = {capacity.kind_of(each) for each in capacity.environments_of(region, queue)}
    if definition["type"] == "multinode":
        message = (
            f"Multi-node parallel jobs are not supported on {', '.join(sorted(kinds))} compute environments."
        )
        require("EC2" in kinds, message)
    on_fargate = any(kind.startswith("FARGATE") for kind in kinds)
    for_fargate = "FARGATE" in definition.get("platformCapabilities", [])
    require(on_fargate == for_fargate, f"The job's platform capability does not match the queue {name}.")
