"""A supervisor's work on the gang's folders in one round: between its ranks, its copies and the main node."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Collection, Coroutine, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..control import folder_messages as messages
from ..control.folder_messages import Capture, Captured, FolderCall, FolderReply
from ..control.snapshots import FolderHistory
from ..control.wire import Channel
from ..failure import describe_error
from ..machine.witness import Witness
from ..spec import Tuning
from .rank_messages import Hello, LeftOpen, Raised, StoredArtifacts
from .rank_process import RankProcess

LOOKS_PER_SETTLE_TIME = 10
MAX_SECONDS_BETWEEN_LOOKS = 0.5
SHARE_OF_TIME_LOOKING = 0.05
_ids = itertools.count()  # over all rounds, since a reply may come in the next

Move = tuple[str, str | None]  # a directory, and its new path or None if it is deleted


class FolderState(NamedTuple):
    is_quiet: bool  # For the settle time, files have at most been appended to.
    has_news: bool  # that a quiet moment should store
    has_changed: bool  # since the newest snapshot


class FolderMirror(Protocol):
    """storage/folders/mirror.py says what each call does."""

    def announce(self, move: Move) -> bool: ...
    def is_news(self, heard: Move) -> bool: ...
    def follow(self, move: Move) -> None: ...
    def remake(self, directory: str) -> None: ...


class FolderCopy(Protocol):
    """A folder on this node's disk. storage/folders/copy.py says what each call does."""

    path: Path
    witness: Witness
    restored: set[str]

    @property
    def mirror(self) -> FolderMirror: ...
    def restore(
        self, snapshot: str | None, is_shared: bool, bookends: Mapping[int, Sequence[str]]
    ) -> None: ...
    def share(self, snapshot: str | None) -> None: ...
    def look(self, is_well: bool) -> FolderState: ...
    def begin_save(self) -> None: ...
    def capture(self, how: Capture, exited: Collection[int]) -> Captured: ...
    def committed(self, is_last: bool) -> None: ...
    def cancel(self) -> None: ...


class Folders(Protocol):
    """What a node keeps of folders from round to round. Its calls block."""

    def copy(self, name: str) -> FolderCopy: ...
    def history(self, name: str, is_shared: bool, source: Any) -> FolderHistory: ...
    def close(self, has_failed: bool, exited: Collection[int] = ()) -> None: ...


class RoundFolders:
    def __init__(
        self, node: int, ranks: Sequence[RankProcess], channel: Channel, folders: Folders, tuning: Tuning
    ) -> None:
        self._node, self._ranks, self._channel, self._folders = node, ranks, channel, folders
        self._pause = min(tuning.folder_settle / LOOKS_PER_SETTLE_TIME, MAX_SECONDS_BETWEEN_LOOKS)
        self._copies: dict[str, FolderCopy] = {}  # that are restored
        self._commits: dict[str, int] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._answers: dict[int | None, asyncio.Future[FolderReply]] = {}
        self._is_stopped = False

    @property
    def exited(self) -> list[int]:
        """The process ids of the ranks that had their say and were not killed."""
        return [
            hello.pid
            for rank in self._ranks
            if (hello := rank.said(Hello)) and rank.status is not None and rank.status >= 0
            if rank.said(Raised) or rank.said(StoredArtifacts)
        ]

    def review(self) -> None:
        """Call after each message of a rank."""
        for rank in self._ranks:
            for call in rank.take_requests(FolderCall):
                self._start(self._serve(rank, call))
            if left := rank.take(LeftOpen):
                for copy in self._copies.values():
                    copy.witness.abandon(left.paths)

    def obey(self, message: FolderCall | FolderReply) -> None:
        match message:
            case FolderReply():
                if answer := self._answers.pop(message.id, None):
                    answer.set_result(message)
            case messages.WatchFolder(name):
                self._start(self._watch(name))
            case _:
                self._start(self._reply(message))

    async def stop(self) -> None:
        """Call before ranks are killed, to see what the processes that they started have open."""
        self._is_stopped = True
        for copy in list(self._copies.values()):
            with contextlib.suppress(OSError):
                await asyncio.to_thread(copy.witness.look, True, False)

    def close(self) -> None:
        for copy in self._copies.values():
            if copy.witness.fd >= 0:
                asyncio.get_running_loop().remove_reader(copy.witness.fd)
        for task in self._tasks:
            task.cancel()

    def _start(self, work: Coroutine[Any, Any, Any]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, rank: RankProcess, call: FolderCall) -> None:
        try:
            reply = await self._result_of(call)
        except Exception as error:
            reply = FolderReply(f"Folder {call.name!r} could not be used: {describe_error(error)}.")
        node = reply.culprit
        first_rank = None if node is None or node == self._node else node * len(self._ranks)
        rank.send(replace(reply, id=call.id, culprit=first_rank))

    async def _result_of(self, call: FolderCall) -> FolderReply:
        match call:
            case messages.OpenFolder(name):
                reply = await self._call(call)
                return reply if reply.error else replace(reply, path=str(self._copies[name].path))
            case messages.TakeSnapshot():
                replies = await asyncio.gather(*(self._call(replace(call, name=n)) for n in self._copies))
                return next((reply for reply in replies if reply.error), FolderReply())
            case messages.WasRestored(name, path):
                return FolderReply(is_so=path in self._copies[name].restored)
            case messages.Vouch():
                for copy in list(self._copies.values()):
                    await asyncio.to_thread(copy.witness.vouch)
            case messages.WillWrite(name, path, appends):
                self._copies[name].witness.note_opening(path, appends)
            case messages.PassOnRenames(name):
                self._pass_on_renames(name)
            case messages.MoveDirectory(name, old, new):
                if await asyncio.to_thread(self._copies[name].mirror.announce, (old, new)):
                    return await self._call(replace(call, origin=self._node))
            case messages.RemakeDirectory():
                return await self._call(replace(call, origin=self._node))
            case _:
                return await self._call(call)
        return FolderReply()

    def _call(self, call: FolderCall) -> "asyncio.Future[FolderReply]":
        answer = self._answers[number := next(_ids)] = asyncio.get_running_loop().create_future()
        self._channel.send(replace(call, id=number))
        return answer

    def _pass_on_renames(self, name: str) -> None:
        """A rank announces its own beforehand. Those of other processes are only heard of."""
        copy = self._copies[name]
        for move in filter(copy.mirror.is_news, copy.witness.take_renames()):
            self._call(messages.MoveDirectory(name, *move, self._node))

    async def _reply(self, call: FolderCall) -> None:
        reply = FolderReply(id=call.id)
        try:
            reply.captured = await asyncio.to_thread(self._do, call)
            if isinstance(call, messages.RestoreFolder):
                self._copies[call.name], self._commits[call.name] = self._folders.copy(call.name), 0
        except Exception as error:
            reply.error = describe_error(error)
        if isinstance(call, messages.Committed):
            self._commits[call.name] += 1
        self._channel.send(reply)

    def _do(self, call: FolderCall) -> Captured | None:
        copy = self._folders.copy(call.name)
        match call:
            case messages.RestoreFolder(_, snapshot, is_shared):
                hellos = filter(None, (rank.said(Hello) for rank in self._ranks))
                copy.restore(snapshot, is_shared, {hello.pid: hello.bookends for hello in hellos})
            case messages.CaptureFolder(_, how):
                return copy.capture(how, self.exited)
            case messages.ShareFolder(_, snapshot):
                copy.share(snapshot)
            case messages.Committed(_, is_last):
                copy.committed(is_last)
            case messages.BeginSave():
                copy.begin_save()
            case messages.MoveDirectory(_, old, new, origin) if origin != self._node:
                copy.mirror.follow((old, new))
            case messages.RemakeDirectory(_, path, origin) if origin != self._node:
                copy.mirror.remake(path)
            case messages.CancelUploads():
                copy.cancel()
        return None

    async def _watch(self, name: str) -> None:
        copy = self._copies[name]
        told: messages.FolderSeen | None = None
        if copy.witness.fd >= 0:
            asyncio.get_running_loop().add_reader(copy.witness.fd, self._pass_on_renames, name)

        def look(is_well: bool) -> tuple[FolderState, float]:
            began = time.thread_time()
            try:
                return copy.look(is_well), time.thread_time() - began
            except OSError:  # The snapshot will say what is wrong.
                return FolderState(True, True, True), 0.0

        while True:
            commits = self._commits[name]
            is_well = not (self._is_stopped or any(rank.has_failed for rank in self._ranks))
            state, cost = await asyncio.to_thread(look, is_well)
            self._pass_on_renames(name)
            if (news := messages.FolderSeen(name, commits, *state)) != told:
                self._channel.send(told := news)
            await asyncio.sleep(max(self._pause, cost / SHARE_OF_TIME_LOOKING))
