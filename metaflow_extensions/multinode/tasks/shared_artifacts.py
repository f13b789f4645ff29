"""A large artifact is fetched once a node, and its arrays lie in memory once for all the node's ranks.

The first rank to read it pickles it into a file, with the arrays' memory apart. Every rank maps that file
copy-on-write, so what one of them changes stays its own.
"""

import mmap
import os
import pickle
from pathlib import Path
from typing import Any

LARGE_BYTES = 32 << 20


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
