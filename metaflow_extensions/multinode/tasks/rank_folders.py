"""A gang's folders as a rank sees them. The supervisor owns the node's copies."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..gang.control import folder_messages as messages
from ..gang.errors import GangError, PeerError
from ..gang.failure import describe_error
from ..gang.node.rank_link import RankLink
from ..gang.plain import Json
from ..gang.values import flag
from .stored_folders import Name, folder_name

AUDITED = frozenset(("open", "os.mkdir", "os.rename", "shutil.rmtree"))


class RankFolders:
    def __init__(self, link: RankLink, rank: int, is_alone: bool) -> None:
        """`is_alone` says that no other rank runs the step's body."""
        self._link: RankLink | None = link
        self._rank, self._is_alone = rank, is_alone
        self._pid, self._lock = os.getpid(), threading.Lock()
        self.paths: dict[str, Path] = {}
        self.shared: set[str] = set()
        self._opened_with: set[tuple[str, bool | None, str]] = set()
        self._watched: set[str] = set()  # directories of which the supervisor is sure to know
        self._appended: set[str] = set()
        self._moved: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {"_link": None, "paths": self.paths, "_opened_with": self._opened_with}

    def path(self, given: Name, shared: Any = None, source: Any = None) -> Path:
        name = folder_name(given)
        shared = None if shared is None else flag("gang.folder(shared=...)", shared)
        source = source.strip() or None if isinstance(source, str) else source  # as from a Parameter
        options = name, shared, repr(source)
        if name not in self.paths or ((shared, source) != (None, None) and options not in self._opened_with):
            # Ranks that wait for this one to fetch a large folder are not hung.
            with self._own_link().preparing(then_pause=False):
                reply = self._ask(messages.OpenFolder(name, shared, _places_of(source)))
            with self._lock:
                if not self.paths:
                    sys.addaudithook(self._audit)
                self.paths[name] = Path(reply.path)
            self.shared |= {name} if reply.is_so else set()
            self._opened_with.add(options)
        return self.paths[name]

    def save(self, given: Name, fetches: bool = True) -> None:
        # The folder itself stands for its name.
        name = next((name for name, path in self.paths.items() if str(path) == str(given)), given)
        self.path(name)
        name, link, problem = folder_name(name), self._own_link(), None
        gather = (lambda _, value, *__: [value]) if self._is_alone else link.gather
        with self._lock:
            self._ask(messages.PassOnRenames(name))
            fetches = any(gather(f"gang.save_folder({name!r})", fetches))
            if self._rank == 0:
                reply = link.ask(messages.SaveFolder(name, fetches))
                problem = reply.error and (reply.error, reply.culprit or 0)
            problem = gather("the end of save_folder", problem, False)[0]
        if problem:
            text, culprit = problem
            raise GangError(text) if culprit == self._rank or self._is_alone else PeerError(text, culprit)

    def begin_save(self, name: str) -> None:
        """What any node writes from now on is taken back, unless all ranks come to `save`."""
        self._ask(messages.BeginSave(name))

    def was_restored(self, path: Name) -> bool:
        """Whether one of the folders held the path when the ranks started."""
        place = self._place(path)
        return bool(place and self._ask(messages.WasRestored(*place)).is_so)

    def alongside_checkpoint(self) -> Callable[[], None]:
        """The result stores what all ranks had written before they called this."""
        if self.paths:
            self._ask(messages.Vouch(""))

        def store() -> None:
            if self._rank == 0:
                with self._own_link().preparing(then_pause=False):
                    self._ask(messages.TakeSnapshot(""))

        return store

    def _own_link(self) -> RankLink:
        if not self._link or os.getpid() != self._pid:
            raise GangError(
                "Only a rank can open or save a folder, and this is another process. Call gang.folder() in "
                "the step, and pass its path on."
            )
        return self._link

    def _ask(self, call: messages.FolderCall) -> messages.FolderReply:
        reply = self._own_link().ask(call)
        if reply.error:
            raise GangError(reply.error) if reply.culprit is None else PeerError(reply.error, reply.culprit)
        return reply

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Python calls this just before it acts, which is the one moment to tell the supervisor in time."""
        if event not in AUDITED or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        if not (self._link and self._link.can_ask and (place := self._place(arguments[0]))):
            return
        name, path = place
        if event == "open":
            self._before_writing(name, path, appends=bool(arguments[2] & os.O_APPEND))
        elif event == "os.mkdir":
            self._watched.clear()
            # The other nodes had the directory until this rank took it away.
            if f"{name}/{path}" in self._moved and not os.path.exists(arguments[0]):
                self._ask(messages.RemakeDirectory(name, path))
        elif event == "shutil.rmtree":
            self._before_moving(name, path, None)
        elif path and (new := self._place(arguments[1])) and new[0] == name and new[1]:
            self._appended.discard(f"{name}/{new[1]}")
            self._before_moving(name, path, new[1])

    def _before_moving(self, name: str, old: str, new: str | None) -> None:
        directory = self.paths[name] / old
        if name in self.shared and not (directory.is_symlink() or directory.is_file()):
            below = (os.path.relpath(each, self.paths[name]) for each, _, _ in os.walk(directory))
            self._moved.update(f"{name}/{each}" for each in below)
            self._ask(messages.MoveDirectory(name, old, new))

    def _before_writing(self, name: str, path: str, appends: bool) -> None:
        key = f"{name}/{path}"
        if (directory := os.path.dirname(key)) not in self._watched or appends != (key in self._appended):
            self._ask(messages.WillWrite(name, path, appends))
            self._watched.add(directory)
            (self._appended.add if appends else self._appended.discard)(key)

    def _place(self, given: Any) -> tuple[str, str] | None:
        """The folder that holds a path, and the path inside it."""
        with suppress(TypeError, ValueError, OSError):  # a descriptor, or a path that the call will refuse
            directory, last = os.path.split(os.path.abspath(os.fsdecode(given)))
            path = os.path.join(os.path.realpath(directory), last)
            for name, root in list(self.paths.items()):
                if f"{path}/".startswith(f"{root}/"):
                    return name, path[len(str(root)) + 1 :]
        return None


def _places_of(source: Any) -> Json | None:
    """A source that cannot be found matters only to a gang that has no snapshot of its own."""
    if source is None:
        return None
    from .stored_checkpoints import checkpoint_urls_of

    try:
        return {"urls": checkpoint_urls_of(source)}
    except Exception as error:
        return {"error": describe_error(error)}
