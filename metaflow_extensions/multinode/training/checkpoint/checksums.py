"""The one hash of a tensor's bytes: it finds damage, ranks that differ and weights that have not changed.

SHA-256 alone is eight times as slow as a copy, and needs the bytes on the host. So each row is first folded,
where it lies, into two sums of its 64-bit words times fixed random factors. A sum is weak only for a change
in the words' top bits, so the second is taken with the row turned by 32 bits. Two given rows that differ fold
alike for at most one choice of factors in 2**32, and as a rule for far fewer.
"""

import hashlib
from functools import cache

import torch

from ...storage.checkpoints.layout import CHECKED_BYTES
from .buffers import as_bytes, in_host_memory

DIGITS = 16
_ROW_BYTES, _FOLDED_BYTES = 16 << 10, 16
_LEAST_FOLDED = 128 << 10  # Below this, the calls of torch take longer than SHA-256.
# What stays in a CPU's cache, and a third of what a save borrows of a GPU's memory.
_AT_ONCE_ON_CPU, _AT_ONCE_ON_GPU = 512 << 10, 16 << 20


def of_tensor(tensor: torch.Tensor) -> str:
    """The checksums of its blocks, end to end."""
    if tensor.nbytes < _LEAST_FOLDED and (own := in_host_memory(tensor)) is not None:
        return of_memory(own)
    return _of_blocks(as_bytes(tensor))


def of_memory(data: memoryview) -> str:
    if len(data) < _LEAST_FOLDED:
        return hashlib.sha256(data).hexdigest()[:DIGITS] if data else ""
    return of_tensor(torch.frombuffer(data, dtype=torch.uint8))


def _of_blocks(data: torch.Tensor) -> str:
    size = len(data)
    last = size % CHECKED_BYTES
    raw = last if last < _LEAST_FOLDED else last % _ROW_BYTES
    folded, rest = _fold(data[: size - raw]) if size > raw else data[:0], data[size - raw :].cpu()
    sums, step = in_host_memory(folded) or b"", CHECKED_BYTES // _ROW_BYTES * _FOLDED_BYTES
    digests = [hashlib.sha256(sums[n * step : (n + 1) * step]) for n in range(-(-size // CHECKED_BYTES))]
    if raw:
        digests[-1].update(in_host_memory(rest) or b"")
    return "".join(digest.hexdigest()[:DIGITS] for digest in digests)


def _fold(data: torch.Tensor) -> torch.Tensor:
    count = (_AT_ONCE_ON_CPU if data.is_cpu else _AT_ONCE_ON_GPU) // _ROW_BYTES
    is_aligned = not (data.data_ptr() % 8 or data.storage_offset() % 8)
    parts, (first, second) = data.view(-1, _ROW_BYTES).split(count), _factors(data.device)
    # One buffer for all, since new memory for each part would cost page faults.
    sums, turned = list[torch.Tensor](), torch.empty_like(parts[0]).view(torch.int32)
    for part in parts:
        rows, room = (part if is_aligned else part.clone()).view(torch.int32), turned[: len(part)]
        sums.append(_weigh(rows, first))
        torch.cat([rows[:, -1:], rows[:, :-1]], 1, out=room)
        sums.append(_weigh(room, second))
    return torch.stack([torch.cat(sums[::2]), torch.cat(sums[1::2])], 1).cpu()


def _weigh(rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    words = rows.view(torch.int64)
    return words.mv(factors) if rows.is_cpu else (words * factors).sum(1)  # Only the CPU has an integer mv.


@cache
def _factors(device: torch.device) -> tuple[torch.Tensor, ...]:
    noise = bytearray(hashlib.shake_128(b"metaflow-multinode").digest(2 * _ROW_BYTES))
    return torch.frombuffer(noise, dtype=torch.int64).to(device).chunk(2)
