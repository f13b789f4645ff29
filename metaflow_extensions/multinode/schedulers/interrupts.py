"""The ways in which a launcher learns that it should stop."""

import contextlib
import errno
import os
import queue
import signal
import threading
from collections.abc import Callable, Sequence


class Stopped(Exception):
    """The launcher was told to stop. The text is the reason."""


class StopRequest:
    """Carries a signal to the launcher, which stops only between two calls to its scheduler."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self.leaves_job = False
        # Unlike an Event, this may be used in a signal handler.
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def request(self, reason: str) -> None:
        self.reason = self.reason or reason
        self.wake()

    def leave(self, reason: str) -> None:
        """Stop, but let a remote job go on."""
        self.leaves_job = self.leaves_job or not self.reason
        self.request(reason)

    def wake(self) -> None:
        """End the launcher's sleep, so that it looks at its job."""
        self._wake_ups.put(None)

    def sleep(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._wake_ups.get(timeout=seconds)

    def pause(self, seconds: float) -> None:
        """Sleep, or raise Stopped."""
        self.sleep(0 if self.reason else seconds)
        if self.reason:
            raise Stopped(self.reason)


def on_signals(
    stop: Callable[[str], None], numbers: Sequence[int] = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
) -> None:
    for number in numbers:
        # Under nohup the run ignores SIGHUP, and so must we.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda got, _: stop(f"the gang was stopped by {signal.Signals(got).name}"))


def before_hang_up(action: Callable[[], None]) -> None:
    """SIGHUP calls it, and then does what it did before."""
    if (earlier := signal.getsignal(signal.SIGHUP)) == signal.SIG_IGN:
        return

    def handle(*_: object) -> None:
        action()
        signal.signal(signal.SIGHUP, earlier)
        signal.raise_signal(signal.SIGHUP)

    signal.signal(signal.SIGHUP, handle)


def is_lost_terminal(error: BaseException | None) -> bool:
    """Whether the trouble began with a write that nobody reads. ssh with no terminal sends no SIGHUP."""
    while error and error.__context__:
        error = error.__context__
    return isinstance(error, OSError) and error.errno in (errno.EIO, errno.EPIPE)


def on_runtime_exit(stop: Callable[[str], None]) -> None:
    """Metaflow's runtime signals nobody, but holds our standard input open for as long as it lives."""

    def watch() -> None:
        while os.read(0, 1024):
            pass
        stop("the run has ended")

    threading.Thread(target=watch, daemon=True).start()
