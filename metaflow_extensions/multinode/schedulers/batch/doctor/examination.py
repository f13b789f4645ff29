"""Runs the checks in order. One that cannot be made does not stop the rest."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from .... import internals
from ....gang.errors import GangError
from ....gang.options import Options
from ...findings import Finding, failure, ok, warning
from ...interface import Unavailable
from .. import plan
from ..api import AccessDenied, why_unchecked
from ..queues import Catalogue, Queue
from . import access, capacity, groups, network
from .pool import Pool, Setup, Target, profile_setup

POOL_CHECKS = {
    "subnets": network.subnets,
    "security groups": groups.security_groups,
    "zone": capacity.zone,
    "placement group": capacity.placement_group,
    "EFA interfaces": capacity.efa,
    "maxvCpus": capacity.max_vcpus,
    "vCPU quota": capacity.quota,
    "metadata service": network.metadata_service,
}


def examine(setup: Setup) -> Iterator[Finding]:
    yield (credentials := _attempt("credentials", access.check_credentials))
    if credentials.is_failure:
        return
    if not setup.job_roles:
        yield failure("no job role is set. Set METAFLOW_ECS_S3_ACCESS_IAM_ROLE", "job role")
    if not setup.targets:
        yield failure("no Batch queue is set. Set METAFLOW_MULTINODE_QUEUES, or give --queue", "queue")
    yield from _examine_resources(setup)


def _examine_resources(setup: Setup) -> Iterator[Finding]:
    catalogue = Catalogue()
    queues: list[Queue] = []
    yield _attempt("datastore", access.datastore, setup)
    for target in setup.targets:
        yield from _examine_target(setup, target, catalogue, queues)
    yield _attempt("your permissions", access.own_permissions, catalogue, queues)
    for role in setup.job_roles if setup.datastore_root else ():
        yield _attempt("job role", access.job_role, setup, role)
    if setup.launcher_role and queues:
        yield _attempt("launcher role", access.launcher_role, setup, queues)
    if setup.launcher_queue:
        yield _attempt("launcher queue", access.launcher_queue, setup, catalogue)


def _examine_target(
    setup: Setup, target: Target, catalogue: Catalogue, found: list[Queue]
) -> Iterator[Finding]:
    place, wanted = f"Queue {target.queue}", target.instance_type
    try:
        queue = catalogue.queue(target.queue)
        found.append(queue)
        environments = [each for each in queue.gang_environments() if not wanted or each.may_offer(wanted)]
        if not environments:
            raise GangError(f"it does not offer {wanted}. Correct METAFLOW_MULTINODE_QUEUES")
    except (AccessDenied, Unavailable) as error:
        yield _skipped(error, "queue", place)
        return
    except GangError as error:
        yield failure(str(error), "queue", place)
        return
    for environment in environments:
        pool = Pool(setup, target, environment, catalogue)
        where = f"{place}, environment {environment.name}" if len(environments) > 1 else place
        types = ", ".join(environment.resources["instanceTypes"])
        yield ok(f"takes multi-node jobs, on {types}", "queue", where)
        for name, check in POOL_CHECKS.items():
            yield replace(_attempt(name, check, pool), place=where)


def _attempt(name: str, check: Callable[..., Finding], *arguments: Any) -> Finding:
    try:
        return replace(check(*arguments), check=name)
    except GangError as error:
        # EC2's words for a subnet, group or template that the environment names and someone has deleted.
        if "ec2:" in str(error) and "not exist" in str(error):
            return failure(f"{str(error).rstrip('.')}. Correct the compute environment", name)
        return _skipped(error, name)


def _skipped(error: GangError, check: str, place: str = "") -> Finding:
    """A check that could not be made says nothing against the set-up."""
    return Finding("skip", f"not checked, because {why_unchecked(error)}", check, place)


def examine_steps(steps: list[tuple[Any, Options]], nodes: int | None) -> Iterator[Finding]:
    """For the queues and containers of one flow."""
    state = internals.command_state()
    store = state.flow_datastore
    yield (credentials := _attempt("credentials", access.check_credentials))
    if credentials.is_failure:
        return
    targets: list[Target] = []
    for step, options in steps if store.TYPE == "s3" else ():
        yield from _check_step(state, step, options, nodes, targets)
    setup = replace(
        profile_setup(targets, nodes and nodes + max(options.spare_nodes for _, options in steps)),
        datastore_root=store.datastore_root if store.TYPE == "s3" else None,
        job_roles=tuple(dict.fromkeys(t.container.job_role for t in targets if t.container)),
        uses_service=state.metadata.TYPE == "service",
    )
    yield from _examine_resources(setup)


def _check_step(
    state: Any, step: Any, options: Options, nodes: int | None, targets: list[Target]
) -> Iterator[Finding]:
    """The refusals of a run. What passes them is added to `targets`."""
    name = f"step {step.__name__}"
    warnings: list[str] = []
    try:
        wanted = plan.batch_candidates(state, step, options)
        choices = plan.batch_choices(step, options, wanted, nodes or 1, warnings.append)
    except GangError as error:
        yield failure(str(error), name)
        return
    yield from (warning(text, name) for text in warnings)
    if not warnings:
        yield ok("its image, its request and the size of its nodes suit its queue", name)
    usable = {(choice["queue"], choice["instance_type"]) for choice in choices}
    for candidate in wanted:
        target = Target(candidate.queue, candidate.container.instance_type, candidate.container)
        if (target.queue, target.instance_type) in usable and target not in targets:
            targets.append(target)
