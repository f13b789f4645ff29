"""Cut a rank's tensors into pieces, take their checksums, and stream those that it writes to the store."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, TypeVar, cast

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.tensor import DTensor

from ...gang.errors import GangError
from ...storage.checkpoints import layout
from ...storage.store import BlobStore
from .buffers import TensorFile, in_host_memory
from .packing import ranks_of_copy
from .sharing import Claim

T = TypeVar("T")
_THREADS = 4


@dataclass
class Piece:
    """A box of the tensor `key`, in the copy of it whose lowest rank is `copy`."""

    key: str
    copy: int
    shape: Sequence[int]
    offsets: Sequence[int]
    data: torch.Tensor

    def has_nan(self) -> bool:
        data = self.data
        if data.dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            # NaN wins a maximum, which needs no mask as large as the tensor.
            return bool(data.numel()) and math.isnan(data.amax().item())
        return (data.is_complex() or "float8" in str(data.dtype)) and bool(data.isnan().any())

    def claim(self) -> Claim:
        digest = hashlib.sha256()
        for block in self._blocks():
            digest.update(block)
        dtype = str(self.data.dtype).removeprefix("torch.")
        box = list(self.shape), list(self.offsets), list(self.data.shape)
        return Claim(self.key, self.copy, dtype, *box, self.data.nbytes, digest.hexdigest()[:32])

    def checksums(self) -> list[str]:
        return list(map(layout.checksum, self._blocks()))

    def _blocks(self) -> Iterator[memoryview | bytes]:
        starts = range(0, self.data.nbytes, layout.CHECKED_BYTES)
        if (own := in_host_memory(self.data)) is not None:
            return (own[start : start + layout.CHECKED_BYTES] for start in starts)
        file = TensorFile([self.data])
        return (file.read(layout.CHECKED_BYTES) for _ in starts)


def cut(rank: int, tensors: Mapping[str, torch.Tensor]) -> Iterator[Piece]:
    """All that this rank holds of `tensors`, as views."""
    for key, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            yield Piece(key, rank, tensor.shape, [0] * tensor.ndim, tensor.detach())
            continue
        if any(placement.is_partial() for placement in tensor.placements):
            raise GangError(
                f"Each rank has only a term of '{key}', a partial DTensor. Save its full_tensor()."
            )
        for item in create_default_local_save_plan({key: tensor}, is_coordinator=False).items:
            if item.tensor_data:
                local = tensor.detach().to_local()  # type: ignore[attr-defined]
                yield Piece(
                    key, min(ranks_of_copy(tensor)), tensor.shape, item.tensor_data.chunk.offsets, local
                )


def read_all(pieces: Sequence[Piece], read: Callable[[Piece], T]) -> list[T]:
    """Large pieces are read in threads. Over small ones those would only fight for the interpreter."""
    with ThreadPoolExecutor(_THREADS) as pool:
        large = [pool.submit(read, p) if p.data.nbytes > layout.CHECKED_BYTES else None for p in pieces]
        return [job.result() if job else read(piece) for piece, job in zip(pieces, large, strict=True)]


def write(store: BlobStore, folder: str, rank: int, pieces: Sequence[Piece]) -> list[tuple[int, list[str]]]:
    """Store `pieces` as the rank's data file, and return the start and the checksums of each."""
    checksums = read_all(pieces, Piece.checksums)
    if pieces:
        store.put(layout.data_key(folder, rank), cast(IO[bytes], TensorFile([p.data for p in pieces])))
    starts = itertools.accumulate((piece.data.nbytes for piece in pieces), initial=0)
    return list(zip(starts, checksums, strict=False))
