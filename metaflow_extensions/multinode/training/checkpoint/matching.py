"""Which saved parameter of an optimizer is which of its present ones. A state_dict() has only positions."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ...storage.checkpoints import layout
from .models import plain_name

_SAMPLED_ELEMENTS = 32
_DIFFER = "differ in number, order or shape"


class Description(TypedDict):
    """What tells one parameter of an optimizer from the others."""

    group: int
    shape: list[int] | None  # None in a lazy layer
    names: list[str]  # in the models; several if it is tied
    label: str | None  # from the group's param_names
    sample: str | None  # of its value


@dataclass(frozen=True)
class Match:
    """The saved position of each parameter, and for each group the saved groups that it draws on."""

    positions: list[int]
    groups: list[list[int]]

    @cached_property
    def same_groups(self) -> bool:
        return all(sources in ([], [index]) for index, sources in enumerate(self.groups))

    @cached_property
    def same_order(self) -> bool:
        return self.same_groups and self.positions == sorted(self.positions)


class Namer:
    """Names parameters after the models of a call or, failing that, of the calls before it."""

    def __init__(self) -> None:
        self._earlier: WeakValueDictionary[str, nn.Module] = WeakValueDictionary()
        self._given: set[str] = set()

    def meet(self, values: Mapping[str, object]) -> None:
        """Begin a call. FSDP must have put its sharded parameters back, as it does in state_dict()."""
        models = {name: value for name, value in values.items() if isinstance(value, nn.Module)}
        self._earlier.update(models)
        self._given = set(models)
        vars(self).pop("_present", None)

    @cached_property
    def _present(self) -> dict[int, list[str]]:
        """Once a call, and only in one with an optimizer."""
        others = dict(self._earlier)
        models = {name: others.pop(name) for name in self._given}
        return _names(others) | _names(models)

    def describe(self, optimizer: Optimizer) -> list[Description]:
        described = []
        for index, group in enumerate(optimizer.param_groups):
            labels = group.get("param_names") or [None] * len(group["params"])
            for parameter, label in zip(group["params"], labels, strict=False):
                names = self._present.get(id(parameter), [])
                shape = None if nn.parameter.is_lazy(parameter) else list(parameter.shape)
                sample = None if shape is None else _sample(parameter)
                described.append(
                    Description(group=index, shape=shape, names=names, label=label, sample=sample)
                )
        return described


def match(saved: Sequence[Description], present: Sequence[Description], group_count: int) -> Match:
    """Pair the parameters. ValueError if they are not the same ones."""
    pairs = _pair_by_name(saved, present)
    clues: list[Callable[[Description], Hashable]] = [
        lambda each: each["label"],
        lambda each: each["sample"] and (str(each["shape"]), each["sample"]),
        lambda each: str(each["shape"]),
    ]
    for clue in clues:
        now, then = _unpaired(present, set(pairs), clue), _unpaired(saved, set(pairs.values()), clue)
        for found, indices in now.items():
            if found and len(indices) == len(then[found]) == 1:
                pairs[indices[0]] = then[found][0]
    _check_names(saved, present, pairs)
    if len(saved) != len(present):
        raise ValueError(f"it has {len(present)} parameters and had {len(saved)}, so they {_DIFFER}")
    left = (position for position in range(len(saved)) if position not in pairs.values())
    positions = [pairs[index] if index in pairs else next(left) for index in range(len(present))]
    for index, position in enumerate(positions):
        old, new = saved[position], present[index]
        if new["shape"] not in (None, old["shape"]) and old["shape"] is not None:
            raise ValueError(f"its parameters {_DIFFER}: {_title(new)} had the shape {old['shape']}")
        if old["names"] and new["names"] and set(old["names"]).isdisjoint(new["names"]):
            raise ValueError(f"it trains {_title(new)}, and the saved one trained {_title(old)} instead")
    if len(unknown := [each for index, each in enumerate(present) if index not in pairs]) > 1:
        raise ValueError(
            f"{len(unknown)} parameters of an optimizer, such as {_title(unknown[0])}, can be told apart "
            "only by their position. Pass a model that has them to checkpoint() and restore(), or build it "
            "from (name, parameter) pairs. read_checkpoint() gives a stored one's state by position"
        )
    sources: list[set[int]] = [set() for _ in range(group_count)]
    for new, position in zip(present, positions, strict=True):
        sources[new["group"]].add(saved[position]["group"])
    return Match(positions, [sorted(each) for each in sources])


def _pair_by_name(saved: Sequence[Description], present: Sequence[Description]) -> dict[int, int]:
    positions = {name: position for position, each in enumerate(saved) for name in each["names"]}
    pairs = {}
    for index, each in enumerate(present):
        # Asked first for the sake of a parameter that is listed twice.
        if each["names"] and index < len(saved) and each["names"] == saved[index]["names"]:
            pairs[index] = index
        elif found := {positions[name] for name in each["names"] if name in positions}:
            pairs[index] = min(found)
    return pairs


def _check_names(saved: Sequence[Description], present: Sequence[Description], pairs: dict[int, int]) -> None:
    taken = set()
    for index, position in pairs.items():
        if position in taken:
            raise ValueError(f"{_title(present[index])} was tied to another parameter when saved")
        taken.add(position)
    old = {name for each in saved for name in each["names"]}
    new = {name for each in present for name in each["names"]}
    if old and new and len(saved) != len(present) and (odd := old ^ new):
        raise ValueError(f"only one of it and the saved optimizer trains '{min(odd)}', so they {_DIFFER}")


def _unpaired(
    described: Sequence[Description], paired: set[int], clue: Callable[[Description], Hashable]
) -> defaultdict[Hashable, list[int]]:
    found = defaultdict(list)
    for index, each in enumerate(described):
        if index not in paired:
            found[clue(each)].append(index)
    return found


def _names(models: Mapping[str, nn.Module]) -> dict[int, list[str]]:
    names = defaultdict(list)
    for name in sorted(models):
        for path, parameter in models[name].named_parameters(remove_duplicate=False):
            names[id(parameter)].append(f"{name}/{plain_name(models[name], path)}")
    return dict(names)


def _sample(parameter: torch.Tensor) -> str | None:
    """Recognises a parameter whose value was restored by other means."""
    if isinstance(parameter, DTensor) or parameter.layout != torch.strided or parameter.is_meta:
        return None
    elements = parameter.detach().flatten()[:: parameter.numel() // _SAMPLED_ELEMENTS + 1].tolist()
    return layout.checksum(repr(elements).encode())


def _title(parameter: Description) -> str:
    name = next(iter(parameter["names"]), parameter["label"])
    return f"'{name}'" if name else f"one of shape {parameter['shape']} in group {parameter['group']}"
