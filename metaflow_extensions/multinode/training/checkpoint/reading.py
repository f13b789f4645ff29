"""Fetch and check the bytes of one complete checkpoint, and only those that this process needs."""

import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import IO, NamedTuple, cast

import torch

from ...storage.checkpoints import layout
from ...storage.checkpoints.layout import CHECKED_BYTES, Chunk
from ...storage.store import THREADS, BlobStore, local_file
from . import buffers, checksums, pieces
from .packing import Outlines, outline_key

_SLAB_BYTES = 8 << 20  # For each thread, this bounds the memory that a load needs beyond its result.
_GAP_BYTES = 1 << 20  # Passing over so much is quicker than a new request to S3.
_SMALL_BYTES = 64 << 10  # Below this, a call of torch takes longer than the copy.

Box = tuple[tuple[int, ...], tuple[int, ...]]  # offsets and sizes


class Span(NamedTuple):
    """`length` bytes of a stored chunk of `total` bytes, from `begin`."""

    key: str
    chunk: Chunk
    total: int
    begin: int
    length: int


class Slab(NamedTuple):
    """Consecutive rows of a stored chunk, of which the part `crop` belongs in `target`."""

    span: Span
    shape: Sequence[int]
    dtype: torch.dtype
    crop: tuple[slice, ...]
    target: torch.Tensor


class _Batch(NamedTuple):
    """Bytes of a file that are held at once, and in them the whole checked blocks around each span."""

    file: str
    start: int
    end: int
    spans: list[tuple[int, int, int]]  # a start, an end and the span's number


class Reader:
    """A checkpoint as `rank` saved it or, if the world size has changed, as rank 0 did."""

    DIGITS, checksums = checksums.DIGITS, staticmethod(checksums.of_memory)

    def __init__(
        self, store: BlobStore, folder: str, manifest: layout.Manifest, rank: int, world_size: int
    ) -> None:
        self._store, self.folder, self.manifest = store, folder, manifest
        self.rank, self.world_size = rank, world_size
        self.same_size = world_size == self.manifest["world_size"]
        self.home, self.uneven_keys = rank if self.same_size else 0, set(manifest["uneven"])
        self._indexes: dict[int, dict[str, Chunk]] = {}
        self._copies: dict[str, list[list[int]]] = {}
        self._overlapping: dict[tuple[str, Box | None], list[int]] = {}

    def damaged(self, reason: str) -> layout.Damaged:
        return layout.damaged(self._store, self.folder, reason)

    def keys(self, rank: int) -> Iterable[str]:
        return self._index(rank)

    def find(self, key: str, rank: int | None = None) -> Chunk:
        """What `rank` had of the tensor, or failing that another rank."""
        own = self._index(self.home if rank is None else rank).get(key)
        if found := own or self._index(self.manifest["elsewhere"].get(key, 0)).get(key):
            return found
        raise self.damaged(f"no index has '{key}'")

    def chunks(self, key: str, box: Box | None = None, rank: int | None = None) -> list[Chunk]:
        """Those of one copy of the tensor, or at least all that reach into `box`."""
        own = self.find(key, rank)
        if not own.grid or box == (tuple(own.offsets), tuple(own.sizes)):
            return [own]
        if (own.grid, box) not in self._overlapping:
            first, count = 2 + int(own.grid.partition(":")[2]), len(own.shape)
            self._overlapping[own.grid, box] = ranks = [
                row[0]
                for row in self._copy_of(own)
                if _overlap(row[first : first + count], row[first + count : first + 2 * count], box)
            ]
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(self._index, ranks))
        return [self._index(each)[key] for each in self._overlapping[own.grid, box]]

    def had_one_copy(self, key: str, ranks: Sequence[int]) -> bool:
        """Whether these ranks, this one among them, saved parts of the same copy of the tensor."""
        own = self.find(key)
        return set(ranks) <= ({row[0] for row in self._copy_of(own)} if own.grid else {self.home})

    def has(self, name: str) -> bool:
        return outline_key(name) in self.keys(self.home)

    def outlines(self, names: Iterable[str]) -> Outlines:
        return Outlines(self.pickles(names))

    def pickles(self, names: Iterable[str]) -> list[bytes]:
        spans = [_whole(key, chunk) for key in map(outline_key, names) for chunk in self.chunks(key)]
        return list(map(bytes, self.fetch(spans)))

    def check_ends(self) -> None:
        """The generators' states end the data files, so checking them shows a file that was cut short."""
        keys = ((key, rank) for rank in self._ranks_read() for key in self.keys(rank))
        ends = [(key, rank) for key, rank in keys if key.startswith(layout.RANDOMNESS)]
        self.check([_whole(key, chunk) for key, rank in ends for chunk in self.chunks(key, rank=rank)])

    def slabs(self, tensors: Mapping[str, torch.Tensor]) -> list[Slab]:
        """The reads that fill these tensors, or this rank's shards of them."""
        found, boxes = list[Slab](), pieces.Boxes()
        for key, tensor in tensors.items():
            if (offsets := boxes.offsets(tensor)) is None or not (target := pieces.local(tensor)).numel():
                continue
            box, before = (tuple(offsets), tuple(target.shape)), len(found)
            for chunk in self.chunks(key, box):
                found += _slabs(key, chunk, box, target)
            if sum(slab.target.numel() for slab in found[before:]) != target.numel():
                raise self.damaged(f"its parts of '{key}' do not make up one tensor")
        return found

    def load(self, slabs: Sequence[Slab]) -> None:
        self._read([slab.span for slab in slabs], lambda index, data: copy(slabs[index], data))

    def check(self, spans: Sequence[Span]) -> None:
        """Raise unless all these bytes are sound."""
        self._read(spans, lambda *_: None)

    def fetch(self, spans: Sequence[Span]) -> list[memoryview]:
        found = [memoryview(b"")] * len(spans)
        self._read(spans, found.__setitem__, is_kept=True)
        return found

    def _ranks_read(self) -> Iterable[int]:
        return list(self._indexes)

    def _index(self, rank: int) -> dict[str, Chunk]:
        if rank not in self._indexes:
            self._indexes[rank] = layout.read_index(self._store, self.folder, self.manifest, rank)
        return self._indexes[rank]

    def _copy_of(self, chunk: Chunk) -> list[list[int]]:
        """The grid's rows for the copy that this rank had a part of, or else for the first."""
        if (grid := chunk.grid.partition(":")[0]) not in self._copies:
            rows = layout.from_runs(self.manifest["grids"][grid])
            copy = next((row for row in rows if row[0] == self.home), rows[0])[1]
            self._copies[grid] = [row for row in rows if row[1] == copy]
        return self._copies[grid]

    def _mapped(self, file: str) -> memoryview | None:
        if path := local_file(self._store, file):
            with suppress(OSError, ValueError):  # It is then read, which says what is wrong with it.
                return buffers.mapped(path)
        return None

    def _read(
        self, spans: Sequence[Span], take: Callable[[int, memoryview], None], is_kept: bool = False
    ) -> None:
        # All threads may wait for data. More than the rank has cores would check it half as fast.
        cores = threading.Semaphore(torch.get_num_threads())

        def pass_on(batch: _Batch, data: memoryview) -> None:
            if len(data) != batch.end - batch.start:
                raise self.damaged(f"{batch.file} is too short")
            with cores:
                for first, end, index in batch.spans:
                    blocks = data[first - batch.start : end - batch.start]
                    take(index, self._checked(spans[index], batch.file, first, blocks))

        def read(request: list[_Batch]) -> None:
            file, start = request[0].file, request[0].start
            if (mapped := self._mapped(file)) is not None:
                for batch in request:
                    buffers.touch(pages := mapped[batch.start : batch.end])
                    pass_on(batch, pages)
                return
            next(filling := _fill(request, pass_on, is_kept))
            try:
                target = cast(IO[bytes], SimpleNamespace(write=filling.send))
                self._store.get(file, target, start, request[-1].end - start)
            except FileNotFoundError as error:
                raise self.damaged(f"{file} is missing") from error
            if not next(filling):
                raise self.damaged(f"{file} is too short")

        requests = _requests(_batches(spans, self.folder))
        with ThreadPoolExecutor(THREADS) as pool:
            list((pool.map if len(requests) > 1 else map)(read, requests))

    def _checked(self, span: Span, file: str, start: int, blocks: memoryview) -> memoryview:
        first = start - span.chunk.start
        stored, at = span.chunk.checksums, first // CHECKED_BYTES * self.DIGITS
        if stored and not stored.startswith(self.checksums(blocks), at):
            raise self.damaged(f"'{span.key}' in {file} does not match its checksum")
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


def length_of(chunk: Chunk) -> int:
    return math.prod(chunk.sizes) * _dtype(chunk.dtype).itemsize


@cache
def _dtype(name: str) -> torch.dtype:
    return cast(torch.dtype, getattr(torch, name))


def _whole(key: str, chunk: Chunk) -> Span:
    return Span(key, chunk, total := length_of(chunk), 0, total)


def _overlap(offsets: Sequence[int], sizes: Sequence[int], box: Box | None) -> list[range] | None:
    """For each dimension, and with a first one for a scalar. None if they have no element in common."""
    ranges = [
        range(max(offset, other), min(offset + size, other + other_size))
        for offset, size, other, other_size in zip(offsets, sizes, *(box or (offsets, sizes)), strict=True)
    ]
    return ranges or [range(1)] if all(ranges) else None


def _slabs(key: str, chunk: Chunk, box: Box, target: torch.Tensor) -> Iterator[Slab]:
    dtype, whole = _dtype(chunk.dtype), _whole(key, chunk)
    is_all = box == (tuple(chunk.offsets), tuple(chunk.sizes))
    if is_all and whole.total <= _SLAB_BYTES:
        yield Slab(whole, chunk.sizes, dtype, (), target)
        return
    if is_all and target.is_contiguous():  # Such slabs end where checked blocks do.
        target, first_row, row_shape, crop = target.view(-1), 0, list[int](), list[slice]()
    elif ranges := _overlap(chunk.offsets, chunk.sizes, box):
        here, (rows, *crop) = (
            [slice(each.start - at, each.stop - at) for each, at in zip(ranges, offsets or [0], strict=True)]
            for offsets in (box[0], chunk.offsets)
        )
        target, first_row, row_shape = torch.atleast_1d(target)[tuple(here)], rows.start, [*chunk.sizes[1:]]
    else:
        return
    row_bytes = math.prod(row_shape) * dtype.itemsize
    step = max(1, _SLAB_BYTES // row_bytes)
    for row in range(0, len(target), step):
        part = target[row : row + step]
        span = Span(key, chunk, whole.total, (first_row + row) * row_bytes, len(part) * row_bytes)
        yield Slab(span, [len(part), *row_shape], dtype, (slice(None), *crop), part)


def _batches(spans: Sequence[Span], folder: str) -> list[_Batch]:
    stretches = []
    for number, (_, chunk, total, begin, length) in enumerate(spans):
        block = CHECKED_BYTES if chunk.checksums else 1
        first, end = begin - begin % block, min(total, -(-(begin + length) // block) * block)
        stretches.append((chunk.file, chunk.start + first, chunk.start + end, number))
    found: list[list[tuple[int, int, int]]] = []
    files, reach = list[str](), 0
    for file, start, end, number in sorted(stretches):
        if not (files[-1:] == [file] and start <= reach and end - found[-1][0][0] <= _SLAB_BYTES):
            files.append(file)
            found.append([])
            reach = 0
        found[-1].append((start, end, number))
        reach = max(reach, end)
    return [
        _Batch(file if "/" in file else f"{folder}/{file}", own[0][0], max(each[1] for each in own), own)
        for file, own in zip(files, found, strict=True)
    ]


def _requests(batches: Sequence[_Batch]) -> list[list[_Batch]]:
    """Neighbours are read as one stream, as long as that leaves work for all threads."""
    longest = max(_SLAB_BYTES, sum(batch.end - batch.start for batch in batches) // THREADS)
    requests: list[list[_Batch]] = []
    for batch in batches:
        last = requests[-1] if requests else None
        gap = min(_GAP_BYTES, max(4096, batch.end - batch.start))
        follows = last and last[-1].file == batch.file and 0 <= batch.start - last[-1].end <= gap
        if last and follows and batch.start - last[0].start < longest:
            last.append(batch)
        else:
            requests.append([batch])
    return requests


def _fill(
    request: Sequence[_Batch], pass_on: Callable[[_Batch, memoryview], None], is_kept: bool
) -> Generator[bool, bytes | None, None]:
    """Is sent a request's bytes as they come, and says whether it has had them all."""
    position, unread, room = request[0].start, memoryview(b""), memoryview(b"")
    for batch in request:
        if is_kept or len(room) < batch.end - batch.start:
            room = buffers.allocate(batch.end - batch.start)
        while position < batch.end:
            unread = unread or memoryview((yield False) or b"")
            at = position - batch.start
            count = min(len(unread), -at if at < 0 else batch.end - position)
            if at >= 0:
                room[at : at + count] = unread[:count]
            position, unread = position + count, unread[count:]
        pass_on(batch, room[: batch.end - batch.start])
    while True:
        yield True
