"""Knows which of a folder's files are unfinished: open for writing, or left so by a process that has died.

Linux tells of every close, and a rank's bookends set apart those that its death caused. Of any other process,
and on another system, only what was open at the last look is known.
"""

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from . import open_files
from .open_files import Writer

IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_ISDIR = 0x8, 0x40, 0x80, 0x100, 0x40000000
WANTED = IN_CLOSE_WRITE | IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE
EVENT = struct.Struct("iIII")  # the watch, the mask, a cookie and the name's length
# A process that ends with a file open has finished it, if the gang is still well after this many looks.
LOOKS_IN_DOUBT = 4


class Witness:
    def __init__(self, root: Path, bookends: Mapping[int, Sequence[str]]) -> None:
        """`bookends` are those of the node's ranks, by process id."""
        self._root, self._libc, self._lock = root, ctypes.CDLL(None), threading.RLock()
        self.fd = self._libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK) if sys.platform == "linux" else -1
        self._bookends = {self._add_watch(path): pid for pid, paths in bookends.items() for path in paths}
        self._bookends.pop(-1, None)
        self._prefixes: dict[int, str] = {}
        self._leaving = (0, "")  # the cookie and the old path of a rename
        self._dying: set[int] = set()  # the ranks of which one bookend has been closed
        self._open: dict[str, Writer] = {}
        self._cut: dict[str, set[int]] = {}  # closed while these ranks were dying
        self._in_doubt: dict[str, int] = {}  # for how many more looks
        self._abandoned: set[str] = set()
        self._finished: set[str] = set()
        self._renames: list[tuple[str, str]] = []
        self._appended: set[str] = set()
        self._vouched: set[str] = set()
        self.hear()

    def close(self) -> None:
        with self._lock:
            if self.fd >= 0:
                os.close(self.fd)
            self.fd = -1

    def note_opening(self, path: str, appends: bool) -> None:
        """A rank is about to open the file, so its directory must be watched by now."""
        with self._lock:
            self.hear()
            (self._appended.add if appends else self._appended.discard)(path)

    def vouch(self) -> None:
        """All that has been written counts as finished, and the files that are open until they are stored."""
        self.look(has_changed=True, is_well=True)
        with self._lock:
            self._in_doubt.clear()
            self._vouched.update(self._open)

    def forget_vouches(self, paths: Iterable[str]) -> None:
        with self._lock:
            self._vouched.difference_update(paths)

    def abandon(self, paths: Iterable[str]) -> None:
        """A rank has failed with these files open, in the folder or not."""
        with self._lock:
            self._abandoned.update(path.removeprefix(f"{self._root}/") for path in paths)

    def look(self, has_changed: bool, is_well: bool) -> None:
        now = open_files.writers(self._root) if has_changed or self._open else {}
        with self._lock:
            self.hear()
            self._in_doubt = {path: left - is_well for path, left in self._in_doubt.items() if left}
            for path in self._open.keys() - now.keys():
                pid = self._open[path].pid
                if pid not in self._bookends.values() and not open_files.is_alive(pid):
                    self._in_doubt[path] = LOOKS_IN_DOUBT
            self._open = now
            if sys.platform == "linux":  # lsof does not say who appends.
                self._appended = self._appended - now.keys() | {path for path in now if now[path].appends}

    @property
    def appended(self) -> set[str]:
        with self._lock:
            return set(self._appended)

    @property
    def open(self) -> set[str]:
        with self._lock:
            return set(self._open)

    @property
    def vouched(self) -> set[str]:
        with self._lock:
            return self._vouched & self._open.keys()

    def unfinished(self, exited: Collection[int] = ()) -> set[str]:
        """The ranks in `exited` ended by themselves, and have said what they left open."""
        with self._lock:
            cut = (path for path, pids in self._cut.items() if not pids.issubset(exited))
            return {*self._open, *cut, *self._in_doubt, *self._abandoned} - self._appended

    def take_finished(self) -> set[str]:
        """The files that were closed or replaced since the last call."""
        with self._lock:
            finished, self._finished = self._finished, set()
        return finished

    def take_renames(self) -> list[tuple[str, str]]:
        """Of directories, since the last call."""
        with self._lock:
            self.hear()
            renames, self._renames = self._renames, []
        return renames

    def hear(self) -> None:
        with self._lock, suppress(BlockingIOError):
            self._watch("")  # Code may have deleted the folder itself, and made it again.
            while self.fd >= 0:
                events, start = os.read(self.fd, 1 << 16), 0
                while start < len(events):
                    watch, mask, cookie, length = EVENT.unpack_from(events, start)
                    start += EVENT.size + length
                    if watch in self._bookends and mask & IN_CLOSE_WRITE:
                        self._dying ^= {self._bookends[watch]}
                    elif watch in self._prefixes:
                        name = os.fsdecode(events[start - length : start].rstrip(b"\0"))
                        self._hear(self._prefixes[watch] + name, mask, cookie)

    def _hear(self, path: str, mask: int, cookie: int) -> None:
        if mask & IN_MOVED_FROM:
            self._leaving = cookie, path
        elif mask & IN_ISDIR:
            if mask & IN_MOVED_TO and cookie == self._leaving[0]:
                self._renames.append((self._leaving[1], path))
            self._watch(f"{path}/")
        elif mask & IN_MOVED_TO:
            self._appended.discard(path)
            self._finish(path)
        elif mask & IN_CLOSE_WRITE:
            writer = self._open.get(path)
            is_alive = writer and open_files.is_alive(writer.pid)
            if self._dying and not is_alive:
                self._cut[path] = set(self._dying)
            elif is_alive or not writer or writer.pid in self._bookends.values():
                self._finish(path)

    def _finish(self, path: str) -> None:
        for doubts in (self._open, self._cut, self._in_doubt):
            doubts.pop(path, None)
        self._vouched.discard(path)
        self._finished.add(path)

    def _watch(self, prefix: str) -> None:
        watch = self._add_watch(path := f"{self._root}/{prefix}")
        if watch >= 0 and self._prefixes.get(watch) != prefix:
            self._prefixes[watch] = prefix
            with suppress(OSError), os.scandir(path) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        self._watch(f"{prefix}{entry.name}/")

    def _add_watch(self, path: str) -> int:
        return int(self._libc.inotify_add_watch(self.fd, os.fsencode(path), WANTED)) if self.fd >= 0 else -1
