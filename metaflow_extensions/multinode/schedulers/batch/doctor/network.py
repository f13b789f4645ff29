"""Whether nodes can reach AWS and the metadata service."""

import ipaddress
import socket
from urllib.parse import urlsplit

from ....gang.plain import Json
from ...findings import Finding, failure, ok, warning
from .pool import Pool

ANYWHERE = "0.0.0.0/0"
HIDDEN_ROUTES = "this account cannot see the routes of {}. Ask the VPC's owner about them"


def subnets(pool: Pool) -> Finding:
    doubts = []
    for subnet in pool.subnets:
        name, routes = subnet["SubnetId"], pool.routes(subnet)
        if routes is None:
            doubts.append(HIDDEN_ROUTES.format(name))
            continue
        default = next((r for r in routes if r.get("DestinationCidrBlock") == ANYWHERE), None)
        if default and not _hop(default).startswith("igw-"):
            continue
        problem = (
            f"{name} is public, and nodes of a multi-node job get no public address"
            if default
            else f"{name} has no way out"
        )
        # A gateway endpoint for S3 alone is in most VPCs, and does not bring an image or take logs.
        endpoints = pool.catalogue.ec2("describe_vpc_endpoints", "VpcEndpoints", Filters=pool.in_vpc)
        has_interfaces = any(each.get("VpcEndpointType") == "Interface" for each in endpoints)
        if not has_interfaces and not any(_leads_to_another_network(route) for route in routes):
            return failure(f"{problem}. Use private subnets with a route to a NAT gateway")
        doubts.append(
            f"{problem}. That works only if endpoints or a proxy serve S3, ECR, ECS, Logs and Batch"
        )
    if doubts:
        return warning(doubts[0])
    return ok(f"private, with a way out: {', '.join(each['SubnetId'] for each in pool.subnets)}")


def metadata_service(pool: Pool) -> Finding:
    """Judged from routes. Whether this machine reaches the service says nothing about the nodes."""
    if not pool.setup.uses_service:
        return ok("none is used")
    fix = "Set METAFLOW_SERVICE_INTERNAL_URL to an address that nodes can reach"
    try:
        host = urlsplit(pool.setup.service_url or "").hostname
    except ValueError:
        host = None
    if not host:
        return failure(f"nodes are given no URL for the service. {fix}")
    try:
        address = ipaddress.IPv4Address(socket.gethostbyname(host))
    except (OSError, UnicodeError):
        return warning(f"{host} does not resolve from here. See that it does inside the nodes' VPC")
    if address.is_loopback or address.is_unspecified:
        if pool.setup.is_rehearsal:
            return ok("the sandbox's own")
        return failure(f"{host} is this machine, which nodes cannot reach. {fix}")
    for subnet in pool.subnets:
        if (routes := pool.routes(subnet)) is None:
            return warning(HIDDEN_ROUTES.format(subnet["SubnetId"]))
        route = _route_to(address, routes)
        hop = _hop(route) if route else ""
        if hop and not hop.startswith("igw-") and (address.is_global or not hop.startswith("nat-")):
            continue
        problem = f"{subnet['SubnetId']} has no route to {host} ({address})"
        onward = [_route_to(address, table["Routes"]) for table in pool.route_tables]
        if hop.startswith("nat-") and any(each and _leads_to_another_network(each) for each in onward):
            return warning(f"{problem}, unless its NAT gateway passes the traffic on")
        if address.is_global:
            return warning(f"{problem}, unless an endpoint in the VPC answers to that name")
        return failure(f"{problem}. Put the pool in the service's VPC, or peer the two VPCs")
    return ok(f"nodes have a route to {host}, whose own firewall must admit them")


def _route_to(address: ipaddress.IPv4Address, routes: list[Json]) -> Json | None:
    blocks = [
        (ipaddress.ip_network(route["DestinationCidrBlock"], strict=False), route)
        for route in routes
        if route.get("DestinationCidrBlock")
    ]
    matching = [(block.prefixlen, route) for block, route in blocks if address in block]
    return max(matching, key=lambda match: match[0])[1] if matching else None


def _hop(route: Json) -> str:
    """The id of whatever a route sends traffic to, or "local"."""
    targets = (v for k, v in route.items() if k.endswith(("Id", "Arn")) and not k.startswith("Destination"))
    return str(next(filter(None, targets), "unknown"))


def _leads_to_another_network(route: Json) -> bool:
    return _hop(route).startswith(("pcx-", "tgw-", "vgw-", "eni-", "i-", "arn:"))
