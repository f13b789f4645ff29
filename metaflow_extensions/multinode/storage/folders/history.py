"""The main node's work on a folder: it merges the nodes' parts into snapshots, and prunes old ones."""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from ...gang.errors import GangError
from ...gang.failure import name_all
from . import layout
from .layout import Manifest, StoredFolder, Tree, parents

KEPT_SNAPSHOTS = 2
MAX_NAMED_PATHS = 5
Conflicts = dict[str, set[int]]  # the nodes that wrote each path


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
            # Such entries stay on their node's disk, but their pieces go, so they must never come back.
            self._deleted |= deleted_by_others(self._parts)
            parts = without(self._parts, self._deleted)
            tree, conflicts = merge(self._base, parts)
            if may_wait and self._should_wait(tree):
                return None
            self._warn(conflicts)
            if tree != self._newest_tree or not (self._newest or "").startswith(f"{self._stored.run}/"):
                self._store(tree, list(parts.values()))
            if is_shared:
                self._start_from_newest()
            return self._newest

    def _should_wait(self, tree: Tree) -> bool:
        files = unfinished(tree, self._newest_tree)
        if files != self._unfinished[0]:
            self._unfinished = files, time.monotonic()
        return bool(files) and time.monotonic() - self._unfinished[1] < self._patience

    def _start_from_newest(self) -> None:
        self._base = self._newest_tree
        self._parts: dict[int, Manifest] = {}
        self._part_keys: dict[int, str] = {}
        self._deleted: set[tuple[int, str, int]] = set()

    def _store(self, tree: Tree, parts: list[Manifest]) -> None:
        own, snapshot = self._stored.own, Manifest(tree)
        keys = own.list()
        if missing := self._piece_keys(snapshot).difference(keys):
            raise GangError(f"{min(missing)} has been deleted from {own}")
        earlier = layout.snapshot_keys(keys)
        number = int(earlier[-1].partition("/")[2][:8]) + 1 if earlier else 1
        key = layout.write_manifest(own, f"snapshots/{number:08d}", snapshot)
        self._newest, self._newest_tree = f"{self._stored.run}/{key}", tree
        try:
            # No node uploads during a commit, so a piece that nothing names is not about to be named.
            kept = earlier[1 - KEPT_SNAPSHOTS :]
            needed = self._piece_keys(snapshot, *parts, *(layout.read_manifest(own, each) for each in kept))
            self._stored.failed.delete("parts/")
            # Snapshots go before their pieces.
            for unneeded in sorted(
                set(keys).difference(needed, kept, self._part_keys.values()), reverse=True
            ):
                own.delete(unneeded)
        except Exception as error:
            # Wasted space is no reason to stop a gang, and the next commit tries again.
            self._say(f"Warning: old snapshots in {own} could not be deleted: {error}")

    def _piece_keys(self, *manifests: Manifest) -> set[str]:
        blocks = (block for manifest in manifests for block in manifest.blocks)
        return {layout.piece_key(block.piece) for block in blocks if block.run == self._stored.run}

    def _warn(self, conflicts: Conflicts) -> None:
        if paths := sorted(conflicts.keys() - self._warned):
            self._warned.update(paths)
            nodes = set().union(*(conflicts[path] for path in paths))
            more = f" and {len(paths) - MAX_NAMED_PATHS} more" if len(paths) > MAX_NAMED_PATHS else ""
            self._say(
                f"Warning: {name_all('node', nodes)} wrote different bytes to the same path in folder "
                f"{self._stored.name!r}: {', '.join(map(repr, paths[:MAX_NAMED_PATHS]))}{more}. The lowest "
                "node's version is kept. Write such a file on one rank, or put the rank in its name."
            )


def deleted_by_others(parts: Mapping[int, Manifest]) -> set[tuple[int, str, int]]:
    """Node, path and time of the entries in or below a path that another node deleted afterwards."""
    removed: dict[str, int] = {}
    for part in parts.values():
        removed |= {path: max(when, removed.get(path, 0)) for path, when in part.removed.items()}
    found = set()
    for node, part in parts.items():
        below: dict[str, Tree] = defaultdict(dict)
        for path, entry in part.entries.items():
            for gone in filter(removed.__contains__, (path, *parents(path))):
                below[gone][path] = entry
        for gone, entries in below.items():
            # One later write shows that the node uses the directory anew, and keeps all that it has there.
            if all(entry.written_ns < removed[gone] for entry in entries.values()):
                found |= {(node, path, entry.written_ns) for path, entry in entries.items()}
    return found


def without(parts: Mapping[int, Manifest], deleted: set[tuple[int, str, int]]) -> dict[int, Manifest]:
    def remaining(node: int, tree: Tree) -> Tree:
        alive = [path for path, entry in tree.items() if (node, path, entry.written_ns) not in deleted]
        return {each: tree[each] for path in alive for each in (path, *parents(path))}

    return {node: Manifest(remaining(node, part.entries), part.removed) for node, part in parts.items()}


def merge(base: Tree, parts: Mapping[int, Manifest]) -> tuple[Tree, Conflicts]:
    """Where nodes wrote to one path, the lowest wins."""
    removed = {path for part in parts.values() for path in part.removed}
    tree = {path: entry for path, entry in base.items() if path not in removed}
    writers: dict[str, int] = {}
    conflicts: Conflicts = {}
    for node, part in sorted(parts.items()):
        for path, entry in part.entries.items():
            if (first := writers.setdefault(path, node)) == node:
                tree[path] = entry
            elif entry.content != tree[path].content:
                conflicts.setdefault(path, {first}).add(node)
    directories = {path for path, entry in tree.items() if entry.kind == "directory"}
    return {path: tree[path] for path in sorted(tree) if directories.issuperset(parents(path))}, conflicts


def unfinished(tree: Tree, before: Tree) -> list[str]:
    """A new directory such as checkpoint-20 and its files, if they are only some of checkpoint-10's."""
    now, earlier = _series(tree), _series(before)
    for pattern, members in now.items():
        last, known = max(members), earlier.get(pattern, {})
        others = {numbers: files for numbers, files in (known | members).items() if numbers < last}
        if others and last not in known:
            files, model = members[last], others[max(others)]
            if len(files) < len(model) and set(files) <= set(model):
                return [f"{pattern} {last}", *files]
    return []


def _series(tree: Tree) -> dict[tuple[str, str], dict[tuple[int, ...], list[str]]]:
    """Directories whose names differ only in numbers, each with the names in it, less their numbers."""
    inside: dict[str, list[str]] = {
        path: []
        for path, entry in tree.items()
        # rank-0 and rank-1 stand side by side, and version_1 begins as empty as version_0 did.
        if entry.kind == "directory" and re.fullmatch(r"(?!rank|node|version)[^/]*\d[^/]*", _name(path))
    }
    for path in tree:
        for directory in filter(inside.__contains__, parents(path)):
            inside[directory].append(re.sub(r"\d+", "#", path[len(directory) :]))
    series: dict[tuple[str, str], dict[tuple[int, ...], list[str]]] = defaultdict(dict)
    for path, names in inside.items():
        parent, _, name = path.rpartition("/")
        series[parent, re.sub(r"\d+", "#", name)][tuple(map(int, re.findall(r"\d+", name)))] = names
    return series


def _name(path: str) -> str:
    return path.rpartition("/")[2]
