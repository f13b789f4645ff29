"""Tells from a series of looks at a node's folder whether writing has settled."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import kernel
from .events import DirectoryEvents
from .kernel import Stamp
from .layout import Rename

_TEXT = r"(\.(txt|csv|tsv|jsonl|ndjson))?"
_LOG_WORD = r"(?<![a-z])(logs?|metrics|history|loss|losses|progress|events|stdout|stderr)(?![a-z])"
LOG_NAME = re.compile(rf".*(\.(log|out|err|wandb)|tfevents[^/]*|{_LOG_WORD}[^/.]*{_TEXT})", re.I | re.S)
TEXT_NAME = re.compile(rf"(.*/)?[^/.]+{_TEXT}", re.I | re.S)
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
TAIL_BYTES = 64
# A file that changes by this much between two pauses is being saved, however long that takes.
BULK_BYTES = 1 << 20
# A file's times come from a clock that lags by up to a tick.
CLOCK_TICK_NS = 10_000_000


@dataclass
class Busy:
    """A file that is open for writing, or has changed within the settle time."""

    since: float
    seen_at: float
    size: int  # at `since`
    tail: bytes = b""  # of a text file


class Watch:
    """A change delays snapshots unless it is to a log, or to a file that never rests and so is left out."""

    def __init__(
        self, root: Path, settle: float, patience: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._root, self._settle, self._patience, self._clock = root, settle, patience, clock
        self._events = DirectoryEvents(root)
        self._looked_ns = time.time_ns()
        self.stamps = kernel.scan(root)
        self.removed: dict[str, int] = {}  # when each path last existed
        self.renames: list[Rename] = []
        self.open: dict[str, bool] = {}  # of the files that have changed: whether they are only appended to
        self.left_out: set[str] = set()
        self.version = self.log_version = 0  # These count the looks that found a change.
        self.changed_at = self.logged_at = clock() - settle
        self._busy: dict[str, Busy] = {}
        self._appended: set[str] = set()

    def go_on_from(self, earlier: "Watch", in_use: set[str]) -> None:
        """Keep what is known of the files that were in use when the folder took in a snapshot."""
        self.open, self.left_out, self._appended = earlier.open, earlier.left_out & in_use, earlier._appended
        self._busy = {path: busy for path, busy in earlier._busy.items() if path in in_use}
        self.version = earlier.version + 1
        self.stamps |= {path: earlier.stamps[path] for path in in_use}

    def close(self) -> None:
        self._events.close()

    @property
    def is_settled(self) -> bool:
        return self._clock() - self.changed_at >= self._settle and self._is_idle

    @property
    def _is_idle(self) -> bool:
        return all(self.is_log(path) or path in self.left_out for path in self.open)

    def is_log(self, path: str) -> bool:
        return path in self._appended or bool(LOG_NAME.fullmatch(path))

    def look(self) -> None:
        began_ns, (deleted, renames), before = time.time_ns(), self._events.take(), self.stamps
        self.renames += renames
        found = kernel.scan(self._root)
        changed = {path for path, stamp in found.items() if _differs(stamp, before.get(path))}
        gone = dict.fromkeys(before.keys() - found.keys(), self._looked_ns) | deleted
        removed = self.removed | {path: when - CLOCK_TICK_NS for path, when in gone.items()}
        was_open = self.open
        if changed or was_open:
            writing = kernel.open_for_writing(self._root)
            self.open = {path: writing[path] for path in (*changed, *was_open) if path in writing}
        self.removed = {path: when for path, when in removed.items() if path not in found}
        self.stamps, self._looked_ns, now = found, began_ns, self._clock()
        self._appended &= found.keys()
        changed |= was_open.keys() - self.open.keys()
        was_left_out = self.left_out
        self._note_busy({path for path in (*changed, *self.open) if path in found}, before, now)
        # A file that has come to rest is news, although it has not changed.
        changed |= gone.keys() | (was_left_out - self.left_out)
        logs = {path for path in changed if path in found and found[path].is_file and self.is_log(path)}
        if logs:
            self.log_version, self.logged_at = self.log_version + 1, now
        if changed - logs - self.left_out:
            self.version, self.changed_at = self.version + 1, now

    def _note_busy(self, active: set[str], before: dict[str, Stamp], now: float) -> None:
        for path in active:
            if (stamp := self.stamps[path]).is_file and not self.is_log(path):
                busy = self._busy.setdefault(path, Busy(now, now, stamp.size))
                busy.seen_at = now
                if abs(stamp.size - busy.size) >= BULK_BYTES and path not in self.left_out:
                    busy.since, busy.size = now, stamp.size
                if TEXT_NAME.fullmatch(path) and self._gained_lines(path, busy, before.get(path)):
                    self._appended.add(path)
        self._busy = {
            path: busy
            for path, busy in self._busy.items()
            if path in self.stamps and not self.is_log(path)
            if now - busy.seen_at < self._settle
        }
        self.left_out = {
            path
            for path, busy in self._busy.items()
            if busy.seen_at - busy.since >= self._patience
            or (path in self.open and path.endswith(TABLE_SUFFIXES) and busy.seen_at > busy.since)
        }

    def _gained_lines(self, path: str, busy: Busy, before: Stamp | None) -> bool:
        """Whether it is opened to append to, which is seen either while it is open or from its growth."""
        size, tail = self.stamps[path].size, busy.tail
        with suppress(OSError), (self._root / path).open("rb") as file:
            file.seek(max(size - TAIL_BYTES, 0))
            busy.tail = file.read(min(size, TAIL_BYTES))
            if not busy.tail.endswith(b"\n") or b"\0" in busy.tail:
                return False
            if path in self.open:
                busy.tail = b""
                return self.open[path]
            if before and tail.endswith(b"\n") and len(tail) <= before.size < size:
                file.seek(before.size - len(tail))
                return before.inode == self.stamps[path].inode and file.read(len(tail)) == tail
        return False


def _differs(stamp: Stamp, before: Stamp | None) -> bool:
    # A directory's times change with its entries, which speak for themselves.
    if before and stamp.is_directory and before.is_directory:
        return stamp.inode != before.inode
    return stamp != before
