"""Fetches a stored folder outside its gang."""

import logging
import threading
from pathlib import Path

from . import layout, transfer
from .layout import Damaged, StoredFolder
from .union import Union

_log = logging.getLogger(__name__)


def exists(stored: StoredFolder) -> bool:
    return bool(stored.newest() or stored.failed.list())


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
