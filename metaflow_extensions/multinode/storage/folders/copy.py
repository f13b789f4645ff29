"""One node's copy of a folder: it is made to match a snapshot, and its changes are stored as a part."""

import os
import shutil
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...gang.control.folder_messages import Capture, Captured
from ...gang.errors import GangError
from ...gang.machine.memory import readable
from ...gang.machine.witness import Witness
from ...gang.node.folders import FolderState
from . import layout, reading, transfer, union
from .layout import Block, Entry, Part, StoredFolder, Tree, parents
from .mirror import Mirror
from .stamps import Stamp, Stamps, differing, scan

Held = dict[str, tuple[Stamp, Entry]]
MAX_NAMED = 100  # of the files that are taken back


class Copy:
    """Its calls may come from any thread. Those that use the datastore run one at a time."""

    def __init__(self, root: Path, stored: StoredFolder, node: int, settle: float) -> None:
        self.path, self._stored, self._node, self._settle = root, stored, node, settle
        self._lock, self._cancelled = threading.Lock(), threading.Event()
        self.witness, self.mirror = Witness(root, {}), Mirror(root)
        self._base: Held = {}  # as of the last snapshot
        self._read: Held = {}  # uploaded since
        self._known: dict[str, Block] = {}  # by digest
        self._rewritten: set[str] = set()  # since they were stored, which a stamp may be too coarse to show
        self._next: tuple[Held, set[str]] = {}, set()  # the base and the rewritten files, after a commit
        self._seen: Stamps = {}
        self._written_at = self._appended_at = 0.0
        self._before_save: Stamps | None = None
        self._is_stored_to_the_end = True
        self.restored: set[str] = set()  # the paths with which the round began

    def cancel(self) -> None:
        """End the call that is running, soon."""
        self._cancelled.set()

    def close(self) -> None:
        self.witness.close()

    def restore(self, snapshot: str | None, is_shared: bool, bookends: Mapping[int, Sequence[str]]) -> None:
        """Make the folder hold the snapshot and nothing else. No rank is using it."""
        with self._lock:
            self._cancelled.clear()
            self.witness.hear()
            self._rewritten |= self.witness.take_finished() | self.witness.unfinished()
            self.witness.close()
            if self.path.is_symlink():
                self.path.unlink()
            self.path.mkdir(exist_ok=True)
            self._match(self._tree(snapshot, is_shared), scan(self.path), set(), is_shared)
            self.witness, self.mirror = Witness(self.path, bookends), Mirror(self.path)
            self._before_save, self._is_stored_to_the_end, self.restored = None, False, set(self._base)

    def share(self, snapshot: str | None) -> None:
        """Take in other nodes' files, just after this node's part went into the snapshot."""
        with self._lock:
            self.path.mkdir(exist_ok=True)
            tree, now = self._tree(snapshot, is_shared=True), self._scan(must_look=True)
            # Threads may still be writing, and their files stay as they are.
            in_use = (self._changed(now) | self.witness.open) & now.keys()
            self._match(tree, now, in_use, is_shared=True)
            self.witness.hear()
            self._rewritten |= self.witness.take_finished() & in_use

    def look(self, is_well: bool) -> FolderState:
        """While an upload runs, only the witness looks."""
        if not self._lock.acquire(blocking=False):
            self.witness.look(True, is_well)
            return FolderState(is_quiet=False, has_news=False, has_changed=True)
        try:
            now, rested = self._scan(is_well=is_well), time.monotonic() - self._settle
            changed, unfinished = self._changed(now), self.witness.unfinished()
            whole = changed - unfinished
            news = whole if self._appended_at <= rested else whole - self.witness.appended
            return FolderState(self._written_at <= rested and whole == changed, bool(news), bool(whole))
        finally:
            self._lock.release()

    def begin_save(self) -> None:
        """What is written from now on counts only once an exact snapshot is asked for."""
        self._before_save = scan(self.path)

    def capture(self, how: Capture, exited: Collection[int] = ()) -> Captured:
        """Store this node's changes as a part. `exited` is as for `Witness.unfinished`."""
        with self._lock:
            part, result = self._capture(how, exited)
            if not (part.entries or part.replaced) or (result.changing and not how.insists):
                return result
            key = layout.write_part(self._stored.own, f"parts/{os.urandom(4).hex()}", part)
            return replace(result, key=key)

    def committed(self, is_last: bool) -> None:
        with self._lock:
            base, stored = self._next
            self.witness.forget_vouches(stored)
            self.mirror.forget()
            self._rewritten -= stored
            self._set_base(base)
            self._is_stored_to_the_end = is_last

    def store_for_download(self, exited: Collection[int]) -> None:
        """The gang ends without a last snapshot. People still get what this node has added, but no restart.

        What it has overwritten stays as in the snapshot, or it would not match a lost node's files.
        """
        with self._lock:
            if not self._is_stored_to_the_end:
                self._cancelled.clear()
                part, _ = self._capture(Capture(insists=True, rewinds=True, forgets=True), exited)
                stem = f"parts/{time.time_ns()}-node-{self._node}"
                layout.write_part(self._stored.failed, stem, replace(part, follows=self._stored.newest()))

    def _capture(self, how: Capture, exited: Collection[int]) -> tuple[Part, Captured]:
        if how.is_exact:
            self._before_save = None
        if how.forgets:
            self._read, self._known = {}, {}
        now, witness = self._scan(must_look=True), self.witness
        still_open, appended, vouched = witness.open, witness.appended, witness.vouched
        # Writes through a memory map leave a stamp as it is.
        mapped = (still_open if how.is_exact else vouched) - appended
        changed = self._changed(now) | (mapped & now.keys())
        torn = set() if how.is_exact else (changed & witness.unfinished(exited) & now.keys()) - vouched
        before_save = self._before_save
        unsaved = set() if before_save is None else (changed & differing(before_save, now)) - appended
        # The version that a torn file replaced is gone, so the files beside it must go as far back.
        is_behind = not self._rewritten.isdisjoint((torn - unsaved) & self._base.keys())
        older = (changed & self._base.keys()) - appended - torn - unsaved if how.rewinds else set()
        wanted = changed - torn - unsaved - older
        wanted |= {up for path in wanted for up in parents(path) if up in now and self._is_new(up, now)}
        moved = self._moved(wanted, now)
        self._read |= {} if how.forgets else {path: self._base[old] for path, old in moved.items()}
        unread = {
            path: now[path]
            for path in wanted & now.keys()
            if path in mapped or path not in self._read or self._read[path][0] != now[path]
        }
        growing = appended | mapped
        tree = reading.read(
            self.path, unread, growing, self._stored, self._known, how.copies_first, self._cancelled
        )
        self._read |= {path: (now[path], entry) for path, entry in tree.items()}
        changing = unread.keys() - tree.keys()
        part = self._part(wanted - changing, now, still_open - appended, moved)
        named = [sorted(paths)[:MAX_NAMED] for paths in (changing, torn - unsaved, unsaved, older)]
        room = shutil.disk_usage(self.path.parent).free + sum(stamp.size for stamp in now.values())
        return part, Captured(None, is_behind, room, *named)

    def _part(self, paths: set[str], now: Stamps, still_open: set[str], moved: dict[str, str]) -> Part:
        fresh = {path: self._read[path] for path in paths & now.keys()}
        base = {path: held for path, held in self._base.items() if path not in paths} | fresh
        for path, (stamp, entry) in list(base.items()):
            if path in still_open and path in fresh:
                base[path] = stamp._replace(changed_ns=0), entry  # It is read again once it is closed.
            # What is held back keeps its directory, unless a file has taken that one's place.
            for up in parents(path):
                if up not in base:
                    base[up] = self._base[up]
                elif not base[up][0].is_directory:
                    base.pop(path, None)
        self._next = base, paths
        replaced = (self._base.keys() - base.keys()) | (self._base.keys() & fresh.keys())
        return Part(
            {each: base[each][1] for path in fresh for each in (path, *parents(path))},
            {path: self._base[path][1].content for path in replaced},
            {path: old for path, old in moved.items() if path in fresh},
        )

    def _moved(self, paths: set[str], now: Stamps) -> dict[str, str]:
        """Renaming a directory leaves the stamps of its files as they were."""
        left = {
            (self._base[old][0], os.path.basename(old)): old
            for old in paths & self._base.keys()
            if not self._base[old][0].is_directory and self._base[old][0] != now.get(old)
        }
        found = {path: left.get((now[path], os.path.basename(path))) for path in paths & now.keys()}
        return {path: old for path, old in found.items() if old}

    def _is_new(self, path: str, now: Stamps) -> bool:
        return path not in self._base or self._base[path][0] != now[path]

    def _changed(self, now: Stamps) -> set[str]:
        base = {path: stamp for path, (stamp, _) in self._base.items()}
        return differing(base, now) | (self._rewritten & now.keys())

    def _scan(self, must_look: bool = False, is_well: bool = False) -> Stamps:
        now = scan(self.path)
        changed, self._seen = differing(self._seen, now), now
        self.witness.look(must_look or bool(changed), is_well)
        finished = self.witness.take_finished()
        self._rewritten = (self._rewritten | finished) & now.keys()
        for path in finished:
            self._read.pop(path, None)
        if changed:
            self._appended_at = time.monotonic()
        if changed - self.witness.appended:
            self._written_at = time.monotonic()
        return now

    def _tree(self, snapshot: str | None, is_shared: bool) -> Tree:
        return union.on_node(self._stored.snapshot(snapshot).layers, self._node, is_shared)

    def _match(self, tree: Tree, now: Stamps, in_use: set[str], is_shared: bool) -> None:
        files = {path for path in in_use if not now[path].is_directory}
        tree = {path: entry for path, entry in tree.items() if files.isdisjoint((path, *parents(path)))}
        spared = {each for path in in_use for each in (path, *parents(path))}
        changed, wanted = self._changed(now), dict(tree)
        for path in sorted(now, reverse=True):
            entry, is_directory = tree.get(path), now[path].is_directory
            if entry and is_directory and entry.kind == "directory":
                continue
            if path in spared or (entry and path not in changed and _alike(self._base[path][1], entry)):
                wanted.pop(path, None)
            else:
                transfer.remove(self.path / path)
        self._check_room(wanted, is_shared)
        transfer.fetch(self._stored, wanted, self.path, self.path.parent, self._cancelled)
        self._seen = scan(self.path)
        stamps = now | {path: stamp for path, stamp in self._seen.items() if path in wanted}
        own = {path: self._base[path] for path in spared & self._base.keys()}
        self._rewritten &= in_use
        self._set_base(own | {path: (stamps[path], tree[path]) for path in tree.keys() & stamps.keys()})

    def _check_room(self, wanted: Tree, is_shared: bool) -> None:
        if (needed := layout.size_of(wanted)) > (free := shutil.disk_usage(self.path).free):
            cure = "Open it with shared=False, or set" if is_shared else "Set"
            raise GangError(
                f"it needs {readable(needed)} more in {self.path}, where {readable(free)} are free. {cure} "
                "METAFLOW_MULTINODE_SCRATCH_DIRECTORY to a larger disk"
            )

    def _set_base(self, base: Held) -> None:
        self._base, self._read = base, {}
        self._known = {block.digest: block for _, entry in base.values() for block in entry.blocks}


def _alike(one: Entry, other: Entry) -> bool:
    return one.content == other.content and one.mode == other.mode
