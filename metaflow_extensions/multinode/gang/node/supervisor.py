"""A node's part in the gang: check in, run the ranks as the coordinator says, await the verdict."""

import asyncio
import contextlib
import hmac
import os
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent import futures
from dataclasses import asdict, dataclass
from typing import Any, Protocol, TypeVar

from ..control.coordinator import Coordinator
from ..control.wire import MAX_MESSAGE_BYTES, Channel, ChannelClosed, Message, ProtocolError
from ..errors import GangError
from ..failure import Failure, from_setup_error
from ..machine import network
from .node_round import Node, NodeRound

CONNECT_SECONDS = 10.0

T = TypeVar("T")


@dataclass(frozen=True)
class Invitation:
    port: int
    secret: str

    @property
    def framework_token(self) -> str:
        """A secret for the ranks' own servers, from which the control channel's cannot be worked out."""
        return hmac.new(self.secret.encode(), b"framework", "sha256").hexdigest()


class Noticeboard(Protocol):
    """Storage that the gang's nodes share, and strangers cannot read."""

    def publish(self, invitation: Invitation) -> None: ...
    def invitation(self) -> Invitation | None: ...
    def record_failure(self, node: int, failure: Failure) -> None: ...


@dataclass(frozen=True)
class Outcome:
    failure: Failure | None
    stored: list[Message]  # each local rank's report, if the gang succeeded
    journal: Message | None  # if the step has our card


class Supervisor:
    """Works in a thread of its own, so that heartbeats go on while the caller stores its task."""

    def __init__(
        self,
        node: Node,
        main_ip: str,
        board: Noticeboard,
        inspect: Callable[[], Mapping[str, str]],
        show: Callable[[Message], None],
    ) -> None:
        """`inspect` raises if this node cannot run the step, and returns what all nodes must agree on.

        On the main node, `show` gets the gang's journal now and then.
        """
        self._show = show
        self._journal: Message | None = None
        self._node, self._main_ip, self._board, self._inspect = node, main_ip, board, inspect
        self._channel: Channel | None = None
        self._round: NodeRound | None = None
        self._past_rounds: list[NodeRound] = []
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
            self._stop_request = Failure("stopped", reason, node=self._node.rank, host=self._node.host)
            self._report(self._stop_request)

        self._loop.call_soon_threadsafe(request)

    def report_stored(self) -> None:
        async def report() -> None:
            if self._channel:
                self._channel.send("stored")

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
            self._channel.send("failed", failure=asdict(failure))

    def _record(self, failure: Failure) -> None:
        try:
            self._board.record_failure(self._node.rank, failure)
        except Exception as error:
            # The launcher will not find the record, so the log has to carry it.
            self._node.output.say(f"{failure.report()}\nThe root cause could not be stored: {error}")

    async def _run(self) -> Outcome:
        network.allow_many_connections()
        coordinating = await self._start_coordinator() if self._node.rank == 0 else None
        try:
            self._invitation = await self._find_invitation()
            self._channel = await self._connect(self._invitation)
            failure = await self._follow(self._channel)
            if coordinating:
                failure = await coordinating
        except ChannelClosed as closed:
            failure = Failure("lost", f"the main node was lost: {closed}", node=0)
            await self._stop_round()
            await asyncio.to_thread(self._record, failure)
        except GangError as error:
            failure = self._stop_request or from_setup_error(error, self._node.rank, self._node.host)
            await asyncio.to_thread(self._record, failure)
        if self._round:
            await self._round.folders.stop()
        await asyncio.to_thread(self._node.folders.close, failure is not None)
        for finished in filter(None, (*self._past_rounds, self._round)):
            await finished.drain_output(timeout=60)
        stored = [] if failure or not self._round else [rank.said["stored"] for rank in self._round.ranks]
        return Outcome(failure, stored, self._journal)

    async def _start_coordinator(self) -> "asyncio.Task[Failure | None]":
        listener = network.listen(self._node.bind_address)
        invitation = Invitation(listener.getsockname()[1], os.urandom(32).hex())
        await asyncio.to_thread(self._board.publish, invitation)
        node = self._node
        coordinator = Coordinator(
            node.spec, invitation.secret, node.output.say, self._record, self._show, node.folders.history
        )
        return self._start_vital(coordinator.run(listener))

    async def _find_invitation(self) -> Invitation:
        started = time.monotonic()
        self._deadline = started + self._node.spec.step.options.start_timeout
        while (invitation := await asyncio.to_thread(self._board.invitation)) is None:
            self._give_up_if_late("it never opened the gang")
            await asyncio.sleep(min(0.02 + (time.monotonic() - started) / 20, 2.0))
        return invitation

    async def _connect(self, invitation: Invitation) -> Channel:
        silence_limit = self._node.spec.step.tuning.silence_limit
        while True:
            try:
                dialling = asyncio.open_connection(self._main_ip, invitation.port, limit=MAX_MESSAGE_BYTES)
                reader, writer = await asyncio.wait_for(dialling, CONNECT_SECONDS)
                opening = Channel.open(
                    reader, writer, invitation.secret, accepting=False, silence_limit=silence_limit
                )
                return await asyncio.wait_for(opening, silence_limit)
            except (ConnectionRefusedError, ProtocolError) as error:
                raise ChannelClosed("it no longer listens") from error
            except (OSError, EOFError, asyncio.TimeoutError):
                self._give_up_if_late(
                    f"{self._main_ip}:{invitation.port} does not answer. See that the nodes' security group "
                    "allows all traffic from itself"
                )
                await asyncio.sleep(1)

    def _give_up_if_late(self, reason: str) -> None:
        if self._stop_request or time.monotonic() > self._deadline:
            raise GangError(f"could not reach the main node within start_timeout: {reason}")

    async def _follow(self, channel: Channel) -> Failure | None:
        node, facts, trouble = self._node, {}, self._stop_request
        try:
            facts = dict(await asyncio.to_thread(self._inspect))
        except Exception as error:
            trouble = from_setup_error(error, node.rank, node.host)
        channel.send("check_in", node=node.rank, host=node.host, ip=channel.local_ip, facts=facts)
        if trouble:
            self._report(trouble)
        while (message := await channel.receive())["type"] != "verdict":
            try:
                await self._obey(channel, message)
            except Exception as error:
                self._report(from_setup_error(error, node.rank, node.host))
        # Reading on is what tells the channel that the main node is alive.
        self._listening = asyncio.create_task(_listen_until_closed(channel))
        self._journal = message["journal"]
        if message["failure"]:
            return Failure.from_json(message["failure"])
        assert self._round
        await self._round.let_ranks_exit()
        return None

    async def _obey(self, channel: Channel, message: Message) -> None:
        if message["type"] == "prepare":
            self._round = NodeRound(self._node, channel, self._invitation.framework_token)
            self._round.prepare()
        elif message["type"] == "stop":
            # A long grace must not keep us from reading the main node's heartbeats.
            async def stop() -> None:
                channel.send("stopped", **await self._stop_round())

            self._stopping = self._start_vital(stop())
        elif message["type"] == "exit" and (finished := self._round):

            async def let_exit() -> None:
                await finished.let_ranks_exit()
                channel.send("exited")

            self._exiting = self._start_vital(let_exit())
        elif message["type"] == "folder" and self._round:
            self._round.folders.obey(message)
        elif message["type"] == "survey":
            channel.send("states", states=await self._round.survey() if self._round else [])
        elif message["type"] == "start" and self._round:
            await self._round.start(message)
        elif message["type"] == "go" and self._round:
            self._round.go()
        elif message["type"] == "resume" and self._round:
            self._round.resume()
        elif message["type"] == "met" and self._round:
            self._round.tell_ranks("met", values=message["values"])

    async def _stop_round(self) -> Message:
        if self._round is None:
            return {"states": [], "failures": []}
        report = await self._round.stop()
        self._past_rounds.append(self._round)
        return report


async def _listen_until_closed(channel: Channel) -> None:
    with contextlib.suppress(ChannelClosed):
        while True:
            await channel.receive()
