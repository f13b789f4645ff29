"""The stored form of checkpoints, which docs/formats.md describes. A change here needs a new VERSION."""

import io
import json
import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict, cast

from ...gang.errors import GangError
from ...gang.plain import readable
from ..lineage import Format
from ..store import Below, BlobStore

VERSION = 3
CHECKED_BYTES = 1 << 20
# No value of the user's can have these names, which are not identifiers.
RANDOMNESS = "@random"
PLAIN_NAMES = "@plain"

MANIFEST = "manifest.json"
FOLDER = re.compile(r"(?P<number>\d{8})-[0-9a-f]{8}")
FORMAT = Format(re.compile(rf"{FOLDER.pattern}/manifest\.json"), owned=re.compile(rf"{FOLDER.pattern}/"))
_TAG = re.compile(r"\w[\w.=-]{0,99}", re.ASCII)
_SEAL = re.compile(rb'\{"checksum":"(?P<checksum>[0-9a-f]{8})",')


class Chunk(NamedTuple):
    """A box of a tensor, whose row-major bytes begin at `start` in `file`. A rank's index lists its own."""

    dtype: str
    shape: Sequence[int]
    offsets: Sequence[int]
    sizes: Sequence[int]
    grid: str = ""  # of a sharded tensor: which of the manifest's, and where in its rows the box begins
    checksums: str = ""  # one for every CHECKED_BYTES, end to end
    file: str = ""  # with a folder if it is another checkpoint's
    start: int = 0


class Manifest(TypedDict):
    """What the ranks have in common. Nothing in it grows with their number."""

    version: int
    id: str  # which the indexes repeat
    world_size: int
    size: int
    objects: list[str]
    plain: list[str]
    differing: dict[str, str]  # for each object on which the ranks disagreed, where
    nan: list[str]  # the keys of weights that hold NaN
    awaited: list[str]  # what the gang had asked restore() for, in vain
    logged: int | None  # the step that gang.log had counted to
    borrows: list[str]  # the earlier folders in which some of its data lies
    uneven: list[str]  # the keys of which the ranks had different copies
    elsewhere: dict[str, int]  # for each key that rank 0 lacks, a rank that has it
    grids: dict[str, list[list[int]]]  # as runs: for each rank its number, its copy and its boxes


def to_runs(rows: Sequence[Sequence[int]]) -> list[list[int]]:
    """Rows that go up in even steps become one: the first, the step and their count. So do such runs."""
    for _ in range(2):
        width, runs = len(rows[0]), list[list[int]]()
        for index, row in enumerate(rows):
            step = [now - before for now, before in zip(row, rows[index - 1], strict=True)]
            if runs and (runs[-1][-1] == 1 or runs[-1][width:-1] == step):
                runs[-1][width:] = *step, runs[-1][-1] + 1
            else:
                runs.append([*row, *[0] * width, 1])
        rows = runs
    return runs


def from_runs(runs: list[list[int]]) -> list[list[int]]:
    for _ in range(2):
        width = len(runs[0]) // 2
        runs = [[run[i] + n * run[width + i] for i in range(width)] for run in runs for n in range(run[-1])]
    return runs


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
    found = {name.split("/")[1]: Below(store, name) for name in store.names("tags/") if name.endswith("/")}
    return {None: store, **{tag: found[tag] for tag in sorted(found) if complete(found[tag])}}


def checksum(data: bytes | bytearray | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"


def name_of(key: str) -> str:
    """The name of the value that a tensor belongs to."""
    return re.split(r"[/#.]", key, maxsplit=1)[0]


def index_name(rank: int) -> str:
    return f"rank-{rank:05d}.index"


def folders(names: Sequence[str]) -> list[str]:
    """Of a store's names, newest first. Complete or not."""
    return sorted((name[:-1] for name in names if FORMAT.owned.fullmatch(name)), reverse=True)


def complete(store: BlobStore) -> list[str]:
    """The folders that have a manifest, newest first."""
    return [folder for folder in folders(store.names()) if exists(store, f"{folder}/{MANIFEST}")]


def exists(store: BlobStore, key: str) -> bool:
    try:
        store.get(key, io.BytesIO(), 0, 1)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def encode(content: object) -> bytes:
    """A manifest or an index."""
    rest = json.dumps(content, separators=(",", ":")).removeprefix("{").encode()
    return f'{{"checksum":"{checksum(rest)}",'.encode() + rest


def _decode(store: BlobStore, folder: str, name: str) -> tuple[Any, bool]:
    """And whether it had a checksum."""
    store.get(f"{folder}/{name}", buffer := io.BytesIO())
    seal = _SEAL.match(data := buffer.getvalue())
    if seal and seal["checksum"].decode() != checksum(data[seal.end() :]):
        raise damaged(store, folder, f"its {name} does not match its checksum")
    return json.loads(data), bool(seal)


def read_index(store: BlobStore, folder: str, manifest: Manifest, rank: int) -> dict[str, Chunk]:
    try:
        index, is_sealed = _decode(store, folder, index_name(rank))
        if not is_sealed or (index["id"], index["rank"]) != (manifest["id"], rank):
            raise ValueError("it is not the one that was stored")
        return {key: Chunk(*fields) for key, fields in index["chunks"].items()}
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise damaged(store, folder, f"its {index_name(rank)} {_unreadable(error)}") from error


def read_manifest(store: BlobStore, folder: str) -> Manifest:
    if manifest := find_manifest(store, folder):
        return manifest
    raise damaged(store, folder, f"its {MANIFEST} is missing")


def find_manifest(store: BlobStore, folder: str) -> Manifest | None:
    try:
        manifest, is_sealed = _decode(store, folder, MANIFEST)
        version = manifest["version"]
        readable(manifest, VERSION, f"checkpoint {folder} in {store}, in layout version {version}", Damaged)
        if version > 1 and not is_sealed:
            raise KeyError("checksum")
        manifest = _upgraded(manifest, folder) if version < VERSION else manifest
        return cast(Manifest, manifest | {field: manifest[field] for field in Manifest.__annotations__})
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(store, folder, f"its {MANIFEST} {_unreadable(error)}") from error


def _upgraded(manifest: Any, folder: str) -> Any:
    """Versions 1 and 2 have `tables` in place of indexes, which training/checkpoint/older.py reads."""
    tables = manifest["tables"]
    tensors = (each for table in tables.values() for each in table.values() if not isinstance(each, int))
    borrows = {chunk["folder"] for tensor in tensors for chunk in tensor["chunks"] if "folder" in chunk}
    uneven = {key for table, keys in tables.items() if table != "0" for key in keys}
    lacking = {"differing": {}, "nan": [], "awaited": [], "size": 0, "elsewhere": {}, "grids": {}}
    return (
        lacking
        | manifest
        | {"id": folder, "logged": None, "borrows": sorted(borrows), "uneven": sorted(uneven)}
    )


def _unreadable(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "is missing"
    return f"cannot be read ({type(error).__name__}: {error})"


class Damaged(GangError):
    """A checkpoint cannot be read, and trying again would not help."""


def damaged(store: BlobStore, folder: str, reason: str) -> Damaged:
    return Damaged(
        f"Checkpoint {folder} in {store} is damaged, or was pruned while being read: {reason}. "
        f"If this happens again, delete that folder's {MANIFEST} to use another checkpoint."
    )
