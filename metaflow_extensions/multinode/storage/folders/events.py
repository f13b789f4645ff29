"""Hears from Linux of directories that are deleted or renamed, which a scan may come too late to see."""

import ctypes
import os
import select
import struct
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from .layout import Rename

IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_DELETE, IN_ISDIR = 0x40, 0x80, 0x100, 0x200, 0x40000000
WANTED = IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE | IN_DELETE
EVENT = struct.Struct("iIII")  # the watch, the mask, a cookie and the name's length
POLL_MILLISECONDS = 50


class DirectoryEvents:
    """It hears nothing on another system, or past Linux's limits on inotify."""

    def __init__(self, root: Path) -> None:
        self._root, self._libc = root, ctypes.CDLL(None)
        self._fd = self._libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK) if sys.platform == "linux" else -1
        self._prefixes: dict[int, str] = {}
        self._leaving = (0, "")  # the cookie and the old path of a rename
        self._gone: dict[str, int] = {}
        self._renames: list[Rename] = []
        self._lock, self._is_closed = threading.Lock(), False
        self._empty_at = time.time_ns()
        if self._fd >= 0:
            self._read()
            threading.Thread(target=self._listen, name="multinode-folder", daemon=True).start()

    def take(self) -> tuple[dict[str, int], list[Rename]]:
        """Since the last call: the paths that went, each with a time shortly before, and the renames."""
        with self._lock:
            if self._fd >= 0:
                self._read()
            heard, self._gone, self._renames = (self._gone, self._renames), {}, []
        return heard

    def close(self) -> None:
        self._is_closed = True

    def _listen(self) -> None:
        poll = select.poll()
        poll.register(self._fd, select.POLLIN)
        while not self._is_closed:
            poll.poll(POLL_MILLISECONDS)
            with self._lock:
                self._read()
        with self._lock:
            os.close(self._fd)
            self._fd = -1

    def _watch(self, prefix: str) -> None:
        path = f"{self._root}/{prefix}"
        watch = self._libc.inotify_add_watch(self._fd, os.fsencode(path), WANTED)
        if watch >= 0 and self._prefixes.get(watch) != prefix:
            self._prefixes[watch] = prefix
            with suppress(OSError), os.scandir(path) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        self._watch(f"{prefix}{entry.name}/")

    def _read(self) -> None:
        self._watch("")  # Code may have deleted the folder itself, and made it again.
        while True:
            before, start = time.time_ns(), 0
            try:
                events = os.read(self._fd, 1 << 16)
            except BlockingIOError:
                self._empty_at = before
                return
            while start < len(events):
                watch, mask, cookie, length = EVENT.unpack_from(events, start)
                start += EVENT.size + length
                if mask & IN_ISDIR and watch in self._prefixes:
                    name = os.fsdecode(events[start - length : start].rstrip(b"\0"))
                    self._hear(self._prefixes[watch] + name, mask, cookie)

    def _hear(self, path: str, mask: int, cookie: int) -> None:
        if mask & (IN_DELETE | IN_MOVED_FROM):
            self._gone[path], self._leaving = self._empty_at, (cookie, path)
            return
        if mask & IN_MOVED_TO and cookie == self._leaving[0]:
            self._renames.append(Rename(time.time_ns(), self._leaving[1], path))
        self._watch(f"{path}/")
