"""What all sources share."""

import hashlib
import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ...gang.errors import GangError
from ...gang.machine.memory import readable
from ..store import THREADS

T = TypeVar("T")
R = TypeVar("R")


class Source(ABC):
    def __init__(self, address: str, shown: str, path: str) -> None:
        """`address` tells sources apart, and may hold a secret. The copy is named after `path`."""
        self.address, self._shown = address, shown
        # Libraries choose a file's format by its suffix.
        name = path.rstrip("/").rpartition("/")[2]
        self.name = name if name.strip(".") else "download"

    def __str__(self) -> str:
        return self._shown

    @abstractmethod
    def fetch(self, target: Path) -> str:
        """Make `target` a whole copy, and return a text that only a copy with the same contents has."""

    def require_room(self, size: int, directory: Path) -> None:
        if size > (free := shutil.disk_usage(directory).free):
            raise GangError(
                f"{self} holds {readable(size)}, and the disk of {directory} has {readable(free)} free. "
                "Give the node a larger disk, or name another with METAFLOW_MULTINODE_SCRATCH_DIRECTORY."
            )

    def error(self, reason: object) -> GangError:
        return GangError(f"Cannot download {self}: {str(reason).rstrip('.')}.")


def digest_of(versions: Iterable[tuple[str, str]]) -> str:
    return hashlib.sha256(json.dumps(sorted(versions)).encode()).hexdigest()


def in_threads(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The first error drops what has not begun."""
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(work, items))
