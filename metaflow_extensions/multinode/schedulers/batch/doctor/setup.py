"""What the doctor is asked to look at."""

from collections.abc import Sequence
from dataclasses import dataclass

from metaflow import metaflow_config as config

from .... import settings
from ..definition import Container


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
    pools = [Target(queue, instance_type) for instance_type, queue in settings.queues().items()]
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
