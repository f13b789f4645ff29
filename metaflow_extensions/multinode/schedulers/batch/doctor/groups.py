"""Whether the security groups let nodes reach each other."""

import ipaddress

from ....gang.plain import Json
from ...findings import Finding, failure, ok, warning
from .pool import Pool

DIRECTIONS = {"IpPermissions": "inbound from", "IpPermissionsEgress": "outbound to"}
# NCCL, gloo and the control channel listen on ports that Linux picks from this range.
EPHEMERAL_PORTS = (32768, 60999)


def security_groups(pool: Pool) -> Finding:
    if own := pool.environment.resources.get("securityGroupIds"):
        groups = pool.catalogue.ec2("describe_security_groups", "SecurityGroups", GroupIds=own)
        subject = _names(groups)
    else:
        default = [*pool.in_vpc, {"Name": "group-name", "Values": ["default"]}]
        if not (groups := pool.catalogue.ec2("describe_security_groups", "SecurityGroups", Filters=default)):
            return warning("nodes get the VPC's default group, which this account cannot see")
        subject = (
            f"the environment names no group, so nodes get the VPC's default group, {_names(groups)}, which"
        )
    for key, direction in DIRECTIONS.items():
        rules = [rule for group in groups for rule in group.get(key, []) if _opens_all_ports(rule)]
        if not all(any(_admits(rule, groups, subnet) for rule in rules) for subnet in pool.subnets):
            found = warning if any(rule.get("PrefixListIds") for rule in rules) else failure
            fix = f"Allow all traffic {direction} the group itself"
            return found(f"{subject} does not let nodes reach each other. {fix}")
    outbound = [rule for group in groups for rule in group.get("IpPermissionsEgress", [])]
    if not any(rule.get("IpRanges") or rule.get("PrefixListIds") for rule in outbound):
        return warning(f"{subject} lets nodes reach no address outside. Allow outbound HTTPS, for S3")
    return ok(f"{subject} lets nodes reach each other")


def efa_groups_trouble(pool: Pool) -> str | None:
    """EFA traffic is not IP, so only a rule that names the group matches it."""
    for ids in {tuple(sorted(interface.get("Groups", []))) for interface in pool.efa_interfaces} - {()}:
        groups = pool.catalogue.ec2("describe_security_groups", "SecurityGroups", GroupIds=list(ids))
        for key, direction in DIRECTIONS.items():
            rules = [rule for group in groups for rule in group.get(key, []) if rule["IpProtocol"] == "-1"]
            if not any(_names_one_of(rule, groups) for rule in rules):
                return (
                    f"EFA traffic is blocked by {_names(groups)}. Allow all traffic {direction} the group "
                    "itself: an address range does not count"
                )
    return None


def _opens_all_ports(rule: Json) -> bool:
    if rule["IpProtocol"] in ("tcp", "6"):
        return bool(rule["FromPort"] <= EPHEMERAL_PORTS[0] and rule["ToPort"] >= EPHEMERAL_PORTS[1])
    return bool(rule["IpProtocol"] == "-1")


def _admits(rule: Json, groups: list[Json], subnet: Json) -> bool:
    nodes = ipaddress.IPv4Network(subnet["CidrBlock"])
    ranges = [ipaddress.IPv4Network(each["CidrIp"], strict=False) for each in rule.get("IpRanges", [])]
    return _names_one_of(rule, groups) or any(nodes.subnet_of(each) for each in ranges)


def _names_one_of(rule: Json, groups: list[Json]) -> bool:
    named = {pair.get("GroupId") for pair in rule.get("UserIdGroupPairs", [])}
    return any(group["GroupId"] in named for group in groups)


def _names(groups: list[Json]) -> str:
    return " with ".join(group["GroupId"] for group in groups)
