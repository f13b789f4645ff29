"""A file or folder on a file system that the nodes share, as a copy on the node's own disk."""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from ..store import BLOCK_BYTES
from .source import Source, digest_of, in_threads

MOUNT = "Every node must have it mounted there, as by @batch(efs_volumes=...) or host_volumes"


class DiskSource(Source):
    def __init__(self, path: str) -> None:
        super().__init__(absolute := os.path.abspath(os.path.expanduser(path)), absolute, absolute)

    def fetch(self, target: Path) -> str:
        root = Path(self.address)

        def copy(name: Path) -> tuple[str, str]:
            digest = hashlib.sha256()
            with (root / name).open("rb") as original, (target / name).open("wb") as own:
                while block := original.read(BLOCK_BYTES):
                    digest.update(block)
                    own.write(block)
            shutil.copymode(root / name, target / name)
            return str(name), digest.hexdigest()

        try:
            found = dict(self._walk(Path()))
            # That is what a mount point looks like with nothing mounted.
            if not (files := {name: stamp for name, stamp in found.items() if stamp}):
                raise self.error(f"the folder has no file. {MOUNT}")
            self.require_room(sum(size for size, _ in files.values()), target.parent)
            for name in found.keys() - files.keys():
                (target / name).mkdir(parents=True, exist_ok=True)
            digest = digest_of(in_threads(copy, files))
            if dict(self._walk(Path())) != found:
                raise self.error("it changed while it was copied. Let whatever writes there finish first")
        except OSError as error:
            raise self.error(error if root.exists() else f"there is no such path. {MOUNT}") from None
        return digest

    def _walk(
        self, name: Path, above: tuple[Path, ...] = ()
    ) -> Iterator[tuple[Path, tuple[int, int] | None]]:
        """Folders, and files with their size and time. Links are followed, as a model's cache needs."""
        status = (path := self.address / name).stat()
        if stat.S_ISREG(status.st_mode):
            yield name, (status.st_size, status.st_mtime_ns)
        elif not stat.S_ISDIR(status.st_mode):
            raise self.error(f"{path} is neither a file nor a folder")
        elif (real := path.resolve()) in above:
            raise self.error(f"the link {path} leads to a folder that holds it")
        else:
            yield name, None
            for child in os.listdir(path):
                yield from self._walk(name / child, (*above, real))
