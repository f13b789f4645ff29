"""Fetches a stored folder outside its gang."""

import logging
import threading
from pathlib import Path

from . import history, layout, transfer
from .layout import Damaged, Manifest, StoredFolder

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
    parts: dict[int, Manifest] = {
        node: layout.read_manifest(stored.failed, key) for node, key in keys.items()
    }
    if parts := {node: part for node, part in parts.items() if part.follows == newest}:
        merged, _ = history.merge(tree, history.without(parts, history.deleted_by_others(parts)))
        if merged != tree:
            _log.warning(
                "Folder %r is as its gang left it when it failed, so its newest files may be incomplete.",
                stored.name,
            )
        tree = merged
    transfer.fetch(stored, tree, to, to, threading.Event())
