"""Reads checkpoints of layout versions 1 and 2, whose manifest has tables of every rank's chunks.

Table "0" serves all ranks, and table "n" has what differs on rank n: a tensor, or the number of the table
that has it. Version 1 has no checksums, and its saves compared no ranks.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch.optim import Optimizer

from ...storage.checkpoints import layout
from . import optimizers, packing, reading, restoring


def size_of(manifest: Any) -> int:
    tensors = (each for table in manifest["tables"].values() for each in table.values())
    chunks = (chunk for tensor in tensors if not isinstance(tensor, int) for chunk in _chunks(tensor))
    return sum({(chunk.file, chunk.start): reading.length_of(chunk) for chunk in chunks}.values())


def _chunks(tensor: Any) -> list[layout.Chunk]:
    return [
        layout.Chunk(
            *(tensor["dtype"], tensor["shape"], each["offsets"], each["sizes"]),
            checksums="".join(each.get("checksums", ())),
            file=f"{each.get('folder', '')}/rank-{each['rank']:05d}.data".lstrip("/"),
            start=each["start"],
        )
        for each in tensor["chunks"]
    ]


class _Reader2(reading.Reader):
    DIGITS = 8

    @staticmethod
    def checksums(data: memoryview) -> str:
        size = layout.CHECKED_BYTES
        return "".join(layout.checksum(data[at : at + size]) for at in range(0, len(data), size))

    def keys(self, rank: int) -> Iterable[str]:
        return cast(Iterable[str], self._tables["0"])

    def find(self, key: str, rank: int | None = None) -> layout.Chunk:
        tensor = self._tensor(key, rank)
        return layout.Chunk(tensor["dtype"], tensor["shape"], (), ())

    def chunks(self, key: str, box: reading.Box | None = None, rank: int | None = None) -> list[layout.Chunk]:
        return _chunks(self._tensor(key, rank))

    def had_one_copy(self, key: str, ranks: Sequence[int]) -> bool:
        return len({self._table_of(key, rank) for rank in ranks}) <= 1

    def _ranks_read(self) -> Iterable[int]:
        return range(self.rank, self.manifest["world_size"], self.world_size)

    @property
    def _tables(self) -> Any:
        return cast(Any, self.manifest)["tables"]

    def _table_of(self, key: str, rank: int) -> str:
        entry = self._tables.get(str(rank), {}).get(key, 0)
        return str(entry if isinstance(entry, int) else rank)

    def _tensor(self, key: str, rank: int | None) -> Any:
        try:
            return self._tables[self._table_of(key, self.home if rank is None else rank)][key]
        except KeyError:
            raise self.damaged(f"its manifest lacks '{key}'") from None


class _Restoration2(restoring.Restoration):
    Reader = _Reader2


class _Outlines1(packing.Outlines):
    def __init__(self, pickles: list[bytes], tables: dict[str, int]) -> None:
        self.tables = tables
        super().__init__(pickles)

    def _reference(self, key: str, fields: Any) -> packing.Reference:
        if fields["mesh"] is not None:
            self.tables[key] = fields["mesh"]
        return packing.Reference(fields["on_gpu"], fields["mesh"] is not None)

    def _load(self, pointer: Any, tensors: Mapping[str, torch.Tensor]) -> object:
        return tensors[pointer]


class _Reader1(_Reader2):
    """An outline names the table that lists each sharded tensor."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._listed_in: dict[str, int] = {}

    def outlines(self, names: Iterable[str]) -> packing.Outlines:
        outlines = _Outlines1(self.pickles(names), self._listed_in)
        self.uneven_keys -= self._listed_in.keys()
        return outlines

    def _tensor(self, key: str, rank: int | None) -> Any:
        return super()._tensor(key, self._listed_in.get(key, rank))


class _Restoration1(restoring.Restoration):
    Reader = _Reader1

    def _plain_packs(self) -> list[list[str]]:
        return [[name] for name in self.manifest["plain"]]

    def _has_compared(self, name: str) -> bool:
        return False

    def _by_position(self, name: str, optimizer: Optimizer, state: Any) -> Any:
        saved, members = state.pop("param_shapes", None), optimizers.parameters(optimizer)
        is_known = saved is not None and not any(map(torch.nn.parameter.is_lazy, members))
        if is_known and list(map(tuple, saved)) != [tuple(each.shape) for each in members]:
            raise ValueError("its parameters differ in number, order or shape")
        return super()._by_position(name, optimizer, state)


RESTORATIONS: dict[int, type[restoring.Restoration]] = {1: _Restoration1, 2: _Restoration2}
