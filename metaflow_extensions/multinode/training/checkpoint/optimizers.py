"""The state of optimizers and their schedulers, rearranged for the groups that they have when restored."""

import copy
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import LBFGS, Optimizer

from ...gang.errors import GangError
from .matching import Match

# What torch's schedulers keep for each group, and their lists that mean something else.
_FOR_EACH_GROUP = {
    "base_lrs",
    "_last_lr",
    "lr_lambdas",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
}
_NOT_FOR_GROUPS = {"_milestones", "_schedule_phases"}
# Lists in a group that go by parameter.
_MEMBERS = ("params", "param_names")


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def steered_by(value: object) -> Optimizer | None:
    """The optimizer of a scheduler."""
    optimizer = getattr(getattr(value, "scheduler", value), "optimizer", None)  # Accelerate wraps schedulers
    return optimizer if isinstance(optimizer, Optimizer) else None


def is_divided(optimizer: object) -> bool:
    """Whether each rank has the state of only some parameters."""
    return _is_distributed(optimizer, "ZeroRedundancyOptimizer")


def held_here(optimizer: Any) -> list[int]:
    """The positions of the parameters whose state this rank has."""
    if not is_divided(optimizer):
        return list(range(len(parameters(optimizer))))
    if not hasattr(optimizer, "optim"):
        raise GangError(
            "A ZeroRedundancyOptimizer with overlap_with_ddp has no state during its first steps. "
            "Take three steps before you save or restore it."
        )
    own = set(parameters(optimizer.optim))
    return [index for index, parameter in enumerate(parameters(optimizer)) if parameter in own]


def get_state(optimizer: Any) -> tuple[dict[str, Any], dict[int, Any]]:
    """What all ranks have alike and, by position, the state that a divided optimizer has on this rank."""
    if not is_divided(optimizer):
        # Not torch's get_optimizer_state_dict: that takes a step on a fresh optimizer, which Adam counts.
        return optimizer.state_dict(), {}
    members = parameters(optimizer)
    own = {index: optimizer.optim.state.get(members[index]) for index in held_here(optimizer)}
    # Its own state_dict() wants everything gathered on one rank first.
    return Optimizer.state_dict(optimizer) | {"state": {}}, own


def set_state(optimizer: Any, state: dict[str, Any]) -> None:
    if is_divided(optimizer):
        optimizer.optim.state.clear()
    optimizer.load_state_dict(state)
    if _is_distributed(optimizer, "PostLocalSGDOptimizer"):
        # It would keep the groups that loading has replaced, and a scheduler would change those in vain.
        optimizer.param_groups = optimizer.optim.param_groups


def destination(parameter: torch.Tensor, stored: torch.Tensor, was_sharded: bool) -> torch.Tensor | None:
    """Where to load state that is like `stored`. A fresh optimizer has only its parameter to go by."""
    if torch.nn.parameter.is_lazy(parameter) or not (stored.shape or was_sharded):
        return None
    if parameter.shape == stored.shape:
        return torch.empty_like(parameter.detach(), dtype=stored.dtype)
    if was_sharded and isinstance(parameter, DTensor):  # such as a statistic for each row
        mesh = parameter.device_mesh
        return DTensor.from_local(torch.empty_like(stored, device="cpu"), mesh, [Replicate()] * mesh.ndim)
    return None


def regroup(optimizer: Optimizer, state: dict[str, Any], match: Match) -> dict[str, Any]:
    """The saved `state` as `optimizer` would have saved it. ValueError if that cannot be known."""
    saved_groups = state.get("param_groups", ())
    if match.same_order and len(saved_groups) in (0, len(optimizer.param_groups)):
        return state
    extra = [value for key, value in state.items() if key not in ("state", "param_groups")]
    if isinstance(optimizer, LBFGS) or not all(
        isinstance(value, int | float | str | None) for value in extra
    ):
        raise ValueError("its parameters are in another order, and part of its state goes by position")
    settings = [{key: group[key] for key in group if key not in _MEMBERS} for group in saved_groups]
    groups, first = [], 0
    for group, sources in zip(optimizer.param_groups, match.groups, strict=True):
        members = list(range(first, first := first + len(group["params"])))
        groups.append((_for_group(settings, sources, "settings") if sources else group) | {"params": members})
    index_of = {position: index for index, position in enumerate(match.positions)}
    moved = {index_of.get(key, key): value for key, value in state["state"].items()}
    return state | {"state": moved, "param_groups": groups}


def regroup_schedule(state: Any, match: Match, saved_group_count: int) -> Any:
    """A scheduler's saved `state`, with what it keeps for each group in the groups' present order."""
    if match.same_groups or not isinstance(state, Mapping):
        return state
    state = dict(state)
    for key, value in state.items():
        if key == "_schedulers":
            state[key] = [regroup_schedule(each, match, saved_group_count) for each in value]
        elif (
            isinstance(value, list | tuple) and len(value) == saved_group_count and key not in _NOT_FOR_GROUPS
        ):
            if key not in _FOR_EACH_GROUP and not all(_equal(each, value[0]) for each in value):
                raise ValueError(f"its optimizer's groups have changed, and its '{key}' may go by group")
            state[key] = [_for_group(value, sources or [0], f"'{key}'") for sources in match.groups]
    return state


def _for_group(values: Sequence[Any], sources: list[int], what: str) -> Any:
    if not all(_equal(values[source], values[sources[0]]) for source in sources):
        raise ValueError(f"one group has parameters of the saved groups {sources}, whose {what} differed")
    return copy.deepcopy(values[sources[0]])


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_equal(first[key], second[key]) for key in first)
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.equal(second)
    return bool(first == second)


def _is_distributed(optimizer: object, kind: str) -> bool:
    # Importing these compiles TorchScript, which a rank that has none of them need not wait for.
    module = sys.modules.get("torch.distributed.optim")
    return module is not None and isinstance(optimizer, getattr(module, kind))
