"""Stands above a container's first process and sees that nothing outlives it.

Run as a script: `reaper.py REPORT_FD COMMAND...`. It writes the first process's pid to REPORT_FD and exits
with that process's status. A line on standard input asks for SIGTERM, and the end of input kills everything.
"""

import os
import select
import signal
import sys

# Python starts without its site-packages, and with the container's variables.
sys.path.append(os.path.normpath(f"{__file__}/../../.."))
from metaflow_extensions.multinode.gang.processes import reaping


def main() -> int:
    report, command = int(sys.argv[1]), sys.argv[2:]
    os.set_inheritable(report, False)
    reaping.adopt_orphans()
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
        reaping.signal_group(first, signal.SIGKILL)
        reaping.kill_descendants()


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


if __name__ == "__main__":
    sys.exit(main())
