"""One node's output: shown, kept in files, and copied to its task in the datastore."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from ...gang.node.lines import MAX_LINE_BYTES, pump_lines
from ...gang.node.output import FLUSH_REQUEST, STDERR, STDOUT, STORE_ONLY
from ...storage.s3 import MIN_PART_BYTES, S3Store
from ...storage.store import DirectoryStore
from . import log_format
from .console import Console

STREAM_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
TAIL_LINES = 30


class _Spool:
    """A growing stream: in a file, and in memory for as long as the disk is full."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._held = bytearray()
        self._lock = threading.Lock()
        self.size = 0

    def append(self, data: bytes) -> None:
        with self._lock:
            self._held += data
            self.size += len(data)
            # An error here would end the pump, and the node would wait for ever for its log to be stored.
            with contextlib.suppress(OSError), self._path.open("ab", buffering=0) as file:
                while self._held:
                    del self._held[: file.write(self._held)]

    def read(self, start: int, end: int) -> bytes:
        with self._lock:
            if start >= (filed := self.size - len(self._held)):
                return bytes(self._held[start - filed : end - filed])
            with self._path.open("rb") as file:
                file.seek(start)
                return file.read(end - start) + self._held[: max(end - filed, 0)]


class NodeLog:
    def __init__(self, node: int, files: Path, console: Console, on_flush: Callable[[], None]) -> None:
        """`on_flush` is called when the node asks, on both streams, for its log to be stored."""
        self._node, self._console, self._on_flush = node, console, on_flush
        self._spools = {
            stream: _Spool(files.with_suffix(f".{name}")) for stream, name in STREAM_NAMES.items()
        }
        self._stored_sizes = dict.fromkeys(STREAM_NAMES, 0)
        self._storing = threading.Lock()
        self._store: S3Store | DirectoryStore | None = None
        self._flush_requests = itertools.count(1)
        self._pumps: list[threading.Thread] = []
        self.tail: collections.deque[bytes] = collections.deque(maxlen=TAIL_LINES)

    def follow(self, stream: int, pipe: int, beginning: bytes = b"") -> None:
        self._spools[stream].append(beginning)
        # A rank's lines are cut already, and have grown by their tag and by replaced characters.
        self._pumps.append(pump_lines(pipe, lambda lines: self._take(stream, lines), 4 * MAX_LINE_BYTES))

    def wait_for_end(self) -> None:
        for pump in self._pumps:
            pump.join(timeout=60)

    @property
    def has_news(self) -> bool:
        return any(spool.size != self._stored_sizes[stream] for stream, spool in self._spools.items())

    def store(self, task_datastore: Any) -> None:
        with self._storing:
            for stream, spool in self._spools.items():
                end = spool.size
                if end != self._stored_sizes[stream] and not self._extend(task_datastore, stream, end):
                    task_datastore.save_logs("task", {STREAM_NAMES[stream]: spool.read(0, end)})
                self._stored_sizes[stream] = end

    def _extend(self, task_datastore: Any, stream: int, end: int) -> bool:
        """Metaflow reads a log as one file, and itself stores all of it each time. This sends what is new."""
        if end < MIN_PART_BYTES:
            return False
        from ..checkpoint_places import open_store  # Metaflow's import must not delay the fork server.

        kept = size if (size := self._stored_sizes[stream]) >= MIN_PART_BYTES else 0
        folder, _, name = task_datastore.get_log_location("task", STREAM_NAMES[stream]).rpartition("/")
        starts = range(kept, end, MIN_PART_BYTES)
        more = (self._spools[stream].read(start, min(start + MIN_PART_BYTES, end)) for start in starts)
        try:
            self._store = self._store or cast(S3Store | DirectoryStore, open_store(folder))
            self._store.append(name, kept, more)
        except Exception:
            return False  # Not every datastore can, and the whole log mends whatever went wrong.
        return True

    def _take(self, stream: int, lines: list[bytes]) -> None:
        wants_flush = any(line.endswith(FLUSH_REQUEST) for line in lines)
        if wants_flush:
            lines = list(filter(None, (line.removesuffix(FLUSH_REQUEST) for line in lines)))
        stamped = []
        for store_only, group in itertools.groupby(lines, key=lambda line: line.startswith(STORE_ONLY)):
            texts = [line.removeprefix(STORE_ONLY) for line in group]
            stamped += log_format.stamp(texts, store_only=store_only)
        self._spools[stream].append(b"".join(stamped))
        if stream == STDERR:
            self.tail.extend(line for line in lines if not line.startswith(STORE_ONLY))
        shown = (log_format.for_console(line, self._node) for line in stamped)
        self._console.show(stream, list(filter(None, shown)))
        if wants_flush and next(self._flush_requests) % len(STREAM_NAMES) == 0:
            self._on_flush()
