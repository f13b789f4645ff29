"""The stored form of checkpoints, which docs/checkpoints.md describes. A change here needs a new VERSION."""

import io
import json
import os
import re
import zlib
from typing import TypedDict, cast

from ...gang.errors import GangError
from ...storage.store import BlobStore

VERSION = 2
CHECKED_BYTES = 1 << 20
# No value of the user's can have these names, which are not identifiers.
RANDOMNESS = "@random"
PLAIN_NAMES = "@plain"

_MANIFEST = "manifest.json"
_KEY = re.compile(r"(?P<folder>\d{8}-[0-9a-f]{8})/(?P<name>.+)")
_SEAL = re.compile(rb'\{"checksum":"(?P<checksum>[0-9a-f]{8})",')


class Chunk(TypedDict):
    """A box of a tensor, whose row-major bytes begin at `start` in the data file of `rank`.

    `checksums` has one for every CHECKED_BYTES of them. Version 1 has none.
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


def checksum(data: bytes | bytearray | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"


def name_of(key: str) -> str:
    """The name of the value that a tensor belongs to."""
    return re.split(r"[/#.]", key, maxsplit=1)[0]


def data_key(folder: str, rank: int) -> str:
    return f"{folder}/rank-{rank:05d}.data"


def folders(store: BlobStore) -> dict[str, bool]:
    """Whether each checkpoint folder is complete, newest first. Other keys are not ours."""
    found: dict[str, bool] = {}
    for key in sorted(store.list(), reverse=True):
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


def delete(store: BlobStore, folder: str) -> None:
    # The manifest goes first, so that a half-deleted checkpoint is not complete.
    store.delete(f"{folder}/{_MANIFEST}")
    store.delete(f"{folder}/")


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
        "If this happens again, delete that folder to use the checkpoint before it."
    )
