"""The stored form of checkpoints, which docs/formats.md describes. A change here needs a new VERSION."""

import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import TypedDict, cast

from ...gang.errors import GangError
from ..lineage import Format
from ..store import Below, BlobStore

VERSION = 2
CHECKED_BYTES = 1 << 20
# No value of the user's can have these names, which are not identifiers.
RANDOMNESS = "@random"
PLAIN_NAMES = "@plain"

MANIFEST = "manifest.json"
FOLDER = re.compile(r"(?P<number>\d{8})-[0-9a-f]{8}")
FORMAT = Format(
    manifest=re.compile(rf"{FOLDER.pattern}/manifest\.json"),
    owned=re.compile(rf"(?P<directory>{FOLDER.pattern}/).+"),
)
_TAG = re.compile(r"\w[\w.=-]{0,99}", re.ASCII)
_SEAL = re.compile(rb'\{"checksum":"(?P<checksum>[0-9a-f]{8})",')


class _Elsewhere(TypedDict, total=False):
    folder: str


class Chunk(_Elsewhere):
    """A box of a tensor, whose row-major bytes begin at `start` in the data file of `rank`.

    `checksums` has one for every CHECKED_BYTES of them. With a `folder`, the file is that checkpoint's.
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


def tagged(store: BlobStore, tag: object) -> BlobStore:
    """The store of a gang's checkpoints with one tag. They are a series of their own, which others ignore."""
    if not isinstance(tag, str) or not _TAG.fullmatch(tag) or FOLDER.fullmatch(tag):
        shown = repr(tag) if isinstance(tag, str) else f"This {type(tag).__name__}"
        raise GangError(
            f"{shown} cannot be a checkpoint's tag. Use letters, digits, '_', '-', '=' and '.', and give "
            "values by name, as in checkpoint('best', model=model, step=5, background=True)."
        )
    return Below(store, f"tags/{tag}/")


def series(store: BlobStore) -> dict[str | None, BlobStore]:
    """A gang's store, and that of each tag in it."""
    tags = {key.split("/")[1] for key in store.list() if key.startswith("tags/") and key.endswith(MANIFEST)}
    return {None: store, **{tag: tagged(store, tag) for tag in sorted(tags)}}


def checksum(data: bytes | bytearray | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"


def name_of(key: str) -> str:
    """The name of the value that a tensor belongs to."""
    return re.split(r"[/#.]", key, maxsplit=1)[0]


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


def folder_of(key: str) -> str:
    return key.partition("/")[0]


def complete(store: BlobStore) -> list[str]:
    """The folders that have a manifest, newest first."""
    return list(map(folder_of, FORMAT.manifests(store.list())))


def encode(manifest: Manifest) -> bytes:
    rest = json.dumps(manifest, separators=(",", ":")).removeprefix("{").encode()
    return f'{{"checksum":"{checksum(rest)}",'.encode() + rest


def read_manifest(store: BlobStore, folder: str) -> Manifest:
    buffer = io.BytesIO()
    try:
        store.get(f"{folder}/{MANIFEST}", buffer)
        data = buffer.getvalue()
        seal = _SEAL.match(data)
        if seal and seal["checksum"].decode() != checksum(data[seal.end() :]):
            raise damaged(store, folder, "its manifest does not match its checksum")
        manifest = json.loads(data)
        if (version := manifest["version"]) > VERSION:
            raise Damaged(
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


class Damaged(GangError):
    """A checkpoint cannot be read, and trying again would not help."""


def damaged(store: BlobStore, folder: str, reason: str) -> Damaged:
    return Damaged(
        f"Checkpoint {folder} in {store} is damaged, or was pruned while being read: {reason}. "
        f"If this happens again, delete that folder's {MANIFEST} to use another checkpoint."
    )
