"""Notices that code which saves in its own way carries on: it reads a file that an earlier lap wrote."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..spec import Past

# A rank may write for this long after the main node's last report.
SLACK_SECONDS = 3


class ReadBack:
    def __init__(self, past: Past, datastore_root: str) -> None:
        self.written_at = past.read_back_at  # of the newest such file
        self._until, self._ours = past.reported_at + SLACK_SECONDS, os.path.realpath(datastore_root)

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook, so what it raises would fail the step's own call."""
        if event == "open":
            with suppress(OSError, TypeError, ValueError):
                path, is_read = os.fsdecode(arguments[0]), arguments[2] & os.O_ACCMODE == os.O_RDONLY
                written_at = os.stat(path).st_mtime if is_read and not path.endswith(".pyc") else 0
                if self.written_at < written_at <= self._until and self._is_own(Path(path).resolve()):
                    self.written_at = written_at

    def _is_own(self, path: Path) -> bool:
        """Every lap writes to the datastore."""
        return path.is_file() and not path.is_relative_to(self._ours)
