"""A supervisor's two output streams, which the process that started it stores and shows."""

import os
import queue
import threading
from collections.abc import Callable, Iterable

from .lines import write_all

STDOUT, STDERR = 1, 2
# Control characters that open a line and address its reader.
STORE_ONLY = b"\x1e"
FLUSH_REQUEST = b"\x1f flush"


class NodeOutput:
    def __init__(self) -> None:
        self._locks = {STDOUT: threading.Lock(), STDERR: threading.Lock()}
        self._notes: queue.Queue[list[bytes]] = queue.Queue()
        threading.Thread(target=self._write_notes, daemon=True).start()

    def write(self, stream: int, lines: Iterable[bytes]) -> None:
        # Metaflow's client cannot read a log that is not UTF-8.
        data = (b"\n".join(lines) + b"\n").decode(errors="replace").encode()
        with self._locks[stream]:
            write_all(stream, data)

    def tagged(self, stream: int, tag: str) -> Callable[[list[bytes]], None]:
        prefix = f"[{tag}] ".encode()
        return lambda lines: self.write(stream, [prefix + line for line in lines])

    def say(self, text: str, *, store_only: bool = False) -> None:
        """Never blocks: a slow console must not delay heartbeats."""
        prefix = STORE_ONLY if store_only else b""
        self._notes.put([prefix + line for line in text.encode(errors="replace").splitlines()])

    def wait_until_said(self) -> None:
        self._notes.join()

    def wait_until_stored(self) -> None:
        """Return once all that was written is in the datastore. The answer comes on standard input."""
        self.wait_until_said()
        for stream in self._locks:
            self.write(stream, [FLUSH_REQUEST])
        os.read(0, 1)

    def _write_notes(self) -> None:
        while True:
            self.write(STDERR, self._notes.get())
            self._notes.task_done()
