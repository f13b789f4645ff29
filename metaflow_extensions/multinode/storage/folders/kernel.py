"""What the operating system knows of a folder: its entries, and its open files."""

import os
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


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
