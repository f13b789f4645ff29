"""The coordinator's work on the gang's folders in one round: it decides when all nodes take a snapshot.

To the nodes:   folder, with a verb
From the nodes: folder_wanted, folder_state, folder_calls, folder_reply

Only names travel here. What is in a folder goes through the datastore.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Protocol

from ..errors import GangError
from ..failure import Failure, describe_error, name_all
from ..spec import GangSpec
from . import collectives
from .roster import Roster
from .stalls import Activity, RankState
from .wire import Message

SAME_CALLS = "Every rank must call gang.save_folder() at the same point"
PATIENCES_BEFORE_WARNING = 5


class FolderHistory(Protocol):
    """A folder's snapshots. storage/folders/history.py says what each call does."""

    def begin(self) -> str | None: ...
    def commit(self, part_keys: Sequence[str], *, is_shared: bool, may_wait: bool) -> str | None: ...


class Snapshots:
    """Each folder has a task of its own, which does one thing at a time."""

    def __init__(
        self,
        spec: GangSpec,
        roster: Roster,
        history_of: Callable[[str], FolderHistory],
        say: Callable[[str], None],
        until: Callable[[Callable[[], object], float | None], Awaitable[bool]],
        wake: Callable[[], None],
        on_stored: Callable[[], None],
    ) -> None:
        self._on_stored = on_stored
        self._tuning, self._num_nodes, self._roster = spec.step.tuning, spec.num_nodes, roster
        self._history_of, self._until, self._wake = history_of, until, wake
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._newest: dict[str, str | None] = {}  # of the open folders
        self._states: dict[str, dict[int, Message]] = {}
        self._replies: dict[str, dict[int, Message]] = {}
        self._calls: dict[int, Message] = {}
        self._called_at: dict[int, float] = {}  # by rank
        self._saves = 0
        self._warn = cache(lambda text: say(f"Warning: {text}."))
        self._is_last = self._is_stopped = False
        self._failure: Failure | None = None

    @property
    def are_used(self) -> bool:
        return bool(self._tasks)

    @property
    def are_done(self) -> bool:
        return all(task.done() for task in self._tasks.values())

    def handle(self, node: int, message: Message) -> None:
        kind, name = message["type"], message.get("name", "")
        if kind == "folder_wanted" and name not in self._tasks and not self._is_stopped:
            self._states[name] = {}
            self._tasks[name] = asyncio.create_task(self._keep(name))
            self._tasks[name].add_done_callback(lambda _: self._wake())
        elif kind == "folder_state":
            self._states[name][node] = message
        elif kind == "folder_calls" and message["saves"] == self._saves:
            self._calls[node] = message
            for ranks in message["saving"].values():
                self._called_at |= {rank: time.monotonic() for rank in ranks if rank not in self._called_at}
        elif kind == "folder_reply" and message["id"] in self._replies:
            self._replies[message["id"]][node] = message
            self._states[name].pop(node, None)  # The node sends it afresh.

    def take_last(self) -> None:
        """Every rank has exited."""
        self._is_last = True
        self._wake()

    def stop(self) -> None:
        """Begin nothing new. A snapshot of what had settled before the failure may still be completed."""
        self._is_stopped = True
        self._wake()

    def cancel(self) -> None:
        for name, task in self._tasks.items():
            if task.cancel():
                self._tell(name, "cancel")

    def failure(self) -> Failure | None:
        """A last snapshot that failed, or a call of save_folder that can never be complete."""
        saving, returned = self._saving(), self._ranks("returned")
        sides = {f"gang.save_folder({name!r})": ranks for name, ranks in saving.items()}
        if saving and returned:
            summary = f"{collectives.describe(sides, 'called')}, while {name_all('rank', returned)} returned"
            fewest: list[int] = min([returned, *saving.values()], key=len)
            rank = min(fewest)
            return Failure("returned", f"{summary} from the step without it. {SAME_CALLS}", rank=rank)
        if len(saving) > 1:
            return Failure("hang", f"{collectives.describe(sides, 'called')}. {SAME_CALLS}")
        return self._failure

    @property
    def waited(self) -> float:
        """For how long a rank has been in save_folder while another has not come."""
        now = time.monotonic()
        return now - min(self._called_at.values(), default=now) if self._ranks("running") else 0.0

    def with_waits(self, states: list[RankState]) -> list[RankState]:
        """A framework does not know that its rank waits in save_folder."""
        called_at, now = self._called_at if self.waited else {}, time.monotonic()
        return [
            replace(state, activity=Activity("gang.save_folder()"), waited=now - called_at[state.rank])
            if state.rank in called_at
            else state
            for state in states
        ]

    async def _keep(self, name: str) -> None:
        try:
            history = await asyncio.to_thread(self._history_of, name)
            self._newest[name] = await asyncio.to_thread(history.begin)
            await self._ask(name, "restore")
        except Exception as error:
            del self._tasks[name]
            self._tell(
                name, "opened", error=f"Folder {name!r} could not be restored: {describe_error(error)}."
            )
            return
        self._tell(name, "opened", error=None)
        while not self._is_stopped:
            if self._is_last:
                return await self._take_last(name, history)
            if self._have_all_called(name):
                await self._save(name, history)
            elif self._have_all_settled(name):
                await self._take_settled(name, history)
            else:
                await self._wait_for_work(name)

    def _is_interrupted(self, name: str) -> bool:
        return self._is_stopped or self._is_last or self._have_all_called(name)

    async def _wait_for_work(self, name: str) -> None:
        states, limit = self._states[name], self._tuning.folder_patience * PATIENCES_BEFORE_WARNING

        def has_changed() -> bool:
            return any(state["has_changed"] for state in states.values())

        await self._until(lambda: self._is_interrupted(name) or has_changed(), None)
        if await self._until(
            lambda: self._is_interrupted(name) or self._have_all_settled(name) or not has_changed(), limit
        ):
            return
        busy = sorted(node for node, state in states.items() if state["settled_at"] is None)
        reason = next(
            filter(None, (state["error"] for state in states.values())),
            f"writing never pauses for {self._tuning.folder_settle:g} s. Call gang.save_folder() after each "
            "checkpoint, or give frequent output a folder of another name",
        )
        self._warn(f"folder {name!r} gets no snapshots, because on {name_all('node', busy)} {reason}")

    async def _take_settled(self, name: str, history: FolderHistory) -> None:
        # Each node checks that it is still as it said, so all were so together at this moment.
        versions = [self._states[name][node]["settled_at"] for node in range(self._num_nodes)]
        pause = self._tuning.folder_settle
        try:
            keys = await self._ask(name, "capture_settled", versions=versions)
            if not all(keys):
                return
            if made := await asyncio.to_thread(history.commit, keys, is_shared=False, may_wait=True):
                self._newest[name] = made
                self._on_stored()
                await self._ask(name, "committed")
                return
        except Exception as error:
            self._warn(
                f"a snapshot of folder {name!r} failed, and will be tried again: {describe_error(error)}"
            )
        await self._until(lambda: self._is_interrupted(name), pause)

    async def _save(self, name: str, history: FolderHistory) -> None:
        problem = None
        try:
            await self._take_exact(name, history, is_shared=True)
            if not self._is_stopped:
                await self._ask(name, "share")
        except Exception as error:
            problem = f"Folder {name!r} could not be saved: {describe_error(error)}."
        self._saves, self._calls, self._called_at = self._saves + 1, {}, {}
        self._tell(name, "saved", error=problem)

    async def _take_last(self, name: str, history: FolderHistory) -> None:
        try:
            await self._take_exact(name, history, is_shared=False)
        except Exception as error:
            summary = f"folder {name!r} could not be stored at the end of the step: {describe_error(error)}"
            self._failure = self._failure or Failure("unstored", summary)

    async def _take_exact(self, name: str, history: FolderHistory, is_shared: bool) -> None:
        keys = await self._ask(name, "capture")
        self._newest[name] = await asyncio.to_thread(
            history.commit, keys, is_shared=is_shared, may_wait=False
        )
        self._on_stored()

    async def _ask(self, name: str, verb: str, **fields: Any) -> list[Any]:
        """Every node's result, in order."""
        replies = self._replies[question := os.urandom(8).hex()] = {}
        self._tell(name, verb, id=question, snapshot=self._newest[name], **fields)
        await self._until(lambda: len(replies) == self._num_nodes, None)
        del self._replies[question]
        for node, reply in sorted(replies.items()):
            if reply["error"]:
                raise GangError(f"on node {node}, {reply['error']}")
        return [replies[node]["result"] for node in range(self._num_nodes)]

    def _tell(self, name: str, verb: str, **fields: Any) -> None:
        self._roster.broadcast("folder", name=name, verb=verb, **fields)

    def _have_all_settled(self, name: str) -> bool:
        states = self._states[name].values()
        are_settled = len(states) == self._num_nodes and all(s["settled_at"] is not None for s in states)
        return are_settled and any(state["has_changed"] for state in states)

    def _have_all_called(self, name: str) -> bool:
        if len(self._calls) < self._num_nodes or list(self._saving()) != [name]:
            return False
        return not self._ranks("running") and not self._ranks("returned")

    def _saving(self) -> dict[str, list[int]]:
        saving: dict[str, list[int]] = {}
        for _, calls in sorted(self._calls.items()):
            for name, ranks in calls["saving"].items():
                saving.setdefault(name, []).extend(ranks)
        return saving

    def _ranks(self, doing: str) -> list[int]:
        return [rank for calls in self._calls.values() for rank in calls[doing]]
