"""Fetch and check the bytes of one complete checkpoint, and only those that this process needs."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, NamedTuple, cast

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.tensor import DTensor

from ...storage.checkpoints import layout
from ...storage.store import BlobStore, local_file
from . import buffers
from .packing import Outlines, outline_key

# Together they bound the memory that a load needs beyond its result.
_SLAB_BYTES = 8 << 20
_THREADS = 8
# Below this, a call of torch takes longer than the copy.
_SMALL_BYTES = 64 << 10


class Span(NamedTuple):
    """`length` bytes of a stored chunk of `total` bytes, from `begin`."""

    key: str
    chunk: layout.Chunk
    total: int
    begin: int
    length: int


class Slab(NamedTuple):
    """Consecutive rows of a stored chunk, of which the part `crop` belongs in `target`."""

    span: Span
    shape: list[int]
    dtype: torch.dtype
    crop: tuple[slice, ...]
    target: torch.Tensor


class _Stretch(NamedTuple):
    """The whole checked blocks around the span of this `number`, and where they lie."""

    file: str
    start: int
    end: int
    number: int


class Reader:
    """A checkpoint as `rank` saved it or, if the world size has changed, as rank 0 did."""

    def __init__(
        self, store: BlobStore, folder: str, manifest: layout.Manifest, rank: int, world_size: int
    ) -> None:
        self._store, self.folder, self.manifest = store, folder, manifest
        self.rank, self.world_size = rank, world_size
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
        return Outlines(self.pickles(names))

    def pickles(self, names: Iterable[str]) -> list[bytes]:
        spans = [span for key in map(outline_key, names) for span in _whole(key, self.find(key))]
        return list(map(bytes, self.fetch(spans)))

    def load(self, slabs: Sequence[Slab]) -> None:
        self._read([slab.span for slab in slabs], lambda index, data: copy(slabs[index], data))

    def check(self, spans: Sequence[Span]) -> None:
        """Raise unless all these bytes are sound."""
        self._read(spans, lambda *_: None)

    def fetch(self, spans: Sequence[Span]) -> list[memoryview]:
        found, maps = [memoryview(b"")] * len(spans), {}
        for file in {layout.file_of(span.chunk, self.folder) for span in spans}:
            if path := local_file(self._store, file):
                with suppress(OSError, ValueError):  # It is then read, which says what is wrong with it.
                    maps[file] = buffers.mapped(path)
        self._read(spans, found.__setitem__, maps)
        return found

    def spans_of(self, name: str, ranks: Iterable[int]) -> list[Span]:
        """All the bytes of a small value, as these ranks had it."""
        keys = [key for key in self._tables["0"] if layout.name_of(key) == name]
        return [span for rank in ranks for key in keys for span in _whole(key, self.find(key, rank))]

    def _read(
        self,
        spans: Sequence[Span],
        take: Callable[[int, memoryview], None],
        maps: Mapping[str, memoryview] = {},
    ) -> None:
        def read(request: list[_Stretch]) -> None:
            file, start, stop = request[0].file, request[0].start, request[-1].end
            data = maps[file][start:stop] if file in maps else self._get(file, start, stop - start)
            if len(data) != stop - start:
                raise layout.damaged(self._store, self.folder, f"{file} is too short")
            for _, first, end, index in request:
                take(index, self._checked(spans[index], file, first, data[first - start : end - start]))

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(read, _requests(map(self._stretch, itertools.count(), spans))))

    def _stretch(self, index: int, span: Span) -> _Stretch:
        chunk = span.chunk
        block = layout.CHECKED_BYTES if chunk.get("checksums") else 1
        first = span.begin - span.begin % block
        end = min(span.total, -(-(span.begin + span.length) // block) * block)
        return _Stretch(
            layout.file_of(chunk, self.folder), chunk["start"] + first, chunk["start"] + end, index
        )

    def _get(self, file: str, start: int, length: int) -> memoryview:
        target = buffers.Filling(data := buffers.allocate(length))
        try:
            self._store.get(file, cast(IO[bytes], target), start, length)
        except FileNotFoundError as error:
            raise layout.damaged(self._store, self.folder, f"{file} is missing") from error
        return data[: target.size]

    def _checked(self, span: Span, file: str, start: int, blocks: memoryview) -> memoryview:
        first, size = start - span.chunk["start"], layout.CHECKED_BYTES
        if checksums := span.chunk.get("checksums"):
            for at in range(0, len(blocks), size):
                if layout.checksum(blocks[at : at + size]) != checksums[(first + at) // size]:
                    reason = f"'{span.key}' in {file} does not match its checksum"
                    raise layout.damaged(self._store, self.folder, reason)
        return blocks[span.begin - first : span.begin - first + span.length]


def copy(slab: Slab, data: memoryview) -> None:
    is_small_and_whole = slab.dtype == slab.target.dtype and len(data) == slab.target.nbytes <= _SMALL_BYTES
    if is_small_and_whole and (own := buffers.in_host_memory(slab.target)) is not None:
        own[:] = data
        return
    # torch wants each element at a multiple of its size, and a data file has no padding.
    if torch.frombuffer(data, dtype=torch.uint8).data_ptr() % slab.dtype.itemsize:
        data = memoryview(bytearray(data))
    # The caller may be in inference mode, which threads do not inherit and whose tensors demand it.
    with torch.inference_mode(slab.target.is_inference()):
        slab.target.copy_(torch.frombuffer(data, dtype=slab.dtype).view(slab.shape)[slab.crop])


def _requests(stretches: Iterable[_Stretch]) -> list[list[_Stretch]]:
    """Neighbours are read together: a request to S3 takes longer than a small tensor's bytes."""
    requests: list[list[_Stretch]] = []
    for stretch in sorted(stretches):
        last = requests[-1] if requests else None
        follows = last and (last[-1].file, last[-1].end) == (stretch.file, stretch.start)
        if last and follows and stretch.end - last[0].start <= _SLAB_BYTES:
            last.append(stretch)
        else:
            requests.append([stretch])
    return requests


def slabs(stored: Mapping[str, layout.StoredTensor], tensors: Mapping[str, torch.Tensor]) -> Iterator[Slab]:
    """Let torch work out which stored chunks overlap the local shards, and cut those reads to size."""
    wanted = {}
    for key, tensor in tensors.items():
        chunks, dtype = stored[key]["chunks"], getattr(torch, stored[key]["dtype"])
        size = tensor.numel() * dtype.itemsize
        if len(chunks) == 1 and 0 < size <= _SLAB_BYTES and not isinstance(tensor, DTensor):
            yield Slab(Span(key, chunks[0], size, 0, size), chunks[0]["sizes"], dtype, (), tensor)
        elif size:
            wanted[key] = tensor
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


def _metadata(entry: layout.StoredTensor) -> TensorStorageMetadata:
    chunks = [ChunkStorageMetadata(torch.Size(c["offsets"]), torch.Size(c["sizes"])) for c in entry["chunks"]]
    return TensorStorageMetadata(
        TensorProperties(getattr(torch, entry["dtype"])), torch.Size(entry["shape"]), chunks
    )
