"""Fetch and check the bytes of one complete checkpoint, and only those that this process needs."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)

from ...storage.store import BlobStore
from . import layout
from .packing import Outlines, outline_key

T = TypeVar("T")

# Together they bound the memory that a load needs beyond its result.
_SLAB_BYTES = 8 << 20
_THREADS = 8


@dataclass(frozen=True)
class Span:
    """`length` bytes of a stored chunk of `total` bytes, from `begin`."""

    key: str
    chunk: layout.Chunk
    total: int
    begin: int
    length: int


@dataclass(frozen=True)
class Slab:
    """Consecutive rows of a stored chunk, of which the part `crop` belongs in `target`."""

    span: Span
    shape: list[int]
    dtype: torch.dtype
    crop: tuple[slice, ...]
    target: torch.Tensor


class Reader:
    """A checkpoint as `rank` saved it or, if the world size has changed, as rank 0 did."""

    def __init__(self, store: BlobStore, folder: str, rank: int, world_size: int) -> None:
        self._store = store
        self.folder = folder
        self.manifest = layout.read_manifest(store, folder)
        self.same_size = world_size == self.manifest["world_size"]
        self._rank = rank if self.same_size else 0
        self._tables = self.manifest["tables"]
        self.uneven_keys = {key for table, keys in self._tables.items() if table != "0" for key in keys}

    def table_of(self, key: str, rank: int) -> str:
        """The table that lists this tensor as `rank` had it."""
        entry = self._tables.get(str(rank), {}).get(key, 0)
        return str(entry if isinstance(entry, int) else rank)

    def find(self, key: str, rank: int | None = None) -> layout.StoredTensor:
        try:
            table = self._tables[self.table_of(key, self._rank if rank is None else rank)]
            return cast(layout.StoredTensor, table[key])
        except KeyError:
            raise layout.damaged(self._store, self.folder, f"its manifest lacks '{key}'") from None

    def has(self, name: str) -> bool:
        return outline_key(name) in self._tables["0"]

    def outlines(self, names: Iterable[str]) -> Outlines:
        spans = (span for key in map(outline_key, names) for span in _whole(key, self.find(key)))
        return Outlines([bytes(self._fetch(span)) for span in spans])

    def load(self, slabs: Sequence[Slab]) -> None:
        _in_threads(self._copy, slabs)

    def check(self, spans: Sequence[Span]) -> None:
        """Raise unless all these bytes are sound."""
        _in_threads(lambda span: len(self._fetch(span)), spans)

    def spans_of(self, name: str, ranks: Iterable[int]) -> list[Span]:
        """All the bytes of a small value, as these ranks had it."""
        keys = [key for key in self._tables["0"] if layout.name_of(key) == name]
        return [span for rank in ranks for key in keys for span in _whole(key, self.find(key, rank))]

    def _copy(self, slab: Slab) -> None:
        data = self._fetch(slab.span)
        # The caller may be in inference mode, which threads do not inherit and whose tensors demand it.
        with torch.inference_mode(slab.target.is_inference()):
            slab.target.copy_(torch.frombuffer(data, dtype=slab.dtype).view(slab.shape)[slab.crop])

    def _fetch(self, span: Span) -> memoryview:
        file, checksums = layout.data_key(self.folder, span.chunk["rank"]), span.chunk.get("checksums")
        block = layout.CHECKED_BYTES if checksums else 1
        first = span.begin - span.begin % block
        length = min(span.total, -(-(span.begin + span.length) // block) * block) - first
        buffer = io.BytesIO()
        try:
            self._store.get(file, buffer, span.chunk["start"] + first, length)
        except FileNotFoundError as error:
            raise layout.damaged(self._store, self.folder, f"{file} is missing") from error
        if buffer.tell() != length:
            raise layout.damaged(self._store, self.folder, f"{file} is too short")
        data = buffer.getbuffer()
        if checksums:
            for at in range(0, length, block):
                if layout.checksum(data[at : at + block]) != checksums[(first + at) // block]:
                    reason = f"'{span.key}' in {file} does not match its checksum"
                    raise layout.damaged(self._store, self.folder, reason)
        return data[span.begin - first :][: span.length]


def slabs(stored: Mapping[str, layout.StoredTensor], tensors: Mapping[str, torch.Tensor]) -> Iterator[Slab]:
    """Let torch work out which stored chunks overlap the local shards, and cut those reads to size."""
    wanted = {key: tensor for key, tensor in tensors.items() if tensor.numel()}
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(wanted, Metadata({key: _metadata(stored[key]) for key in wanted}))
    for item in planner.create_local_plan().items:
        key = item.storage_index.fqn
        chunk = stored[key]["chunks"][item.storage_index.index or 0]
        dtype = getattr(torch, stored[key]["dtype"])
        target = torch.atleast_1d(planner.resolve_tensor(item).detach())
        if not target.numel():
            continue
        first_row, *offsets = item.storage_offsets or [0]
        crop = [slice(offset, offset + n) for offset, n in zip(offsets, target.shape[1:], strict=True)]
        row_shape = chunk["sizes"][1:]
        row_bytes, total = math.prod(row_shape) * dtype.itemsize, math.prod(chunk["sizes"]) * dtype.itemsize
        step = max(1, _SLAB_BYTES // row_bytes)
        for row in range(0, len(target), step):
            rows = target[row : row + step]
            span = Span(key, chunk, total, (first_row + row) * row_bytes, len(rows) * row_bytes)
            yield Slab(span, [len(rows), *row_shape], dtype, (slice(None), *crop), rows)


def _whole(key: str, entry: layout.StoredTensor) -> Iterator[Span]:
    for chunk in entry["chunks"]:
        total = math.prod(chunk["sizes"]) * getattr(torch, entry["dtype"]).itemsize
        yield Span(key, chunk, total, 0, total)


def _in_threads(work: Callable[[T], object], items: Sequence[T]) -> None:
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work, items))


def _metadata(entry: layout.StoredTensor) -> TensorStorageMetadata:
    chunks = [ChunkStorageMetadata(torch.Size(c["offsets"]), torch.Size(c["sizes"])) for c in entry["chunks"]]
    return TensorStorageMetadata(
        TensorProperties(getattr(torch, entry["dtype"])), torch.Size(entry["shape"]), chunks
    )
