"""A Batch queue, its compute environments, and the instance types that those can start."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from ... import settings
from ...gang.errors import GangError
from ..instance_types import KNOWN, InstanceType
from ..interface import Json
from . import instances
from .api import AccessDenied, aws_errors, connect

BROKEN_STATUSES = ("INVALID", "DELETING", "DELETED")
# Batch picks general-purpose families for these, by region and year. None has a GPU.
ALIASES = ("optimal", "default_x86_64", "default_arm64")


@dataclass(frozen=True)
class Environment:
    described: Json

    @property
    def name(self) -> str:
        return str(self.described["computeEnvironmentName"])

    @property
    def resources(self) -> Json:
        return dict(self.described.get("computeResources", {}))

    @property
    def kind(self) -> str:
        """EC2, SPOT, FARGATE, UNMANAGED, EKS and so on."""
        if self.described.get("type") == "UNMANAGED":
            return "UNMANAGED"
        return "EKS" if self.described.get("eksConfiguration") else str(self.resources.get("type"))

    @property
    def has_alias(self) -> bool:
        return any(entry in ALIASES for entry in self.resources.get("instanceTypes", []))

    @property
    def patterns(self) -> list[str]:
        """The types and families that it names, as EC2's filters take them."""
        named = [entry for entry in self.resources.get("instanceTypes", []) if entry not in ALIASES]
        return [entry if "." in entry else f"{entry}.*" for entry in named]

    def quota_code(self, types: list[str]) -> str | None:
        """The quota on these of its types, and on those that Batch may choose for an alias."""
        return instances.quota_code(types + ["m5"] * self.has_alias)

    def may_offer(self, instance_type: str) -> bool:
        is_general = fnmatchcase(instance_type, "[cmr][0-9]*")
        return (self.has_alias and is_general) or any(fnmatchcase(instance_type, p) for p in self.patterns)


@dataclass(frozen=True)
class Queue:
    name: str
    described: Json
    environments: list[Environment]

    def gang_environments(self) -> list[Environment]:
        """Those that can run a multi-node job. Raises if there is none."""
        self.require_open()
        on_demand = [each for each in self.environments if each.kind == "EC2"]
        if not on_demand:
            kinds = " and ".join(sorted({each.kind for each in self.environments}))
            raise GangError(
                f"queue {self.name!r} has {f'only {kinds}' if kinds else 'no'} compute environments, where "
                "Batch runs no multi-node job. Use a queue with a managed, on-demand EC2 environment"
            )
        if working := [each for each in on_demand if not _trouble(each.described)]:
            return working
        first = on_demand[0]
        raise GangError(
            f"queue {self.name!r} can start no instance: its compute environment {first.name} "
            f"{_trouble(first.described)}"
        )

    def require_open(self) -> None:
        if trouble := _trouble(self.described):
            raise GangError(f"queue {self.name!r} takes no jobs: it {trouble}")
        if self.described.get("schedulingPolicyArn") and not settings.share():
            raise GangError(
                f"queue {self.name!r} is a fair-share queue, where every job names its share. "
                "Set METAFLOW_MULTINODE_SHARE"
            )


def _trouble(described: Json) -> str | None:
    if (status := described.get("status")) in BROKEN_STATUSES:
        reason = described.get("statusReason", "Batch gives no reason")
        return f"is {status} ({reason}). Repair it, or use another queue"
    return "is DISABLED. Enable it, or use another queue" if described.get("state") == "DISABLED" else None


class Catalogue:
    """Reads what an account has. Clients are made on first use, since each takes a tenth of a second."""

    @cached_property
    def batch(self) -> Any:
        return connect("batch", tries=3)

    @cached_property
    def ec2(self) -> Any:
        return connect("ec2", tries=3)

    @cached_property
    def quotas(self) -> Any:
        return connect("service-quotas", tries=2)

    def queue(self, name: str) -> Queue:
        if not (found := self._describe_queue(name)):
            raise GangError(
                f"there is no Batch queue {name!r} in {self.batch.meta.region_name}. "
                "Check the region, @batch(queue=...) and METAFLOW_MULTINODE_QUEUES"
            )
        # An empty list would describe every environment of the account.
        if not (names := [entry["computeEnvironment"] for entry in found[0]["computeEnvironmentOrder"]]):
            return Queue(name, found[0], [])
        with aws_errors("batch:DescribeComputeEnvironments"):
            reply = self.batch.describe_compute_environments(computeEnvironments=names)
        return Queue(name, found[0], [Environment(each) for each in reply["computeEnvironments"]])

    def share(self, queue: str) -> Json:
        """What a job on this queue must carry. Batch refuses a share on any but a fair-share queue."""
        if not (share := settings.share()):
            return {}
        try:
            return (
                share if any(each.get("schedulingPolicyArn") for each in self._describe_queue(queue)) else {}
            )
        except AccessDenied:
            return share

    def _describe_queue(self, name: str) -> list[Json]:
        with aws_errors("batch:DescribeJobQueues"):
            return list(self.batch.describe_job_queues(jobQueues=[name])["jobQueues"])

    def vcpu_quota(self, code: str) -> int:
        with aws_errors("servicequotas:GetServiceQuota"):
            return int(self.quotas.get_service_quota(ServiceCode="ec2", QuotaCode=code)["Quota"]["Value"])

    def capacity_block(self, queue: str, instance_type: str | None) -> str | None:
        """The id of the one that the queue launches into. The preflight has warned of what cannot be read."""
        with suppress(GangError):
            for environment in self.queue(queue).gang_environments():
                is_offered = not instance_type or environment.may_offer(instance_type)
                if is_offered and is_capacity_block(
                    template := self.launch_template(environment, instance_type)
                ):
                    reservation = template.get("CapacityReservationSpecification", {})
                    found: str | None = reservation.get("CapacityReservationTarget", {}).get(
                        "CapacityReservationId"
                    )
                    return found
        return None

    def end_of_reservation(self, identifier: str) -> float:
        with aws_errors("ec2:DescribeCapacityReservations"):
            reply = self.ec2.describe_capacity_reservations(CapacityReservationIds=[identifier])
        return float(reply["CapacityReservations"][0]["EndDate"].timestamp())

    def instance_types(self, patterns: list[str]) -> list[InstanceType]:
        if not patterns:
            return []
        filters = [{"Name": "instance-type", "Values": patterns}]
        with aws_errors("ec2:DescribeInstanceTypes"):
            pages = self.ec2.get_paginator("describe_instance_types").paginate(Filters=filters)
            found = [instances.from_description(each) for page in pages for each in page["InstanceTypes"]]
        return list({each.name: each for each in (*known_types(patterns), *found)}.values())

    def launch_template(self, environment: Environment, instance_type: str | None) -> Json:
        """The data of the template that instances of this type start from, or {}."""
        reference = environment.resources.get("launchTemplate", {})
        names = {instance_type, (instance_type or "").partition(".")[0]}
        for override in reference.get("overrides", []):
            if names & set(override.get("targetInstanceTypes", [])):
                reference = override
        if identifier := reference.get("launchTemplateId"):
            query = {"LaunchTemplateId": identifier}
        elif name := reference.get("launchTemplateName"):
            query = {"LaunchTemplateName": name}
        else:
            return {}
        with aws_errors("ec2:DescribeLaunchTemplateVersions"):
            versions = self.ec2.describe_launch_template_versions(
                Versions=[reference.get("version") or "$Default"], **query
            )["LaunchTemplateVersions"]
        return dict(versions[0]["LaunchTemplateData"]) if versions else {}


def known_types(patterns: Iterable[str]) -> list[InstanceType]:
    return [each for p in patterns for name, each in KNOWN.items() if fnmatchcase(name, p)]


def is_capacity_block(template: Json) -> bool:
    """Its instances count against no on-demand quota. The block's own quota applied when it was bought."""
    return bool(template.get("InstanceMarketOptions", {}).get("MarketType") == "capacity-block")


def efa_interfaces(template: Json) -> list[Json]:
    interfaces = template.get("NetworkInterfaces", [])
    return [each for each in interfaces if each.get("InterfaceType") in ("efa", "efa-only")]
