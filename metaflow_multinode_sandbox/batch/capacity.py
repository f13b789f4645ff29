"""Whether a queue's compute environments can run a job, and Batch's words when they cannot."""

import re
from collections.abc import Iterable

from moto.batch.models import batch_backends
from moto.ec2.models import ec2_backends
from moto.ec2.models.instance_types import INSTANCE_TYPES

from .. import account
from ..faults import FaultTable
from ..moto_infra import launch_template_data
from ..records import Json
from .job import BatchJob, Placement
from .rules import require, resources_of

# The kernel and the ECS agent take the rest: AWS's own example leaves 7,953 of 8,192 MiB.
_USABLE_MEMORY = 0.97
_ALIASES = {
    "optimal": ("c5", "m5", "r5"),
    "default_x86_64": ("c6i", "m6i", "r6i"),
    "default_arm64": ("c6g", "m6g", "r6g"),
}
# EC2's on-demand quotas, by how a type's name starts. Any other type counts as a standard one.
_QUOTAS = {"p": "L-417A185B", "g|vt": "L-DB2E81BA", "trn": "L-2C3B7624", "inf": "L-1945791B"}
_STANDARD_QUOTA = "L-1216C47A"

_NO_FIT = (
    "MISCONFIGURATION:JOB_RESOURCE_REQUIREMENT - The job resource requirement (vCPU/memory/GPU) is higher "
    "than that can be met by the CE(s) attached to the job queue."
)
_TOO_LARGE = (
    "MISCONFIGURATION:COMPUTE_ENVIRONMENT_MAX_RESOURCE - CE(s) associated with the job queue cannot meet "
    "the CPU requirement of the job."
)
_UNDETERMINED = "UNDETERMINED - Batch job is blocked, root cause is undetermined."
_INVALID = "ACTION_REQUIRED - CE(s) associated with the job queue are invalid."
_DRY = (
    "CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY - Service cannot fulfill the capacity requested for "
    "instance type [{}]"
)


def find_queue(region: str, reference: str) -> Json:
    queues = batch_backends[account.ACCOUNT_ID][region].describe_job_queues([reference])
    require(queues, f"JobQueue {reference} not found.")
    return dict(queues[0])


def environments_of(region: str, queue: Json) -> list[Json]:
    backend = batch_backends[account.ACCOUNT_ID][region]
    order = sorted(queue["computeEnvironmentOrder"], key=lambda entry: entry["order"])
    return [
        found
        for entry in order
        for found in backend.describe_compute_environments([entry["computeEnvironment"]])
    ]


def kind_of(environment: Json) -> str:
    """EC2, SPOT, FARGATE, FARGATE_SPOT or UNMANAGED."""
    return str(environment.get("computeResources", environment)["type"])


def place(job: BatchJob, others: Iterable[BatchJob], faults: FaultTable) -> Placement | str | None:
    """Where the job can run now; else why it is stuck; else None, if it waits for other jobs or a quota."""
    usable = [
        each
        for each in environments_of(job.region, job.queue)
        if each["state"] != "DISABLED" and kind_of(each) != "UNMANAGED"
        if not job.multinode or kind_of(each) == "EC2"
    ]
    if not usable:
        return _UNDETERMINED
    if not (
        usable := [each for each in usable if not faults.take("invalid", each["computeEnvironmentName"])]
    ):
        return _INVALID
    fitting = [(each, fit) for each in usable if (fit := _smallest_fit(job, each))]
    if not fitting:
        return _NO_FIT
    taken = [other.placement for other in others if other.placement]
    reason: str | None = _TOO_LARGE
    for environment, (instance_type, vcpus) in fitting:
        name, limit = environment["computeEnvironmentName"], environment["computeResources"]["maxvCpus"]
        if vcpus > limit:
            continue
        if faults.take("dry_queue", job.queue["jobQueueName"]):
            return _DRY.format(instance_type)
        has_room = vcpus + sum(each.vcpus for each in taken if each.environment == name) <= limit
        if has_room and vcpus <= _quota(job.region, environment, instance_type, faults):
            return Placement(name, vcpus)
        reason = None
    return reason


def _quota(region: str, environment: Json, instance_type: str, faults: FaultTable) -> float:
    """The vCPUs of this type that EC2 would start. Only on-demand instances count, so no Capacity Block."""
    code = next((code for start, code in _QUOTAS.items() if re.match(start, instance_type)), _STANDARD_QUOTA)
    if kind_of(environment) != "EC2" or not (fault := faults.take("quota", code)):
        return float("inf")
    template = launch_template_data(ec2_backends[account.ACCOUNT_ID][region], environment["computeResources"])
    is_block = template.get("InstanceMarketOptions", {}).get("MarketType") == "capacity-block"
    return float("inf") if is_block else fault.value


def _smallest_fit(job: BatchJob, environment: Json) -> tuple[str, float] | None:
    """An instance type for the job, and the vCPUs that the job would take."""
    asked = [resources_of(container) for container in job.containers]
    needs = {kind: max(each.get(kind, 0) for each in asked) for kind in ("VCPU", "MEMORY", "GPU")}
    if kind_of(environment).startswith("FARGATE"):
        return None if needs["GPU"] else ("FARGATE", needs["VCPU"])
    listed = environment["computeResources"].get("instanceTypes", [])
    offered = {name for entry in listed for name in _ALIASES.get(entry, (entry,))}
    fits = [
        (info["VCpuInfo"]["DefaultVCpus"], name)
        for name, info in INSTANCE_TYPES.items()
        if {name, name.partition(".")[0]} & offered
        and job.containers[0].get("instanceType") in (None, name)
        and needs["VCPU"] <= info["VCpuInfo"]["DefaultVCpus"]
        and needs["MEMORY"] <= info["MemoryInfo"]["SizeInMiB"] * _USABLE_MEMORY
        and needs["GPU"] <= sum(gpu["Count"] for gpu in info.get("GpuInfo", {}).get("Gpus", []))
    ]
    if not fits:
        return None
    vcpus, name = min(fits)
    # A node of a multi-node job has its instance to itself.
    return name, vcpus * len(job.containers) if job.multinode else needs["VCPU"]
