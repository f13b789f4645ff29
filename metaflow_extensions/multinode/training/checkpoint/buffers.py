"""Tensors as bytes in host memory, with as few copies as can be."""

import bisect
import ctypes
import io
import itertools
import mmap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch

_HUGE_PAGE_BYTES = 2 << 20
_MADV_FREE = getattr(mmap, "MADV_FREE", 8)  # conda's Python is built with headers from before Linux had it


def allocate(size: int) -> memoryview:
    """Touching new memory in small pages takes four times as long as copying into it."""
    if size < _HUGE_PAGE_BYTES:
        return memoryview(bytearray(size))
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has them, and not every build.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


def mapped(path: Path) -> memoryview:
    """A file's pages in the kernel's cache, which a machine's ranks share. Writable, or torch would warn."""
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def touch(memory: memoryview) -> None:
    """Have mapped pages read now, without holding the interpreter's lock."""
    as_tensor(memory)[:: 1 << 16].sum()


class Staging:
    """Host memory for a background save's copies. The next save takes it again, which spares page faults."""

    def __init__(self) -> None:
        self._taken: list[memoryview] = []
        self._idle: dict[int, list[memoryview]] = {}

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.nbytes < _HUGE_PAGE_BYTES:
            return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        idle = self._idle.get(tensor.nbytes)
        self._taken.append(memory := idle.pop() if idle else allocate(tensor.nbytes))
        return as_tensor(memory, tensor.dtype).view(tensor.shape).copy_(tensor)

    def release(self) -> None:
        """The copies are not needed any more. The kernel may take their pages whenever it runs short."""
        taken, self._taken, self._idle = self._taken, [], {}
        with suppress(OSError):  # Where it cannot, they are freed now.
            for memory in taken:
                cast(mmap.mmap, memory.obj).madvise(_MADV_FREE)
                self._idle.setdefault(len(memory), []).append(memory)


def in_host_memory(tensor: torch.Tensor) -> memoryview | None:
    """The tensor's own bytes, if they lie there in row-major order. The caller must keep the tensor."""
    is_plain = type(tensor) is torch.Tensor and not (tensor.is_conj() or tensor.is_neg())
    if is_plain and tensor.is_cpu and tensor.is_contiguous() and (address := tensor.data_ptr()):
        return memoryview((ctypes.c_char * tensor.nbytes).from_address(address)).cast("B")
    return None


def as_tensor(memory: memoryview, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype) if memory else torch.empty(0, dtype=dtype, device="cpu")


def copy_into(memory: memoryview, tensor: torch.Tensor) -> None:
    """torch is faster only with its threads."""
    is_single = tensor.nbytes < _HUGE_PAGE_BYTES or torch.get_num_threads() == 1
    if is_single and (own := in_host_memory(tensor)) is not None:
        memory[:] = own
    else:
        as_tensor(memory, tensor.dtype).view(tensor.shape).copy_(tensor)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """In row-major order, on the tensor's device. A copy only if they do not lie so."""
    if type(tensor) is not torch.Tensor:  # a wrapper, which has no memory of its own
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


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

    def read(self, size: int = -1) -> Any:
        end = self._starts[-1] if size < 0 else min(self._position + size, self._starts[-1])
        blocks = []
        while self._position < end:
            index = bisect.bisect_right(self._starts, self._position) - 1
            begin, stop = self._position - self._starts[index], end - self._starts[index]
            if (own := in_host_memory(self._tensors[index])) is not None:
                blocks.append(own[begin:stop])
            else:
                part = self._bytes_of(index)[begin:stop]
                blocks.append(memoryview(bytearray(len(part))))
                torch.frombuffer(blocks[-1], dtype=torch.uint8).copy_(part)
            self._position += len(blocks[-1])
        return blocks[0] if len(blocks) == 1 else b"".join(blocks)

    def _bytes_of(self, index: int) -> torch.Tensor:
        # Remembered, because for a tensor that is not contiguous this is a copy.
        if self._current[0] != index:
            self._current = (index, as_bytes(self._tensors[index]))
        return self._current[1]
