"""A supervisor's handle on one rank: its messages, its output and its end."""

import asyncio
import collections
import contextlib
import os
import re
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

from ..control.collectives import Trail
from ..control.pauses import Occupation
from ..control.stalls import UNRESPONSIVE_AFTER, RankState
from ..control.wire import MAX_MESSAGE_BYTES, Message, Request, parse, serialise
from ..errors import ScriptError
from ..failure import Failure, describe_exit, format_stack, from_setup_error, shorten
from ..machine import memory
from ..machine.placement import Placement
from ..metrics.logbook import Tap
from ..processes.spawner import Child, Spawner
from ..topology import Topology
from . import rank_messages as messages
from . import subprocesses
from .lines import pump_lines
from .output import STDERR, STDOUT, NodeOutput
from .rank_end import THREADS_CURE
from .rank_messages import Raised, Status

M = TypeVar("M", bound=Message)

STDERR_TAIL_LINES, STDERR_KEPT_LINES = 25, 400  # The rest may be a script's traceback.
ANSWER_SECONDS = 1.0
CRASH_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
# These say only that something exited. Its reason is on stderr.
EXITS = (subprocesses.CALLED_PROCESS_ERROR, "builtins.SystemExit", f"{ScriptError.__module__}.ScriptError")


async def exit_status(child: Child) -> int:
    await _readable(child.lifeline)
    return child.wait()


async def _readable(lifeline: socket.socket) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(lifeline, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(lifeline)


class RankProcess:
    def __init__(self, topology: Topology, host: str, on_change: Callable[[], None]) -> None:
        self.topology = topology
        self._said: dict[type[Message], Message] = {}
        self._requests: list[Message] = []
        self._latest = Status()
        self.status: int | None = None
        self._host, self._on_change = host, on_change
        self._heard_at = time.monotonic()
        self._stderr_tail: collections.deque[bytes] = collections.deque(maxlen=STDERR_KEPT_LINES)
        self._crash_stack = ""
        self._overstay: Failure | None = None
        self._preparations = 0  # calls of gang.download and gang.once_per_node that are under way
        self._alive_at = 0.0  # when it last prepared data, or came out of a wait
        self._last_wait = Status()
        self._trails: list[Trail] = []
        self._answered = asyncio.Event()

    async def start(
        self,
        spawner: Spawner,
        entry: str,
        arguments: Mapping[str, Any],
        env: Mapping[str, str],
        placement: Placement,
        output: NodeOutput,
    ) -> None:
        link, far_end = socket.socketpair()
        self._questions, far_questions = socket.socketpair()
        self._questions.setblocking(False)
        (stdout, rank_stdout), (stderr, rank_stderr) = os.pipe(), os.pipe()
        tap, pen = os.pipe()
        self.logbook = Tap(tap)
        self._crash_file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        with far_end, far_questions, open(os.devnull) as nothing:
            self.child = spawner.spawn(
                entry,
                arguments,
                role=f"rank {self.topology.rank}",
                env=env,
                streams=(nothing.fileno(), rank_stdout, rank_stderr),
                files=(far_end.fileno(), far_questions.fileno(), self._crash_file.fileno(), pen),
                cores=placement.cores,
            )
        for given_away in (rank_stdout, rank_stderr, pen):
            os.close(given_away)
        tag = f"rank {self.topology.rank}"
        write_stderr = output.tagged(STDERR, tag)

        def keep_and_write(lines: list[bytes]) -> None:
            self._stderr_tail.extend(lines)
            write_stderr(lines)

        self.pumps = [pump_lines(stdout, output.tagged(STDOUT, tag)), pump_lines(stderr, keep_and_write)]
        reader, self._writer = await asyncio.open_connection(sock=link, limit=MAX_MESSAGE_BYTES)
        self.exited: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.ended = asyncio.create_task(self._watch(reader))

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(serialise(message))

    def said(self, kind: type[M]) -> M | None:
        """The last message of this kind."""
        return cast(M | None, self._said.get(kind))

    def take(self, kind: type[M]) -> M | None:
        return cast(M | None, self._said.pop(kind, None))

    def take_requests(self, kind: type[M]) -> list[M]:
        """Those of this kind, which the caller is to answer."""
        taken = [each for each in self._requests if isinstance(each, kind)]
        self._requests = [each for each in self._requests if not isinstance(each, kind)]
        return taken

    def tell_status_thread(self, message: Message) -> None:
        """It listens while the step runs, whatever the step does."""
        with contextlib.suppress(OSError):
            self._questions.send(serialise(message))

    @property
    def has_returned(self) -> bool:
        return messages.Returned in self._said

    @property
    def has_failed(self) -> bool:
        has_died = self.status is not None and not self.has_finished
        return Raised in self._said or self._overstay is not None or has_died

    @property
    def has_finished(self) -> bool:
        """Whether it is gone with its work done. A crash on the way out with no file open loses nothing."""
        ended = self.said(messages.Ended)
        return self.status is not None and ended is not None and not (self.status and ended.is_writing)

    def give_up(self, grace: float) -> None:
        """Its time to exit is over."""
        ended, seen = self.said(messages.Ended), self.said(messages.Lingering)
        if ended and not ended.is_writing:
            self.child.send_signal(signal.SIGKILL)
            return
        if ended or not seen:
            what = "a library with an open file" if ended else "a thread or an exit handler"
            seen = messages.Lingering(what, "")
        summary = f"{seen.what} was still at work {grace:g} s after the step. {THREADS_CURE}"
        self._overstay = Failure("unstored", summary, seen.stacks)
        self._on_change()

    def failure(self) -> Failure:
        lines = [line.decode(errors="replace") for line in self._stderr_tail.copy()]
        tail = "\n".join(lines[-STDERR_TAIL_LINES:])
        last_output = f"Its last output on stderr:\n{shorten(tail)}\n" if tail else ""
        if self._overstay:
            failure = self._overstay
        elif raised := self.said(Raised):
            failure = raised.failure
            if failure.exception_type in EXITS:
                explained = subprocesses.with_traceback(raised, "\n".join(lines))
                failure = explained or replace(failure, details=failure.details + last_output)
            if self.has_returned:
                summary = f"could not store its artifacts: {failure.summary}"
                failure = replace(failure, kind="unstored", summary=summary)
        else:
            assert self.status is not None
            # The end of the details stays on the screen, so what says most comes last.
            stack = self._last_stack()
            details = last_output + stack if self._crash_stack else stack + last_output
            failure = Failure("ended", self._describe_end(self.status), details, status=self.status)
        return replace(failure, node=self.topology.node_rank, rank=self.topology.rank, host=self._host)

    async def refresh(self) -> None:
        """Have the rank say where it is at this moment, and which collectives it has called."""
        is_running = self.said(messages.Loaded) and not self.has_returned and self.status is None
        # A rank that has failed says it unasked, and one that has fallen silent would not answer.
        if is_running and not self._latest.is_last and time.monotonic() - self._heard_at < UNRESPONSIVE_AFTER:
            self._answered.clear()
            self.tell_status_thread(messages.GiveAccount())
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._answered.wait(), ANSWER_SECONDS)

    @property
    def wait(self) -> Status | None:
        """The rank's status, if it is waiting."""
        is_heard = time.monotonic() - self._heard_at < UNRESPONSIVE_AFTER
        return self._latest if is_heard and self._latest.activity.waits_in else None

    @property
    def occupation(self) -> Occupation:
        if self.has_failed:
            return "preparing"  # Nobody goes on while the gang is being stopped.
        if any(isinstance(request, messages.Pause) for request in self._requests):
            return "paused"
        if self.has_returned:
            return "returned"
        return "preparing" if self._preparations else "waiting" if self.wait else "busy"

    def state(self) -> RankState:
        status, silent_for = self._latest, time.monotonic() - self._heard_at
        # The timeout that fails a rank has also ended its wait.
        wait = self._last_wait if self.has_failed and not self.has_returned else status
        if self._preparations:
            self._alive_at = time.monotonic()
        quiet = [] if status.logged_ago is None else [status.logged_ago + silent_for]
        quiet += [time.monotonic() - self._alive_at] if self._alive_at else []
        return RankState(
            *(self.topology.rank, self.topology.node_rank, self._host),
            *(wait.activity, wait.waited),
            silent_for=silent_for,
            alive_ago=min(quiet, default=None),
            returned=self.has_returned,
            failed=self.has_failed,
            stack=status.stack,
            trails=self._trails,
            unwinding=status.unwinding,
            accuses=status.accuses,
        )

    def figures(self) -> dict[str, Any]:
        place = {"rank": self.topology.rank, "node": self.topology.node_rank, "host": self._host}
        return place | (measured.figures if (measured := self.said(messages.Measured)) else {})

    def _describe_end(self, status: int) -> str:
        stage = "its artifacts were stored" if self.has_returned else "the step returned"
        if self.said(messages.StoredArtifacts):
            stage = "its threads and exit handlers ended"
        if self.said(messages.Ended):
            stage = "its files were closed"
        summary = f"{describe_exit(status)} before {stage}"
        if status < 0 and (used := self._latest.memory):
            summary += (
                f", when it held {memory.readable(used)} of the node's {memory.readable(memory.limit())}"
            )
        return summary

    def _last_stack(self) -> str:
        # faulthandler writes the innermost frame first, and may have written once for SIGTERM already.
        if found := CRASH_FRAME.findall(self._crash_stack.rpartition("most recent call first")[2]):
            frames = [traceback.FrameSummary(file, int(line), name) for file, line, name in reversed(found)]
            hello = self.said(messages.Hello)
            return f"Its last Python stack:\n{format_stack(frames, hello.hidden if hello else ())}"
        stack = self._latest.stack
        return f"Its last Python stack, from a moment before:\n{stack}" if stack else ""

    async def _watch(self, reader: asyncio.StreamReader) -> None:
        listening = asyncio.create_task(self._listen(reader))
        listening.add_done_callback(self._fail_if_unheard)
        status = await exit_status(self.child)
        # Its last words may still be on their way. Its group is dead, so they end soon.
        await asyncio.wait([listening], timeout=0.5)
        listening.cancel()
        self._writer.close()
        self._questions.close()
        with self._crash_file:
            self._crash_file.seek(0)
            self._crash_stack = self._crash_file.read()
        self.status = status
        self._answered.set()
        self._on_change()
        self.exited.set_result(None)
        # Its forked workers keep its GPU memory taken until they are gone too, which closes the lifeline.
        with self.child.lifeline:
            await _readable(self.child.lifeline)

    def _fail_if_unheard(self, listening: "asyncio.Task[None]") -> None:
        """Otherwise the gang would wait for ever for a rank to which nobody listens."""
        if not listening.cancelled() and isinstance(error := listening.exception(), Exception):
            self._said[Raised] = Raised(from_setup_error(error))
            self._on_change()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                self._hear(parse(line))
                self._heard_at = time.monotonic()
                self._on_change()

    def _hear(self, message: Message) -> None:
        self._said[type(message)] = message
        match message:
            case Request():
                self._requests.append(message)
            case messages.Preparing(change):
                self._preparations += change
                self._alive_at = time.monotonic()
            case Status():
                if message.activity.waits_in:
                    self._last_wait = message
                elif self._latest.activity.waits_in:
                    self._alive_at = time.monotonic()
                self._latest = message
                if message.trails is not None:
                    self._trails = message.trails
                    self._answered.set()
