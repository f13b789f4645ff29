"""Decides whether a gang goes on, and without which machines. Nothing else does."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ..control.culprit import is_consequence
from ..failure import Failure
from ..spec import GangSpec
from .generation import Generation

WHY_NO_RESTART = {
    "unstored": "the step would only fail to store in the same way again",
    "garbled": "its checkpoints may hold the wrong result",
    "stopped": "it had been asked to stop",
}


@dataclass(frozen=True)
class End:
    reason: str | None = None  # unless the failure, or max_restarts, says it all


def what_next(
    spec: GangSpec, generation: Generation, failures: Sequence[Failure], *, uses_restart: bool
) -> Generation | End:
    """Before the first round and after the last, no rank has to restart, so a lost machine uses none."""
    asked = [failure for failure in failures if not is_consequence(failure)]
    unfit = {size for each in asked if each.sizes for size in spec.sizes if size not in each.sizes}
    generation = replace(generation, unfit=tuple(sorted(unfit.union(generation.unfit))))
    if asked and all(failure.kind == "resize" for failure in asked):
        generation = replace(generation, resizes=generation.resizes + 1)
        return End("no size that fits is left") if is_short_for_good(spec, generation) else generation
    if uses_restart and generation.restarts >= spec.step.options.max_restarts:
        return End()
    losses: dict[int, Failure] = {}
    for failure in failures:
        if failure.node is not None and _is_machines_fault(spec, failure):
            losses.setdefault(generation.machines[failure.node], failure)
        elif not (uses_restart and (failure.allows_restart or is_consequence(failure))):
            return End(WHY_NO_RESTART.get(failure.kind))
    if generation.main in losses and ends_with_main(spec, generation):
        return End("no spare can take the place of the main node")
    following = replace(
        generation, gone={**losses, **generation.gone}, restarts=generation.restarts + uses_restart
    )
    return End(shortage(spec, following)) if is_short_for_good(spec, following) else following


def best_size(spec: GangSpec, generation: Generation, machines: int) -> int | None:
    """The most nodes that the gang can be with so many machines."""
    return max(
        (size for size in spec.sizes if size <= machines and size not in generation.unfit), default=None
    )


def shortage(spec: GangSpec, generation: Generation) -> str:
    may_shrink = spec.can_resize and not generation.is_over
    return "too few machines are left for min_nodes" if may_shrink else "no spare is left"


def ends_with_main(spec: GangSpec, generation: Generation) -> bool:
    return generation.is_over or not spec.may_be_replaced(0)


def is_short_for_good(spec: GangSpec, generation: Generation) -> bool:
    """A scheduler that brings new machines would bring one that is unfit in the same way."""
    for_good = [why for why in generation.gone.values() if why.kind == "setup" or not spec.supply.brings_new]
    size, left = len(generation.machines), spec.num_machines - len(for_good)
    if generation.unreplaced is None and size not in generation.unfit:
        return False
    # After the verdict, each node has artifacts to store.
    return left < size if generation.is_over else best_size(spec, generation, left) is None


def stranded_node(
    spec: GangSpec, generation: Generation, failed: Collection[int], is_open: bool
) -> int | None:
    """For a launcher: a node that the gang would wait for in vain, since these machines have failed.

    The gang cannot see a machine that fails before it has checked in. `is_open` says whether its main node
    has opened the control channel.
    """
    if generation.main in failed and (ends_with_main(spec, generation) or not is_open):
        return 0
    if len(failed) <= spec.may_lack:
        return None
    empty = (machine for machine in (*failed, *generation.gone) if machine in generation.machines)
    return next(map(generation.machines.index, empty), None)


def _is_machines_fault(spec: GangSpec, failure: Failure) -> bool:
    """Whether another machine may do better. A node that is stopped alone is being taken away."""
    if failure.kind == "setup":
        return failure.node != 0 and spec.may_lack > 0
    is_taken_away = failure.kind == "stopped" and failure.rank is None
    return spec.has_substitutes and (failure.kind == "lost" or is_taken_away)
