"""Stands above a container's first process and sees that nothing outlives it.

Run as a script: `reaper.py REPORT_FD COMMAND...`. It writes the first process's pid to REPORT_FD and exits
with that process's status. A line on standard input asks for SIGTERM, and the end of input kills everything.
"""

import ctypes
import os
import select
import signal
import sys
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36


def main() -> int:
    report, command = int(sys.argv[1]), sys.argv[2:]
    os.set_inheritable(report, False)
    if sys.platform == "linux":
        # Orphans become our children, whatever session they have moved to.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    exits, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    try:
        first = os.posix_spawnp(
            command[0],
            command,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setpgroup=0,
            # What the sandbox's own parent ignored must not be ignored in here.
            setsigdef=signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
        )
    except OSError as error:
        print(f"exec: {command[0]}: {error.strerror}")
        return 127
    os.write(report, b"%d" % first)
    os.close(report)
    try:
        return _watch(first, exits)
    finally:
        _kill_descendants(first)


def _watch(first: int, exits: int) -> int:
    while True:
        ready = select.select([0, exits], [], [])[0]
        if 0 in ready:
            if not os.read(0, 4096):
                return 128 + signal.SIGKILL
            os.kill(first, signal.SIGTERM)
        if exits in ready:
            os.read(exits, 4096)
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                if exited[0] == first:
                    code = os.waitstatus_to_exitcode(exited[1])
                    return code if code >= 0 else 128 - code


def _kill_descendants(first: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(first, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            # Each death hands us the next generation.
            for child in _children():
                os.kill(child, signal.SIGKILL)
            os.wait()


def _children() -> list[int]:
    children = []
    for entry in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else []):
        with suppress(OSError, IndexError), open(f"/proc/{entry}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(entry))
    return children


if __name__ == "__main__":
    sys.exit(main())
