"""A folder's snapshots: the main node merges the nodes' parts into them and prunes, and anyone fetches."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...gang.errors import GangError
from ...gang.failure import name_all, name_some
from . import layout, transfer
from .layout import Damaged, Manifest, StoredFolder, Tree
from .transfer import Pool
from .union import Conflicts, Union, unfinished

KEPT_SNAPSHOTS = 2
_log = logging.getLogger(__name__)


class History:
    def __init__(self, stored: StoredFolder, patience: float, say: Callable[[str], None]) -> None:
        self._stored, self._patience, self._say = stored, patience, say
        self._unfinished: tuple[list[str], float] = ([], 0.0)  # its files, and since when
        self._lock = threading.Lock()  # A commit may outlast its round.
        self._warned: set[str] = set()
        self._newest: str | None = None
        self._newest_tree: Tree = {}
        self._start_from_newest()

    def begin(self) -> str | None:
        """The snapshot that the nodes of a round start from."""
        with self._lock:
            with self._tidying():
                self._stored.failed.delete("parts/")  # of an earlier attempt
            self._newest = self._stored.newest()
            self._newest_tree = self._stored.snapshot(self._newest).entries
            self._start_from_newest()
            return self._newest

    def commit(self, part_keys: Sequence[str], *, is_shared: bool, may_wait: bool) -> str | None:
        """Store the union of one part for each node, and return the snapshot's name.

        With `is_shared` the nodes are about to get it, and their next parts follow it. With `may_wait`
        nothing is stored if a directory looks unfinished, until it has stayed so for the patience.
        """
        with self._lock:
            for node, key in enumerate(part_keys):
                if self._part_keys.get(node) != key:
                    self._parts[node] = layout.read_manifest(self._stored.own, key)
                    self._part_keys[node] = key
            tree, conflicts = self._union.update(self._parts)
            if may_wait and self._should_wait(tree):
                return None
            self._warn(conflicts)
            if tree != self._newest_tree or not (self._newest or "").startswith(f"{self._stored.run}/"):
                self._store(tree)
            if is_shared:
                self._start_from_newest()
            return self._newest

    def _should_wait(self, tree: Tree) -> bool:
        files = unfinished(tree, self._newest_tree)
        if files != self._unfinished[0]:
            self._unfinished = files, time.monotonic()
        return bool(files) and time.monotonic() - self._unfinished[1] < self._patience

    def _start_from_newest(self) -> None:
        self._union = Union(self._newest_tree)
        self._parts: dict[int, Manifest] = {}
        self._part_keys: dict[int, str] = {}

    def _store(self, tree: Tree) -> None:
        own, snapshot = self._stored.own, Manifest(tree)
        keys = own.list()
        if missing := self._piece_keys(snapshot).difference(keys):
            raise GangError(f"{min(missing)} has been deleted from {own}")
        earlier = layout.snapshot_keys(keys)
        number = int(earlier[-1].partition("/")[2][:8]) + 1 if earlier else 1
        key = layout.write_manifest(own, f"snapshots/{number:08d}", snapshot)
        self._newest, self._newest_tree = f"{self._stored.run}/{key}", tree
        # No node uploads during a commit, so a piece that nothing names is not about to be named.
        with self._tidying():
            kept = earlier[1 - KEPT_SNAPSHOTS :]
            older = (layout.read_manifest(own, each) for each in kept)
            needed = self._piece_keys(snapshot, *self._union.parts.values(), *older)
            with Pool(threading.Event()) as pool:
                for unneeded in set(keys).difference(needed, kept, self._part_keys.values()):
                    pool.run(own.delete, unneeded)
                pool.wait()

    @contextmanager
    def _tidying(self) -> Iterator[None]:
        """Wasted space is no reason to stop a gang."""
        try:
            yield
        except Exception as error:
            self._say(f"Warning: old files of folder {self._stored.name!r} could not be deleted: {error}")

    def _piece_keys(self, *manifests: Manifest) -> set[str]:
        blocks = (block for manifest in manifests for block in manifest.blocks)
        return {layout.piece_key(block.piece) for block in blocks if block.run == self._stored.run}

    def _warn(self, conflicts: Conflicts) -> None:
        if paths := sorted(conflicts.keys() - self._warned):
            self._warned.update(paths)
            nodes = set().union(*(conflicts[path] for path in paths))
            self._say(
                f"Warning: {name_all('node', nodes)} wrote different bytes to the same path in folder "
                f"{self._stored.name!r}: {name_some(list(map(repr, paths)))}. The lowest "
                "node's version is kept. Write such a file on one rank, or put the rank in its name."
            )


def download(stored: StoredFolder, to: Path) -> None:
    """The newest snapshot. If the gang failed after it, also what its nodes had written since."""
    newest = stored.newest()
    while True:
        try:
            return _download(stored, newest, to)
        except Damaged:
            # A gang that still runs prunes its old snapshots.
            if newest == (newest := stored.newest()):
                raise


def _download(stored: StoredFolder, newest: str | None, to: Path) -> None:
    tree = stored.snapshot(newest).entries
    # Keys sort by time, so each node's last part stays.
    keys = {int(key.split("-")[-2]): key for key in sorted(stored.failed.list())}
    parts = {node: layout.read_manifest(stored.failed, key) for node, key in keys.items()}
    later, _ = Union({}).update({node: part for node, part in parts.items() if part.follows == newest})
    # Nothing leaves the snapshot: the checkpoint that was to take an old one's place may be unfinished.
    later = {path: entry for path, entry in later.items() if tree.get(path, entry).kind == entry.kind}
    later = {path: entry for path, entry in later.items() if all(map(later.get, layout.parents(path)))}
    if any(path not in tree or tree[path].content != entry.content for path, entry in later.items()):
        _log.warning(
            "The gang failed, and folder %r has files from after its last snapshot. A checkpoint among "
            "them may be incomplete.",
            stored.name,
        )
    tree = tree | later
    transfer.fetch(stored, tree, to, to, threading.Event())
