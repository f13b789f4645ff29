"""One node's copy of a folder: it is made to match a snapshot, and its changes are stored as a part."""

import os
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ...gang.errors import GangError
from ...gang.node.folders import FolderState
from . import kernel, layout, transfer
from .kernel import Stamp
from .layout import Block, Entry, Manifest, StoredFolder, Tree, parents
from .transfer import PIECE_BYTES, Interrupted, Pool, Upload
from .watch import Watch

EXACT_TRIES = 3


class Copy:
    """Its calls may come from any thread, and run one at a time."""

    def __init__(
        self, root: Path, stored: StoredFolder, settle: float, patience: float, say: Callable[[str], None]
    ) -> None:
        self.path, self._stored, self._say = root, stored, say
        self._settle, self._patience = settle, patience
        self._lock, self._cancelled = threading.Lock(), threading.Event()
        self._watch: Watch | None = None
        self._held: dict[
            str, tuple[Stamp, Entry]
        ] = {}  # what each path held when it was last read or written
        self._base: dict[str, Stamp] = {}  # the paths that are as the last shared snapshot left them
        self._known: dict[str, Block] = {}  # the blocks that are sure to be stored, by digest
        self._known_after: str | None = None
        self._part: tuple[Manifest, str] | None = None
        self._captured = self._committed = (0, 0)  # versions of the watch
        self._committed_at = 0.0
        self._must_stage = False
        self._closed: dict[str, Stamp] = {}  # the files that were complete when the ranks were stopped
        self._warned: set[str] = set()

    def cancel(self) -> None:
        """End the call that is running, soon."""
        self._cancelled.set()

    def restore(self, snapshot: str | None) -> None:
        """Make the folder hold the snapshot and nothing else. No rank is using it."""
        with self._lock:
            self._cancelled.clear()
            if self._watch:
                self._watch.close()
            self._watch, tree = None, self._stored.snapshot(snapshot).entries
            if self.path.is_symlink():
                self.path.unlink()
            self.path.mkdir(exist_ok=True)
            kept = set()
            for path, stamp in sorted(kernel.scan(self.path).items()):
                if path in tree and self._held.get(path) == (stamp, tree[path]) and stamp.is_file:
                    kept.add(path)
                elif not (path in tree and stamp.is_directory and tree[path].kind == "directory"):
                    transfer.remove(self.path / path)
            wanted = {path: entry for path, entry in tree.items() if path not in kept}
            transfer.fetch(self._stored, wanted, self.path, self.path.parent, self._cancelled)
            self._watch = watch = Watch(self.path, self._settle, self._patience)
            self._held = {path: (stamp, tree[path]) for path, stamp in watch.stamps.items() if path in tree}
            self._know(snapshot, tree)
            self._start_afresh(watch)

    def share(self, snapshot: str) -> None:
        """Take in what other nodes have put in the snapshot, just after this node's part went into it."""
        with self._lock:
            tree, watch = self._stored.snapshot(snapshot).entries, self._look()
            self.path.mkdir(exist_ok=True)
            # Threads may still be writing, and their files stay as they are.
            in_use = {
                each
                for path, stamp in watch.stamps.items()
                if path in watch.open or path not in self._held or self._held[path][0] != stamp
                if not stamp.is_directory
                for each in (path, *parents(path))
            }
            for path, (_, entry) in sorted(self._held.items(), reverse=True):
                if path not in in_use and (path not in tree or tree[path].kind != entry.kind):
                    transfer.remove(self.path / path)
                    del self._held[path]
            in_way = {path for path in in_use if not watch.stamps[path].is_directory}
            wanted = {
                path: entry
                for path, entry in tree.items()
                if path not in in_use and in_way.isdisjoint(parents(path))
                if path not in self._held or self._held[path][1].content != entry.content
            }
            transfer.fetch(self._stored, wanted, self.path, self.path.parent, self._cancelled)
            watch.close()
            self._watch = fresh = Watch(self.path, self._settle, self._patience)
            fresh.go_on_from(watch, in_way)
            for path in tree.keys() & fresh.stamps.keys() - in_way:
                is_unwritten = path not in wanted and not fresh.stamps[path].is_directory
                self._held[path] = (self._held[path][0] if is_unwritten else fresh.stamps[path], tree[path])
            self._know(snapshot, tree)
            self._start_afresh(fresh)
            # What they hold may not be stored any more, if another node's version won.
            self._held = {path: held for path, held in self._held.items() if path not in in_way}

    def look(self) -> FolderState:
        with self._lock:
            watch, now = self._look(), time.monotonic()
            # Logs alone make a snapshot now and then, or once they rest.
            are_logs_due = now - watch.logged_at >= self._settle or now - self._committed_at >= self._patience
            has_logged = watch.log_version != self._committed[1] and are_logs_due
            has_changed = watch.version != self._committed[0] or has_logged
            return FolderState(watch.version if watch.is_settled else None, has_changed)

    def capture_settled(self, newest: str | None, version: int, is_sound: Callable[[], bool]) -> str | None:
        """Store this node's part, unless it is no longer at `version`. Returns the part's key."""
        with self._lock:
            watch = self._look()
            if watch.version != version or not watch.is_settled or not is_sound():
                return None
            for path in watch.left_out:
                self._warn(path, "stays open or keeps changing, so automatic snapshots leave it out")
            try:
                return self._store_part(self._read(newest, watch.left_out, self._must_stage))
            except Interrupted:
                # Code that saves more often than the network can follow would otherwise never be stored.
                self._must_stage = True
                return None

    def capture(self, newest: str | None) -> str:
        """Store this node's part as it is now. Returns the part's key."""
        with self._lock:
            for _ in range(EXACT_TRIES):
                self._look()
                try:
                    return self._store_part(self._read(newest, set(), is_exact=True))
                except Interrupted as error:
                    changing = str(error)
            raise GangError(f"{changing!r} kept changing while it was read. Finish writing it first")

    def committed(self) -> None:
        self._committed, self._committed_at = self._captured, time.monotonic()

    def note_closed_files(self) -> None:
        """The ranks are about to be killed, after which a torn file looks like any other."""
        stamps, writing = kernel.scan(self.path), kernel.open_for_writing(self.path)
        self._closed = {path: stamp for path, stamp in stamps.items() if path not in writing}

    def store_after_failure(self, node: int) -> None:
        """Store the logs and then the complete files, apart from the snapshots. Time may run out."""
        with self._lock:
            if not self._watch:
                return
            self._cancelled.clear()
            watch, newest = self._look(), self._stored.newest()
            others = {p for p, stamp in watch.stamps.items() if not (stamp.is_directory or watch.is_log(p))}
            torn = {path for path in others if watch.stamps[path] != self._closed.get(path)}
            for number, skipped in enumerate([others, torn] if torn != others else [others]):
                part = self._read(newest, skipped, is_exact=True)
                files = [
                    path
                    for path, entry in part.entries.items()
                    # The rest lost to another node's write or deletion, and may have been pruned.
                    if entry.kind != "directory" and all(self._known.get(b.digest) == b for b in entry.blocks)
                ]
                entries = {each: part.entries[each] for path in files for each in (path, *parents(path))}
                stem = f"parts/{time.time_ns()}-{number}-node-{node}"
                layout.write_manifest(
                    self._stored.failed, stem, replace(part, entries=entries, follows=newest)
                )

    def close(self) -> None:
        if self._watch:
            self._watch.close()

    def _look(self) -> Watch:
        assert self._watch
        self._watch.look()
        # A directory that is moved away and back has its old stamps, but its pieces may be gone by then.
        for path in self._held.keys() - self._watch.stamps.keys():
            del self._held[path]
            self._base.pop(path, None)
        return self._watch

    def _start_afresh(self, watch: Watch) -> None:
        self._base = {path: stamp for path, (stamp, _) in self._held.items()}
        self._part, self._closed, self._captured = None, {}, (watch.version, watch.log_version)
        self.committed()

    def _know(self, snapshot: str | None, tree: Tree) -> None:
        # Only a commit prunes, so what was uploaded since the last one is still there.
        self._known = {block.digest: block for block in Manifest(tree).blocks}
        self._known_after = snapshot

    def _store_part(self, part: Manifest) -> str:
        if not self._part or self._part[0] != part:
            self._part = part, layout.write_manifest(self._stored.own, f"parts/{os.urandom(4).hex()}", part)
        return self._part[1]

    def _read(
        self, newest: str | None, skipped: set[str], stage: bool = False, is_exact: bool = False
    ) -> Manifest:
        """Upload what has changed. A skipped file stays as it was last stored."""
        watch = self._watch
        assert watch
        if newest != self._known_after:
            self._know(newest, self._stored.snapshot(newest).entries)
        changed = {path: stamp for path, stamp in watch.stamps.items() if stamp != self._base.get(path)}
        unread = {
            path: stamp
            for path, stamp in changed.items()
            if path not in skipped and (path not in self._held or self._held[path][0] != stamp)
        }
        digests = self._upload(
            {path: stamp for path, stamp in unread.items() if stamp.is_file}, stage, is_exact
        )
        for path, stamp in unread.items():
            if entry := self._entry(path, stamp, digests.get(path, [])):
                # A log that was cut at a line's end must be read again, even if it does not grow.
                size = sum(block.length for block in entry.blocks) if stamp.is_file else stamp.size
                self._held[path] = stamp._replace(size=size), entry
            else:
                self._held.pop(path, None)
        own = [path for path in changed if path in self._held and self._held[path][0] != self._base.get(path)]
        paths = {each for path in own for each in (path, *parents(path))}
        self._captured = watch.version, watch.log_version
        removed = watch.removed | {
            path: 0 for path in changed if path in self._base and path not in self._held
        }
        return Manifest({path: self._held[path][1] for path in sorted(paths)}, removed, tuple(watch.renames))

    def _upload(self, files: dict[str, Stamp], stage: bool, is_exact: bool) -> dict[str, list[str]]:
        watch = self._watch
        assert watch
        growing = {
            path for path in files if watch.is_log(path) or (path in watch.open and path in watch.left_out)
        }
        with tempfile.TemporaryDirectory(prefix=".multinode-", dir=self.path.parent) as staging:
            copies = {}
            needed = sum(stamp.size for stamp in files.values())
            if stage and shutil.disk_usage(staging).free > 2 * needed:
                for number, path in enumerate(files.keys() - growing):
                    copies[path] = Path(staging, str(number))
                    with copies[path].open("wb") as copy:
                        copy.writelines(self._blocks(path, files[path], may_grow=False))
            digests = {}
            with Pool(self._cancelled) as pool:
                upload = Upload(self._stored, self._known, pool)
                for path, stamp in sorted(files.items()):
                    blocks = (
                        _read_whole(copies[path])
                        if path in copies
                        else self._blocks(path, stamp, path in growing)
                    )
                    if path in growing and path in watch.open and not is_exact:
                        blocks = _whole_lines(blocks)
                    digests[path] = [upload.add(block) for block in blocks]
                upload.finish()
        return digests

    def _blocks(self, path: str, stamp: Stamp, may_grow: bool) -> Iterator[bytes]:
        """The file as it was when stamped."""
        try:
            fd = os.open(self.path / path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except (FileNotFoundError, NotADirectoryError):
            raise Interrupted(path) from None
        with open(fd, "rb") as file:
            for start in range(0, stamp.size, PIECE_BYTES):
                block, now = file.read(wanted := min(PIECE_BYTES, stamp.size - start)), Stamp.of(os.fstat(fd))
                is_same = now.inode == stamp.inode if may_grow else now == stamp
                if len(block) < wanted or not is_same or self._cancelled.is_set():
                    raise Interrupted(path)
                yield block

    def _entry(self, path: str, stamp: Stamp, digests: list[str]) -> Entry | None:
        if stamp.is_directory:
            return Entry("directory", modified_ns=stamp.modified_ns, written_ns=stamp.changed_ns)
        if stamp.is_file:
            blocks = tuple(self._known[digest] for digest in digests)
            return Entry("file", blocks, "", stamp.mode & 0o777, stamp.modified_ns, stamp.changed_ns)
        link = self.path / path
        if not stat.S_ISLNK(stamp.mode):
            self._warn(path, "is not a file, a directory or a link, so it is not stored")
        elif not transfer.is_inside(link, self.path):
            self._warn(path, "is a link that leads out of the folder, so it is not stored")
        else:
            try:
                target = os.readlink(link)
            except OSError:
                raise Interrupted(path) from None
            # The folder's own path must not be in it, since a download has another.
            reached = os.path.normpath(os.path.join(os.path.dirname(path), target))
            if os.path.isabs(target) or reached.startswith("../"):
                named = Path(os.path.normpath(link.parent / target))
                named = named if named.is_relative_to(self.path) else Path(os.path.realpath(link))
                target = os.path.relpath(named, link.parent)
            return Entry("link", target=target, written_ns=stamp.changed_ns)
        return None

    def _warn(self, path: str, text: str) -> None:
        if path not in self._warned:
            self._warned.add(path)
            self._say(f"Warning: {path!r} in folder {self._stored.name!r} {text}.")


def _read_whole(file: Path) -> Iterator[bytes]:
    with file.open("rb") as opened:
        yield from iter(lambda: opened.read(PIECE_BYTES), b"")


def _whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Text without its last line, if that is unfinished."""
    last = b""
    for block in blocks:
        if last:
            yield last
        last = block
    if b"\0" not in last and b"\n" in last:
        last = last[: last.rindex(b"\n") + 1]
    if last:
        yield last
