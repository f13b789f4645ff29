"""Artifacts in a rank: which of them it has changed, and how a node's ranks share a large one."""

import mmap
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from .. import internals
from ..storage.contents import hash_pickle

LARGE_BYTES = 32 << 20
IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range)


class ArtifactWatch:
    """Finds those that the rank assigned or changed in place, as opposed to those that it only read."""

    def __init__(self, flow: Any, on_next: Callable[[], None]) -> None:
        """`on_next` is called within the step's `self.next(...)`."""
        self._flow, self._on_next = flow, on_next
        self._assigned: set[str] = set()
        self._read: dict[str, str | None] = {}
        self._known = set(vars(flow))
        internals.watch_artifacts(flow, self._note_load, self._note_assignment)

    def _note_assignment(self, name: str) -> None:
        self._assigned.add(name)
        if name in internals.transition_to(""):
            self._on_next()

    def _note_load(self, name: str, value: Any) -> None:
        self._assigned.discard(name)
        self._read[name] = _fingerprint(value)

    def finish(self) -> list[str]:
        return [
            name
            for name, value in vars(self._flow).copy().items()
            if not internals.is_bookkeeping(self._flow, name)
            and not isinstance(value, FunctionType | MethodType)
            and self._has_changed(name, value)
        ]

    def _has_changed(self, name: str, value: Any) -> bool:
        if name in self._assigned:
            return True
        if name in self._read:
            return self._read[name] is None or self._read[name] != _fingerprint(value)
        return name not in self._known


def _fingerprint(value: Any) -> str | None:
    """None if it cannot be pickled."""
    with suppress(Exception):
        return str(id(value)) if isinstance(value, IMMUTABLE) else hash_pickle(value).hex()
    return None


def publish(value: Any, slot: Path) -> bool:
    """False if the disk is full, or the value cannot be shared. Each rank then fetches its own."""
    partial = slot.with_suffix(".partial")
    try:
        _write(value, partial)
    except Exception:
        partial.unlink(missing_ok=True)
        return False
    partial.replace(slot)
    return True


def read(slot: Path) -> Any:
    """Arrays lie in memory once for all ranks. They are copy-on-write, so what one changes stays its own."""
    with slot.open("rb") as file:
        pages = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        file.seek(int.from_bytes(pages[-8:], "little"))
        arrays = [pages[start:end] for start, end in pickle.load(file)]
        file.seek(0)
        return pickle.load(file, buffers=arrays)


class _WithoutSets(pickle.Pickler):
    """Each pickling may reorder a set, which would then differ from that of a node that did not share it."""

    def persistent_id(self, value: object) -> None:
        if isinstance(value, set | frozenset) and len(value) > 1:
            raise pickle.PicklingError


def _write(value: Any, path: Path) -> None:
    """The pickle, each array at the start of a page, the list of their places, and that list's place."""
    arrays: list[pickle.PickleBuffer] = []
    places = []

    def stays_in_pickle(array: pickle.PickleBuffer) -> bool:
        if not (is_small := array.raw().nbytes < mmap.PAGESIZE):
            arrays.append(array)
        return is_small

    with path.open("wb") as file:
        _WithoutSets(file, 5, buffer_callback=stays_in_pickle).dump(value)
        for array in arrays:
            start = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
            places.append((start, start + file.write(array.raw())))
        end = file.tell()
        file.write(pickle.dumps(places) + end.to_bytes(8, "little"))
