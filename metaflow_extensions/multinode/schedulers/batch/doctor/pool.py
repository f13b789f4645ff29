"""What the doctor is asked to look at, and what EC2 says of each compute environment in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from metaflow import metaflow_config as config

from .... import settings
from ....gang.plain import Json
from ...instance_types import InstanceType
from ..definition import Container
from ..preflight import shortfall
from ..queues import Catalogue, Environment, efa_interfaces


@dataclass(frozen=True)
class Target:
    """A queue for gangs. `container` is what a flow's step asks of it."""

    queue: str
    instance_type: str | None = None
    container: Container | None = None


@dataclass(frozen=True)
class Setup:
    targets: Sequence[Target]
    nodes: int | None = None
    datastore_root: str | None = None
    job_roles: tuple[str, ...] = ()
    uses_service: bool = False
    service_url: str | None = None
    # Without Step Functions there is no launcher job, and so none of these three.
    launcher_role: str | None = None
    launcher_queue: str | None = None
    table: str | None = None
    is_rehearsal: bool = False


def profile_targets(queues: Sequence[str] = ()) -> list[Target]:
    """The named queues, else the profile's pools, else Metaflow's own queue."""
    pools = [Target(queue, name) for name, listed in settings.queues().items() for queue in listed]
    if pools and not queues:
        return pools
    names = queues or filter(None, [config.BATCH_JOB_QUEUE])
    return [next((pool for pool in pools if pool.queue == name), Target(name)) for name in names]


def profile_setup(targets: Sequence[Target], nodes: int | None) -> Setup:
    job_role, deploys = config.ECS_S3_ACCESS_IAM_ROLE, bool(config.SFN_IAM_ROLE)
    return Setup(
        targets=targets,
        nodes=nodes,
        datastore_root=config.DATASTORE_SYSROOT_S3,
        job_roles=(job_role,) if job_role else (),
        uses_service=config.DEFAULT_METADATA == "service",
        service_url=config.SERVICE_INTERNAL_URL,
        launcher_role=settings.setting("LAUNCHER_ROLE", job_role) if deploys else None,
        launcher_queue=settings.setting("LAUNCHER_QUEUE", config.BATCH_JOB_QUEUE) if deploys else None,
        table=config.SFN_DYNAMO_DB_TABLE,
        is_rehearsal=settings.is_rehearsal(),
    )


@dataclass
class Pool:
    """One compute environment. Each fact is fetched once, when a check first needs it."""

    setup: Setup
    target: Target
    environment: Environment
    catalogue: Catalogue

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
        return self.catalogue.ec2(
            "describe_subnets", "Subnets", SubnetIds=self.environment.resources["subnets"]
        )

    @property
    def zones(self) -> list[str]:
        return sorted({subnet["AvailabilityZone"] for subnet in self.subnets})

    @property
    def in_vpc(self) -> list[Json]:
        return [{"Name": "vpc-id", "Values": [self.subnets[0]["VpcId"]]}]

    @cached_property
    def route_tables(self) -> list[Json]:
        return self.catalogue.ec2("describe_route_tables", "RouteTables", Filters=self.in_vpc)

    def routes(self, subnet: Json) -> list[Json] | None:
        """The working routes of a subnet. None if its table is hidden, as in a VPC of another account."""
        links = [(link, table) for table in self.route_tables for link in table.get("Associations", [])]
        own = [table for link, table in links if link.get("SubnetId") == subnet["SubnetId"]]
        tables = own or [table for link, table in links if link.get("Main")]
        return [r for r in tables[0]["Routes"] if r.get("State") != "blackhole"] if tables else None
