"""A launcher's standard output and error."""

import array
import contextlib
import fcntl
import select
import termios
import threading
import time
from collections.abc import Sequence

from ...gang.node.lines import write_all
from ...gang.node.output import STDERR, STDOUT
from . import log_format

MAX_HELD_LINES = 2000


class Console:
    """Plain text, for a container's log."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def show(self, stream: int, stamped: Sequence[bytes]) -> None:
        """Lines that are stored under their node's task."""
        self._write(stream, [log_format.text_of(line) for line in stamped])

    def say(self, text: str) -> None:
        self._write(STDERR, _lines(text))

    def repeat(self, text: str) -> None:
        """Say what the main node's log has already."""
        self.show(STDERR, log_format.stamp(text.encode(errors="replace").splitlines()))

    def flush(self) -> None:
        pass

    def _write(self, stream: int, lines: Sequence[bytes]) -> None:
        with self._lock:
            write_all(stream, b"".join(lines))


class RuntimeConsole(Console):
    """For Metaflow's runtime, which shows stamped lines without storing them under the control task."""

    def __init__(self) -> None:
        self._pipes = {stream: _RuntimePipe(stream) for stream in (STDOUT, STDERR)}

    def show(self, stream: int, stamped: Sequence[bytes]) -> None:
        self._write(stream, stamped)

    def say(self, text: str) -> None:
        self._pipes[STDOUT].wait_until_read(timeout=1.0)
        super().say(text)

    def repeat(self, text: str) -> None:
        self._pipes[STDOUT].wait_until_read(timeout=1.0)
        super().repeat(text)

    def flush(self) -> None:
        for pipe in self._pipes.values():
            pipe.wait_until_read(timeout=60.0)

    def _write(self, stream: int, lines: Sequence[bytes]) -> None:
        self._pipes[stream].write(lines)


class _RuntimePipe:
    """The runtime buffers what it reads, and takes one line each time that the pipe has data.

    So the end of a burst would stay unseen until the next. Writing the last line only when the pipe is
    empty keeps the pipe readable until all before it have been taken.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._held: list[bytes] = []
        self._changed = threading.Condition()
        self._turn = threading.Lock()
        threading.Thread(target=self._drain, daemon=True).start()

    def write(self, lines: Sequence[bytes]) -> None:
        with self._turn, self._changed:
            self._changed.wait_for(lambda: len(self._held) < MAX_HELD_LINES)
            self._held.extend(lines)
            self._changed.notify_all()

    def wait_until_read(self, timeout: float) -> None:
        """The runtime takes the last line from the pipe only when it has shown all those before it."""
        deadline = time.monotonic() + timeout
        while (self._held or not self._is_empty()) and time.monotonic() < deadline:
            time.sleep(0.002)

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._held)
                lines = self._held[:-1] or (self._held[:] if self._is_empty() else [])
            if not lines:
                time.sleep(0.002)
                continue
            try:
                write_all(self._fd, b"".join(lines))
            finally:
                with self._changed:
                    del self._held[: len(lines)]
                    self._changed.notify_all()

    def _is_empty(self) -> bool:
        unread = array.array("i", [0])
        with contextlib.suppress(OSError):
            fcntl.ioctl(self._fd, termios.FIONREAD, unread)
        return unread[0] == 0 or self._reader_is_gone()

    def _reader_is_gone(self) -> bool:
        poll = select.poll()
        poll.register(self._fd, select.POLLERR)
        return bool(poll.poll(0))


def _lines(text: str) -> list[bytes]:
    return [line + b"\n" for line in text.encode(errors="replace").splitlines()]
