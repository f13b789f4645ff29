"""The stored form of checkpoints, which docs/checkpoints.md describes. A change here needs a new VERSION."""

import io
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypedDict, cast

from ...gang.errors import GangError
from ...storage.store import BlobStore, DirectoryStore

VERSION = 2
CHECKED_BYTES = 1 << 20
# No value of the user's can have these names, which are not identifiers.
RANDOMNESS = "@random"
PLAIN_NAMES = "@plain"

_MANIFEST = "manifest.json"
FOLDER = re.compile(r"\d{8}-[0-9a-f]{8}")
_KEY = re.compile(rf"(?P<folder>{FOLDER.pattern})/(?P<name>.+)")
_TAG = re.compile(r"\w[\w.=-]{0,99}", re.ASCII)
_SEAL = re.compile(rb'\{"checksum":"(?P<checksum>[0-9a-f]{8})",')


class _Elsewhere(TypedDict, total=False):
    folder: str


class Chunk(_Elsewhere):
    """A box of a tensor, whose row-major bytes begin at `start` in the data file of `rank`.

    `checksums` has one for every CHECKED_BYTES of them. Version 1 has none. With a `folder`, the file is that
    of an earlier checkpoint of the series.
    """

    offsets: list[int]
    sizes: list[int]
    rank: int
    start: int
    checksums: list[str]


class StoredTensor(TypedDict):
    dtype: str
    shape: list[int]
    chunks: list[Chunk]


# Tensors by table and key. Table "0" serves all ranks, and table "n" has what differs on rank n: a tensor, or
# the number of the table that has it.
Tables = dict[str, dict[str, StoredTensor | int]]


class Manifest(TypedDict):
    version: int
    world_size: int
    objects: list[str]
    plain: list[str]
    differing: dict[str, str]  # for each object on which the ranks disagreed, where
    nan: list[str]  # the keys of weights that hold NaN
    awaited: list[str]  # what the gang had asked restore() for, in vain
    tables: Tables


@dataclass(frozen=True)
class Tagged:
    """The store of a gang's checkpoints with one tag. They are a series of their own, which others ignore."""

    store: BlobStore
    tag: str

    def __post_init__(self) -> None:
        if not isinstance(self.tag, str) or not _TAG.fullmatch(self.tag) or FOLDER.fullmatch(self.tag):
            shown = repr(self.tag) if isinstance(self.tag, str) else f"This {type(self.tag).__name__}"
            raise GangError(
                f"{shown} cannot be a checkpoint's tag. Use letters, digits, '_', '-', '=' and '.', and give "
                "values by name, as in checkpoint('best', model=model, step=5)."
            )

    def __str__(self) -> str:
        return f"{str(self.store).rstrip('/')}/{self._key('')}"

    def put(self, key: str, source: IO[bytes]) -> None:
        self.store.put(self._key(key), source)

    def get(self, key: str, target: IO[bytes], start: int = 0, length: int | None = None) -> None:
        self.store.get(self._key(key), target, start, length)

    def list(self) -> list[str]:
        return [key.removeprefix(self._key("")) for key in self.store.list() if key.startswith(self._key(""))]

    def delete(self, key: str) -> None:
        self.store.delete(self._key(key))

    def _key(self, key: str) -> str:
        return f"tags/{self.tag}/{key}"


def local_file(store: BlobStore, key: str) -> Path | None:
    if isinstance(store, Tagged):
        return local_file(store.store, store._key(key))
    return store.path_of(key) if isinstance(store, DirectoryStore) else None


def series(store: BlobStore) -> dict[str | None, BlobStore]:
    """A gang's store, and that of each tag in it."""
    tags = {key.split("/")[1] for key in store.list() if key.startswith("tags/") and key.endswith(_MANIFEST)}
    return {None: store, **{tag: Tagged(store, tag) for tag in sorted(tags)}}


def checksum(data: bytes | bytearray | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"


def name_of(key: str) -> str:
    """The name of the value that a tensor belongs to."""
    return re.split(r"[/#.]", key, maxsplit=1)[0]


def run_of(url: str) -> str:
    """A gang's store is at .../<run>/<step>/<gang>."""
    return url.split("/")[-3]


def data_key(folder: str, rank: int) -> str:
    return f"{folder}/rank-{rank:05d}.data"


def file_of(chunk: Chunk, folder: str) -> str:
    """The data file of a chunk of the checkpoint `folder`."""
    return data_key(chunk.get("folder", folder), chunk["rank"])


def chunks(manifest: Manifest) -> Iterator[tuple[StoredTensor, Chunk]]:
    for table in manifest["tables"].values():
        for tensor in table.values():
            if not isinstance(tensor, int):
                yield from ((tensor, chunk) for chunk in tensor["chunks"])


def folders(store: BlobStore) -> dict[str, bool]:
    """Whether each checkpoint folder is complete, newest first. Other keys are not ours."""
    return _folders_of(store.list())


def _folders_of(keys: Iterable[str]) -> dict[str, bool]:
    found: dict[str, bool] = {}
    for key in sorted(keys, reverse=True):
        if match := _KEY.fullmatch(key):
            found[match["folder"]] = found.get(match["folder"], False) or match["name"] == _MANIFEST
    return found


def begin(store: BlobStore, after: str | None) -> str:
    """Open a folder for the checkpoint that follows the folder `after`."""
    # The random part keeps this write apart from one by a node that is cut off but still alive.
    folder = f"{int(after[:8]) + 1 if after else 1:08d}-{os.urandom(4).hex()}"
    # Unfinished puts are not listed, so without this their folder could not be found and pruned.
    store.put(f"{folder}/started", io.BytesIO())
    return folder


def commit(store: BlobStore, folder: str, manifest: Manifest) -> None:
    """Make the checkpoint visible. All its data must be stored."""
    rest = json.dumps(manifest, separators=(",", ":")).removeprefix("{").encode()
    store.put(f"{folder}/{_MANIFEST}", io.BytesIO(f'{{"checksum":"{checksum(rest)}",'.encode() + rest))


def retire(store: BlobStore, folder: str) -> None:
    """Make the checkpoint incomplete. This comes before its data goes, so that none is half there."""
    store.delete(f"{folder}/{_MANIFEST}")


def clear(store: BlobStore, needed: Callable[[], Collection[str]]) -> None:
    """Delete what incomplete checkpoints have left, except the data files that are still `needed`."""
    keys = store.list()
    if incomplete := [folder for folder, complete in _folders_of(keys).items() if not complete]:
        kept = needed()
        for folder in incomplete:
            own = {key for key in keys if key.startswith(f"{folder}/")}
            for key in [f"{folder}/"] if own.isdisjoint(kept) else own.difference(kept):
                store.delete(key)


def read_manifest(store: BlobStore, folder: str) -> Manifest:
    buffer = io.BytesIO()
    try:
        store.get(f"{folder}/{_MANIFEST}", buffer)
        data = buffer.getvalue()
        seal = _SEAL.match(data)
        if seal and seal["checksum"].decode() != checksum(data[seal.end() :]):
            raise damaged(store, folder, "its manifest does not match its checksum")
        manifest = json.loads(data)
        if (version := manifest["version"]) > VERSION:
            raise GangError(
                f"Checkpoint {folder} in {store} has layout version {version}, and this metaflow-multinode "
                f"reads up to version {VERSION}. Upgrade metaflow-multinode."
            )
        if version == 1:
            manifest |= {"differing": {}, "nan": [], "awaited": []}
        elif not seal:
            raise KeyError("checksum")
        return cast(Manifest, {field: manifest[field] for field in Manifest.__annotations__})
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        reason = f"its manifest cannot be read ({type(error).__name__}: {error})"
        raise damaged(store, folder, reason) from error


def damaged(store: BlobStore, folder: str, reason: str) -> GangError:
    return GangError(
        f"Checkpoint {folder} in {store} is damaged, or was pruned while being read: {reason}. "
        f"If this happens again, delete that folder's {_MANIFEST} to use another checkpoint."
    )
