"""A flow's `plan` and `doctor`."""

import pkgutil
from collections.abc import Callable, Iterator

from .. import internals
from .findings import Finding
from .interface import Json, previewed_on
from .steps import ASSUMED_NODES, blaming, gang_steps


def plan(nodes: int | None, warn: Callable[[str], None]) -> tuple[list[Json], str]:
    """An entry for each gang step, and the same in words."""
    entries, blocks, count = [], [], nodes or ASSUMED_NODES
    for step, options in gang_steps(internals.command_state()):
        planner = pkgutil.resolve_name(previewed_on(step).planner)
        with blaming(step.__name__):
            choices = planner.plan_step(step, options, count, warn)
        entry = {"step": step.__name__, "nodes": count, "procs_per_node": options.procs_per_node}
        entry |= {"spare_nodes": options.spare_nodes, "framework": options.framework, "choices": choices}
        entries.append(entry)
        blocks += planner.render(entry)
    if nodes is None:
        blocks.append(f"{count} nodes are assumed, since only a run knows the foreach. See --nodes.")
    return entries, "\n\n".join(blocks)


def doctor(nodes: int | None) -> Iterator[Finding]:
    steps = gang_steps(internals.command_state())
    for scheduler in dict.fromkeys(previewed_on(step) for step, _ in steps):
        own = [(step, options) for step, options in steps if previewed_on(step) is scheduler]
        yield from pkgutil.resolve_name(scheduler.doctor)(own, nodes)
