"""A digest of what a value holds, equal in two processes whose pickles of it would differ.

A pickle also records which strings are one object, the order of a set and where an array lay.
"""

import copyreg
import hashlib
import pickle
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

ATOMS = {type(None), bool, int, float, complex, str, bytes, bytearray}


def digest_of(value: object, essence: Callable[[Any], Any] = lambda value: value) -> str | None:
    """`essence` gives what counts of an object, or the object. None if the value cannot be taken apart."""
    try:
        return _Digests(essence).of(value).hex()
    except Exception:
        return None


class _Digests:
    def __init__(self, essence: Callable[[Any], Any]) -> None:
        self._essence = essence
        self._seen: dict[int, tuple[object, bytes]] = {}  # The object is kept, so that its id stays its own.

    def of(self, value: Any) -> bytes:
        kind = type(value)
        if kind in ATOMS or (kind in (list, tuple) and ATOMS.issuperset(map(type, value))):
            return _hash(value)
        if kind is pickle.PickleBuffer:
            return hashlib.sha256(value.raw()).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"itself"
            self._seen[id(value)] = value, _hash(self._parts(self._essence(value)))
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[object]:
        kind = type(value)
        if kind in ATOMS:
            return [value]
        if isinstance(value, type | FunctionType):
            return [value.__module__, value.__qualname__]
        if kind in (list, tuple):
            return [kind.__name__, *map(self.of, value)]
        if kind in (set, frozenset):
            return ["set", *sorted(map(self.of, value))]
        if kind is dict:
            return ["dict", *sorted(self.of(key) + self.of(item) for key, item in value.items())]
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and not value.flags.c_contiguous:
            value = value.copy()
        reduce = copyreg.dispatch_table.get(kind)
        recipe: Any = reduce(value) if reduce else value.__reduce_ex__(5)
        if isinstance(recipe, str):
            return [recipe]
        # The fourth and fifth are iterators, over the items of a list and of a dict.
        return [self.of(list(part or ()) if at in (3, 4) else part) for at, part in enumerate(recipe)]


def hash_pickle(value: object, with_identities: bool = True) -> bytes:
    """Streamed, and with arrays' memory passed as it lies, so that a large value is not copied."""
    digest = hashlib.sha256()
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update), protocol=5)
    pickler.fast = not with_identities
    pickler.dump(value)
    return digest.digest()


_hash = partial(hash_pickle, with_identities=False)
