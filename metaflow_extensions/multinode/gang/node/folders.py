"""A supervisor's work on the gang's folders in one round: between its ranks, its copies and the main node."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Collection, Coroutine, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..control.snapshots import Capture, Captured, FolderHistory
from ..control.wire import Channel, Message
from ..failure import describe_error
from ..machine.witness import Witness
from ..spec import Tuning
from .rank_process import RankProcess

LOOKS_PER_SETTLE_TIME = 10
MAX_SECONDS_BETWEEN_LOOKS = 0.5
SHARE_OF_TIME_LOOKING = 0.05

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
        self._answers: dict[int, asyncio.Future[Message]] = {}
        self._ids = itertools.count()
        self._saving: dict[RankProcess, Message] = {}
        self._reported: Message = {}
        self._saves = 0
        self._is_stopped = False

    @property
    def exited(self) -> list[int]:
        """The process ids of the ranks that had their say and were not killed."""
        return [
            rank.said["bookends"]["pid"]
            for rank in self._ranks
            if rank.status is not None and rank.status >= 0 and rank.said.keys() & {"failed", "stored"}
        ]

    def review(self) -> None:
        """Call after each message of a rank."""
        for rank in self._ranks:
            if (call := rank.said.pop("folder", None)) and call["verb"] == "save":
                self._saving[rank] = call
                self._pass_on_renames(call["name"])
            elif call:
                self._start(self._serve(rank, call))
            if left := rank.said.pop("left_open", None):
                for copy in self._copies.values():
                    copy.witness.abandon(left["paths"])
        if self._copies:
            self._report_saves()

    def obey(self, message: Message) -> None:
        name, verb = message["name"], message["verb"]
        if verb == "answer":
            self._answers.pop(message["id"]).set_result(message)
        elif verb == "watch":
            self._start(self._watch(name))
            self.review()
        elif verb == "saved":
            saving, self._saving, self._saves = self._saving, {}, self._saves + 1
            for rank, call in saving.items():
                self._tell(rank, call, message)
            self.review()
        elif verb == "cancel":
            self._start(asyncio.to_thread(lambda: self._folders.copy(name).cancel()))
        else:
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

    async def _serve(self, rank: RankProcess, call: Message) -> None:
        try:
            answer = await self._result_of(call)
        except Exception as error:
            answer = {"error": f"Folder {call['name']!r} could not be used: {describe_error(error)}."}
        self._tell(rank, call, answer)

    async def _result_of(self, call: Message) -> Message:
        name, verb = call["name"], call["verb"]
        if verb == "open":
            answer = await self._call(name, verb, is_shared=call["is_shared"], source=call["source"])
            return answer if answer.get("error") else answer | {"path": str(self._copies[name].path)}
        if verb == "snapshot":
            answers = await asyncio.gather(*(self._call(each, verb) for each in self._copies))
            return next((answer for answer in answers if answer.get("error")), {})
        if verb == "was_restored":
            return {"is_so": call["path"] in self._copies[name].restored}
        if verb == "vouch":
            for copy in list(self._copies.values()):
                await asyncio.to_thread(copy.witness.vouch)
        elif verb == "opening":
            self._copies[name].witness.note_opening(call["path"], call["appends"])
        elif verb == "begin_save":
            return await self._call(name, verb)
        elif verb == "remake" or await asyncio.to_thread(
            self._copies[name].mirror.announce, tuple(call["paths"])
        ):
            return await self._call(name, verb, paths=call["paths"])
        return {}

    def _call(self, name: str, verb: str, **fields: Any) -> "asyncio.Future[Message]":
        answer = self._answers[number := next(self._ids)] = asyncio.get_running_loop().create_future()
        self._channel.send("folder_call", name=name, verb=verb, id=number, **fields)
        return answer

    def _tell(self, rank: RankProcess, call: Message, answer: Message) -> None:
        fields: Message = {
            key: answer[key] for key in ("error", "path", "is_shared", "is_so") if key in answer
        }
        if answer.get("culprit") not in (None, self._node):
            fields["culprit"] = answer["culprit"] * len(self._ranks)  # its first rank
        rank.send("folder", ticket=call["ticket"], **fields)

    def _pass_on_renames(self, name: str) -> None:
        """A rank announces its own beforehand. Those of other processes are only heard of."""
        copy = self._copies[name]
        for move in filter(copy.mirror.is_news, copy.witness.take_renames()):
            self._call(name, "move", paths=move)

    def _report_saves(self) -> None:
        fetches = any(call["fetches"] for call in self._saving.values())
        calls: Message = {
            "saves": self._saves,
            "fetches": fetches,
            "saving": {},
            "returned": [],
            "running": [],
        }
        for rank in self._ranks:
            if call := self._saving.get(rank):
                calls["saving"].setdefault(call["name"], []).append(rank.topology.rank)
            elif not rank.said["loaded"]["only_serves"]:
                calls["returned" if "returned" in rank.said else "running"].append(rank.topology.rank)
        if calls != self._reported:
            self._reported = calls
            self._channel.send("folder_saves", **calls)

    async def _reply(self, message: Message) -> None:
        name, result, error = message["name"], None, None
        try:
            result = await asyncio.to_thread(self._do, name, message)
            if message["verb"] == "restore":
                self._copies[name], self._commits[name], result = result, 0, None
        except Exception as raised:
            error = describe_error(raised)
        if message["verb"] == "committed":
            self._commits[name] += 1
        self._channel.send("folder_reply", id=message["id"], result=result, error=error)

    def _do(self, name: str, message: Message) -> Any:
        verb, copy = message["verb"], self._folders.copy(name)
        if verb == "restore":
            bookends = {rank.said["bookends"]["pid"]: rank.said["bookends"]["paths"] for rank in self._ranks}
            copy.restore(message["snapshot"], message["is_shared"], bookends)
            return copy
        if verb == "capture":
            return asdict(copy.capture(Capture(**message["how"]), self.exited))
        if verb == "share":
            copy.share(message["snapshot"])
        elif verb == "committed":
            copy.committed(message["is_last"])
        elif verb == "begin_save":
            copy.begin_save()
        elif verb == "move" and message["origin"] != self._node:
            copy.mirror.follow(tuple(message["paths"]))
        elif verb == "remake" and message["origin"] != self._node:
            copy.mirror.remake(*message["paths"])
        return None

    async def _watch(self, name: str) -> None:
        copy, told = self._copies[name], None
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
            if (news := {**state._asdict(), "commits": commits}) != told:
                told = news
                self._channel.send("folder_state", name=name, **news)
            await asyncio.sleep(max(self._pause, cost / SHARE_OF_TIME_LOOKING))
