"""Ways to make sure that no process outlives the one that started it. All but the first need Linux."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Container

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def signal_group(leader: int, signal_number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal_number)


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs, even those that started their own session."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_children(spared: Container[int] = ()) -> list[int]:
    """Send SIGKILL to this process's children, and return their ids for the caller to wait for."""
    doomed = [pid for pid in _children() if pid not in spared]
    for pid in doomed:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
    return doomed


def kill_descendants() -> None:
    """Each death hands its children to us, if we adopt orphans, until none is left."""
    while doomed := kill_children():
        for pid in doomed:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _children() -> list[int]:
    if sys.platform != "linux":
        return []
    me, found = os.getpid(), []
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{entry}/stat", "rb") as stat:
            # The command's name, in parentheses, may hold anything.
            if int(stat.read().rpartition(b")")[2].split()[1]) == me:
                found.append(int(entry))
    return found


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
