"""A supervisor's work on the gang's folders in one round: it watches its copies and does as it is told."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..control.folders import FolderHistory
from ..control.wire import Channel, Message
from ..failure import describe_error
from ..spec import Tuning
from .rank_process import RankProcess

LOOKS_PER_SETTLE_TIME = 10
MAX_SECONDS_BETWEEN_LOOKS = 1.0
SHARE_OF_TIME_LOOKING = 0.05


class FolderState(NamedTuple):
    settled_at: int | None  # a number that grows with each change, or None while writing goes on
    has_changed: bool  # since the newest snapshot


class FolderCopy(Protocol):
    """A folder on this node's disk. storage/folders/copy.py says what each call does."""

    path: Path

    def restore(self, snapshot: str | None) -> None: ...
    def share(self, snapshot: str) -> None: ...
    def look(self) -> FolderState: ...
    def capture(self, newest: str | None) -> str: ...
    def capture_settled(
        self, newest: str | None, version: int, is_sound: Callable[[], bool]
    ) -> str | None: ...
    def committed(self) -> None: ...
    def note_closed_files(self) -> None: ...
    def cancel(self) -> None: ...


class Folders(Protocol):
    """What a node keeps of folders from round to round. Its calls block."""

    def copy(self, name: str) -> FolderCopy: ...
    def history(self, name: str) -> FolderHistory: ...
    def close(self, has_failed: bool) -> None: ...


class RoundFolders:
    def __init__(
        self,
        node: int,
        ranks: Sequence[RankProcess],
        channel: Channel,
        folders: Folders,
        tuning: Tuning,
    ) -> None:
        self._node, self._ranks, self._channel = node, ranks, channel
        self._folders, self._settle = folders, tuning.folder_settle
        self._copies: dict[str, FolderCopy] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._asked: set[str] = set()
        self._calls: Message = {}
        self._told: dict[str, Message] = {}
        self._saves = 0
        self._is_stopped = False

    def review(self) -> None:
        """Pass on the ranks' calls, whenever one of them speaks."""
        if self._is_stopped:
            return
        for rank in self._ranks:
            if (call := rank.said.get("open_folder")) and (name := call["name"]) not in self._asked:
                self._asked.add(name)
                self._channel.send("folder_wanted", name=name)
            elif call and name in self._watchers:
                self._answer("open_folder", name, path=str(self._copies[name].path))
        if self._watchers:
            self._report_calls()

    def obey(self, message: Message) -> None:
        name, verb = message["name"], message["verb"]
        if verb == "opened":
            if message["error"]:
                self._asked.discard(name)
                self._answer("open_folder", name, error=message["error"])
            else:
                self._asked.add(name)
                self._watchers[name] = self._start(self._watch(name))
                self.review()
        elif verb == "saved":
            self._saves += 1
            self._answer("save_folder", name, error=message["error"])
            self.review()
        elif verb == "cancel":
            if name in self._copies:
                self._copies[name].cancel()
        else:
            self._start(self._reply(message))

    async def stop(self) -> None:
        """Call before ranks are killed, since their half-written files then look finished."""
        self._is_stopped = True
        watched = [self._copies[name] for name, watcher in self._watchers.items() if watcher.cancel()]
        self._watchers.clear()
        # Of a rank that was killed already, nobody knows which files it had open.
        if not any(rank.has_failed and "failed" not in rank.said for rank in self._ranks):
            for copy in watched:
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(copy.note_closed_files)

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _is_sound(self) -> bool:
        return not self._is_stopped and not any(rank.has_failed for rank in self._ranks)

    def _answer(self, kind: str, name: str, **fields: Any) -> None:
        for rank in self._ranks:
            if rank.said.get(kind, {}).get("name") == name:
                del rank.said[kind]
                rank.send(kind, **fields)

    def _report_calls(self) -> None:
        calls: Message = {"saves": self._saves, "saving": {}, "returned": [], "running": []}
        for rank in self._ranks:
            if call := rank.said.get("save_folder"):
                calls["saving"].setdefault(call["name"], []).append(rank.topology.rank)
            elif not rank.said["loaded"]["only_serves"]:
                calls["returned" if "returned" in rank.said else "running"].append(rank.topology.rank)
        if calls != self._calls:
            self._calls = calls
            self._channel.send("folder_calls", **calls)

    async def _reply(self, message: Message) -> None:
        result, error = None, None
        try:
            result = await asyncio.to_thread(self._do, message)
        except Exception as raised:
            error = describe_error(raised)
        self._told.pop(message["name"], None)
        self._channel.send("folder_reply", name=message["name"], id=message["id"], result=result, error=error)

    def _do(self, message: Message) -> Any:
        name, verb, snapshot = message["name"], message["verb"], message["snapshot"]
        copy = self._copies[name] = self._folders.copy(name)
        if verb == "restore":
            copy.restore(snapshot)
        elif verb == "share":
            copy.share(snapshot)
        elif verb == "committed":
            copy.committed()
        elif verb == "capture":
            return copy.capture(snapshot)
        else:
            return copy.capture_settled(snapshot, message["versions"][self._node], self._is_sound)
        return None

    async def _watch(self, name: str) -> None:
        pause = min(self._settle / LOOKS_PER_SETTLE_TIME, MAX_SECONDS_BETWEEN_LOOKS)

        def look() -> tuple[FolderState, str | None, float]:
            began = time.thread_time()
            try:
                return self._copies[name].look(), None, time.thread_time() - began
            except Exception as error:
                return FolderState(None, True), describe_error(error), 0.0

        while self._is_sound():
            state, error, cost = await asyncio.to_thread(look)
            if (news := {**state._asdict(), "error": error}) != self._told.get(name):
                self._told[name] = news
                self._channel.send("folder_state", name=name, **news)
            await asyncio.sleep(max(pause, cost / SHARE_OF_TIME_LOOKING))
