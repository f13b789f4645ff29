"""Moves files to and from content-addressed pieces, a few at a time."""

import io
import os
import shutil
import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ...gang.errors import GangError
from ..store import THREADS
from . import layout
from .layout import Block, StoredFolder, Tree

PIECE_BYTES = 4 << 20  # boto3 sends this much in one request
PACKED_BYTES = 256 << 10  # Smaller blocks share a piece, to save requests.


class Interrupted(Exception):
    """The work is no longer wanted."""


class Pool(ThreadPoolExecutor):
    """Runs calls in threads, and makes the caller wait so that few hold memory at once."""

    def __init__(self, cancelled: threading.Event) -> None:
        super().__init__(THREADS)
        self._cancelled, self._running = cancelled, deque[Future[None]]()

    def run(self, work: Callable[..., None], *arguments: object) -> None:
        if self._cancelled.is_set():
            raise Interrupted
        self.wait(but=THREADS)
        self._running.append(self.submit(work, *arguments))

    def wait(self, but: int = 0) -> None:
        while len(self._running) > but:
            self._running.popleft().result()


class Upload:
    """Stores the blocks that `known` lacks. Each is added to it once its piece is stored."""

    def __init__(self, stored: StoredFolder, known: dict[str, Block], pool: Pool) -> None:
        self._stored, self._known, self._pool = stored, known, pool
        self._added: set[str] = set()
        self._pack: dict[str, bytes] = {}
        self._pack_bytes = 0

    def add(self, data: bytes) -> str:
        digest = layout.digest_of(data)
        if digest not in self._known and digest not in self._added:
            self._added.add(digest)
            if len(data) >= PACKED_BYTES:
                self._pool.run(self._put, {digest: data})
            else:
                self._pack[digest] = data
                self._pack_bytes += len(data)
                if self._pack_bytes >= PIECE_BYTES:
                    self._send_pack()
        return digest

    def finish(self) -> None:
        if self._pack:
            self._send_pack()
        self._pool.wait()

    def _send_pack(self) -> None:
        self._pool.run(self._put, self._pack)
        self._pack, self._pack_bytes = {}, 0

    def _put(self, blocks: dict[str, bytes]) -> None:
        data, start = b"".join(blocks.values()), 0
        piece = layout.digest_of(data) if len(blocks) > 1 else next(iter(blocks))
        self._stored.own.put(layout.piece_key(piece), io.BytesIO(data))
        for digest, block in blocks.items():
            self._known[digest] = Block(digest, self._stored.run, piece, start, len(block))
            start += len(block)


def fetch(stored: StoredFolder, tree: Tree, root: Path, staging: Path, cancelled: threading.Event) -> None:
    """Put the entries below `root`. Each file is made whole in `staging`, on the same disk, then moved."""
    with tempfile.TemporaryDirectory(prefix=".multinode-", dir=staging) as directory:
        files = (path for path, entry in tree.items() if entry.kind == "file")
        staged = {path: Path(directory, str(number)) for number, path in enumerate(files)}
        _fill(stored, {file: tree[path].blocks for path, file in staged.items()}, cancelled)
        for path, entry in sorted(tree.items()):
            target = root / path
            is_directory = target.is_dir() and not target.is_symlink()
            if is_directory and entry.kind != "directory":
                raise GangError(f"{target} is a directory, and the gang's folder has a {entry.kind} there.")
            if not is_directory:
                target.unlink(missing_ok=True)
            if entry.kind == "directory":
                target.mkdir(exist_ok=True)
            elif entry.kind == "link":
                target.symlink_to(entry.target)
            else:
                staged[path].chmod(entry.mode & 0o777)
                # Code that resumes, or deletes old checkpoints, often goes by these times.
                os.utime(staged[path], ns=(entry.modified_ns, entry.modified_ns))
                staged[path].replace(target)
    for path, entry in tree.items():
        if entry.kind == "directory" and entry.modified_ns:
            os.utime(root / path, ns=(entry.modified_ns, entry.modified_ns))


def _fill(stored: StoredFolder, files: dict[Path, Collection[Block]], cancelled: threading.Event) -> None:
    uses: dict[tuple[str, str], list[tuple[Path, int, Block]]] = defaultdict(list)
    for file, blocks in files.items():
        file.touch()
        offset = 0
        for block in blocks:
            uses[block.run, block.piece].append((file, offset, block))
            offset += block.length

    def write(run: str, piece: str) -> None:
        data = stored.piece(run, piece)
        for file, offset, block in uses[run, piece]:
            with file.open("r+b") as opened:
                opened.seek(offset)
                opened.write(data[block.start : block.start + block.length])

    with Pool(cancelled) as pool:
        for run, piece in uses:
            pool.run(write, run, piece)
        pool.wait()


def remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    path.chmod(0o700)
    try:
        shutil.rmtree(path)
    except PermissionError:  # A directory in it is read-only.
        for child in path.iterdir():
            remove(child)
        path.rmdir()
