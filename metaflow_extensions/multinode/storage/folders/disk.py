"""Where folders lie on a machine's disk. A directory is in use for as long as a process holds its lock."""

import fcntl
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...gang.errors import GangError
from . import transfer

DEFAULT_ROOT = "/var/tmp"  # /tmp is often in memory, and TMPDIR may differ from one attempt to the next.
DOWNLOAD = "download"
DOWNLOAD_SECONDS = 24 * 3600  # how long a download stays after it was made, if its process has ended


class Claim:
    """An empty directory below `root`, which is this process's until it ends or calls `release`."""

    def __init__(self, root: str | None, name: str) -> None:
        """The directory gets `name`, or a number after it if that is in use."""
        home = Path(os.path.realpath(os.path.expanduser(root or DEFAULT_ROOT)), f"multinode-{os.getuid()}")
        try:
            home.mkdir(0o700, parents=True, exist_ok=True)
            if home.lstat().st_uid != os.getuid():
                raise PermissionError("it belongs to another user")
            with _locked(home, fcntl.LOCK_EX):
                _sweep(home)
                names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
                self.path = next(home / each for each in names if not (home / each).exists())
                self.path.mkdir()
                self._fd = os.open(self.path, os.O_RDONLY)
                fcntl.flock(self._fd, fcntl.LOCK_EX)
        except OSError as error:
            raise GangError(
                f"Folders cannot be kept in {home}: {error}. Set METAFLOW_MULTINODE_SCRATCH_DIRECTORY to a "
                "directory that you may write to."
            ) from None

    def release(self) -> None:
        with suppress(OSError):
            transfer.remove(self.path)
        os.close(self._fd)


def _sweep(home: Path) -> None:
    """Delete what killed nodes have left, and old downloads."""
    for directory in home.iterdir():
        with suppress(OSError), _locked(directory, fcntl.LOCK_EX | fcntl.LOCK_NB):
            is_recent = time.time() - directory.stat().st_mtime < DOWNLOAD_SECONDS
            if not (directory.name.partition(".")[0] == DOWNLOAD and is_recent):
                transfer.remove(directory)


@contextmanager
def _locked(directory: Path, operation: int) -> Iterator[None]:
    fd = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(fd, operation)
        yield
    finally:
        os.close(fd)
