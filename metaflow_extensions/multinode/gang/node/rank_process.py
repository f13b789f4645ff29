"""A supervisor's handle on one rank: its messages, its output and its end."""

import asyncio
import collections
import contextlib
import json
import os
import re
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

from ..control.pauses import Occupation
from ..control.stalls import UNRESPONSIVE_AFTER, RankState
from ..control.wire import Message, serialise
from ..errors import ScriptError
from ..failure import Failure, describe_exit, format_stack, from_setup_error, shorten
from ..machine import memory
from ..machine.placement import Placement
from ..processes.spawner import Child, Spawner
from ..topology import Topology
from . import subprocesses
from .lines import pump_lines
from .output import STDERR, STDOUT, NodeOutput
from .rank_end import THREADS_CURE

STDERR_TAIL_LINES, STDERR_KEPT_LINES = 25, 400  # The rest may be a script's traceback.
ANSWER_SECONDS = 1.0
MAX_RANK_MESSAGE_BYTES = 1 << 30  # card components can hold pictures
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
        self.said: dict[str, Message] = {}  # the last message of each type
        self.status: int | None = None
        self._host, self._on_change = host, on_change
        self._heard_at = time.monotonic()
        self._stderr_tail: collections.deque[bytes] = collections.deque(maxlen=STDERR_KEPT_LINES)
        self._crash_stack = ""
        self._overstay: Failure | None = None
        self._preparations = 0  # calls of gang.download and gang.once_per_node that are under way
        self._alive_at = 0.0  # when it last prepared data, or came out of a wait
        self._last_wait: Message = {}
        self._trails: list[Any] = []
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
        self._crash_file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        with far_end, far_questions, open(os.devnull) as nothing:
            self.child = spawner.spawn(
                entry,
                arguments,
                role=f"rank {self.topology.rank}",
                env=env,
                streams=(nothing.fileno(), rank_stdout, rank_stderr),
                files=(far_end.fileno(), far_questions.fileno(), self._crash_file.fileno()),
                cores=placement.cores,
            )
        os.close(rank_stdout)
        os.close(rank_stderr)
        tag = f"rank {self.topology.rank}"
        write_stderr = output.tagged(STDERR, tag)

        def keep_and_write(lines: list[bytes]) -> None:
            self._stderr_tail.extend(lines)
            write_stderr(lines)

        self.pumps = [pump_lines(stdout, output.tagged(STDOUT, tag)), pump_lines(stderr, keep_and_write)]
        reader, self._writer = await asyncio.open_connection(sock=link, limit=MAX_RANK_MESSAGE_BYTES)
        self.exited: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.ended = asyncio.create_task(self._watch(reader))

    def send(self, type_: str, **fields: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(serialise(type_, **fields))

    def tell_status_thread(self, message: Message) -> None:
        """It listens while the step runs, whatever the step does."""
        with contextlib.suppress(OSError):
            self._questions.send(json.dumps(message).encode() + b"\n")

    @property
    def has_failed(self) -> bool:
        has_died = self.status is not None and not self.has_finished
        return "failed" in self.said or self._overstay is not None or has_died

    @property
    def has_finished(self) -> bool:
        """Whether it is gone with its work done. A crash on the way out with no file open loses nothing."""
        ended = self.said.get("ended")
        return self.status is not None and ended is not None and not (self.status and ended["is_writing"])

    def give_up(self, grace: float) -> None:
        """Its time to exit is over."""
        ended, seen = self.said.get("ended"), self.said.get("lingering", {})
        if ended and not ended["is_writing"]:
            self.child.send_signal(signal.SIGKILL)
            return
        what = "a library with an open file" if ended else seen.get("what", "a thread or an exit handler")
        summary = f"{what} was still at work {grace:g} s after the step. {THREADS_CURE}"
        self._overstay = Failure("unstored", summary, "" if ended else seen.get("stacks", ""))
        self._on_change()

    def failure(self) -> Failure:
        lines = [line.decode(errors="replace") for line in self._stderr_tail.copy()]
        tail = "\n".join(lines[-STDERR_TAIL_LINES:])
        last_output = f"Its last output on stderr:\n{shorten(tail)}\n" if tail else ""
        if self._overstay:
            failure = self._overstay
        elif "failed" in self.said:
            failure = Failure.from_json(self.said["failed"]["failure"])
            if failure.exception_type in EXITS:
                raised = subprocesses.with_traceback(failure, "\n".join(lines))
                failure = raised or replace(failure, details=failure.details + last_output)
            if "returned" in self.said:
                summary = f"could not store its artifacts: {failure.summary}"
                failure = replace(failure, kind="unstored", summary=summary)
        else:
            assert self.status is not None
            # The end of the details stays on the screen, so what says most comes last.
            stack = self._last_stack()
            details = last_output + stack if self._crash_stack else stack + last_output
            failure = Failure("ended", self._describe_end(self.status), details)
        return replace(failure, node=self.topology.node_rank, rank=self.topology.rank, host=self._host)

    async def refresh(self) -> None:
        """Have the rank say where it is at this moment, and which collectives it has called."""
        is_running = "loaded" in self.said and "returned" not in self.said and self.status is None
        # A rank that has failed says it unasked, and one that has fallen silent would not answer.
        has_said_all = "accuses" in self.said.get("status", {})
        if is_running and not has_said_all and time.monotonic() - self._heard_at < UNRESPONSIVE_AFTER:
            self._answered.clear()
            self.tell_status_thread({"type": "account"})
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._answered.wait(), ANSWER_SECONDS)

    @property
    def wait(self) -> tuple[float, bool] | None:
        """For how long the rank has waited, and whether for the whole gang to form a group."""
        status = self.said.get("status", {})
        if time.monotonic() - self._heard_at >= UNRESPONSIVE_AFTER or status is not self._last_wait:
            return None
        return status["waited"], status["activity"]["awaits_gang"]

    @property
    def occupation(self) -> Occupation:
        if self.has_failed:
            return "preparing"  # Nobody goes on while the gang is being stopped.
        if "pause" in self.said:
            return "paused"
        if "returned" in self.said:
            return "returned"
        return "preparing" if self._preparations else "waiting" if self.wait else "busy"

    def state(self) -> RankState:
        status, silent_for = self.said.get("status", {}), time.monotonic() - self._heard_at
        # The timeout that fails a rank has also ended its wait.
        wait = self._last_wait if self.has_failed and "returned" not in self.said else status
        if self._preparations:
            self._alive_at = time.monotonic()
        quiet = [status["logged_ago"] + silent_for] if status.get("logged_ago") is not None else []
        quiet += [time.monotonic() - self._alive_at] if self._alive_at else []
        return RankState.from_json(
            {
                "rank": self.topology.rank,
                "node": self.topology.node_rank,
                "host": self._host,
                "silent_for": silent_for,
                "alive_ago": min(quiet, default=None),
                "returned": "returned" in self.said,
                "failed": self.has_failed,
                "trails": self._trails,
                **{name: wait[name] for name in ("activity", "waited") if name in wait},
                **{name: status[name] for name in ("stack", "unwinding", "accuses") if name in status},
            }
        )

    def figures(self) -> dict[str, Any]:
        place = {"rank": self.topology.rank, "node": self.topology.node_rank, "host": self._host}
        return {**place, **self.said.get("figures", {}).get("figures", {})}

    def _describe_end(self, status: int) -> str:
        stage = "its artifacts were stored" if "returned" in self.said else "the step returned"
        if "stored" in self.said:
            stage = "its files were closed" if "ended" in self.said else "its threads and exit handlers ended"
        summary = f"{describe_exit(status)} before {stage}"
        if status < 0 and (used := self.said.get("status", {}).get("memory")):
            summary += (
                f", when it held {memory.readable(used)} of the node's {memory.readable(memory.limit())}"
            )
        return summary

    def _last_stack(self) -> str:
        # faulthandler writes the innermost frame first, and may have written once for SIGTERM already.
        if found := CRASH_FRAME.findall(self._crash_stack.rpartition("most recent call first")[2]):
            frames = [traceback.FrameSummary(file, int(line), name) for file, line, name in reversed(found)]
            return f"Its last Python stack:\n{format_stack(frames, self.said['hidden']['directories'])}"
        stack = self.said.get("status", {}).get("stack")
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
            self.said["failed"] = {"failure": asdict(from_setup_error(error))}
            self._on_change()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                message = json.loads(line)
                if message.get("activity", {}).get("waits_in"):
                    self._last_wait = message
                elif message["type"] == "status" and self.said.get("status") is self._last_wait:
                    self._alive_at = time.monotonic()
                self.said[message["type"]] = message
                if message["type"] == "preparing":
                    self._preparations += message["change"]
                    self._alive_at = time.monotonic()
                if "trails" in message:
                    self._trails = message["trails"]
                    self._answered.set()
                self._heard_at = time.monotonic()
                self._on_change()
