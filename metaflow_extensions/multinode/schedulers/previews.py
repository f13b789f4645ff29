"""A flow's `plan` and `doctor`. A step that names no scheduler is taken as `--with batch` would take it."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .. import internals
from .batch import plan as batch_plan
from .batch.doctor.examination import examine_steps
from .findings import Finding
from .interface import Json
from .kubernetes import examination as kubernetes
from .steps import ASSUMED_NODES, blaming, gang_steps


def plan(nodes: int | None, warn: Callable[[str], None]) -> tuple[list[Json], str]:
    """An entry for each gang step, and the same in words."""
    entries, blocks, count = [], [], nodes or ASSUMED_NODES
    for step, options in gang_steps(internals.command_state()):
        planner: ModuleType = kubernetes if _is_on_kubernetes(step) else batch_plan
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
    yield from kubernetes.examine([each for each in steps if _is_on_kubernetes(each[0])], nodes)
    if others := [each for each in steps if not _is_on_kubernetes(each[0])]:
        yield from examine_steps(others, nodes)


def _is_on_kubernetes(step: Any) -> bool:
    return internals.find_decorator(step.decorators, "kubernetes") is not None
