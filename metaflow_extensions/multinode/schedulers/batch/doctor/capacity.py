"""Whether a pool can start a gang's instances, close together and with EFA."""

from ....gang.errors import GangError
from ...findings import Finding, failure, ok, warning
from ..preflight import too_few_interfaces
from ..queues import is_capacity_block, reservation_target
from .groups import efa_groups_trouble
from .pool import Pool


def zone(pool: Pool) -> Finding:
    zones, names = ", ".join(pool.zones), [each.name for each in pool.types]
    # The sandbox starts any type in any zone.
    if names and not pool.setup.is_rehearsal:
        query = {"LocationType": "availability-zone", "Filters": [{"Name": "instance-type", "Values": names}]}
        offerings = pool.catalogue.ec2("describe_instance_type_offerings", "InstanceTypeOfferings", **query)
        offered = sorted({each["Location"] for each in offerings})
        if not offered:
            return warning(f"EC2 lists no zone for {names[0]}. Check that the region has it")
        if not set(offered) & set(pool.zones):
            fix = f"Give the environment a subnet in {' or '.join(offered)}"
            return failure(f"EC2 does not offer {names[0]} in {zones}. {fix}")
    if len(pool.zones) == 1:
        return ok(f"all nodes start in {zones}")
    fix = "Give the environment one subnet"
    if pool.efa_interfaces or _placement_group(pool):
        return failure(f"the subnets span {zones}, which EFA and a cluster group cannot. {fix}")
    return warning(f"the subnets span {zones}. Traffic between zones is slower, and billed. {fix}")


def placement_group(pool: Pool) -> Finding:
    fix = "Give the environment a cluster placement group"
    if not (name := _placement_group(pool)):
        if reservation_target(pool.template):
            return ok("none, and the reservation decides where nodes stand")
        return warning(f"none, so nodes may stand far apart. {fix}")
    groups = pool.catalogue.ec2("describe_placement_groups", "PlacementGroups")
    if not (group := next((g for g in groups if name in (g["GroupName"], g.get("GroupId"))), None)):
        return failure(f"{name} does not exist, so no instance can start. {fix}")
    if group["Strategy"] != "cluster":
        return warning(f"{name} is a {group['Strategy']} group, which keeps nodes apart. {fix}")
    return ok(f"{name} keeps nodes close together")


def efa(pool: Pool) -> Finding:
    attached, container = len(pool.efa_interfaces), pool.target.container
    if container and container.efa_devices > attached:
        found = warning if pool.setup.is_rehearsal else failure
        return found(f"nodes cannot start on AWS: {too_few_interfaces(attached, container)}")
    most = max(pool.types, key=lambda each: each.efa_interfaces, default=None)
    if most and attached > most.efa_interfaces:
        return failure(
            f"the launch template attaches {attached} EFA interfaces, and {most.name} takes "
            f"{most.efa_interfaces}. Remove the others"
        )
    if trouble := efa_groups_trouble(pool):
        return (warning if container and not container.efa_devices else failure)(trouble)
    if most and most.gpus and not container and attached < most.efa_interfaces:
        return warning(
            f"the launch template attaches {attached} of the {most.efa_interfaces} EFA interfaces of "
            f"{most.name}. Add the others, or say @batch(efa={attached}) on its gangs"
        )
    return ok(f"{attached} attached" if attached else "none attached, and none needed")


def max_vcpus(pool: Pool) -> Finding:
    limit = int(pool.environment.resources["maxvCpus"])
    return _room(pool, limit, f"maxvCpus={limit}", "Raise the compute environment's maxvCpus")


def quota(pool: Pool) -> Finding:
    if is_capacity_block(pool.template):
        return ok("a Capacity Block does not count against it")
    if not (code := pool.environment.quota_code([each.name for each in pool.types])):
        raise GangError("no one quota is known to cover the environment's instance types")
    limit = pool.catalogue.vcpu_quota(code)
    return _room(pool, limit, f"the quota of {limit} vCPUs", f"Ask Service Quotas to raise ec2 {code}")


def _room(pool: Pool, limit: int, subject: str, fix: str) -> Finding:
    container = pool.target.container
    if pool.types and (pool.target.instance_type or not pool.environment.has_alias):
        vcpus, kind = pool.types[0].vcpus, pool.types[0].name
    else:
        vcpus = container.vcpus if container else 1
        kind = f"{vcpus} vCPUs"
    holds, asked = limit // vcpus, pool.setup.nodes
    text = f"{subject} holds {holds} x {kind}"
    fix += f" to at least {(asked or 2) * vcpus}"
    if holds < (asked or 1):
        return failure(f"{text}, so a gang of {asked or 1} would wait for ever. {fix}")
    return warning(f"{text}. {fix}") if holds == 1 and not asked else ok(text)


def _placement_group(pool: Pool) -> str | None:
    in_template = pool.template.get("Placement", {})
    name = pool.environment.resources.get("placementGroup")
    return name or in_template.get("GroupName") or in_template.get("GroupId") or None
