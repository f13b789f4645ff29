"""Finds the artifacts that a rank assigned or changed in place, as opposed to those that it only read."""

import hashlib
import pickle
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from .. import internals

IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range)


class ArtifactWatch:
    def __init__(self, flow: Any) -> None:
        self._flow = flow
        self._assigned: set[str] = set()
        self._read: dict[str, bytes | None] = {}
        self._known = set(vars(flow))
        internals.watch_artifacts(flow, self._note_load, self._assigned.add)

    def _note_load(self, name: str, value: Any) -> None:
        self._assigned.discard(name)
        self._read[name] = _fingerprint(value)

    def finish(self) -> list[str]:
        return [
            name
            for name, value in vars(self._flow).items()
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


def _fingerprint(value: Any) -> bytes | None:
    """A hash of the value as pickled by this process. It differs from the stored hash even when unchanged."""
    if isinstance(value, IMMUTABLE):
        return repr(id(value)).encode()
    digest = hashlib.sha1(usedforsecurity=False)
    try:
        # Streamed, and with arrays' memory passed as it lies, so that a large artifact is not copied.
        pickle.dump(value, SimpleNamespace(write=digest.update), protocol=5)
    except Exception:
        return None
    return digest.digest()
