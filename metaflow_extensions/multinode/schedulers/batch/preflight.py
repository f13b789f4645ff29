"""Refuses, before submitting, a job that could never run. What is only in doubt draws a warning."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

from ...gang.errors import GangError
from ..instance_types import InstanceType
from ..interface import Unavailable
from . import instances
from .api import AccessDenied, StaleCredentials, why_unchecked
from .definition import Container
from .queues import Catalogue, Environment, efa_interfaces, is_capacity_block
from .request import Limit, excess

# The kernel's page bookkeeping alone takes 1.56% of a machine's memory, so more can never be had.
MOST_MEMORY = 0.985
CHOOSE_A_QUEUE = "Set METAFLOW_MULTINODE_LAUNCHER_QUEUE to a queue of ordinary instances"


class Unfit(GangError):
    """This queue can never run this container, though another queue or instance type may."""


class Preflight:
    def __init__(self, warn: Callable[[str], None], *, is_rehearsal: bool = False) -> None:
        self._warn, self._is_rehearsal = warn, is_rehearsal
        self._catalogue = Catalogue()
        self._has_missed_a_check = False

    def limits(self, wanted: Sequence[tuple[str, Container]]) -> list[list[Limit] | None]:
        """What is known to limit a gang's size on each queue, or None for one that is to be passed over."""
        limits: list[list[Limit] | None] = []
        refusals: list[tuple[Container, Unfit]] = []
        for queue, container in wanted:
            try:
                limits.append(self._limits(queue, container))
            except Unfit as refusal:
                limits.append(None)
                refusals.append((container, refusal))
        if len(refusals) == len(wanted):
            raise GangError(". Also, ".join(dict.fromkeys(str(refusal) for _, refusal in refusals)))
        for container, reason in refusals:
            self._warn(f"A queue of {container.instance_type} will be passed over, because {reason}.")
        return limits

    @contextmanager
    def _if_allowed(self) -> Iterator[None]:
        try:
            yield
        except StaleCredentials:
            raise
        except (AccessDenied, Unavailable) as error:
            self._note_missed_check(error)

    def _note_missed_check(self, error: GangError) -> None:
        if not self._has_missed_a_check:
            self._warn(f"The gang's queue was not fully checked, because {why_unchecked(error)}.")
        self._has_missed_a_check = True

    def _limits(self, queue_name: str, container: Container) -> list[Limit]:
        with self._if_allowed():
            queue = self._catalogue.queue(queue_name)
            try:
                environments = queue.gang_environments()
            except GangError as error:
                raise Unfit(str(error)) from None
            rooms = self._rooms(queue_name, environments, container)
            # A gang's nodes all start in one environment.
            best, vcpus = max(rooms, key=lambda room: room[0].resources["maxvCpus"] // room[1])
            if (max_vcpus := int(best.resources["maxvCpus"])) < vcpus:
                raise Unfit(
                    f"queue {queue_name!r} cannot start even one node: that takes {vcpus} vCPUs, and "
                    f"{best.name} has maxvCpus={max_vcpus}. Raise the compute environment's maxvCpus"
                )
            self._check_efa([environment for environment, _ in rooms], container)
            limit = Limit(f"queue {queue_name!r}", f"raise the maxvCpus of {best.name}", max_vcpus, vcpus)
            limits = [limit, *self._quota(rooms, container.instance_type)]
            # Whatever the foreach will hold, so there is no need to wait for it.
            if not limits[-1].nodes:
                raise Unfit(f"queue {queue_name!r} cannot start even one node: {excess(limits, 1)}")
            return limits
        return []

    def _quota(self, rooms: list[tuple[Environment, int]], instance_type: str | None) -> list[Limit]:
        """EC2's quota, if it is sure to apply. vCPUs in use are not subtracted, since they may come free."""
        codes = {
            instances.quota_code([instance_type]) if instance_type else each.quota_code(each.patterns)
            for each, _ in rooms
        }
        if len(codes) > 1 or not (code := codes.pop()):
            return []
        try:
            if any(is_capacity_block(self._catalogue.launch_template(e, instance_type)) for e, _ in rooms):
                return []
            allowed = self._catalogue.vcpu_quota(code)
        except GangError as error:
            self._note_missed_check(error)
            return []
        fix = f"ask Service Quotas to raise ec2 {code}"
        return [Limit("the account's quota", fix, allowed, min(vcpus for _, vcpus in rooms))]

    def _rooms(
        self, queue: str, environments: list[Environment], container: Container
    ) -> list[tuple[Environment, int]]:
        """The environments that may run a node, each with the fewest vCPUs that one would take there."""
        if name := container.instance_type:
            offering = [each for each in environments if each.may_offer(name)]
            if not offering:
                offered = ", ".join(
                    entry for each in environments for entry in each.resources["instanceTypes"]
                )
                raise Unfit(
                    f"queue {queue!r} does not offer {name}, only {offered}. Map the type to its queue in "
                    "METAFLOW_MULTINODE_QUEUES, or give @batch(queue=...)"
                )
            instance = instances.look_up(name)
            self._require_fit(queue, [instance], container)
            return [(each, instance.vcpus) for each in offering]

        types = self._catalogue.instance_types([p for each in environments for p in each.patterns])
        rooms = []
        for each in environments:
            fits = [t.vcpus for t in types if each.may_offer(t.name) and not shortfall(t, container)]
            unknown = [p for p in each.patterns if not any(fnmatchcase(t.name, p) for t in types)]
            if unknown and not fits:
                self._warn(f"EC2 does not describe {', '.join(unknown)}, so the gang may not fit {queue!r}.")
            if unknown or (each.has_alias and not container.gpus):
                fits.append(container.vcpus)
            if fits:
                rooms.append((each, min(fits)))
        if not rooms or any(not shortfall(each, container) for each in types):
            self._require_fit(queue, types, container)
        return rooms

    def _require_fit(self, queue: str, types: list[InstanceType], container: Container) -> None:
        fitting = [each for each in types if not shortfall(each, container)]
        if not fitting:
            if container.gpus and not any(each.gpus for each in types) and not container.instance_type:
                raise Unfit(
                    f"queue {queue!r} has no instance type with GPUs. Give @multinode(instance_type=...) "
                    "for a GPU pool, or @batch(queue=...)"
                )
            nearest = max(types, key=lambda t: (-len(shortfall(t, container)), t.gpus, t.memory_mib))
            raise Unfit(
                f"no instance type of queue {queue!r} fits a node: {nearest.name} has "
                f"{', and '.join(shortfall(nearest, container))}. Ask @batch or @resources for less, "
                "or choose another instance type"
            )
        roomiest = max(fitting, key=lambda each: each.memory_mib)
        if container.memory_mib > roomiest.usable_memory_mib:
            self._warn(
                f"{container.memory_mib} MiB may be more than {roomiest.name} leaves to a container, and "
                f"the job would then wait for ever. {roomiest.usable_memory_mib} MiB is safe."
            )

    def _check_efa(self, environments: list[Environment], container: Container) -> None:
        if self._is_rehearsal or not container.efa_devices:
            return
        with self._if_allowed():
            try:
                templates = [
                    self._catalogue.launch_template(e, container.instance_type) for e in environments
                ]
            except (AccessDenied, Unavailable):
                raise
            except GangError as error:
                self._warn(f"The EFA interfaces were not checked: {error}.")
                return
            # Not refused: the environment may hold a version of the template from before a change.
            if (attached := max(len(efa_interfaces(each)) for each in templates)) < container.efa_devices:
                self._warn(f"Nodes will probably not start: {too_few_interfaces(attached, container)}.")


def too_few_interfaces(attached: int, container: Container) -> str:
    return (
        f"they ask for {container.efa_devices} EFA devices, and the launch template attaches {attached}. "
        f"Add the interfaces to it, or say @batch(efa={attached})"
    )


def shortfall(instance: InstanceType, container: Container) -> list[str]:
    """What an instance has too little of."""
    lacks = [
        f"{has} {what}, not {asked}"
        for what, has, asked in (
            ("GPUs", instance.gpus, container.gpus),
            ("vCPUs", instance.vcpus, container.vcpus),
            ("EFA interfaces", instance.efa_interfaces, container.efa_devices),
        )
        if has < asked
    ]
    if container.memory_mib > instance.memory_mib * MOST_MEMORY:
        lacks.append(f"about {instance.usable_memory_mib} MiB of usable memory, not {container.memory_mib}")
    return lacks


def check_launcher_queue(catalogue: Catalogue, name: str, cpu: float, warn: Callable[[str], None]) -> None:
    try:
        queue = catalogue.queue(name)
        queue.require_open()
    except (AccessDenied, Unavailable):
        raise
    except GangError as error:
        raise GangError(
            f"the gang's launcher cannot run: {error}. METAFLOW_MULTINODE_LAUNCHER_QUEUE sets its queue"
        ) from None
    if any(each.kind.startswith("FARGATE") for each in queue.environments):
        return
    if cpu % 1:
        raise GangError(
            f"only Fargate gives a job part of a vCPU, and the launcher's queue {name!r} is not on it. "
            "Set METAFLOW_MULTINODE_LAUNCHER_CPU to a whole number"
        )
    types = catalogue.instance_types([pattern for each in queue.environments for pattern in each.patterns])
    if not (with_gpus := [each.name for each in types if each.gpus]):
        return
    if len(with_gpus) == len(types) and not any(each.has_alias for each in queue.environments):
        raise GangError(
            f"queue {name!r} has only GPU instances, and the gang's launcher would hold one for as long as "
            f"the gang waits and runs. {CHOOSE_A_QUEUE}"
        )
    warn(f"On queue {name!r}, the gang's launcher may hold a {min(with_gpus)}. {CHOOSE_A_QUEUE}.")
