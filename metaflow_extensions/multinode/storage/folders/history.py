"""A folder's snapshots: the main node adds the nodes' parts to them and prunes, and anyone fetches."""

import io
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ...gang.control.snapshots import Pruned
from ...gang.errors import GangError
from ...gang.failure import name_all, name_some
from ..lineage import Fence, Holds, Lineage, unfenced
from . import layout, transfer, union
from .layout import Damaged, Snapshot, StoredFolder, Tree
from .transfer import Pool

_log = logging.getLogger(__name__)


class History:
    def __init__(
        self, stored: StoredFolder, num_nodes: int, say: Callable[[str], None], fence: Fence = unfenced
    ) -> None:
        self._lineage = Lineage(layout.FORMAT, [stored.own], say, fence)
        self._stored, self._num_nodes, self._say = stored, num_nodes, say
        self._lock = threading.Lock()  # A commit may outlast its round.
        self._told: set[str] = set()
        self._snapshot, self._is_shared = Snapshot(), True
        self._stale: set[tuple[str, str]] = set()
        self.newest: str | None = None
        self.size = 0  # of what a restart gives a node, if the folder is shared

    @property
    def taken_at(self) -> float:
        return self._snapshot.taken_at

    def begin(self, is_shared: bool, source: Callable[[], StoredFolder] | None = None) -> None:
        """Find the snapshot that a round starts from: the gang's newest, or else a copy of the source's."""
        with self._lock:
            self._lineage.discard(["parts/"], store=self._stored.failed)  # of an earlier attempt
            self._is_shared, self._stale, self.newest = is_shared, set(), self._stored.newest()
            self._snapshot = self._usable(self._stored.snapshot(self.newest))
            if self.newest is None and source:
                with _held(found := source(), newest := found.newest()):
                    self._adopt(found, newest)

    def commit(self, part_keys: Sequence[str | None], taken_at: float) -> None:
        """Store the next snapshot, from each node's part. A node that has changed nothing has none."""
        with self._lock:
            own = self._stored.own
            parts = {node: layout.read_part(own, key) for node, key in enumerate(part_keys) if key}
            if parts or not (self.newest or "").startswith(f"{self._stored.run}/"):
                layers, stale = self._snapshot.layers, set(self._stale)
                parts = union.without_stale(layers, parts, stale) if self._is_shared else parts
                layers = union.apply(layers, parts, self._is_shared)
                self._store(replace(self._snapshot, layers=layers, taken_at=taken_at))
                self._stale = stale
                if self._is_shared:
                    self.size = layout.size_of(union.on_node(layers, 0, is_shared=True))
                    self._tell_of_versions()

    def _usable(self, snapshot: Snapshot) -> Snapshot:
        if not self._is_shared and not snapshot.knows_writers:
            raise GangError("an earlier release stored it without each file's node. Leave out shared=False")
        if not self._is_shared and (absent := [node for node in snapshot.layers if node >= self._num_nodes]):
            raise GangError(
                f"it has files of {name_all('node', absent)}, which no node of this gang would get. Leave "
                f"out shared=False, or run on {max(absent) + 1} nodes"
            )
        return snapshot

    def _adopt(self, source: StoredFolder, name: str | None) -> None:
        """Its pieces are copied, since the source may prune them or be deleted."""
        snapshot, run = self._usable(source.snapshot(name)), self._stored.run

        def copy(its_run: str, piece: str) -> None:
            self._stored.own.put(layout.piece_key(piece), io.BytesIO(source.piece(its_run, piece)))

        with Pool(threading.Event()) as pool:
            for place in {(block.run, block.piece) for block in layout.blocks_in(snapshot.layers.values())}:
                pool.run(copy, *place)
            pool.wait()
        layers = {
            node: {
                path: entry._replace(blocks=tuple(block._replace(run=run) for block in entry.blocks))
                for path, entry in tree.items()
            }
            for node, tree in snapshot.layers.items()
        }
        self._store(replace(snapshot, layers=layers, taken_at=snapshot.taken_at or time.time()))

    def _store(self, snapshot: Snapshot) -> None:
        own = self._stored.own
        keys, needed = own.list(), self._piece_keys(snapshot.layers.values())
        if missing := needed.difference(keys):
            raise Pruned(f"{min(missing)} has been deleted from {own}")
        key, manifest = layout.encode(f"snapshots/{layout.FORMAT.next_number(keys)}", snapshot)
        self._lineage.commit(key, manifest)
        needed |= self._piece_keys(self._snapshot.layers.values())
        before = (self.newest or "").partition("/")[2]
        self.newest, self._snapshot = f"{self._stored.run}/{key}", snapshot
        for held in (f"snapshots/{each}" for each in self._lineage.held(keys)):
            with suppress(Damaged):  # Its reader came too late.
                needed |= {held, *self._piece_keys(layout.read_snapshot(own, held).layers.values())}
        # No node uploads during a commit, so a piece that nothing names is not about to be named.
        self._lineage.prune(keys, needed | {before})

    def _piece_keys(self, trees: Iterable[Tree]) -> set[str]:
        blocks = layout.blocks_in(trees)
        return {layout.piece_key(block.piece) for block in blocks if block.run == self._stored.run}

    def _tell_of_versions(self) -> None:
        made = {
            new: path for new, path in union.whole(self._snapshot.layers)[1].items() if path not in self._told
        }
        if made:
            self._told.update(made.values())
            self._say(
                f"Nodes wrote different bytes to the same path in folder {self._stored.name!r}: "
                f"{name_some(list(map(repr, sorted(set(made.values())))))}. Each keeps its own. A download "
                f"has the lowest node's there, and the others' under names such as {min(made)!r}."
            )


@contextmanager
def _held(stored: StoredFolder, snapshot: str | None) -> Iterator[None]:
    """A Trainer may replace its checkpoint in less time than that takes to fetch."""
    with Holds() as holds:
        if snapshot:
            holds.take(stored.stores[snapshot.partition("/")[0]], snapshot.rpartition("/")[2])
        yield


def download(stored: StoredFolder, to: Path) -> None:
    """The newest snapshot. If a node was lost after it, also what the others had written since."""
    newest = stored.newest()
    while True:
        try:
            with _held(stored, newest):
                return _download(stored, newest, to)
        except Damaged:
            # The hold came too late, or this reader may not write one.
            if newest == (newest := stored.newest()):
                raise


def _download(stored: StoredFolder, newest: str | None, to: Path) -> None:
    snapshot = stored.snapshot(newest)
    # Keys sort by time, so each node's last part stays.
    keys = {int(key.split("-")[-2]): key for key in sorted(stored.failed.list())}
    parts = {node: layout.read_part(stored.failed, key) for node, key in keys.items()}
    before, later = union.whole(snapshot.layers)[0], {}
    for node, part in parts.items():
        if part.follows == newest:
            was = part.replaced if snapshot.knows_writers else {path: before[path].content for path in before}
            # Nothing leaves the snapshot: the checkpoint that was to replace an old one may be unfinished.
            later[node] = replace(part, replaced={path: was[path] for path in part.entries if path in was})
    tree = union.whole(union.apply(snapshot.layers, later, is_shared=True))[0]
    if any(path not in before or before[path].content != entry.content for path, entry in tree.items()):
        _log.warning(
            "Folder %r has files from after the gang's last snapshot, but not those of a node that was lost.",
            stored.name,
        )
    transfer.fetch(stored, tree, to, to, threading.Event())
