"""Repeats on this node what another has done to a directory, so that its files here go the same way."""

import threading
from contextlib import suppress
from pathlib import Path

from ...gang.node.folders import Move
from . import transfer


class Mirror:
    """Code for disks that are not shared makes the same move on every node, and that must work too."""

    def __init__(self, root: Path) -> None:
        self._root, self._lock = root, threading.Lock()
        self._own: Move | None = None
        self._followed: Move | None = None
        self._known: list[Move] = []  # renames that the other nodes need not hear of

    def announce(self, move: Move) -> bool:
        """A rank of this node is about to make the move. Returns whether the other nodes must follow."""
        with self._lock:
            old, new = self._root / move[0], self._root / move[1] if move[1] else None
            is_repeated = move == self._followed and not old.exists() and (not new or new.exists())
            self._own, self._followed = move, None
            if is_repeated and new:
                self._rename(new, old)
            elif is_repeated:
                old.mkdir(parents=True)
            if new and (not old.is_dir() or (new.exists() and (new.is_file() or any(new.iterdir())))):
                return False  # The rename is about to fail.
            self._known += [move] if new else []
            return not is_repeated

    def is_news(self, heard: Move) -> bool:
        """Whether a rename that has happened here was made by a process that does not announce them."""
        with self._lock:
            if heard in self._known:
                self._known.remove(heard)
                return False
            self._own = heard
            return True

    def follow(self, move: Move) -> None:
        with self._lock:
            if move == self._own:
                return
            self._followed, old = move, self._root / move[0]
            if move[1] is None:
                with suppress(OSError):  # A rank of this node is at work in it.
                    transfer.remove(old)
                self._root.mkdir(exist_ok=True)
            elif old.is_dir():
                self._rename(old, self._root / move[1])

    def remake(self, directory: str) -> None:
        with self._lock, suppress(FileExistsError, NotADirectoryError):
            (self._root / directory).mkdir(parents=True)

    def forget(self) -> None:
        """A snapshot lies between, so another node's move is a new one."""
        self._own = None

    def _rename(self, old: Path, new: Path) -> None:
        if new.is_dir() and old.is_dir() and any(new.iterdir()):
            for child in old.iterdir():
                self._rename(child, new / child.name)
            old.rmdir()
            return
        new.parent.mkdir(parents=True, exist_ok=True)
        if old.is_dir():
            self._known.append((str(old.relative_to(self._root)), str(new.relative_to(self._root))))
        old.replace(new)
