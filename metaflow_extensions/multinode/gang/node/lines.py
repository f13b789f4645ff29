"""Turns the bytes that a process writes into whole lines."""

import math
import os
import re
import threading
import time
from collections.abc import Callable

MAX_LINE_BYTES = 1024 * 1024
REDRAW_INTERVAL = 10.0
CURSOR_UP = b"\x1b[A"  # with which stacked progress bars end
CURSOR_MOVES = re.compile(rb"\r|\x1b\[A")
UTF8_CONTINUATIONS = bytes(range(0x80, 0xC0))


class LineAssembler:
    """Keeps lines whole, and lets text that is drawn over through only now and then."""

    def __init__(self, max_line_bytes: int = MAX_LINE_BYTES) -> None:
        self._max_line_bytes = max_line_bytes
        self._partial = b""
        self._next_redraw = -math.inf

    def feed(self, data: bytes, now: float) -> list[bytes]:
        data = self._partial + data
        *lines, self._partial = data.split(b"\n")
        if b"\r" in data or CURSOR_UP in data:
            lines = [text for line in lines for text in self._thin_out(line, now)]
            # A trailing \r may be half of a \r\n, and stays.
            if drawn_over := self._partial.rstrip(b"\r").rpartition(b"\r")[0]:
                lines += self._thin_out(drawn_over + CURSOR_UP, now)
                self._partial = self._partial[len(drawn_over) :]
        if len(self._partial) >= self._max_line_bytes:
            # The last character waits, as more of its bytes may follow.
            cut = len(self._partial) - 5 + len(self._partial[-4:].rstrip(UTF8_CONTINUATIONS))
            lines += self._thin_out(self._partial[:cut], now)
            self._partial = self._partial[cut:]
        return lines

    def flush(self) -> list[bytes]:
        line, self._partial = self._partial, b""
        return list(filter(None, self._thin_out(line, self._next_redraw)))

    def _thin_out(self, line: bytes, now: float) -> list[bytes]:
        """What precedes the first move of the cursor, or follows the last, may be a message and stays."""
        first, *frames = CURSOR_MOVES.split(line.rstrip(b"\r"))
        if not frames:
            return [first]
        drawn_over = list(filter(bytes.strip, frames[:-1]))
        is_due = bool(drawn_over) and now >= self._next_redraw
        if is_due:
            self._next_redraw = now + REDRAW_INTERVAL
        return list(filter(bytes.strip, [first, *drawn_over[-1:] * is_due, frames[-1]]))


def pump_lines(
    pipe: int, consume: Callable[[list[bytes]], None], max_line_bytes: int = MAX_LINE_BYTES
) -> threading.Thread:
    """Read a pipe to its end in a thread of its own, so that no stream holds up another, and close it."""

    def pump() -> None:
        assembler = LineAssembler(max_line_bytes)
        with open(pipe, "rb", buffering=0) as stream:
            while data := stream.read(65536):
                if lines := assembler.feed(data, time.monotonic()):
                    consume(lines)
        if lines := assembler.flush():
            consume(lines)

    thread = threading.Thread(target=pump, daemon=True)
    thread.start()
    return thread


def write_all(fd: int, data: bytes) -> None:
    """Write to a stream whose reader may be gone, which must not stop the clean-up that follows."""
    view = memoryview(data)
    try:
        while view:
            view = view[os.write(fd, view) :]
    except BrokenPipeError:
        pass
