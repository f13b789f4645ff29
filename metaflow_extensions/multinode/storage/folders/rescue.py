"""Stores what a step has written beside its code on a remote node, where it would end with the machine."""

import os
import re
import stat
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from . import layout, reading
from .layout import DIRECTORY, Block, Part, StoredFolder, Tree, parents
from .stamps import Stamp, Stamps
from .transfer import Interrupted

NAME = "working-directory"
MARK = ".multinode-mark"  # at the top of a node's code. What has changed after it exists only on the node.
MAX_FILES, MAX_BYTES = 10_000, 32 << 30  # A data set may have been unpacked there.
MAX_KEY_BYTES, MIN_SECRET_CHARACTERS = 1 << 20, 8
NO_OUTPUT = re.compile(r"\.|__pycache__$|metaflow\.s3\.")
CORE_DUMP = re.compile(r"core(\.\d+)?")  # which holds the environment


def mark(root: Path) -> None:
    (root / MARK).touch()


def root_above(flow_file: str) -> Path | None:
    """None in a local run."""
    return next((folder for folder in Path(flow_file).parents if (folder / MARK).exists()), None)


def written(root: Path) -> Stamps:
    """The files and links that have changed since the mark, newest first."""
    since, found = (root / MARK).stat().st_ctime_ns, {}
    for folder, below, names in os.walk(root):
        below[:] = [name for name in below if not NO_OUTPUT.match(name)]
        for name in (name for name in names if not (NO_OUTPUT.match(name) or CORE_DUMP.fullmatch(name))):
            with suppress(OSError):
                stamp = Stamp.of(os.lstat(path := os.path.join(folder, name)))
                if stamp.changed_ns > since and (stamp.is_file or stat.S_ISLNK(stamp.mode)):
                    found[os.path.relpath(path, root)] = stamp
    return dict(sorted(found.items(), key=lambda item: -item[1].modified_ns))


def store(
    root: Path,
    files: Stamps,
    stored: StoredFolder,
    node: int,
    secrets: Collection[str],
    cancelled: threading.Event,
) -> list[str]:
    """Returns those that are stored. No other node takes part, so only a download gives them."""
    chosen, room, tree = list[str](), MAX_BYTES, Tree()
    keys = [os.fsencode(secret) for secret in secrets if len(secret) >= MIN_SECRET_CHARACTERS]
    for path, stamp in files.items():
        if len(chosen) < MAX_FILES and stamp.size <= room and not _holds(root / path, stamp, keys):
            chosen.append(path)
            room -= stamp.size
    known: dict[str, Block] = {}
    with suppress(Interrupted):
        # The portions double, so that the newest files are safe early and small ones still share pieces.
        for power in range(len(chosen).bit_length()):
            portion = {path: files[path] for path in chosen[2**power - 1 : 2 ** (power + 1) - 1]}
            tree |= reading.read(root, portion, (), stored, known, False, cancelled)
    if tree:
        entries = {up: DIRECTORY for path in tree for up in parents(path)} | tree
        part = Part(entries, {}, {}, follows=stored.newest())
        layout.write_part(stored.failed, f"parts/{time.time_ns()}-node-{node}", part)
    if len(tree) == len(files):
        mark(root)
    return list(tree)


def _holds(path: Path, stamp: Stamp, keys: Collection[bytes]) -> bool:
    text = path.read_bytes() if keys and stamp.is_file and stamp.size <= MAX_KEY_BYTES else b""
    return any(key in text for key in keys)
