"""The rules by which the nodes' files make one folder. A snapshot keeps each node's apart, as a layer."""

import os
from collections.abc import Mapping
from dataclasses import replace

from .layout import DIRECTORY, Entry, Layers, Part, Tree, parents


def apply(layers: Layers, parts: Mapping[int, Part], is_shared: bool) -> Layers:
    """A change replaces only the version that its node had. What another node has written since stays."""
    result = {node: dict(layers.get(node, {})) for node in sorted({*layers, *parts})}
    replaced: dict[str, set[str]] = {}
    emptied: set[str] = set()
    for node, part in parts.items():
        gone = {
            path
            for path, content in part.replaced.items()
            if path not in part.entries or part.entries[path].content != content == DIRECTORY.content
        }
        # Deleting an empty directory would fail on a shared disk, where it holds other nodes' files.
        emptied |= gone & {up for path in gone for up in parents(path)}
        for path, content in part.replaced.items():
            result[node].pop(path, None)
            if path in gone or content != DIRECTORY.content:
                replaced.setdefault(path, set()).add(content)

    def is_outdated(path: str, entry: Entry) -> bool:
        return (path in replaced and entry.content in replaced[path]) or not emptied.isdisjoint(parents(path))

    for node, tree in result.items():
        kept = {path: entry for path, entry in tree.items() if not (is_shared and is_outdated(path, entry))}
        result[node] = _with_parents(kept | parts[node].entries if node in parts else kept)
    return {node: tree for node, tree in result.items() if tree}


def without_stale(layers: Layers, parts: Mapping[int, Part], stale: set[tuple[str, str]]) -> dict[int, Part]:
    """A node keeps its copy of a file that another has replaced, and a renamed directory takes that along.

    `stale` has the path and content of such copies, and is kept up to date from one snapshot to the next.
    """
    for part in parts.values():
        sources = set(part.moved.values())
        stale.update(version for version in part.replaced.items() if version[0] not in sources)
    for part in parts.values():
        stale.difference_update(
            (path, entry.content) for path, entry in part.entries.items() if path not in part.moved
        )
    taken: set[tuple[str, str]] = set()
    left: set[tuple[str, str]] = set()
    result = {}
    for node, part in sorted(parts.items()):
        entries = dict(part.entries)
        for path, old in part.moved.items():
            version = path, entries[path].content
            is_stale = (old, version[1]) in stale
            if is_stale or (version in taken and old not in layers.get(node, {})):
                del entries[path]
            (left if is_stale else taken).add(version)
        result[node] = replace(part, entries=entries)
    stale.update(left)
    stale.difference_update(taken)
    return result


def on_node(layers: Layers, node: int, is_shared: bool) -> Tree:
    """Where nodes differ, each has its own version, and any other node the lowest one's."""
    tree = dict(layers.get(node, {}))
    for _, layer in sorted(layers.items()) if is_shared else ():
        for path, entry in sorted(layer.items()):
            parent = path.rpartition("/")[0]
            if path not in tree and (not parent or (parent in tree and tree[parent].kind == "directory")):
                tree[path] = entry
    return tree


def whole(layers: Layers) -> tuple[Tree, dict[str, str]]:
    """Every node's bytes. Also the paths made for versions that differ, each with the one it stands for."""
    tree: Tree = {}
    made: dict[str, str] = {}
    taken = {path for layer in layers.values() for path in layer}
    for node, layer in sorted(layers.items()):
        placed = {"": ""}
        for path, entry in sorted(layer.items()):
            parent, _, name = path.rpartition("/")
            place = os.path.join(placed[parent], name)
            if place in tree and tree[place].content != entry.content:
                while place in taken:
                    place = _for_node(place, node)
                taken.add(place)
                made[place] = path
            placed[path] = place
            tree.setdefault(place, entry)
    return tree, made


def _for_node(path: str, node: int) -> str:
    parent, _, name = path.rpartition("/")
    stem, suffix = os.path.splitext(name)
    return os.path.join(parent, f"{os.fsdecode(os.fsencode(stem)[:200])}.node-{node}{suffix}")


def _with_parents(tree: dict[str, Entry]) -> Tree:
    above = {up for path in tree for up in parents(path)}
    return tree | {up: DIRECTORY for up in above if up not in tree or tree[up].kind != "directory"}
