"""Job definitions and their revisions."""

from .. import account
from ..records import Json
from . import nodes, rules
from .rules import require

_MAX_BYTES = 24 * 1024


class Definitions:
    def __init__(self) -> None:
        self.all: list[Json] = []

    def register(self, region: str, request: Json) -> Json:
        _check(request)
        name = request["jobDefinitionName"]
        revision = len(self.matching(region, name)) + 1
        arn = f"{_prefix(region)}{name}:{revision}"
        made = {
            "tags": {},
            "parameters": {},
            "revision": revision,
            "jobDefinitionArn": arn,
            "status": "ACTIVE",
        }
        self.all.append(made | request)
        return {"jobDefinitionName": name, "jobDefinitionArn": arn, "revision": revision}

    def matching(self, region: str, reference: str | None = None) -> list[Json]:
        """The revisions meant by a name or an ARN, with or without a revision; oldest first."""
        arn = _prefix(region) + (reference or "").removeprefix(_prefix(region))
        prefix = f"{arn}:" if reference else arn
        return [each for each in self.all if f"{each['jobDefinitionArn']}:".startswith(prefix)]

    def active(self, region: str, reference: str) -> Json:
        found = [each for each in self.matching(region, reference) if each["status"] == "ACTIVE"]
        require(reference and found, f"JobDefinition {reference} does not exist or is not in ACTIVE status.")
        return found[-1]


def _prefix(region: str) -> str:
    return f"arn:aws:batch:{region}:{account.ACCOUNT_ID}:job-definition/"


def _check(request: Json) -> None:
    size = rules.size_of(request)
    require(size <= _MAX_BYTES, f"Job definition size must be at most 24 KiB, got {size} bytes.")
    rules.check_name("Job definition", request["jobDefinitionName"])
    rules.check_supported(request, "ecsProperties", "eksProperties")
    rules.check_shared_fields(request)
    fargate = "FARGATE" in request.get("platformCapabilities", [])
    require(request["type"] in ("container", "multinode"), "Type must be container or multinode.")
    if request["type"] == "container":
        require("nodeProperties" not in request, "nodeProperties needs the type multinode.")
        require("containerProperties" in request, "containerProperties is required.")
        require("instanceType" not in request["containerProperties"], "instanceType is for multi-node jobs.")
        _check_container(request["containerProperties"], fargate)
        return
    require(not fargate, "Multi-node parallel jobs are not supported on Fargate.")
    require("nodeProperties" in request, "nodeProperties is required for the type multinode.")
    require("containerProperties" not in request, "containerProperties needs the type container.")
    for node_range in request["nodeProperties"]["nodeRangeProperties"]:
        rules.check_supported(node_range, "ecsProperties", "eksProperties")
        _check_container(node_range.get("container", {}), fargate)
    nodes.ranges_by_node(request["nodeProperties"])


def _check_container(container: Json, fargate: bool) -> None:
    rules.check_container(container)
    require(container.get("image"), "Container image is required.")
    resources = rules.resources_of(container)
    require("VCPU" in resources and "MEMORY" in resources, "vCPU and memory are required.")
    for field in ("ephemeralStorage", "networkConfiguration", "fargatePlatformConfiguration"):
        require(fargate or field not in container, f"{field} is only applicable to Fargate.")
    require(fargate or resources["VCPU"] >= 1, "vCPU must be at least 1.")
    require(not fargate or container.get("executionRoleArn"), "executionRoleArn is required on Fargate.")
    volumes = {volume.get("name") for volume in container.get("volumes", [])}
    for mount in container.get("mountPoints", []):
        require(mount.get("sourceVolume") in volumes, f"Unknown volume {mount.get('sourceVolume')}.")
    for device in container.get("linuxParameters", {}).get("devices", []):
        valid = set(device.get("permissions", [])) <= {"READ", "WRITE", "MKNOD"}
        require(valid, "Device permissions must be READ, WRITE or MKNOD.")
