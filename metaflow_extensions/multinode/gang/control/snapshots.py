"""The coordinator's work on the gang's folders in one round: it has all nodes take each snapshot together."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Protocol

from ..errors import GangError
from ..failure import Failure, describe_duration, describe_error, name_all, name_some
from ..spec import GangSpec
from . import folder_messages as messages
from .folder_messages import Capture, Captured, FolderCall, FolderReply, FolderSeen
from .roster import Roster

TRIES = 5  # to catch all nodes' files at one moment. The last leaves out those that still change.
TAKEN_BACK = {
    "torn": "open for writing when the ranks ended",
    "unsaved": "part of a Trainer's save that did not finish",
    "older": "newer than the last whole version of a torn file",
}


class Pruned(GangError):
    """A part names a piece that went with a file which another node had replaced."""


class NodeError(GangError):
    def __init__(self, node: int, text: str) -> None:
        super().__init__(f"on node {node}, {text}")
        self.node = node


class FolderHistory(Protocol):
    """A folder's snapshots. storage/folders/history.py says what each member does."""

    newest: str | None
    size: int

    @property
    def taken_at(self) -> float: ...
    def commit(self, part_keys: Sequence[str | None], taken_at: float) -> None: ...


# From a folder's name, whether it is shared, and its source. It blocks.
OpenHistory = Callable[[str, bool, Any], FolderHistory]


@dataclass
class _Folder:
    name: str
    is_shared: bool
    source: Any
    history: FolderHistory = field(init=False)
    opening: "asyncio.Task[None]" = field(init=False)
    is_open: bool = False
    storing: asyncio.Lock = field(default_factory=asyncio.Lock)
    moving: asyncio.Lock = field(default_factory=asyncio.Lock)
    states: dict[int, FolderSeen] = field(default_factory=dict)
    unstored_since: float | None = None
    failing_since: float | None = None
    commits: int = 0  # A node's state counts once it has heard of them all.
    is_in_save: bool = False  # of a Trainer


class Snapshots:
    def __init__(
        self,
        spec: GangSpec,
        roster: Roster,
        open_history: OpenHistory,
        say: Callable[[str], None],
        until: Callable[[Callable[[], object], float | None], Awaitable[bool]],
        wake: Callable[[], None],
        on_stored: Callable[[], None],
        is_followed: Callable[[], bool] = bool,
    ) -> None:
        self._tuning, self._roster, self._is_followed = spec.step.tuning, roster, is_followed
        self._open_history, self._until, self._wake, self._on_stored = open_history, until, wake, on_stored
        self._say, self._say_once = say, cache(say)
        self._folders: dict[str, _Folder] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_stopped = False
        self._last: asyncio.Future[Any] | None = None
        self.failure: Failure | None = None
        self._whole: set[str] = set()

    @property
    def are_used(self) -> bool:
        return bool(self._folders)

    @property
    def have_kept_all(self) -> bool:
        """Whether the folders' last snapshots have all that the round wrote."""
        return all(name in self._whole for name, folder in self._folders.items() if folder.is_open)

    @property
    def unstored_since(self) -> float | None:
        """The time of the oldest change that a lost node would take away."""
        return min(filter(None, (folder.unstored_since for folder in self._folders.values())), default=None)

    def handle(self, node: int, message: FolderCall | FolderSeen) -> None:
        folder = self._folders.get(message.name)
        if isinstance(message, FolderCall):
            self._start(self._answer(node, message))
        elif folder and folder.is_open and message.commits == folder.commits:
            folder.states[node] = message
            if message.has_changed:
                folder.unstored_since = folder.unstored_since or time.time()

    def stop(self) -> None:
        """Ranks are about to be killed. Only what they ask for is still done."""
        self._is_stopped = True
        self._wake()

    def take_last(self, has_failed: bool) -> "asyncio.Future[Any]":
        """Every rank has ended."""
        self.stop()
        if self._last is None:
            folders = [folder for folder in self._folders.values() if folder.is_open]
            self._last = asyncio.gather(*(self._start(self._take_last(each, has_failed)) for each in folders))
        return self._last

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        for name in self._folders:
            self._roster.broadcast(messages.CancelUploads(name))

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._wake())
        return task

    async def _answer(self, node: int, call: FolderCall) -> None:
        reply, done = FolderReply(id=call.id), "saved"
        try:
            match call:
                case messages.OpenFolder(name, is_shared, source):
                    done = "opened"
                    reply.is_so = await self._open(name, is_shared, source)
                case messages.SaveFolder(name, fetches):
                    await self._save(self._folders[name], fetches)
                case messages.TakeSnapshot(name):
                    if (folder := self._folders.get(name)) and folder.is_open:
                        async with folder.storing:
                            await self._take(folder, Capture())
                case _:
                    done = "changed"
                    await self._pass_on(self._folders[call.name], call)
        except Exception as error:
            reply.error = f"Folder {call.name!r} could not be {done}: {describe_error(error)}."
            reply.culprit = getattr(error, "node", None)
        if node in self._roster.present:
            self._roster.members[node].channel.send(reply)

    async def _open(self, name: str, is_shared: bool | None, source: Any) -> bool:
        if not (folder := self._folders.get(name)):
            folder = self._folders[name] = _Folder(name, is_shared is not False, source)
            folder.opening = self._start(self._restore(folder))
        if is_shared not in (None, folder.is_shared) or source not in (None, folder.source):
            raise GangError("it is already open with other options. Give them in each rank's first call")
        await folder.opening
        return folder.is_shared

    async def _restore(self, folder: _Folder) -> None:
        try:
            history = await asyncio.to_thread(
                self._open_history, folder.name, folder.is_shared, folder.source
            )
            folder.history = history
            await self._ask(messages.RestoreFolder(folder.name, history.newest, folder.is_shared))
        except Exception:
            del self._folders[folder.name]
            raise
        if history.taken_at:
            self._say(f"Folder {folder.name!r} starts from {_describe(history)}.")
        folder.is_open = True
        self._roster.broadcast(messages.WatchFolder(folder.name))
        self._start(self._keep(folder))

    async def _pass_on(self, folder: _Folder, call: FolderCall) -> None:
        """The rank waits until all nodes have heard. That puts their writes in order, with no clock."""
        async with folder.moving:
            if not isinstance(call, messages.BeginSave):
                if folder.is_shared:
                    await self._ask(call)
            elif not folder.is_in_save:
                folder.is_in_save = True
                await self._ask(call)

    async def _keep(self, folder: _Folder) -> None:
        """Background snapshots prefer a quiet moment, and have a greatest age."""
        settle, patience = self._tuning.folder_settle, self._tuning.folder_patience

        def age() -> float:
            return time.time() - folder.unstored_since if folder.unstored_since else 0.0

        def is_due() -> bool:
            states = folder.states.values()
            if folder.is_in_save or len(states) < self._roster.num_nodes:
                return False
            # Logs that keep growing are no news, unless somebody is watching them.
            has_news = any(state.has_news for state in states) or (self._is_followed() and age() >= settle)
            return (has_news and all(state.is_quiet for state in states)) or age() >= patience

        while not self._is_stopped:
            await self._until(lambda: self._is_stopped or is_due(), settle)
            try:
                async with folder.storing:
                    if not is_due() or self._is_stopped:
                        continue
                    if await self._take(folder, Capture(), may_wait=age() < 2 * patience):
                        continue
            except Exception as error:
                if not self._is_stopped:
                    self._note_failed_snapshot(folder, error)
            await self._until(lambda: self._is_stopped, settle)

    def _note_failed_snapshot(self, folder: _Folder, error: Exception) -> None:
        """There is a limit, or the gang would train for days on work that it can never store."""
        since, folder.failing_since = folder.failing_since, folder.failing_since or time.monotonic()
        name, why, limit = folder.name, describe_error(error), self._tuning.outage_limit
        if since and time.monotonic() - since >= limit:
            summary = f"every snapshot of folder {name!r} has failed for {describe_duration(limit)}: {why}"
            self.failure = Failure("unstored", summary, node=getattr(error, "node", None))
        self._say_once(f"Warning: a snapshot of folder {name!r} failed, and will be tried again: {why}.")

    async def _save(self, folder: _Folder, fetches: bool) -> None:
        async with folder.moving, folder.storing:
            folder.is_in_save = False
            await self._take(folder, Capture(is_exact=True))
            if fetches and folder.is_shared:
                await self._ask(messages.ShareFolder(folder.name, folder.history.newest))

    async def _take_last(self, folder: _Folder, has_failed: bool) -> None:
        name = folder.name
        try:
            async with folder.moving, folder.storing:
                results = await self._take(folder, Capture(is_exact=not has_failed), is_last=True)
            if not has_failed and (changing := _named(results, "changing")):
                raise GangError(f"a process that outlived the ranks kept changing {name_some(changing)}")
        except Exception as error:
            if has_failed:
                self._say(
                    f"Folder {name!r} goes back to {_describe(folder.history)}: {describe_error(error)}."
                )
            else:
                summary = (
                    f"folder {name!r} could not be stored at the end of the step: {describe_error(error)}"
                )
                self.failure = Failure("unstored", summary, node=getattr(error, "node", None))
            return
        taken_back = [
            f"{name_some(paths)} ({why})"
            for reason, why in TAKEN_BACK.items()
            if (paths := _named(results, reason))
        ]
        if taken_back:
            self._say(f"Folder {name!r} keeps what was written, but takes back {'; '.join(taken_back)}.")
        elif not _named(results, "changing"):
            self._whole.add(name)

    async def _take(
        self, folder: _Folder, how: Capture, is_last: bool = False, may_wait: bool = False
    ) -> list[Captured]:
        """All nodes try again if one must, so that the snapshot is of one moment.

        With `may_wait`, none is taken that would put an old version of an open file beside newer files.
        """
        for left in reversed(range(TRIES)):
            how, began = replace(how, insists=not left), time.time()
            replies = await self._ask(messages.CaptureFolder(folder.name, how))
            results = [each.captured for each in replies if each.captured]
            is_behind = any(result.is_behind for result in results)
            if is_behind and is_last and left and not how.rewinds:
                how = replace(how, rewinds=True)
                continue
            if is_behind and may_wait:
                return []
            if left and any(result.changing for result in results):
                how = replace(how, copies_first=True)
                continue
            try:
                await asyncio.to_thread(folder.history.commit, [result.key for result in results], began)
                break
            except Pruned:
                if not left:
                    raise
                how = replace(how, forgets=True)
        folder.states.clear()
        folder.unstored_since, folder.failing_since, folder.commits = None, None, folder.commits + 1
        await self._ask(messages.Committed(folder.name, is_last))
        self._on_stored()
        self._warn(folder, results)
        return results

    def _warn(self, folder: _Folder, results: list[Captured]) -> None:
        if changing := _named(results, "changing"):
            self._say_once(
                f"Warning: a snapshot of folder {folder.name!r} has no new version of {name_some(changing)}, "
                "which kept changing while it was read."
            )
        if short := [node for node, result in enumerate(results) if result.room < folder.history.size]:
            self._say_once(
                f"Warning: a restart could not fit folder {folder.name!r} on {name_all('node', short)}. Open "
                "it with shared=False, or set METAFLOW_MULTINODE_SCRATCH_DIRECTORY to a larger disk."
            )

    async def _ask(self, call: FolderCall) -> list[FolderReply]:
        """Every node's reply, in order."""
        nodes, present = range(self._roster.num_nodes), self._roster.present
        replies = self._roster.ask(call) if present.issuperset(nodes) else {}
        await self._until(lambda: len(replies) == len(nodes) or len(present) < len(nodes), None)
        if len(replies) < len(nodes):
            raise GangError(f"{name_all('node', set(nodes) - present)} was lost")
        for node in nodes:
            if error := replies[node].error:
                raise NodeError(node, error)
        return [replies[node] for node in nodes]


def _named(results: list[Captured], reason: str) -> list[str]:
    return sorted({repr(path) for result in results for path in getattr(result, reason)})


def _describe(history: FolderHistory) -> str:
    if not history.taken_at:
        return "its last snapshot" if history.newest else "being empty"
    return f"its snapshot of {describe_duration(max(time.time() - history.taken_at, 0))} ago"
