"""A local copy of a folder that a gang still writes to."""

import fnmatch
import shutil
import tempfile
import threading
from pathlib import Path

from . import layout, transfer, union
from .layout import Entry, StoredFolder, Tree

CHECKPOINTS = ("checkpoint*/*", "*.ckpt*", "*.pt", "*.pth*", "*.bin", "*.safetensors", "*.distcp")
MAX_BYTES = 16 << 20


def is_for_watching(path: str, entry: Entry) -> bool:
    if "tfevents" in path.rpartition("/")[2]:  # TensorBoard's own rule
        return True
    is_checkpoint = any(fnmatch.fnmatch(f"/{path}".lower(), f"*/{pattern}") for pattern in CHECKPOINTS)
    return not is_checkpoint and layout.size_of({path: entry}) <= MAX_BYTES


class Follower:
    """Files change in place, since TensorBoard keeps them open. It deletes only what it has copied."""

    def __init__(self, stored: StoredFolder, root: Path, takes_all: bool) -> None:
        self._stored, self._root, self._takes_all = stored, root, takes_all
        self._have: Tree = {}

    def update(self) -> tuple[int, int]:
        """Returns the numbers of files that have changed, and that are left out."""
        newest = self._stored.newest()
        while True:
            try:
                return self._match(union.whole(self._stored.snapshot(newest).layers)[0])
            except layout.Damaged:
                # The gang prunes its old snapshots.
                if newest == (newest := self._stored.newest()):
                    raise

    def _match(self, tree: Tree) -> tuple[int, int]:
        files = {path: entry for path, entry in tree.items() if entry.kind == "file"}
        wanted = {
            path: entry for path, entry in files.items() if self._takes_all or is_for_watching(path, entry)
        }
        for path in self._have.keys() - wanted.keys():
            (self._root / path).unlink(missing_ok=True)
            del self._have[path]
        tails = {path: tail for path, entry in wanted.items() if (tail := self._lacking(path, entry))}
        self._root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".multinode-", dir=self._root) as name:
            staging = Path(name)
            numbered = {str(number): tail for number, (_, tail) in enumerate(tails.values())}
            transfer.fetch(self._stored, numbered, staging, staging, threading.Event())
            for number, (path, (start, _)) in enumerate(tails.items()):
                (target := self._root / path).parent.mkdir(parents=True, exist_ok=True)
                if target.is_symlink():
                    target.unlink()
                target.touch()
                with target.open("r+b") as file, (staging / str(number)).open("rb") as tail_file:
                    file.seek(start)
                    shutil.copyfileobj(tail_file, file)
                    file.truncate()
        self._have = wanted
        return len(tails), len(files) - len(wanted)

    def _lacking(self, path: str, entry: Entry) -> tuple[int, Entry] | None:
        """From where the local file differs, and the rest from there."""
        target, same = self._root / path, 0
        is_there = target.is_file() and not target.is_symlink()
        if is_there and path in self._have and self._have[path].content == entry.content:
            return None
        if is_there:
            with target.open("rb") as file:
                for block in entry.blocks:
                    if layout.digest_of(file.read(block.length)) != block.digest:
                        break
                    same += 1
                if same == len(entry.blocks) and not file.read(1):
                    return None
        start = sum(block.length for block in entry.blocks[:same])
        return start, Entry("file", entry.blocks[same:], mode=0o600)
