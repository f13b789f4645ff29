"""A Batch queue, its compute environments, and the instance types that those can start."""

from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

from ... import settings
from ...gang.errors import GangError
from ...gang.plain import Json
from ..instance_types import KNOWN, InstanceType
from . import instances
from .api import AccessDenied, ask, connect

BROKEN_STATUSES = ("INVALID", "DELETING", "DELETED")
# Batch picks general-purpose families for these, by region and year. None has a GPU.
ALIASES = ("optimal", "default_x86_64", "default_arm64")


class Environment:
    def __init__(self, described: Json) -> None:
        self.described = described
        self.name: str = described["computeEnvironmentName"]
        self.resources: Json = described.get("computeResources", {})
        listed = self.resources.get("instanceTypes", [])
        self.has_alias = any(entry in ALIASES for entry in listed)
        # The types and families that it names, as EC2's filters take them.
        self.patterns = [entry if "." in entry else f"{entry}.*" for entry in listed if entry not in ALIASES]

    @property
    def kind(self) -> str:
        """EC2, SPOT, FARGATE, UNMANAGED, EKS and so on."""
        if self.described.get("type") == "UNMANAGED":
            return "UNMANAGED"
        return "EKS" if self.described.get("eksConfiguration") else str(self.resources.get("type"))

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
        if not on_demand and any(each.kind == "EKS" for each in self.environments):
            raise GangError(
                f"queue {self.name!r} is on EKS, and a gang on Batch runs on ECS only. Use an EC2 queue, or "
                "run on that cluster --with kubernetes"
            )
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

    def __init__(self) -> None:
        self.client = cache(partial(connect, tries=3))

    def ec2(self, operation: str, key: str, **query: Any) -> list[Json]:
        return list(ask(self.client("ec2"), operation, key, **query))

    def batch(self, operation: str, key: str, **query: Any) -> list[Json]:
        return list(ask(self.client("batch"), operation, key, **query))

    def queue(self, name: str) -> Queue:
        if not (found := self._describe_queue(name)):
            raise GangError(
                f"there is no Batch queue {name!r} in {self.client('batch').meta.region_name}. "
                "Check the region, @batch(queue=...) and METAFLOW_MULTINODE_QUEUES"
            )
        # An empty list would describe every environment of the account.
        if not (names := [entry["computeEnvironment"] for entry in found[0]["computeEnvironmentOrder"]]):
            return Queue(name, found[0], [])
        listed = self.batch("describe_compute_environments", "computeEnvironments", computeEnvironments=names)
        return Queue(name, found[0], list(map(Environment, listed)))

    def share(self, queue: str) -> Json:
        """What a job on this queue must carry. Batch refuses a share on any but a fair-share queue."""
        if share := settings.share():
            with suppress(AccessDenied):
                if not any(each.get("schedulingPolicyArn") for each in self._describe_queue(queue)):
                    return {}
        return share

    def _describe_queue(self, name: str) -> list[Json]:
        return self.batch("describe_job_queues", "jobQueues", jobQueues=[name])

    def vcpu_quota(self, code: str) -> int:
        quotas = self.client("service-quotas", tries=2)
        return int(ask(quotas, "get_service_quota", "Quota", ServiceCode="ec2", QuotaCode=code)["Value"])

    def capacity_block(self, queue: str, instance_type: str | None) -> str | None:
        """The id of the one that the queue launches into. The preflight has warned of what cannot be read."""
        with suppress(GangError):
            for environment in self.queue(queue).gang_environments():
                is_offered = not instance_type or environment.may_offer(instance_type)
                template = self.launch_template(environment, instance_type) if is_offered else {}
                if is_capacity_block(template):
                    return reservation_target(template).get("CapacityReservationId")
        return None

    def end_of_reservation(self, identifier: str) -> float:
        query = {"CapacityReservationIds": [identifier]}
        found = self.ec2("describe_capacity_reservations", "CapacityReservations", **query)
        return float(found[0]["EndDate"].timestamp())

    def instance_types(self, patterns: list[str]) -> list[InstanceType]:
        if not patterns:
            return []
        filters = [{"Name": "instance-type", "Values": patterns}]
        described = self.ec2("describe_instance_types", "InstanceTypes", Filters=filters)
        known = {name: each for name, each in KNOWN.items() if any(fnmatchcase(name, p) for p in patterns)}
        return list(
            (known | {each.name: each for each in map(instances.from_description, described)}).values()
        )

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
        query["Versions"] = [reference.get("version") or "$Default"]
        versions = self.ec2("describe_launch_template_versions", "LaunchTemplateVersions", **query)
        return dict(versions[0]["LaunchTemplateData"]) if versions else {}


def is_capacity_block(template: Json) -> bool:
    """Its instances count against no on-demand quota. The block's own quota applied when it was bought."""
    return bool(template.get("InstanceMarketOptions", {}).get("MarketType") == "capacity-block")


def reservation_target(template: Json) -> dict[str, str]:
    return dict(template.get("CapacityReservationSpecification", {}).get("CapacityReservationTarget", {}))


def efa_interfaces(template: Json) -> list[Json]:
    interfaces = template.get("NetworkInterfaces", [])
    return [each for each in interfaces if each.get("InterfaceType") in ("efa", "efa-only")]
