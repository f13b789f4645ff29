"""Cut a rank's tensors into pieces, and take their checksums."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ...gang.errors import GangError
from ...storage.checkpoints import layout
from . import checksums
from .packing import ranks_of_copy

_THREADS = 4
_FLOATS = {torch.float32, torch.bfloat16, torch.float16, torch.float64}


@dataclass(slots=True)
class Piece:
    """A box of the tensor `key`. `copy` is the lowest of the ranks whose boxes make up the tensor once."""

    key: str
    data: torch.Tensor
    shape: Sequence[int]
    offsets: Sequence[int]
    copy: int = -1  # for a tensor that is not sharded
    sharding: object = None
    checksums: str | None = None
    is_weight: bool = False  # in which to look for NaN
    has_nan: bool = False

    def hash(self) -> None:
        if self.checksums is None:
            self.checksums = checksums.of_tensor(self.data)

    def examine(self) -> None:
        self.hash()
        data = self.data
        if self.is_weight and data.dtype in _FLOATS:
            # NaN wins a maximum, which needs no mask as large as the tensor.
            self.has_nan = bool(data.numel()) and math.isnan(data.max().item())
        elif self.is_weight and (data.is_complex() or "float8" in str(data.dtype)):
            self.has_nan = bool(data.isnan().any())


class Boxes:
    """Where this rank's shards lie. Working that out takes long, and most tensors share the answer."""

    def __init__(self) -> None:
        self._offsets: dict[object, Sequence[int] | None] = {}

    def offsets(self, tensor: torch.Tensor) -> Sequence[int] | None:
        """None on a rank outside the tensor's mesh."""
        if not isinstance(tensor, DTensor):
            return (0,) * tensor.ndim
        if (kind := (tensor.device_mesh, tensor.placements, tensor.shape)) not in self._offsets:
            # Late, since its import would add a tenth of a second to each restart of a DDP gang.
            from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

            items = create_default_local_save_plan({"": tensor}, is_coordinator=False).items
            self._offsets[kind] = next((i.tensor_data.chunk.offsets for i in items if i.tensor_data), None)
        return self._offsets[kind]


def local(tensor: Any) -> torch.Tensor:
    plain: torch.Tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return plain.detach() if plain.requires_grad or type(plain) is not torch.Tensor else plain


def cut(tensors: Mapping[str, torch.Tensor]) -> Iterator[Piece]:
    """All that this rank holds of `tensors`, as views."""
    boxes, copies = Boxes(), dict[object, int]()
    for key, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            yield Piece(key, local(tensor), tensor.shape, (0,) * tensor.ndim)
        elif any(placement.is_partial() for placement in tensor.placements):
            raise GangError(
                f"Each rank has only a term of '{key}', a partial DTensor. Save its full_tensor()."
            )
        elif (offsets := boxes.offsets(tensor)) is not None:
            if (sharding := (tensor.device_mesh, tensor.placements)) not in copies:
                copies[sharding] = min(ranks_of_copy(tensor))
            yield Piece(key, local(tensor), tensor.shape, offsets, copies[sharding], sharding)


def for_all(pieces: Sequence[Piece], work: Callable[[Piece], None]) -> None:
    """Large pieces go to threads. Over small ones those would only fight for the interpreter."""
    with ThreadPoolExecutor(min(_THREADS, torch.get_num_threads())) as pool:
        is_large = (piece.data.is_cpu and piece.data.nbytes > layout.CHECKED_BYTES for piece in pieces)
        large = [pool.submit(work, piece) if next(is_large) else None for piece in pieces]
        for piece, job in zip(pieces, large, strict=True):
            job.result() if job else work(piece)
