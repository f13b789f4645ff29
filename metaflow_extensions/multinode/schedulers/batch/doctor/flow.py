"""`python flow.py multinode doctor`: the doctor, for the queues and containers of one flow."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .... import internals
from ....gang.errors import GangError
from ....gang.options import Options
from ...steps import gang_steps
from .. import doctor, plan
from .findings import Finding, failure, ok, warning


def examine_flow(nodes: int | None) -> Iterator[Finding]:
    state = internals.command_state()
    steps, store = gang_steps(state), state.flow_datastore
    credentials = doctor.check_credentials()
    yield credentials
    if credentials.is_failure:
        return
    targets: list[doctor.Target] = []
    for step, options in steps if store.TYPE == "s3" else ():
        yield from _check_step(state, step, options, nodes, targets)
    setup = replace(
        doctor.profile_setup(targets, nodes),
        datastore_root=store.datastore_root if store.TYPE == "s3" else None,
        job_roles=tuple(dict.fromkeys(t.container.job_role for t in targets if t.container)),
        uses_service=state.metadata.TYPE == "service",
    )
    yield from doctor.examine_resources(setup)


def _check_step(
    state: Any, step: Any, options: Options, nodes: int | None, targets: list[doctor.Target]
) -> Iterator[Finding]:
    """The refusals of a run. What passes them is added to `targets`."""
    name = f"step {step.__name__}"
    warnings: list[str] = []
    try:
        wanted = plan.batch_candidates(state, step, options)
        choices = plan.batch_choices(step, options, wanted, nodes or 1, warnings.append)
    except GangError as error:
        yield failure(name, str(error))
        return
    yield from (warning(name, text) for text in warnings)
    if not warnings:
        yield ok(name, "its image, its request and the size of its nodes suit its queue")
    usable = {(choice["queue"], choice["instance_type"]) for choice in choices}
    for candidate in wanted:
        target = doctor.Target(candidate.queue, candidate.container.instance_type, candidate.container)
        if (target.queue, target.instance_type) in usable and target not in targets:
            targets.append(target)
