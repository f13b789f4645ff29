"""One running container."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .network import Link

_REAPER = Path(__file__).with_name("reaper.py")
# Where a task unpacks Metaflow itself: hundreds of files, which take longer to delete once they are on disk.
_UNPACKED_METAFLOW = "work/metaflow/.mf_code"


class Container:
    """A command under a reaper, in `folder/work`, with its output in `folder/output.log`."""

    def __init__(self, command: list[str], environ: dict[str, str], folder: Path, link: Link) -> None:
        self.folder = folder
        self.link = link
        self._log = folder / "output.log"
        self._log.touch()
        pid_reader, pid_writer = os.pipe()
        with open(pid_reader, "rb") as report:
            with open(pid_writer, "wb"):
                self._reaper = link.enter(
                    lambda: subprocess.Popen(
                        [sys.executable, "-I", "-S", str(_REAPER), str(pid_writer), *command],
                        env=environ,
                        cwd=folder / "work",
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.STDOUT,
                        bufsize=0,
                        pass_fds=[pid_writer],
                        start_new_session=True,
                    )
                )
            self.pid = int(report.read() or 0) or None

    def follow(self, on_lines: Callable[[list[str]], None]) -> int:
        """Pass the output on until every process has ended, and return the first one's status."""
        assert self._reaper.stdout
        partial = b""
        with self._reaper.stdout as pipe, self._log.open("ab", buffering=0) as log:
            while chunk := pipe.read(1 << 16):
                log.write(chunk)
                *lines, partial = (partial + chunk).split(b"\n")
                on_lines([line.decode(errors="replace") for line in lines])
        on_lines([partial.decode(errors="replace")])
        status = self._reaper.wait()
        unpacked = self.folder / _UNPACKED_METAFLOW
        threading.Thread(target=lambda: shutil.rmtree(unpacked, ignore_errors=True), daemon=True).start()
        return status

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def handles_sigterm(self) -> bool:
        with suppress(OSError):
            if caught := re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{self.pid}/status").read_text()):
                return bool(int(caught[1], 16) >> (signal.SIGTERM - 1) & 1)
        return True

    def terminate(self) -> None:
        """Send SIGTERM to the first process alone."""
        assert self._reaper.stdin
        with suppress(BrokenPipeError, ValueError):
            self._reaper.stdin.write(b"\n")

    def kill(self) -> None:
        assert self._reaper.stdin
        self._reaper.stdin.close()
