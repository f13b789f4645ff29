"""`breakpoint()` in a rank, whose own streams are pipes: the debugger opens the run's terminal."""

import fcntl
import functools
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

NO_TERMINAL = "Warning: breakpoint() at {}:{} is passed over. It works only in a local run on a terminal."
# A rank keeps the terminal from one `next` to the following prompt, unless it has to wait for another rank.
TURN_SECONDS = 1.0

Pause = Callable[[], AbstractContextManager[None]]


def take_breakpoints(terminal: str | None, rank: int, pause: Pause) -> None:
    """`pause` tells the gang that this rank stands at a prompt."""

    def hook(*_: Any, **__: Any) -> None:
        frame = sys._getframe(1)
        if terminal:
            _debugger(terminal, rank, pause).set_trace(frame)
        else:
            _warn_once(NO_TERMINAL.format(frame.f_code.co_filename, frame.f_lineno))

    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = hook


@functools.cache
def _warn_once(text: str) -> None:
    print(text, file=sys.stderr)


@functools.cache
def _debugger(terminal: str, rank: int, pause: Pause) -> Any:
    import pdb  # It takes longer than the rest of a rank's start.

    fd = os.open(terminal, os.O_RDWR | os.O_NOCTTY)

    class RankDebugger(pdb.Pdb):
        _release: threading.Timer | None = None

        def interaction(self, *args: Any) -> None:
            if self._release:
                self._release.cancel()
                self._release.join()
            with pause():
                fcntl.flock(fd, fcntl.LOCK_EX)
                super().interaction(*args)
            self._release = threading.Timer(TURN_SECONDS, fcntl.flock, (fd, fcntl.LOCK_UN))
            self._release.start()

    debugger = RankDebugger(stdin=open(fd), stdout=open(fd, "w", closefd=False), nosigint=True)  # noqa: SIM115
    debugger.prompt = f"(Pdb, rank {rank}) "
    return debugger
