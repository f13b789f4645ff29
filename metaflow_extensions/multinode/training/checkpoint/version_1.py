"""Reads checkpoints of layout version 1. They have no checksums, and their saves compared no ranks."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ...storage.checkpoints import layout
from . import optimizers, packing, reading, restoring


class _Outlines(packing.Outlines):
    def __init__(self, pickles: list[bytes], tables: dict[str, int]) -> None:
        self.tables = tables
        super().__init__(pickles)

    def _reference(self, key: str, fields: Any) -> packing.Reference:
        if fields["mesh"] is not None:
            self.tables[key] = fields["mesh"]
        return packing.Reference(fields["on_gpu"], fields["mesh"] is not None)

    def _load(self, pointer: Any, tensors: Mapping[str, torch.Tensor]) -> object:
        return tensors[pointer]


class _Reader(reading.Reader):
    """An outline names the table that lists each sharded tensor."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._listed_in: dict[str, int] = {}

    def outlines(self, names: Iterable[str]) -> packing.Outlines:
        outlines = _Outlines(self.pickles(names), self._listed_in)
        self.uneven_keys -= self._listed_in.keys()
        return outlines

    def find(self, key: str, rank: int | None = None) -> layout.StoredTensor:
        return super().find(key, self._listed_in.get(key, rank))


class Restoration(restoring.Restoration):
    Reader = _Reader

    def _plain_packs(self) -> list[list[str]]:
        return [[name] for name in self._manifest["plain"]]

    def _has_compared(self, name: str) -> bool:
        return False

    def _by_position(self, name: str, optimizer: Optimizer, state: Any) -> Any:
        saved, members = state.pop("param_shapes", None), optimizers.parameters(optimizer)
        is_known = saved is not None and not any(map(torch.nn.parameter.is_lazy, members))
        if is_known and list(map(tuple, saved)) != [tuple(each.shape) for each in members]:
            raise ValueError("its parameters differ in number, order or shape")
        return super()._by_position(name, optimizer, state)
