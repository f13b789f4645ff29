"""The coordinator's work on the gang's folders in one round: it has all nodes take each snapshot together.

To the nodes:   folder, with a verb
From the nodes: folder_call, folder_state, folder_saves, folder_reply

Only names travel here. What is in a folder goes through the datastore.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any, Protocol

from ..errors import GangError
from ..failure import Failure, describe_error, name_all, name_some
from ..metrics.journal import describe_duration
from ..spec import GangSpec
from .roster import Roster
from .save_calls import SaveCalls
from .wire import Message

TRIES = 5  # to catch all nodes' files at one moment. The last leaves out those that still change.
TAKEN_BACK = {
    "torn": "open for writing when the ranks ended",
    "unsaved": "part of a Trainer's save that did not finish",
    "older": "newer than the last whole version of a torn file",
}


@dataclass(frozen=True)
class Capture:
    """How a node is to store its changes."""

    is_exact: bool = False  # The ranks have finished writing, so open files count too.
    copies_first: bool = False
    insists: bool = False
    rewinds: bool = False  # Files that were overwritten or deleted stay as in the last snapshot.
    forgets: bool = False  # No block is taken to be stored already.


@dataclass(frozen=True)
class Captured:
    key: str | None  # of its part, if it has changed anything
    is_behind: bool  # A torn file had a later whole version than the stored one.
    room: int  # how large the folder could be on its disk
    # The paths that stay as in the last snapshot, by the reason.
    changing: list[str]
    torn: list[str]
    unsaved: list[str]
    older: list[str]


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
    states: dict[int, Message] = field(default_factory=dict)
    unstored_since: float | None = None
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
    ) -> None:
        self._spec, self._tuning, self._roster = spec, spec.step.tuning, roster
        self._open_history, self._until, self._wake, self._on_stored = open_history, until, wake, on_stored
        self._say, self._say_once = say, cache(say)
        self._folders: dict[str, _Folder] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._replies: dict[str, dict[int, Message]] = {}
        self._is_stopped = False
        self._last: asyncio.Future[Any] | None = None
        self._failure: Failure | None = None
        self.saves = SaveCalls(spec.num_nodes)

    @property
    def are_used(self) -> bool:
        return bool(self._folders)

    @property
    def unstored_since(self) -> float | None:
        """The time of the oldest change that a lost node would take away."""
        return min(filter(None, (folder.unstored_since for folder in self._folders.values())), default=None)

    def failure(self) -> Failure | None:
        return self.saves.failure() or self._failure

    def handle(self, node: int, message: Message) -> None:
        kind = message["type"]
        if kind == "folder_call":
            self._start(self._answer(node, message))
        elif kind == "folder_saves" and (call := self.saves.take(node, message)):
            self._start(self._save(self._folders[call["name"]], call["fetches"]))
        elif kind == "folder_state" and (folder := self._folders.get(message["name"])):
            if not folder.is_open or message["commits"] != folder.commits:
                return
            folder.states[node] = message
            if message["has_changed"]:
                folder.unstored_since = folder.unstored_since or time.time()
        elif kind == "folder_reply" and message["id"] in self._replies:
            self._replies[message["id"]][node] = message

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
            self._tell(name, "cancel")

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._wake())
        return task

    async def _answer(self, node: int, call: Message) -> None:
        name, verb, answer = call["name"], call["verb"], {}
        try:
            if verb == "open":
                answer = {"is_shared": await self._open(name, call["is_shared"], call["source"])}
            elif verb == "snapshot":
                if (folder := self._folders.get(name)) and folder.is_open:
                    async with folder.storing:
                        await self._take(folder, Capture())
            else:
                await self._pass_on(self._folders[name], node, call)
        except Exception as error:
            answer = _problem(name, {"open": "opened", "snapshot": "saved"}.get(verb, "changed"), error)
        if node in self._roster.present:
            self._roster.members[node].channel.send(
                "folder", name=name, verb="answer", id=call["id"], **answer
            )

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
            await self._ask(folder.name, "restore", snapshot=history.newest, is_shared=folder.is_shared)
        except Exception:
            del self._folders[folder.name]
            raise
        if history.taken_at:
            self._say(f"Folder {folder.name!r} starts from {_describe(history)}.")
        folder.is_open = True
        self._tell(folder.name, "watch")
        self._start(self._keep(folder))

    async def _pass_on(self, folder: _Folder, node: int, call: Message) -> None:
        """The rank waits until all nodes have heard. That puts their writes in order, with no clock."""
        async with folder.moving:
            if call["verb"] != "begin_save":
                if folder.is_shared:
                    await self._ask(folder.name, call["verb"], paths=call["paths"], origin=node)
            elif not folder.is_in_save:
                folder.is_in_save = True
                await self._ask(folder.name, "begin_save")

    async def _keep(self, folder: _Folder) -> None:
        """Background snapshots prefer a quiet moment, and have a greatest age."""
        settle, patience = self._tuning.folder_settle, self._tuning.folder_patience

        def age() -> float:
            return time.time() - folder.unstored_since if folder.unstored_since else 0.0

        def is_due() -> bool:
            states = folder.states.values()
            if folder.is_in_save or len(states) < self._spec.num_nodes:
                return False
            is_quiet = all(state["is_quiet"] for state in states) and any(s["has_news"] for s in states)
            return is_quiet or age() >= patience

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
                    self._say_once(
                        f"Warning: a snapshot of folder {folder.name!r} failed, and will be tried again: "
                        f"{describe_error(error)}."
                    )
            await self._until(lambda: self._is_stopped, settle)

    async def _save(self, folder: _Folder, fetches: bool) -> None:
        answer = {}
        try:
            async with folder.moving, folder.storing:
                folder.is_in_save = False
                await self._take(folder, Capture(is_exact=True))
                if fetches and folder.is_shared:
                    await self._ask(folder.name, "share", snapshot=folder.history.newest)
        except Exception as error:
            answer = _problem(folder.name, "saved", error)
        self.saves.end()
        self._tell(folder.name, "saved", **answer)

    async def _take_last(self, folder: _Folder, has_failed: bool) -> None:
        name = folder.name
        try:
            async with folder.moving, folder.storing:
                results = await self._take(folder, Capture(is_exact=not has_failed), is_last=True)
        except Exception as error:
            if has_failed:
                self._say(
                    f"Folder {name!r} goes back to {_describe(folder.history)}: {describe_error(error)}."
                )
            else:
                summary = (
                    f"folder {name!r} could not be stored at the end of the step: {describe_error(error)}"
                )
                self._failure = Failure("unstored", summary, node=getattr(error, "node", None))
            return
        taken_back = [
            f"{name_some(paths)} ({why})"
            for reason, why in TAKEN_BACK.items()
            if (paths := _named(results, reason))
        ]
        if taken_back:
            self._say(f"Folder {name!r} keeps what was written, but takes back {'; '.join(taken_back)}.")

    async def _take(
        self, folder: _Folder, how: Capture, is_last: bool = False, may_wait: bool = False
    ) -> list[Captured]:
        """All nodes try again if one must, so that the snapshot is of one moment.

        With `may_wait`, none is taken that would put an old version of an open file beside newer files.
        """
        for left in reversed(range(TRIES)):
            how, began = replace(how, insists=not left), time.time()
            results = [Captured(**each) for each in await self._ask(folder.name, "capture", how=asdict(how))]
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
        folder.unstored_since, folder.commits = None, folder.commits + 1
        await self._ask(folder.name, "committed", is_last=is_last)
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

    async def _ask(self, name: str, verb: str, **fields: Any) -> list[Any]:
        """Every node's result, in order."""
        nodes, question = range(self._spec.num_nodes), os.urandom(8).hex()
        replies = self._replies[question] = {}
        if self._roster.present.issuperset(nodes):
            self._tell(name, verb, id=question, **fields)
        await self._until(lambda: len(replies) == len(nodes) or len(self._roster.present) < len(nodes), None)
        del self._replies[question]
        if len(replies) < len(nodes):
            raise GangError(f"{name_all('node', set(nodes) - self._roster.present)} was lost")
        for node, reply in sorted(replies.items()):
            if reply["error"]:
                raise NodeError(node, reply["error"])
        return [replies[node]["result"] for node in nodes]

    def _tell(self, name: str, verb: str, **fields: Any) -> None:
        self._roster.broadcast("folder", name=name, verb=verb, **fields)


def _named(results: list[Captured], reason: str) -> list[str]:
    return sorted({repr(path) for result in results for path in getattr(result, reason)})


def _describe(history: FolderHistory) -> str:
    if not history.taken_at:
        return "its last snapshot" if history.newest else "being empty"
    return f"its snapshot of {describe_duration(max(time.time() - history.taken_at, 0))} ago"


def _problem(name: str, done: str, error: Exception) -> Message:
    text = f"Folder {name!r} could not be {done}: {describe_error(error)}."
    return {"error": text, "culprit": getattr(error, "node", None)}
