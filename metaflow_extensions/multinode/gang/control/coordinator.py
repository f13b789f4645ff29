"""Runs on the main node and decides for the gang: when to start, stop and restart, and the verdict."""

import asyncio
import contextlib
import math
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from ..failure import TIMEOUT_EXCEPTION, Failure, name_all
from ..membership.generation import Generation
from ..membership.seats import Seats
from ..metrics.journal import Journal
from ..plain import Json
from ..spec import GangSpec
from . import messages, stalls
from .board import Noticeboard
from .culprit import Evidence, find_outage, is_consequence, root_cause
from .folder_messages import FolderCall, FolderSeen
from .gathers import Gathers
from .pauses import Pauses
from .reporter import Reporter
from .roster import Left, Roster
from .snapshots import OpenHistory, Snapshots
from .stalls import RankState
from .stopping import Stopping
from .wire import Message

# Before it stops the gang, the coordinator lets other failures come in: briefly, so that ranks which
# fail together are all heard, unless none is left, and longer while it has heard only of consequences.
SETTLE_SECONDS = 0.2
CAUSE_SECONDS = 0.7
SURVEY_SECONDS = 2.0
MAX_SECONDS_BETWEEN_SURVEYS = 10.0
CHECK_IN_NEWS_SECONDS = 15.0


class Coordinator:
    def __init__(
        self,
        spec: GangSpec,
        generation: Generation,
        secret: str,
        board: Noticeboard,
        say: Callable[[str], None],
        record: Callable[[Failure], None],
        show: Callable[[Json], None],
        open_history: OpenHistory,
    ) -> None:
        """`record` stores the root cause, before any node hears the verdict. `show` updates the card."""
        self._spec, self._step = spec, spec.step
        self._say, self._record = say, record
        self._changed = asyncio.Event()
        self._roster = roster = Roster(
            lambda: len(self._seats.generation.machines), secret, spec.step.tuning.silence_limit, self._handle
        )
        self._seats: Seats = Seats(spec, generation, roster, board, say, self._changed.set)
        self.journal = journal = Journal(spec, self._seats)
        self._reporter = Reporter(
            spec.step, journal, board, say, show, lambda: self._snapshots.unstored_since
        )
        self._stopping = Stopping(spec, roster, say)
        self._stored: set[int] = set()
        self._failures: list[Failure] = []
        self._has_warned = self._has_compared = False  # in this stall
        self._next_survey = 0.0
        self._verdict: messages.Verdict | None = None
        self._new_snapshots = partial(
            Snapshots,
            spec,
            roster,
            open_history,
            say,
            self._until,
            self._changed.set,
            journal.note_snapshot,
            self._reporter.is_followed,
        )
        self._folders_whole_since = self.journal.round
        self._forget_round()

    def _forget_round(self) -> None:
        self._doings: dict[int, messages.Doings] = {}
        self._finished: dict[int, messages.Finished] = {}
        self._gathers, self._snapshots = Gathers(), self._new_snapshots()

    async def run(self, listener: socket.socket) -> Failure | None:
        """Returns when every other node has stored its task or is gone, so that the main node is last."""
        if self._seats.generation.began_at or self._spec.past.laps:
            await self._reporter.carry_on()
        await self._roster.serve(listener, self._seats.attend)
        self._reporter.start(self._stacks, self._ask_to_stop)
        failure = await self._assemble(self._step.options.start_timeout) or await self._run_rounds()
        await self._reporter.finish()
        if not (failure and failure.kind == "outage"):  # which ends every machine
            await self._seats.conclude()
        if regroups := self._seats.has_handed_over:
            failure = failure or await self._seats.fill()
            assert failure
            self._roster.stop_listening()
            self._say(f"{failure.report('Failure')}\nThe nodes wait for a new main node.")
        elif failure:
            await asyncio.to_thread(self._record, failure)
        if failure:
            self._seats.dismiss()
        card = self.journal.for_card() if self._step.has_card else None
        self._verdict = messages.Verdict(failure, regroups, card)
        # A node that was lost a moment ago has still not stored its task.
        self._failures = [late for late in self._failures if late.kind == "lost" and not failure]
        self._roster.broadcast(self._verdict)
        await self._wait_for_nodes_to_store(may_replace=failure is None)
        self._seats.dismiss()
        if failure is None and (failure := root_cause(Evidence(self._failures))):
            await asyncio.to_thread(self._record, failure)
        return failure

    async def _wait_for_nodes_to_store(self, may_replace: bool) -> None:
        def late() -> list[int]:
            awaited = self._roster.present | set(self._roster.missing if may_replace else ())
            return sorted(awaited - {0} - self._stored)

        # A node first gives its ranks time to exit.
        limit = self._step.tuning.exit_grace + self._step.tuning.store_timeout
        deadline = (began := time.monotonic()) + limit
        while time.monotonic() < deadline:
            deadline += await self._reporter.wait_for_datastore(began)
            if may_replace and not await self._replace_machines():
                may_replace = False
            if not late():
                return
            await self._next_change(deadline)
        if nodes := late():
            summary = (
                f"{name_all('node', nodes)} did not finish storing within {limit:g} s of the step's end. "
                "Look for a decorator or a datastore that hangs, or raise METAFLOW_MULTINODE_STORE_TIMEOUT"
            )
            host = member.host if (member := self._roster.members.get(nodes[0])) else None
            self._failures.append(Failure("unstored", summary, node=nodes[0], host=host))

    def _handle(self, node: int, message: Message) -> None:
        match message:
            case messages.CheckIn():
                self._welcome(node)
            case messages.Doings():
                self._note_doings(node, message)
            case messages.Progress():
                self.journal.take(node, message)
                if speakers := self.journal.archive.take(message.logged):
                    self._roster.members[node].channel.send(messages.Outspoken(speakers))
            case messages.StoreLogged():
                self._reporter.store_logged(
                    partial(self._roster.members[node].channel.send, messages.LoggedStored())
                )
            case messages.Arrived() if gathered := self._gathers.take(message):
                self._end_gather(gathered)
            case messages.Occupied(occupations):
                self._pauses.take(node, occupations)
            case FolderCall() | FolderSeen():
                self._snapshots.handle(node, message)
            case messages.Signalled(failure):
                self._ask_to_stop(failure)
            case messages.Held():
                self._stopping.note_held()
            case messages.Saving(ranks):
                self._note_stop(self._stopping.note_saving(node, ranks))
            case messages.Failed(failure):
                self._failures.append(failure)
            case messages.Finished():
                self._finished[node] = message
            case messages.Stored():
                self._stored.add(node)
            case Left(reason) if node not in self._stored:
                when = " before its artifacts were stored" if self._verdict else ""
                summary, host = f"the node was lost{when}: {reason}", self._roster.members[node].host
                self._failures.append(Failure("lost", summary, node=node, host=host))
        self._changed.set()

    def _note_doings(self, node: int, doings: messages.Doings) -> None:
        self._doings[node] = doings
        self._stopping.is_heeded |= doings.heed_stop
        if doings.have_stored and sum(e.have_stored for e in self._doings.values()) == self._roster.num_nodes:
            self._roster.broadcast(messages.Exit())

    def _end_gather(self, gathered: messages.Gathered) -> None:
        if gathered.call in (messages.AT_CHECKPOINT, messages.READY_TO_GROW):
            gathered.values = [self._seats.can_grow and not self._stopping.is_asked]
        if gathered == messages.Gathered(messages.READY_TO_GROW, [True]):
            self._failures.append(Failure("resize", "the gang was about to grow"))
        else:
            self._roster.broadcast(gathered)

    def _welcome(self, node: int) -> None:
        self._seats.has_joined(node)
        if self._verdict is not None:
            # The ranks of a node that was lost this late have left their artifacts in the datastore.
            artifacts = self._finished[node].artifacts if node in self._finished else None
            self._roster.members[node].channel.send(replace(self._verdict, artifacts=artifacts))

    def _ask_to_stop(self, reason: Failure) -> None:
        self._note_stop(self._stopping.ask(reason))

    def _note_stop(self, failure: Failure | None) -> None:
        if failure and failure not in self._failures:
            self._failures.append(failure)
            self._changed.set()

    async def _stacks(self) -> str:
        states = _states_in(await self._survey()) if self.journal.phase != "restarting" else []
        return stalls.group_stacks(states) or f"No rank is running, because the gang is {self.journal.phase}."

    async def _next_change(self, deadline: float) -> None:
        """Also returns each second, for what depends on the time alone."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._changed.wait(), min(1.0, deadline - time.monotonic()))
        self._changed.clear()

    async def _until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        async def wait() -> None:
            while not condition():
                self._changed.clear()
                await self._changed.wait()

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wait(), timeout)
        return bool(condition())

    def _has_all(self, by_node: Mapping[int, object]) -> bool:
        return self._roster.present <= by_node.keys()

    async def _replace_machines(self) -> bool:
        """False if the gang has a failure that no spare can mend."""
        # Also those that come meanwhile: a failure names a node, which `fill` may give away or remove.
        while failures := list(self._failures):
            if await self._seats.go_on(failures, uses_restart=False):
                return False
            del self._failures[: len(failures)]
        if shortage := await self._seats.fill():
            self._failures.append(shortage)
        return shortage is None

    async def _assemble(self, limit: float) -> Failure | None:
        roster = self._roster
        started = told_at = time.monotonic()
        while await self._replace_machines():
            if self._seats.are_filled and not self._failures:
                if not (odd := roster.odd_node()):
                    return None
                self._failures.append(odd)
            elif (now := time.monotonic()) >= started + limit:
                if self._seats.generation.unreplaced or not roster.missing:
                    lost = self._seats.lack()
                    return replace(lost, summary=f"{lost.summary}, and no machine came within {limit:g} s")
                return Failure(
                    "setup",
                    f"{name_all('node', roster.missing)} did not check in within start_timeout, {limit:g} s. "
                    "If nodes are slow to come, raise it. If they are running, see that their security group "
                    "lets them reach each other",
                )
            elif now - told_at >= CHECK_IN_NEWS_SECONDS:
                count, told_at = len(roster.members), now
                self._say(f"{count} of {roster.num_nodes} nodes have checked in ({now - started:.0f} s).")
            elif not self._failures:
                await self._next_change(started + limit)
                started += await self._reporter.wait_for_datastore(started)
        return root_cause(Evidence(self._failures))

    async def _run_rounds(self) -> Failure | None:
        self._stopping.start_clock(self._seats.generation.began_at)
        await self._seats.begin()
        while True:
            has_returned = await self._run_round(self.journal.round)
            if not has_returned:
                await self._stopping.let_handlers_save(self._until)
            self._stopping.end_round()
            if has_returned:
                if not any(each.has_stopped for each in self._finished.values()):
                    return None
                self._failures.append(self._stopping.after_return())
            failure = await self._stop_round()
            failures, self._failures = self._stopping.take_requests(self._failures), []
            if end := await self._seats.go_on(failures, uses_restart=True):
                if not end.reason or failure.kind == "stopped":
                    return failure
                note = f"The gang was not restarted in spite of max_restarts, because {end.reason}."
                return replace(failure, details=f"{failure.details.rstrip()}\n{note}".lstrip("\n"))
            if (restarts := self._seats.generation.restarts) > self.journal.restarts:
                self._say(failure.report("Failure"))
                lacking = "with the machines at hand" if self._spec.can_resize else "with a spare"
                place = lacking if self._roster.missing else "on the same nodes"
                self._say(
                    f"Restarting all ranks {place} (restart {restarts} of {self._step.options.max_restarts})."
                )
            self.journal.begin_restart(restarts)
            if not self._snapshots.have_kept_all:
                self._folders_whole_since = self.journal.round
            self._forget_round()
            if unassembled := await self._assemble(self._spec.patience_for_machine):
                return unassembled

    async def _run_round(self, restart_count: int) -> bool:
        self._pauses = Pauses(self._roster.num_nodes, lambda: self._roster.broadcast(messages.Resume()))
        if not await self._supervise_until(ready := self._roster.ask(messages.Prepare())):
            return False
        ports = [port for node in sorted(ready) for port in ready[node].ports]
        start = messages.Start(restart_count, tuple(self._roster.node_ips), ready[0].main_port or 0, ports)
        start.folders_whole_since = self._folders_whole_since
        if not await self._supervise_until(self._roster.ask(start)):
            return False
        self._roster.broadcast(messages.Go())
        self.journal.begin_training()
        self._stopping.begin_training()
        if not await self._supervise_until(self._finished):
            return False
        # Collectives that do not fit together can end without an error.
        if garbled := root_cause(Evidence(states=_states_in(self._finished))):
            self._failures.append(garbled)
        return not garbled and await self._store_folders()

    async def _store_folders(self) -> bool:
        if not self._snapshots.are_used:
            return True
        # Exit handlers still write, and files that were left open are flushed.
        if not await self._supervise_until(self._roster.ask(messages.Exit())):
            return False
        storing = self._snapshots.take_last(has_failed=False)
        storing.add_done_callback(lambda _: self._changed.set())
        if await self._supervise(storing.done) and (failure := self._snapshots.failure):
            self._failures.append(failure)
        return not self._failures

    async def _supervise_until(self, by_node: Mapping[int, object]) -> bool:
        """Wait for a message from every node; False as soon as anything has failed."""
        return await self._supervise(lambda: self._has_all(by_node))

    async def _supervise(self, is_done: Callable[[], bool]) -> bool:
        looked_at = time.monotonic()
        while not await self._until(lambda: self._failures or is_done(), timeout=0.5):
            passed, looked_at = time.monotonic() - looked_at, time.monotonic()
            if any(doings.are_debugged for doings in self._doings.values()):
                self._stopping.postpone(passed)
            elif self._stopping.has_timed_out:
                summary = f"step {self._step.name} timed out after {self._step.timeout:g} s (@timeout)"
                stacks = stalls.group_stacks(_states_in(await self._survey()))
                self._failures.append(Failure("timeout", summary, stacks, exception_type=TIMEOUT_EXCEPTION))
            elif failure := self._stopping.review() or self._snapshots.failure or await self._examine_waits():
                self._failures.append(failure)
        return not self._failures

    async def _examine_waits(self) -> Failure | None:
        returned = [rank for doings in self._doings.values() for rank in doings.returned]
        if (failure := self._gathers.failure(returned)) or not self._is_time_to_survey(bool(returned)):
            return failure
        # A node that does not answer is the likely reason, and its silence will name it.
        if not self._has_all(replies := await self._survey()):
            return None
        states = _states_in(replies)
        failure = root_cause(Evidence(states=states, hang_timeout=self._step.options.hang_timeout))
        if not (failure or self._has_warned) and (
            hang := stalls.explain_hang(states, self._step.tuning.hang_warning)
        ):
            self._has_warned = True
            self._say(hang.report("Possible hang"))
        return failure

    def _is_time_to_survey(self, has_any_returned: bool) -> bool:
        nodes, now = self._doings.values(), time.monotonic()
        waited = max((each.waited for each in nodes), default=0)
        is_stall, is_long = waited >= stalls.ABANDONED_AFTER, waited >= self._step.tuning.hang_warning
        self._has_warned &= is_long
        self._has_compared &= is_stall
        may_differ = is_stall and not self._has_compared and all(each.all_wait for each in nodes)
        may_be_abandoned = has_any_returned and (is_stall or any(each.wait_for_gang for each in nodes))
        is_overdue = waited >= (self._step.options.hang_timeout or math.inf)
        if now < self._next_survey or not (
            may_differ or may_be_abandoned or is_overdue or (is_long and not self._has_warned)
        ):
            return False
        self._has_compared |= may_differ
        self._next_survey = now + min(waited / 20, MAX_SECONDS_BETWEEN_SURVEYS)
        return True

    async def _survey(self) -> Mapping[int, messages.States]:
        replies = self._roster.ask(messages.Survey())
        await self._until(lambda: self._failures or self._has_all(replies), SURVEY_SECONDS)
        return replies

    def _have_all_exited(self) -> bool:
        return self._has_all({node: each for node, each in self._doings.items() if each.have_exited})

    async def _stop_round(self) -> Failure:
        self._snapshots.stop()
        if all(failure.kind in ("raised", "ended") for failure in self._failures):
            await self._until(self._have_all_exited, SETTLE_SECONDS)
        await self._until(lambda: not all(map(is_consequence, self._failures)), CAUSE_SECONDS)
        reports = self._roster.ask(messages.Stop())
        await self._until(lambda: self._has_all(reports))
        if not find_outage(self._failures):
            await self._snapshots.take_last(has_failed=True)
        self._snapshots.cancel()
        # A node's last word on its ranks replaces its first, which it sent before it had their output.
        last = [failure for report in reports.values() for failure in report.failures]
        replaced = {failure.rank for failure in last}
        first = [f for f in self._failures if f.kind not in ("raised", "ended") or f.rank not in replaced]
        self._failures = first + last
        cause = root_cause(Evidence(self._failures, _states_in(reports)))
        assert cause
        return cause


def _states_in(by_node: Mapping[int, messages.States | messages.Finished]) -> list[RankState]:
    return [state for node in sorted(by_node) for state in by_node[node].states]
