"""Runs on the main node and decides for the gang: when to start, stop and restart, and the verdict.

To the nodes:   prepare, start, go, met, resume, survey, exit, stop, verdict
From the nodes: ready, loaded, meet, occupations, failed, returned, waiting, progress, states, finished,
                exited, stopped, stored
"""

import asyncio
import contextlib
import math
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

from ..failure import TIMEOUT_EXCEPTION, Failure, name_all
from ..metrics.journal import Journal
from ..spec import GangSpec
from . import stalls
from .culprit import Evidence, is_consequence, root_cause
from .folders import FolderHistory, Snapshots
from .pauses import Pauses
from .roster import Roster
from .stalls import RankState
from .wire import Message

# Before it stops the gang, the coordinator lets other failures come in: briefly, so that ranks which
# fail together are all heard, and longer while it has heard only of consequences.
SETTLE_SECONDS = 0.2
CAUSE_SECONDS = 0.7
SURVEY_SECONDS = 2.0
MAX_SECONDS_BETWEEN_SURVEYS = 10.0
CHECK_IN_NEWS_SECONDS = 15.0
# Each update of a card runs the flow file once more, so they thin out as the gang ages.
CARD_SECONDS = (5.0, 60.0)
WHY_NO_RESTART = {
    "unstored": "the step would only fail to store in the same way again",
    "garbled": "its checkpoints may hold the wrong result",
}


class Coordinator:
    def __init__(
        self,
        spec: GangSpec,
        secret: str,
        say: Callable[[str], None],
        record: Callable[[Failure], None],
        show: Callable[[Message], None],
        history_of: Callable[[str], FolderHistory],
    ) -> None:
        """`record` stores the root cause, before any node hears the verdict. `show` updates the card."""
        self._journal, self._show = Journal(spec), show
        self._step = spec.step
        self._say, self._record = say, record
        self._roster = Roster(spec.num_nodes, secret, spec.step.tuning.silence_limit, self._handle)
        self._pauses = Pauses(spec.num_nodes, lambda: self._roster.broadcast("resume"))
        self._changed = asyncio.Event()
        self._replies: dict[str, dict[int, Message]] = defaultdict(dict)
        self._failures: list[Failure] = []
        self._deadline: float | None = None
        self._has_warned = self._has_compared = False  # in this stall
        self._next_survey = 0.0
        self._verdict: Message | None = None
        self._new_snapshots = partial(
            Snapshots, spec, self._roster, history_of, say, self._until, self._changed.set
        )
        self._snapshots = self._new_snapshots()

    async def run(self, listener: socket.socket) -> Failure | None:
        """Returns when every other node has stored its task or is gone, so that the main node is last."""
        await self._roster.serve(listener)
        news = [asyncio.create_task(self._tell_progress()), asyncio.create_task(self._update_card())]
        failure = await self._assemble() or await self._run_rounds()
        for task in news:
            task.cancel()
        self._say_progress()
        if failure:
            await asyncio.to_thread(self._record, failure)
        self._verdict = {
            "failure": asdict(failure) if failure else None,
            "journal": self._journal.snapshot() if self._step.has_card else None,
        }
        self._failures.clear()
        self._roster.broadcast("verdict", **self._verdict)
        await self._wait_for_nodes_to_store()
        if failure is None and (failure := root_cause(Evidence(self._failures))):
            await asyncio.to_thread(self._record, failure)
        return failure

    async def _wait_for_nodes_to_store(self) -> None:
        def late() -> list[int]:
            return sorted(self._roster.present - {0} - self._replies["stored"].keys())

        # A node first gives its ranks time to exit.
        limit = self._step.tuning.exit_grace + self._step.tuning.store_timeout
        if not await self._until(lambda: not late(), limit):
            summary = (
                f"{name_all('node', late())} did not finish storing within {limit:g} s of the step's end. "
                "Look for a decorator or a datastore that hangs, or raise METAFLOW_MULTINODE_STORE_TIMEOUT"
            )
            node = late()[0]
            self._failures.append(
                Failure("unstored", summary, node=node, host=self._roster.members[node].host)
            )

    def _say_progress(self) -> None:
        if line := self._journal.progress_line():
            self._say(line)

    async def _tell_progress(self) -> None:
        while True:
            await asyncio.sleep(self._step.tuning.progress_interval)
            self._say_progress()

    async def _update_card(self) -> None:
        started = time.monotonic()
        while self._step.has_card:
            await asyncio.sleep(min(CARD_SECONDS[0] + (time.monotonic() - started) / 10, CARD_SECONDS[1]))
            await asyncio.to_thread(self._show, self._journal.snapshot())

    def _handle(self, node: int, message: Message) -> None:
        kind = message["type"]
        if kind == "failed":
            self._failures.append(Failure.from_json(message["failure"]))
        elif kind == "progress":
            self._journal.take(node, message)
        elif kind.startswith("folder_"):
            self._snapshots.handle(node, message)
        elif kind == "occupations":
            self._pauses.take(node, message["occupations"])
        elif kind == "joined" and self._verdict is not None:
            self._roster.members[node].channel.send("verdict", **self._verdict)
        elif kind == "left" and node not in self._replies["stored"]:
            when = " before its artifacts were stored" if self._verdict else ""
            summary = f"the node was lost{when}: {message['reason']}"
            self._failures.append(Failure("lost", summary, node=node, host=self._roster.members[node].host))
        else:
            self._replies[kind][node] = message
        if len(self._replies["meet"]) == self._roster.num_nodes:
            nodes = sorted(self._replies.pop("meet").items())
            self._roster.broadcast("met", values=[value for _, reply in nodes for value in reply["values"]])
        self._changed.set()

    async def _until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        async def wait() -> None:
            while not condition():
                self._changed.clear()
                await self._changed.wait()

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wait(), timeout)
        return bool(condition())

    def _all_sent(self, kind: str) -> bool:
        return self._roster.present <= self._replies[kind].keys()

    async def _assemble(self) -> Failure | None:
        roster, limit = self._roster, self._step.options.start_timeout
        started = time.monotonic()
        while not await self._until(
            lambda: len(roster.members) == roster.num_nodes or self._failures,
            min(CHECK_IN_NEWS_SECONDS, started + limit - time.monotonic()),
        ):
            if (waited := time.monotonic() - started) < limit:
                self._say(
                    f"{len(roster.members)} of {roster.num_nodes} nodes have checked in ({waited:.0f} s)."
                )
                continue
            return Failure(
                "setup",
                f"{name_all('node', roster.missing)} did not check in within start_timeout, {limit:g} s. "
                "If nodes are slow to come, raise it. If they are running, see that their security group "
                "lets them reach each other",
            )
        return root_cause(Evidence(self._failures)) or roster.odd_node()

    async def _run_rounds(self) -> Failure | None:
        if self._step.timeout:
            self._deadline = time.monotonic() + self._step.timeout
        restarts, budget = 0, self._step.options.max_restarts
        while True:
            if await self._run_round(restarts):
                return None
            failure = await self._stop_round()
            if restarts < budget and (reason := WHY_NO_RESTART.get(failure.kind)):
                note = f"The gang was not restarted in spite of max_restarts, because {reason}."
                return replace(failure, details=f"{failure.details.rstrip()}\n{note}")
            if not failure.allows_restart or restarts == budget:
                return failure
            restarts += 1
            self._journal.begin_restart()
            self._say(failure.report("Failure"))
            self._say(f"Restarting all ranks on the same nodes (restart {restarts} of {budget}).")
            self._replies.clear()
            self._snapshots = self._new_snapshots()
            self._failures = [late for late in self._failures if not late.allows_restart]

    async def _run_round(self, restart_count: int) -> bool:
        self._roster.broadcast("prepare")
        if not await self._supervise_until("ready"):
            return False
        ready = [self._replies["ready"][node] for node in range(self._roster.num_nodes)]
        self._roster.broadcast(
            "start",
            restart_count=restart_count,
            node_ips=self._roster.node_ips,
            main_port=ready[0]["main_port"],
            ports=[port for reply in ready for port in reply["ports"]],
        )
        if not await self._supervise_until("loaded"):
            return False
        self._roster.broadcast("go")
        self._journal.begin_training()
        if not await self._supervise_until("finished"):
            return False
        # Collectives that do not fit together can end without an error.
        if garbled := root_cause(Evidence(states=_states_in(self._replies["finished"]))):
            self._failures.append(garbled)
        return not garbled and await self._store_folders()

    async def _store_folders(self) -> bool:
        if not self._snapshots.are_used:
            return True
        # Exit handlers still write, and files that were left open are flushed.
        self._roster.broadcast("exit")
        if not await self._supervise_until("exited"):
            return False
        self._snapshots.take_last()
        if await self._supervise(lambda: self._snapshots.are_done) and (failure := self._snapshots.failure()):
            self._failures.append(failure)
        return not self._failures

    async def _supervise_until(self, kind: str) -> bool:
        """Wait for a message from every node; False as soon as anything has failed."""
        return await self._supervise(lambda: self._all_sent(kind))

    async def _supervise(self, is_done: Callable[[], bool]) -> bool:
        while not await self._until(lambda: self._failures or is_done(), timeout=0.5):
            if self._deadline and time.monotonic() > self._deadline:
                summary = f"step {self._step.name} timed out after {self._step.timeout:g} s (@timeout)"
                stacks = stalls.group_stacks(await self._survey())
                self._failures.append(Failure("timeout", summary, stacks, exception_type=TIMEOUT_EXCEPTION))
            elif failure := self._snapshots.failure() or await self._examine_waits():
                self._failures.append(failure)
        return not self._failures

    async def _examine_waits(self) -> Failure | None:
        if not self._is_time_to_survey():
            return None
        states = await self._survey()
        # A node that does not answer is the likely reason, and its silence will name it.
        if not self._all_sent("states"):
            return None
        failure = root_cause(Evidence(states=states, hang_timeout=self._step.options.hang_timeout))
        if not (failure or self._has_warned) and (
            hang := stalls.explain_hang(states, self._step.tuning.hang_warning)
        ):
            self._has_warned = True
            self._say(hang.report("Possible hang"))
        return failure

    def _is_time_to_survey(self) -> bool:
        waits, now = self._replies["waiting"].values(), time.monotonic()
        waited = max([self._snapshots.waited, *(wait["seconds"] for wait in waits)])
        is_stall, is_long = waited >= stalls.ABANDONED_AFTER, waited >= self._step.tuning.hang_warning
        self._has_warned &= is_long
        self._has_compared &= is_stall
        may_differ = is_stall and not self._has_compared and all(wait["all_ranks"] for wait in waits)
        may_be_abandoned = self._replies["returned"] and (is_stall or any(w["for_gang"] for w in waits))
        is_overdue = waited >= (self._step.options.hang_timeout or math.inf)
        if now < self._next_survey or not (
            may_differ or may_be_abandoned or is_overdue or (is_long and not self._has_warned)
        ):
            return False
        self._has_compared |= may_differ
        self._next_survey = now + min(waited / 20, MAX_SECONDS_BETWEEN_SURVEYS)
        return True

    async def _survey(self) -> list[RankState]:
        self._replies["states"].clear()
        self._roster.broadcast("survey")
        await self._until(lambda: self._failures or self._all_sent("states"), SURVEY_SECONDS)
        return self._snapshots.with_waits(_states_in(self._replies["states"]))

    async def _stop_round(self) -> Failure:
        self._snapshots.stop()
        if all(failure.kind in ("raised", "ended") for failure in self._failures):
            await asyncio.sleep(SETTLE_SECONDS)
        await self._until(lambda: not all(map(is_consequence, self._failures)), CAUSE_SECONDS)
        self._roster.broadcast("stop")
        await self._until(lambda: self._all_sent("stopped"))
        await self._end_snapshots()
        reports = self._replies["stopped"]
        # A node's last word on its ranks replaces its first, which it sent before it had their output.
        last = [Failure.from_json(failure) for report in reports.values() for failure in report["failures"]]
        replaced = {failure.rank for failure in last}
        first = [f for f in self._failures if f.kind not in ("raised", "ended") or f.rank not in replaced]
        cause = root_cause(Evidence(first + last, _states_in(reports)))
        assert cause
        return cause

    async def _end_snapshots(self) -> None:
        """An upload that is under way saves work, unless a node is gone or the gang is to end at once."""

        def is_futile() -> bool:
            return any(failure.kind in ("lost", "stopped", "timeout") for failure in self._failures)

        await self._until(lambda: self._snapshots.are_done or is_futile(), self._step.tuning.store_timeout)
        self._snapshots.cancel()


def _states_in(replies: dict[int, Message]) -> list[RankState]:
    return [RankState.from_json(state) for _, reply in sorted(replies.items()) for state in reply["states"]]
