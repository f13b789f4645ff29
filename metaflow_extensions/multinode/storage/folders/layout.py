"""The stored form of a folder, which docs/formats.md describes. A change here needs a new VERSION."""

import hashlib
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ...gang.errors import GangError
from ...gang.plain import readable
from ..lineage import Format, Lineage, unfenced
from ..store import BlobStore

VERSION = 2
Kind = Literal["file", "directory", "link"]
FORMAT = Format(
    manifest=re.compile(r"snapshots/\d{8}-[0-9a-f]{16}\.json"),
    owned=re.compile(r"(snapshots/(?P<number>\d{8})-|pieces/|parts/).+"),
)


class Block(NamedTuple):
    """A stretch of a file, and where it lies: in a piece of this run, or of one that it continues."""

    digest: str
    run: str
    piece: str
    start: int
    length: int


class Entry(NamedTuple):
    kind: Kind
    blocks: tuple[Block, ...] = ()
    target: str = ""  # of a link
    mode: int = 0
    modified_ns: int = 0

    @property
    def content(self) -> str:
        """The same for the same bytes."""
        return digest_of(ascii([self.kind, self.target, *(block.digest for block in self.blocks)]).encode())


DIRECTORY = Entry("directory")
Tree = dict[str, Entry]  # by relative path
Layers = dict[int, Tree]  # by the node that wrote them


@dataclass(frozen=True)
class Snapshot:
    layers: Layers = field(default_factory=dict)
    taken_at: float = 0.0  # only ever shown
    knows_writers: bool = True  # Version 1 has all nodes' files in one layer.


@dataclass(frozen=True)
class Part:
    """What one node has changed since the last snapshot."""

    entries: Tree
    replaced: dict[str, str]  # the `content` that each overwritten or deleted path had
    moved: dict[str, str]  # the old path of each entry that has only come along with its directory
    follows: str | None = None  # in the part of a gang that lost a node, the newest snapshot at the time


def blocks_in(trees: Iterable[Tree]) -> Iterator[Block]:
    return (block for tree in trees for entry in tree.values() for block in entry.blocks)


def size_of(tree: Tree) -> int:
    return sum(block.length for block in blocks_in([tree]))


def digest_of(data: bytes | bytearray | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


class StoredFolder:
    """One named folder in the datastore. A snapshot is named `<run>/<key>`."""

    def __init__(self, name: str, stores: Mapping[str, BlobStore], failed: BlobStore) -> None:
        """`stores` is by run: the gang's own first, then those that it continues, which are only read."""
        self.name, self.stores, self.failed = name, stores, failed
        self.run, self.own = next(iter(stores.items()))

    def newest(self) -> str | None:
        runs, lineage = list(self.stores), Lineage(FORMAT, list(self.stores.values()), print, unfenced)
        return next((f"{runs[index]}/{key}" for index, key in lineage), None)

    def snapshot(self, name: str | None) -> Snapshot:
        if name is None:
            return Snapshot()
        run, _, key = name.partition("/")
        return read_snapshot(self.stores[run], key)

    def piece(self, run: str, piece: str) -> memoryview:
        buffer, store = io.BytesIO(), self.stores[run]
        try:
            store.get(piece_key(piece), buffer)
        except FileNotFoundError:
            raise damaged(store, f"its piece {piece} is missing") from None
        if digest_of(buffer.getbuffer()) != piece:
            raise damaged(store, f"its piece {piece} does not match its checksum")
        return buffer.getbuffer()


def piece_key(piece: str) -> str:
    return f"pieces/{piece}"


def encode(stem: str, manifest: Snapshot | Part) -> tuple[str, bytes]:
    """Its key, which ends in its checksum, and its bytes."""
    data = json.dumps({"version": VERSION, **vars(manifest)}, separators=(",", ":")).encode()
    return f"{stem}-{digest_of(data)[:16]}.json", data


def write_part(store: BlobStore, stem: str, part: Part) -> str:
    key, data = encode(stem, part)
    store.put(key, io.BytesIO(data))
    return key


def read_snapshot(store: BlobStore, key: str) -> Snapshot:
    data = _read(store, key)
    layers = {int(node): _tree(entries, store, key) for node, entries in data["layers"].items()}
    return Snapshot(layers, data["taken_at"], data["knows_writers"])


def read_part(store: BlobStore, key: str) -> Part:
    data = _read(store, key)
    return Part(_tree(data["entries"], store, key), data["replaced"], data["moved"], data["follows"])


def _read(store: BlobStore, key: str) -> Any:
    buffer = io.BytesIO()
    try:
        store.get(key, buffer)
    except FileNotFoundError:
        raise damaged(store, f"{key} is missing") from None
    if not key.endswith(f"-{digest_of(buffer.getvalue())[:16]}.json"):
        raise damaged(store, f"{key} does not match its checksum")
    data = readable(json.loads(buffer.getvalue()), VERSION, f"the folder in {store}")
    return _from_version_1(data) if data["version"] == 1 else data


def _from_version_1(data: dict[str, Any]) -> dict[str, Any]:
    """It has one form for snapshots and parts, with no writers, and a sixth field in each entry."""
    entries = {path: fields[:5] for path, fields in data["entries"].items()}
    as_snapshot = {"layers": {0: entries}, "taken_at": 0.0, "knows_writers": False}
    return data | as_snapshot | {"entries": entries, "replaced": {}, "moved": {}}


def _tree(stored: dict[str, list[Any]], store: BlobStore, key: str) -> Tree:
    entries = {path: _entry(*fields) for path, fields in stored.items()}
    for path in entries:
        # A parent that is a link could lead anywhere.
        has_parents = all(up in entries and entries[up].kind == "directory" for up in parents(path))
        if not has_parents or {"", ".", ".."} & set(path.split("/")):
            raise damaged(store, f"{key} has the path {path!r}, which leads out of the folder")
    return entries


def _entry(kind: Kind, blocks: list[list[Any]], *rest: Any) -> Entry:
    return Entry(kind, tuple(Block(*block) for block in blocks), *rest)


class Damaged(GangError):
    """Part of a stored folder is missing or wrong."""


def damaged(store: BlobStore, reason: str) -> Damaged:
    return Damaged(
        f"The folder in {store} is damaged: {reason}. To use the snapshot before the newest, delete the last "
        "file in its snapshots/."
    )
