"""The faults in force, on the server's side."""

import threading
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass
class Fault:
    """`target` is an action, queue, state or node; `scope` is the caller's role or the job's name."""

    kind: str
    target: str = "*"
    scope: str = "*"
    times: int | None = None
    value: float = 0


class FaultTable:
    def __init__(self) -> None:
        self._faults: list[Fault] = []
        self._lock = threading.Lock()

    def add(self, fault: Fault) -> None:
        with self._lock:
            self._faults.insert(0, fault)

    def clear(self, kinds: Collection[str] | None = None) -> None:
        with self._lock:
            self._faults = [f for f in self._faults if kinds is not None and f.kind not in kinds]

    def take(self, kind: str, target: str = "", scope: str = "") -> Fault | None:
        """Return the newest fault that applies, and use up one of its times."""
        with self._lock:
            for fault in self._faults:
                applies = fnmatchcase(target, fault.target) and fnmatchcase(scope, fault.scope)
                if fault.kind == kind and applies and fault.times != 0:
                    if fault.times is not None:
                        fault.times -= 1
                    return fault
        return None

    def value(self, kind: str, default: float) -> float:
        fault = self.take(kind)
        return fault.value if fault else default
