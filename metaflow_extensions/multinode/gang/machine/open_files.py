"""Which files this machine's processes have open for writing."""

import fcntl
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MAX_DESCRIPTORS = 1 << 14  # A higher one would make every fork copy a larger table.


class Writer(NamedTuple):
    pid: int
    appends: bool


def writers(root: Path) -> dict[str, Writer]:
    """The files below `root` that any process may write to, by relative path."""
    found: dict[str, Writer] = {}
    if sys.platform != "linux":
        found = _according_to_lsof("+D", str(root))
    else:
        for pid in filter(str.isdigit, os.listdir("/proc")):
            found |= _according_to_proc(int(pid), f"{root}/")
    return {
        path.removeprefix(f"{root}/"): each for path, each in found.items() if path.startswith(f"{root}/")
    }


def own_unfinished() -> list[str]:
    """The files that this process has open for writing, and not for appending."""
    pid = os.getpid()
    found = _according_to_proc(pid, "/") if sys.platform == "linux" else _according_to_lsof("-p", str(pid))
    return [path for path, writer in found.items() if not writer.appends]


def is_alive(pid: int) -> bool:
    """On Linux, false from the moment that a dying process begins to close its files."""
    try:
        if sys.platform == "linux":
            return bool(os.listdir(f"/proc/{pid}/fd"))
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def hold_bookends() -> list[str]:
    """Keep two files open at the ends of this process's table, and return paths by which to watch them.

    Linux closes a dead process's files in the table's order. So a watcher hears between these two of exactly
    the files that the process had not closed itself, however late it listens.
    """
    if sys.platform != "linux":
        return []
    last = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], MAX_DESCRIPTORS) - 1
    (first, first_name), (second, second_name) = tempfile.mkstemp(), tempfile.mkstemp()
    held = [first, fcntl.fcntl(second, fcntl.F_DUPFD_CLOEXEC, last)]
    os.close(second)
    os.unlink(first_name)
    os.unlink(second_name)
    paths = [f"/proc/{os.getpid()}/fd/{fd}" for fd in held]

    def let_go() -> None:
        while held:
            os.close(held.pop())

    os.register_at_fork(after_in_child=let_go)
    return paths


def _according_to_proc(pid: int, prefix: str) -> dict[str, Writer]:
    found = {}
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError, IndexError):
                if (path := os.readlink(f"/proc/{pid}/fd/{fd}")).startswith(prefix):
                    flags = int(Path(f"/proc/{pid}/fdinfo/{fd}").read_text().split()[3], 8)
                    if flags & (os.O_WRONLY | os.O_RDWR):
                        found[path] = Writer(pid, bool(flags & os.O_APPEND))
    return found


def _according_to_lsof(*selection: str) -> dict[str, Writer]:
    listed = subprocess.run(["lsof", "-nPw", "-Fpfan", *selection], capture_output=True, check=False).stdout
    found, fields = {}, {}
    for line in filter(None, os.fsdecode(listed).split("\n")):
        fields[line[0]] = line[1:]
        if line[0] == "n" and fields.get("a") in ("w", "u"):
            found[line[1:]] = Writer(int(fields["p"]), appends=False)
    return found
