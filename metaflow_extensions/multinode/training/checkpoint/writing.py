"""Cut a rank's tensors into pieces, take their checksums, and stream those that it writes to the store."""

import bisect
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.tensor import DTensor

from ...gang.errors import GangError
from ...storage.store import BlobStore
from . import layout
from .packing import ranks_of_copy
from .sharing import Claim

_THREADS = 4


@dataclass
class Piece:
    """A box of the tensor `key`, in the copy of it whose lowest rank is `copy`."""

    key: str
    copy: int
    shape: Sequence[int]
    offsets: Sequence[int]
    data: torch.Tensor
    checksums: list[str] = field(default_factory=list)

    def snapshot(self) -> None:
        """Move to a copy in host memory, which training can no longer change."""
        self.data = self.data.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def has_nan(self) -> bool:
        data = self.data
        if data.dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            # NaN wins a maximum, which needs no mask as large as the tensor.
            return bool(data.numel() and data.amax().isnan())
        return (data.is_complex() or "float8" in str(data.dtype)) and bool(data.isnan().any())

    def claim(self) -> Claim:
        """Read the data once, for its checksums and for a digest to compare with other ranks'."""
        nbytes, file = self.data.nbytes, TensorFile([self.data])
        block = memoryview(bytearray(min(layout.CHECKED_BYTES, nbytes + 8 - nbytes % 8)))
        words = torch.frombuffer(block, dtype=torch.int64)
        # Among many ranks' different pieces two could have one checksum, but not the same sum as well.
        total = 0
        while length := file.readinto(block):
            self.checksums.append(layout.checksum(block[:length]))
            total += int(words.sum())
        digest = f"{layout.checksum(''.join(self.checksums).encode())}{total:x}"
        dtype = str(self.data.dtype).removeprefix("torch.")
        box = list(self.shape), list(self.offsets), list(self.data.shape)
        return Claim(self.key, self.copy, dtype, *box, nbytes, digest)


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


def claims(pieces: Sequence[Piece]) -> list[Claim]:
    """Large pieces are read in threads. Over small ones those would only fight for the interpreter."""
    with ThreadPoolExecutor(_THREADS) as pool:
        large = [pool.submit(p.claim) if p.data.nbytes > layout.CHECKED_BYTES else None for p in pieces]
        return [job.result() if job else piece.claim() for piece, job in zip(pieces, large, strict=True)]


def write(store: BlobStore, folder: str, rank: int, pieces: Sequence[Piece]) -> list[tuple[int, list[str]]]:
    """Store `pieces` as the rank's data file, and return the start and the checksums of each."""
    if pieces:
        store.put(layout.data_key(folder, rank), io.BufferedReader(TensorFile([p.data for p in pieces])))
    starts = itertools.accumulate((piece.data.nbytes for piece in pieces), initial=0)
    return [(start, piece.checksums) for start, piece in zip(starts, pieces, strict=False)]


class TensorFile(io.RawIOBase):
    """The bytes of tensors, end to end, as a seekable file. Only what is being read leaves the GPU."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._starts = [0, *itertools.accumulate(tensor.nbytes for tensor in tensors)]
        self._position = 0
        self._current = (-1, torch.empty(0))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._starts[-1])[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._starts[-1] or not len(buffer):
            return 0
        index = bisect.bisect_right(self._starts, self._position) - 1
        begin = self._position - self._starts[index]
        block = self._bytes_of(index)[begin : begin + len(buffer)]
        torch.frombuffer(buffer, dtype=torch.uint8, count=len(block)).copy_(block)
        self._position += len(block)
        return len(block)

    def _bytes_of(self, index: int) -> torch.Tensor:
        # Remembered, because for a tensor that is not contiguous this is a copy.
        if self._current[0] != index:
            tensor = self._tensors[index].resolve_conj().resolve_neg().contiguous()
            self._current = (index, tensor.as_strided([tensor.numel()], [1]).view(torch.uint8))
        return self._current[1]
