"""Where checkpoints and folders are kept: the interface, and a directory that fulfils it."""

import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

BLOCK_BYTES = 1 << 20
THREADS = 8  # for one store's requests. boto3 keeps 10 connections.
_WRITE_BACK_BYTES = 16 * BLOCK_BYTES
_PARTIAL = ".partial"


class BlobStore(Protocol):
    """One gang's blobs, under keys such as "folder/name". Safe to use from several threads."""

    def put(self, key: str, source: IO[bytes]) -> None:
        """Store a seekable file, from its start. Readers see all of it or nothing."""

    def get(self, key: str, target: IO[bytes], start: int = 0, length: int | None = None) -> None:
        """Write the blob to `target`, from `start` and up to `length` bytes. FileNotFoundError if absent."""

    def list(self) -> list[str]:
        """The keys of all finished puts."""

    def names(self, prefix: str = "") -> Sequence[str]:
        """The keys and folders that begin with `prefix`, without what is in a folder. That ends in "/"."""

    def delete(self, key: str) -> None:
        """Remove a blob, if it exists. A key that ends in "/" removes all below it, unfinished puts too."""


class DirectoryStore:
    """Blobs as files under `root`, which the first put creates."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = Path(root).absolute()

    def __str__(self) -> str:
        return str(self._root)

    def path_of(self, key: str) -> Path:
        return self._root / key

    def put(self, key: str, source: IO[bytes]) -> None:
        path = self.path_of(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}{_PARTIAL}")
        try:
            with partial.open("wb") as file:
                while block := source.read(BLOCK_BYTES):
                    file.write(block)
                    _start_writing_back(file)
                file.flush()
                # Or a power cut could leave the commit marker on disk without the data that it vouches for.
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def create(self, key: str, content: bytes) -> None:
        """Store it unless the key exists. Of those who try at once, one at most succeeds."""
        path = self.path_of(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}{_PARTIAL}")
        try:
            partial.write_bytes(content)
            with suppress(FileExistsError):
                os.link(partial, path)
        finally:
            partial.unlink(missing_ok=True)

    def append(self, key: str, size: int, more: Iterable[bytes]) -> None:
        """Put `more` behind the blob's first `size` bytes. A reader may see a part of it."""
        with self.path_of(key).open("r+b") as file:
            if file.seek(0, os.SEEK_END) != size:
                raise OSError(f"{file.name} does not have the {size} bytes that were stored.")
            file.writelines(more)

    def get(self, key: str, target: IO[bytes], start: int = 0, length: int | None = None) -> None:
        with self.path_of(key).open("rb") as file:
            end = os.fstat(file.fileno()).st_size if length is None else start + length
            file.seek(start)
            while block := file.read(max(0, min(BLOCK_BYTES, end - file.tell()))):
                target.write(block)

    def list(self) -> list[str]:
        return sorted(
            Path(folder, name).relative_to(self._root).as_posix()
            for folder, _, names in os.walk(self._root, onerror=_raise_unless_missing)
            for name in names
            if not name.endswith(_PARTIAL)
        )

    def names(self, prefix: str = "") -> Sequence[str]:
        folder = prefix[: prefix.rfind("/") + 1]
        _, folders, files = next(os.walk(self.path_of(folder), onerror=_raise_unless_missing), ("", [], []))
        found = (folder + name for name in (*files, *(f"{each}/" for each in folders)))
        return sorted(name for name in found if name.startswith(prefix) and not name.endswith(_PARTIAL))

    def delete(self, key: str) -> None:
        path = self.path_of(key)
        if not key.endswith("/"):
            path.unlink(missing_ok=True)
        elif path.exists():
            shutil.rmtree(path)


@dataclass(frozen=True)
class Below:
    """The blobs of another store whose keys begin with `prefix`."""

    store: BlobStore
    prefix: str

    def __str__(self) -> str:
        return f"{str(self.store).rstrip('/')}/{self.prefix}"

    def put(self, key: str, source: IO[bytes]) -> None:
        self.store.put(self.prefix + key, source)

    def get(self, key: str, target: IO[bytes], start: int = 0, length: int | None = None) -> None:
        self.store.get(self.prefix + key, target, start, length)

    def list(self) -> list[str]:
        return [key.removeprefix(self.prefix) for key in self.store.list() if key.startswith(self.prefix)]

    def names(self, prefix: str = "") -> Sequence[str]:
        return [name.removeprefix(self.prefix) for name in self.store.names(self.prefix + prefix)]

    def delete(self, key: str) -> None:
        self.store.delete(self.prefix + key)


def local_file(store: BlobStore, key: str) -> Path | None:
    if isinstance(store, Below):
        return local_file(store.store, store.prefix + key)
    return store.path_of(key) if isinstance(store, DirectoryStore) else None


def _start_writing_back(file: IO[bytes]) -> None:
    """Linux then has the disk work while the rest is copied, which takes a quarter off a large put."""
    if sys.platform == "linux" and (end := file.tell()) and not end % _WRITE_BACK_BYTES:
        os.posix_fadvise(file.fileno(), end - _WRITE_BACK_BYTES, _WRITE_BACK_BYTES, os.POSIX_FADV_DONTNEED)


def _raise_unless_missing(error: OSError) -> None:
    # An unreadable directory must not pass for an empty one, or training would start over.
    if not isinstance(error, FileNotFoundError):
        raise error
