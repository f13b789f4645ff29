"""Stored checkpoints as one process sees them, with no gang: list, load and read them."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ...gang.errors import GangError
from ...storage.checkpoints import layout
from ...storage.checkpoints.history import History
from ...storage.store import BlobStore
from . import older
from .matching import Namer
from .restoring import Restoration, check_target


@dataclass(frozen=True)
class StoredCheckpoint:
    """A complete checkpoint. Its `id` or its `tag` selects it. If it cannot be read, `problem` says why."""

    id: str
    tag: str | None
    run: str
    names: tuple[str, ...] = ()
    world_size: int = 0
    size_bytes: int = 0
    problem: str | None = None

    def __str__(self) -> str:
        content = f"{self.world_size} ranks  {self.size_bytes / 1e6:,.1f} MB  {', '.join(self.names)}"
        return f"{self.id}  run {self.run}  tag {self.tag or '-'}  {self.problem or content}"


def list_checkpoints(store: BlobStore, run: str) -> list[StoredCheckpoint]:
    """Newest first, and then those with a tag."""
    found = []
    for tag, series in layout.series(store).items():
        for folder in layout.complete(series):
            try:
                manifest = layout.read_manifest(series, folder)
            except layout.Damaged as error:
                found.append(StoredCheckpoint(folder, tag, run, problem=str(error)))
                continue
            size = manifest["size"] or older.size_of(manifest)
            names = tuple(sorted(filter(str.isidentifier, manifest["objects"] + manifest["plain"])))
            found.append(StoredCheckpoint(folder, tag, run, names, manifest["world_size"], size))
    return found


def load_checkpoint(store: BlobStore, /, *fallbacks: BlobStore, **objects: Any) -> dict[str, Any]:
    """Load `objects` from the newest checkpoint that has them all, and return rank 0's plain values.

    The stores are searched in order. Unlike `restore`, this raises when there is no checkpoint, and leaves
    the random generators alone.
    """
    return load(History((store, *fallbacks)), objects)


def load(history: History, objects: dict[str, Any]) -> dict[str, Any]:
    for name, target in objects.items():
        check_target(name, target)
    plain: dict[str, Any] = {}
    for restoration in restorations(history, objects):
        # A gang's ranks may all call this at once.
        restoration.prepare(objects, Namer(), ranks_here=int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        restoration.apply()
        plain |= restoration.plain
    return plain


def read(history: History, names: Sequence[str]) -> dict[str, Any]:
    """These values, or all of the newest checkpoint's. An object comes as its state_dict()."""
    if not all(isinstance(name, str) for name in names):
        raise GangError("Give each name as an argument, as in read_checkpoint(source, 'model', 'epoch').")
    restoration = restorations(history, names or history.newest_names())[0]
    return restoration.read(names or restoration.names)


def restorations(history: History, wanted: Collection[str]) -> list[Restoration]:
    return [open_one(history.stores[each.source], each.folder) for each in history.require(wanted)]


def open_one(store: BlobStore, folder: str, rank: int = 0, world_size: int = 1) -> Restoration:
    manifest = layout.read_manifest(store, folder)
    kind = older.RESTORATIONS.get(manifest["version"], Restoration)
    return kind(kind.Reader(store, folder, manifest, rank, world_size))
