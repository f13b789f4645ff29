"""A node's part in the gang: check in, run the ranks as the coordinator says, await the verdict."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine, Mapping
from concurrent import futures
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..control import messages
from ..control.board import Invitation, Noticeboard, reach_main_node
from ..control.coordinator import Coordinator
from ..control.folder_messages import FolderCall, FolderReply
from ..control.wire import Channel, ChannelClosed, Message, Reply
from ..errors import GangError
from ..failure import Failure, from_setup_error
from ..machine import network
from ..plain import Json
from .node_round import Node, NodeRound
from .rank_messages import StoredArtifacts

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    failure: Failure | None
    stored: list[StoredArtifacts]  # each local rank's report, if the gang succeeded
    journal: Json | None  # if the step has our card
    may_store: bool  # A node that has lost the main node cannot know that no other has its task by now.


class Supervisor:
    """Works in a thread of its own, so that heartbeats go on while the caller stores its task."""

    def __init__(
        self,
        node: Node,
        main_ip: str,
        board: Noticeboard,
        inspect: Callable[[], Mapping[str, str]],
        show: Callable[[Json], None],
    ) -> None:
        """`inspect` raises if this node cannot run the step, and returns what all nodes must agree on.

        On the main node, `show` gets the gang's journal now and then.
        """
        self._show = show
        self._verdict: messages.Verdict | None = None
        self._node, self._main_ip, self._board, self._inspect = node, main_ip, board, inspect
        self._channel: Channel | None = None
        self._has_checked_in = self._is_over = False
        self._coordinator: Coordinator | None = None
        self._round: NodeRound | None = None
        self._past_rounds: list[NodeRound] = []
        self._answering: list[asyncio.Task[None]] = []
        self._stop_request: Failure | None = None
        self._crash: futures.Future[Outcome] = futures.Future()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="multinode-supervisor", daemon=True).start()

    def run(self) -> Outcome:
        """Returns once the ranks are gone; on the main node, also once all other nodes have stored."""
        running = asyncio.run_coroutine_threadsafe(self._run(), self._loop)
        return next(futures.as_completed([running, self._crash])).result()

    def request_stop(self, reason: str) -> None:
        """Safe in a signal handler."""

        def request() -> None:
            self._stop_request = Failure("stopped", reason, node=self._node.index, host=self._node.host)
            if self._has_checked_in and self._channel:
                self._channel.send(messages.Signalled(self._stop_request))

        self._loop.call_soon_threadsafe(request)

    def fail_gang(self, failure: Failure) -> bool:
        """From any thread. False if it is too early or too late for the coordinator to hear of it."""
        self._loop.call_soon_threadsafe(self._report, failure)
        return self._has_checked_in and self._verdict is None and not self._is_over

    def describe_stored(self) -> str:
        return self._coordinator.journal.describe_stored() if self._coordinator else ""

    def report_stored(self) -> None:
        async def report() -> None:
            if self._channel:
                self._channel.send(messages.Stored())

        asyncio.run_coroutine_threadsafe(report(), self._loop).result()

    def _start_vital(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """An error in it ends `run`. Otherwise the gang would wait for it, with every heart beating."""

        def pass_on_error(task: "asyncio.Task[T]") -> None:
            if (error := task.exception()) and not self._crash.done():
                self._crash.set_exception(error)

        task = asyncio.create_task(work)
        task.add_done_callback(pass_on_error)
        return task

    def _report(self, failure: Failure) -> None:
        if self._channel:
            self._channel.send(messages.Failed(failure))

    def _record(self, failure: Failure) -> None:
        try:
            self._board.record_failure(self._node.index, failure, self._node.machine)
        except Exception as error:
            # The launcher will not find the record, so the log has to carry it. An outage has an exit status.
            if failure.kind != "outage":
                self._node.output.say(f"{failure.report()}\nThe root cause could not be stored: {error}")

    async def _run(self) -> Outcome:
        network.allow_many_connections()
        node = self._node
        coordinating = await self._start_coordinator() if node.index == 0 else None
        journal, may_store = None, not node.spec.may_be_replaced(node.index)
        try:
            self._invitation, self._channel = await reach_main_node(
                node.spec, self._main_ip, self._board, node.generation.main, lambda: self._stop_request
            )
            verdict = await self._follow(self._channel)
            failure, journal, may_store = verdict.failure, verdict.journal, not verdict.regroups
            if coordinating and self._coordinator:
                failure = await coordinating
                journal = self._coordinator.journal.for_card()
        except ChannelClosed as closed:
            failure = Failure("lost", f"the main node was lost: {closed}", node=0)
            await self._stop_round()
            if not node.spec.may_be_replaced(0):
                await asyncio.to_thread(self._record, failure)
        except GangError as error:
            failure = self._stop_request or from_setup_error(error, self._node.index, self._node.host)
            await asyncio.to_thread(self._record, failure)
        exited = self._round.folders.exited if self._round else []
        if self._round:
            self._round.folders.close()
        self._is_over, may_store = True, may_store and not (failure and failure.kind == "outage")
        await asyncio.to_thread(node.folders.close, failure is not None and may_store, exited)
        for finished in filter(None, (*self._past_rounds, self._round)):
            await finished.drain_output(timeout=60)
        return Outcome(failure, [] if failure else self._stored(), journal, may_store)

    def _stored(self) -> list[StoredArtifacts]:
        if self._round:
            return self._round.said(StoredArtifacts)
        assert self._verdict and self._verdict.artifacts
        return [StoredArtifacts(artifacts, {}) for artifacts in self._verdict.artifacts]

    async def _start_coordinator(self) -> "asyncio.Task[Failure | None]":
        listener = network.listen(self._node.bind_address)
        invitation = Invitation(listener.getsockname()[1], os.urandom(32).hex(), self._node.own_ip)
        await asyncio.to_thread(self._board.publish, invitation, self._node.machine)
        node, board = self._node, self._board
        self._coordinator = Coordinator(
            node.spec,
            node.generation,
            invitation.secret,
            board,
            node.output.say,
            self._record,
            self._show,
            node.folders.history,
        )
        return self._start_vital(self._coordinator.run(listener))

    async def _follow(self, channel: Channel) -> messages.Verdict:
        node, facts, trouble = self._node, {}, None
        try:
            facts = dict(await asyncio.to_thread(self._inspect))
        except Exception as error:
            trouble = from_setup_error(error, node.index, node.host)
        channel.send(messages.CheckIn(node.machine, node.host, channel.local_ip, node.index, facts))
        self._has_checked_in = True
        if trouble := trouble or self._stop_request:
            self._report(trouble)
        while not isinstance(message := await channel.receive(), messages.Verdict):
            try:
                await self._obey(channel, message)
            except Exception as error:
                self._report(from_setup_error(error, node.index, node.host))
        # Reading on is what tells the channel that the main node is alive.
        self._listening = asyncio.create_task(_listen_until_closed(channel))
        self._verdict = message
        if self._round and not message.failure:
            await self._round.let_ranks_exit()
        return message

    async def _obey(self, channel: Channel, message: Message) -> None:
        def answer(reply: Reply) -> None:
            channel.send(replace(reply, id=message.id))

        def answer_later(work: Coroutine[Any, Any, Reply | None]) -> None:
            """A long grace must not keep us from reading the main node's heartbeats."""

            async def finish() -> None:
                answer(await work or Reply())

            self._answering.append(self._start_vital(finish()))

        match message, self._round:
            case messages.Prepare(), last:
                if last:
                    last.folders.close()
                self._round = NodeRound(self._node, channel, self._invitation.framework_token)
                answer(self._round.prepare())
            case messages.Stop(), _:
                answer_later(self._stop_round())
            case messages.Survey(), current:
                answer(messages.States(await current.survey() if current else []))
            case messages.Start() as start, NodeRound() as current:
                await current.start(start)
            case messages.Go(), NodeRound() as current:
                current.go()
            case messages.Gathered() as gathered, NodeRound() as current:
                current.end_gather(gathered)
            case messages.Outspoken(speakers), NodeRound() as current:
                current.speakers.update(speakers)
            case messages.LoggedStored(), NodeRound() as current:
                current.end_storing()
            case messages.Resume(), NodeRound() as current:
                current.resume()
            case (FolderCall() | FolderReply()) as order, NodeRound() as current:
                current.folders.obey(order)
            case (messages.Hold() | messages.StopAt()) as switch, NodeRound() as current:
                current.turn_stop_switch(switch)
            case messages.SignalHandlers() as signalling, NodeRound() as current:
                await current.saving.signal(signalling)
            case messages.Exit(), NodeRound() as current:
                answer_later(current.let_ranks_exit())

    async def _stop_round(self) -> messages.Stopped:
        if self._round is None:
            return messages.Stopped([], [])
        report = await self._round.stop()
        self._past_rounds.append(self._round)
        return report


async def _listen_until_closed(channel: Channel) -> None:
    with contextlib.suppress(ChannelClosed):
        while True:
            await channel.receive()
