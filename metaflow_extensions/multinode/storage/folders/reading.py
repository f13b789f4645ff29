"""Turns what a node's folder holds into stored entries, while its ranks may go on writing."""

import os
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from .layout import Block, Entry, StoredFolder, Tree
from .stamps import Stamp, Stamps, is_inside
from .transfer import PIECE_BYTES, Pool, Upload


class _Changed(Exception):
    pass


def read(
    root: Path,
    stamps: Stamps,
    growing: Collection[str],
    stored: StoredFolder,
    known: dict[str, Block],
    copies_first: bool,
    cancelled: threading.Event,
) -> Tree:
    """Each path as it was when stamped, less those that have changed since. `growing` files may be longer.

    `copies_first` is for code that overwrites its files more often than the network can follow.
    """
    # Small files first, since those are the ones that change all the time.
    files = sorted((path for path in stamps if stamps[path].is_file), key=lambda path: stamps[path].size)
    sources = {path: _blocks(root / path, stamps[path], path in growing) for path in files}
    digests = {}
    with tempfile.TemporaryDirectory(prefix=".multinode-", dir=root.parent) as aside, Pool(cancelled) as pool:
        if copies_first and shutil.disk_usage(aside).free > 2 * sum(stamps[path].size for path in files):
            sources = _copy_aside(sources, Path(aside))
        upload = Upload(stored, known, pool)
        for path, blocks in sources.items():
            with suppress(_Changed):
                digests[path] = [upload.add(block) for block in blocks]
        upload.finish()
    tree = {}
    for path, stamp in stamps.items():
        if path in digests:
            stretches = tuple(known[digest] for digest in digests[path])
            tree[path] = Entry("file", stretches, "", stamp.mode & 0o777, stamp.modified_ns)
        elif stamp.is_directory:
            tree[path] = Entry("directory", modified_ns=stamp.modified_ns)
        elif not stamp.is_file:
            with suppress(OSError):
                tree[path] = Entry("link", target=_target(root, path))
    return tree


def _copy_aside(sources: dict[str, Iterator[bytes]], directory: Path) -> dict[str, Iterator[bytes]]:
    copies = {}
    for number, (path, blocks) in enumerate(sources.items()):
        with suppress(_Changed):
            with (copy := directory / str(number)).open("wb") as file:
                file.writelines(blocks)
            copies[path] = _blocks(copy, Stamp.of(copy.stat()), may_grow=False)
    return copies


def _blocks(path: Path, stamp: Stamp, may_grow: bool) -> Iterator[bytes]:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        raise _Changed from None
    try:
        for start in range(0, stamp.size, PIECE_BYTES):
            if os.fstat(fd).st_ino != stamp.inode:
                raise _Changed
            block = os.pread(fd, wanted := min(PIECE_BYTES, stamp.size - start), start)
            if len(block) < wanted or not (may_grow or Stamp.of(os.fstat(fd)) == stamp):
                raise _Changed
            yield block
    finally:
        os.close(fd)


def _target(root: Path, path: str) -> str:
    """The folder's own path must not be in it, since a download has another."""
    link = root / path
    target = os.readlink(link)
    leaves = os.path.normpath(os.path.join(os.path.dirname(path), target)).startswith("../")
    if not ((os.path.isabs(target) or leaves) and is_inside(link, root)):
        return target
    named = Path(os.path.normpath(link.parent / target))
    return os.path.relpath(named if named.is_relative_to(root) else os.path.realpath(link), link.parent)
