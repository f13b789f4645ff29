"""What EC2 says of one compute environment. Each fact is fetched once, when a check first needs it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..api import aws_errors
from ..instances import InstanceType
from ..preflight import shortfall
from ..queues import Catalogue, Environment, Json, efa_interfaces
from .setup import Setup, Target


@dataclass
class Pool:
    setup: Setup
    target: Target
    environment: Environment
    catalogue: Catalogue

    def ask(self, operation: str, key: str, **query: Any) -> list[Json]:
        ec2 = self.catalogue.ec2
        with aws_errors(f"ec2:{ec2.meta.method_to_api_mapping[operation]}"):
            if not ec2.can_paginate(operation):
                return list(getattr(ec2, operation)(**query)[key])
            return [each for page in ec2.get_paginator(operation).paginate(**query) for each in page[key]]

    @cached_property
    def types(self) -> list[InstanceType]:
        """Those that a gang could get here, smallest first. Empty if Batch chooses the families."""
        wanted, container = self.target.instance_type, self.target.container
        found = self.catalogue.instance_types([wanted] if wanted else self.environment.patterns)
        fitting = [each for each in found if not (container and shortfall(each, container))]
        return sorted(fitting, key=lambda each: (each.vcpus, each.name))

    @cached_property
    def template(self) -> Json:
        return self.catalogue.launch_template(self.environment, self.target.instance_type)

    @property
    def efa_interfaces(self) -> list[Json]:
        return efa_interfaces(self.template)

    @cached_property
    def subnets(self) -> list[Json]:
        return self.ask("describe_subnets", "Subnets", SubnetIds=self.environment.resources["subnets"])

    @property
    def zones(self) -> list[str]:
        return sorted({subnet["AvailabilityZone"] for subnet in self.subnets})

    @property
    def in_vpc(self) -> list[Json]:
        return [{"Name": "vpc-id", "Values": [self.subnets[0]["VpcId"]]}]

    @cached_property
    def route_tables(self) -> list[Json]:
        return self.ask("describe_route_tables", "RouteTables", Filters=self.in_vpc)

    def routes(self, subnet: Json) -> list[Json] | None:
        """The working routes of a subnet. None if its table is hidden, as in a VPC of another account."""
        links = [(link, table) for table in self.route_tables for link in table.get("Associations", [])]
        own = [table for link, table in links if link.get("SubnetId") == subnet["SubnetId"]]
        tables = own or [table for link, table in links if link.get("Main")]
        return [r for r in tables[0]["Routes"] if r.get("State") != "blackhole"] if tables else None
