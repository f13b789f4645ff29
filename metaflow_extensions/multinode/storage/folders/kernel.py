"""What the operating system knows of a folder: its entries, its open files, and directories just deleted."""

import ctypes
import os
import select
import stat
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

IN_MOVED_FROM, IN_DELETE, IN_ISDIR = 0x40, 0x200, 0x40000000
EVENT = struct.Struct("iIII")  # the watch, the mask, a cookie and the name's length
EVENT_SECONDS = 0.05


class Stamp(NamedTuple):
    """Differs after any write."""

    mode: int
    size: int
    modified_ns: int
    changed_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)


def scan(root: Path) -> dict[str, Stamp]:
    """All that is below `root`, by relative path. Links are not followed."""
    found, unread = {}, [""]
    while unread:
        prefix = unread.pop()
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(f"{root}/{prefix}") as entries:
            for entry in entries:
                with suppress(FileNotFoundError, NotADirectoryError):
                    found[prefix + entry.name] = stamp = Stamp.of(entry.stat(follow_symlinks=False))
                    if stamp.is_directory:
                        unread.append(f"{prefix}{entry.name}/")
    return found


def open_for_writing(root: Path) -> dict[str, bool]:
    """The files below `root` that any process may write to, and whether it only appends."""
    if sys.platform != "linux":
        return open_according_to_lsof(root)
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError, IndexError):
                    if (path := os.readlink(f"/proc/{pid}/fd/{fd}")).startswith(f"{root}/"):
                        flags = int(Path(f"/proc/{pid}/fdinfo/{fd}").read_text().split()[3], 8)
                        if flags & (os.O_WRONLY | os.O_RDWR):
                            found[path.removeprefix(f"{root}/")] = bool(flags & os.O_APPEND)
    return found


def open_according_to_lsof(root: Path) -> dict[str, bool]:
    listed = subprocess.run(["lsof", "-nPw", "-Ffan", "+D", root], capture_output=True, check=False).stdout
    found, access = {}, ""
    for line in os.fsdecode(listed).split("\n"):
        if line.startswith("a"):
            access = line[1:]
        elif line.startswith(f"n{root}/") and access in ("w", "u"):
            found[line.removeprefix(f"n{root}/")] = False
    return found


class DeletedDirectories:
    """Hears of directories that come and go between two scans, as a quick loop's checkpoints do."""

    def __init__(self, root: Path) -> None:
        self._root, self._libc = root, ctypes.CDLL(None)
        self._fd = self._libc.inotify_init1(os.O_CLOEXEC) if sys.platform == "linux" else -1
        self._prefixes: dict[int, str] = {}
        self._heard: dict[str, int] = {}
        self._lock, self._is_closed = threading.Lock(), False
        if self._fd >= 0:
            self._empty_at = time.time_ns()
            threading.Thread(target=self._listen, name="multinode-folder", daemon=True).start()

    def watch(self, directory: str) -> None:
        """Past the system's limit on watches this does nothing, and the scans remain."""
        if self._fd >= 0:
            with self._lock:
                path = os.fsencode(self._root / directory)
                watch = self._libc.inotify_add_watch(self._fd, path, IN_DELETE | IN_MOVED_FROM)
                self._prefixes[watch] = directory and f"{directory}/"

    def take(self) -> dict[str, int]:
        """Those deleted since the last call, each with a time shortly before."""
        self._read()
        with self._lock:
            heard, self._heard = self._heard, {}
        return heard

    def close(self) -> None:
        self._is_closed = True

    def _listen(self) -> None:
        poll = select.poll()
        poll.register(self._fd, select.POLLIN)
        while not self._is_closed:
            poll.poll(EVENT_SECONDS * 1000)
            self._read()
        with self._lock:
            os.close(self._fd)
            self._fd = -1

    def _read(self) -> None:
        with self._lock:
            if self._fd < 0:
                return
            os.set_blocking(self._fd, False)
            while True:
                now, start = time.time_ns(), 0
                try:
                    events = os.read(self._fd, 1 << 16)
                except BlockingIOError:
                    self._empty_at = now
                    return
                while start < len(events):
                    watch, mask, _, length = EVENT.unpack_from(events, start)
                    start += EVENT.size + length
                    if mask & IN_ISDIR and watch in self._prefixes:
                        name = os.fsdecode(events[start - length : start].rstrip(b"\0"))
                        self._heard[self._prefixes[watch] + name] = self._empty_at
