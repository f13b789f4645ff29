"""The rules by which the nodes' parts make one folder."""

import re
from collections import defaultdict
from collections.abc import Mapping

from .layout import Entry, Manifest, Rename, Tree, parents

Conflicts = dict[str, set[int]]  # the nodes that wrote each path


class Union:
    """Follows the parts that the nodes make on top of one snapshot, `base`.

    What one node deletes or renames stays as it was on the others' disks, and so in their parts.
    """

    def __init__(self, base: Tree) -> None:
        self._base = base
        self._gone: set[tuple[int, str, int]] = set()  # Their pieces go, so they must never come back.
        self._moved: dict[int, Tree] = defaultdict(dict)  # each node's entries that another has renamed
        self._followed: set[Rename] = set()
        self.parts: dict[int, Manifest] = {}  # as they would be on a shared disk

    def update(self, parts: Mapping[int, Manifest]) -> tuple[Tree, Conflicts]:
        renames = {rename for part in parts.values() for rename in part.renames} - self._followed
        self._followed |= renames
        for node, part in parts.items():
            # A node that makes the same rename looks after its own files.
            own = {rename.old for rename in part.renames}
            for rename in sorted(rename for rename in renames if rename.old not in own):
                self._follow(node, part, rename)
        self._gone |= _deleted_by_others({node: self._view(node, part) for node, part in parts.items()})
        self.parts = {node: self._view(node, part) for node, part in parts.items()}
        self._moved.update({node: self._alive(node, tree) for node, tree in self._moved.items()})
        return _merge(self._base, self.parts)

    def _follow(self, node: int, part: Manifest, rename: Rename) -> None:
        moved = {path: entry for path, entry in self._moved[node].items() if not _is_in(path, rename.new)}
        for path, entry in self._alive(node, self._moved[node] | part.entries).items():
            if _is_in(path, rename.old) and entry.written_ns <= rename.time_ns:
                self._gone.add((node, path, entry.written_ns))
                moved[rename.new + path.removeprefix(rename.old)] = entry._replace(written_ns=rename.time_ns)
        self._moved[node] = moved

    def _alive(self, node: int, tree: Tree) -> Tree:
        return {path: each for path, each in tree.items() if (node, path, each.written_ns) not in self._gone}

    def _view(self, node: int, part: Manifest) -> Manifest:
        alive = self._alive(node, self._moved[node]) | self._alive(node, part.entries)
        above = {up: part.entries.get(up, Entry("directory")) for path in alive for up in parents(path)}
        return Manifest(above | alive, part.removed)


def _is_in(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory}/")


def _deleted_by_others(parts: Mapping[int, Manifest]) -> set[tuple[int, str, int]]:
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


def _merge(base: Tree, parts: Mapping[int, Manifest]) -> tuple[Tree, Conflicts]:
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
