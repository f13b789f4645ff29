"""A rank's side of the link to its supervisor."""

import ctypes
import faulthandler
import itertools
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, cast

from ..control.messages import AT_CHECKPOINT, READY_TO_GROW, Held, Hold, SignalHandlers, StopAt
from ..control.wire import Message, R, Request, parse, serialise
from ..errors import GangError, PeerError
from ..failure import Failure, format_stack, from_exception
from ..framework import Framework
from ..machine import memory, open_files
from ..metrics.figures import Figures
from ..metrics.read_back import ReadBack
from . import rank_messages as messages
from . import subprocesses
from .rank_messages import Raised, Status
from .shield import Shield
from .stop_switch import StopSwitch

STATUS_INTERVAL = 0.5
REPORTS_BETWEEN_CURVES = 10
TerminateHandler = ctypes.CFUNCTYPE(None)


class RankLink:
    def __init__(
        self, files: Sequence[int], framework: Framework, figures: Figures, hidden_directories: Sequence[str]
    ) -> None:
        """Stacks and tracebacks begin at the first frame outside `hidden_directories`."""
        link_fd, questions_fd, crash_fd = files
        self._questions = socket.socket(fileno=questions_fd)
        self._questions.settimeout(STATUS_INTERVAL)
        self._socket = socket.socket(fileno=link_fd)
        # The supervisor made it, under any `socket.setdefaulttimeout` in the flow file.
        self._socket.setblocking(True)
        # By the id of the request that waits for them. Those without one are for the step's own thread.
        self._inboxes: dict[int | None, queue.SimpleQueue[Message]] = {None: queue.SimpleQueue()}
        self._ids = itertools.count()
        self._gathers_in: str | None = None
        self._lock = threading.RLock()  # A signal handler may speak too.
        self._pid = os.getpid()
        self._framework, self._figures = framework, figures
        self._hidden = tuple(hidden_directories)
        self._abort_watch = ExitStack()
        self._was_debugged = False
        self._progress, self._progress_at = "", time.monotonic()
        self._stop_switch = StopSwitch(lambda: self.send(messages.HeedsStop()))
        self._has_handler = self._is_signal_wanted = False
        self.send(messages.Hello(self._pid, self._hidden, open_files.hold_bookends()))
        self._sorter = threading.Thread(target=self._sort_messages, name="multinode-link", daemon=True)
        self._sorter.start()
        faulthandler.enable(crash_fd, all_threads=False)
        faulthandler.register(signal.SIGTERM, crash_fd, all_threads=False, chain=True)
        os.register_at_fork(after_in_child=lambda: _disconnect(crash_fd, self._pid))
        self._reporter = threading.Thread(target=self._report_status, name="multinode-status", daemon=True)
        self._reporter.start()

    def __getstate__(self) -> dict[str, Any]:
        """A pickled `current.multinode` is in another process, which does not speak for the rank."""
        return {"_pid": None}

    def send(self, message: Message) -> None:
        # A process that the user forked shares the socket, and must not speak for the rank.
        if os.getpid() == self._pid:
            with self._lock:
                self._socket.sendall(serialise(message))

    def ask(self, request: Request[R]) -> R:
        """Send a message and wait for its own reply. Any thread may, also in a signal handler."""
        inbox = self._inboxes[number := next(self._ids)] = queue.SimpleQueue()
        self.send(replace(request, id=number))
        return cast(R, inbox.get())

    @property
    def can_ask(self) -> bool:
        """A finalizer can run in any thread and at any time, also where no reply would reach it."""
        is_rank = os.getpid() == self._pid
        return is_rank and not sys.is_finalizing() and threading.get_ident() != self._sorter.ident

    def gather(self, call: str, value: Any, is_watched: bool = True) -> list[Any]:
        """Every rank's small JSON value, once all are in this `call`. A watched wait can count as a hang."""
        self._gathers_in = call if is_watched else None
        try:
            return self.ask(messages.Gather(call, value, is_watched)).values
        finally:
            self._gathers_in = None

    def meet(self, value: Any = None) -> list[Any]:
        return self.gather("meet", value, is_watched=False)

    def offer_to_grow(self, wait_until_stored: Callable[[], None]) -> None:
        """All ranks call this after a save. If machines wait to join, the round ends in this call."""
        if self.gather(AT_CHECKPOINT, None, is_watched=False)[0]:
            wait_until_stored()
            self.gather(READY_TO_GROW, None, is_watched=False)

    def is_steps_thread(self) -> bool:
        return os.getpid() == self._pid and threading.current_thread() is threading.main_thread()

    @contextmanager
    def preparing(self, then_pause: bool) -> Iterator[None]:
        """Work for the node, which is a sign of life for as long as it takes, even if it holds the GIL.

        With `then_pause`, the step's own thread then waits until the other nodes have done theirs.
        """
        self.send(messages.Preparing(+1))
        try:
            yield
            if then_pause and self.is_steps_thread():
                self.ask(messages.Pause())
        finally:
            self.send(messages.Preparing(-1))

    @contextmanager
    def debugging(self) -> Iterator[None]:
        self._was_debugged = True
        self.send(messages.Debugging(True))
        try:
            with self.preparing(then_pause=False):
                yield
        finally:
            self.send(messages.Debugging(False))

    def should_stop(self) -> bool:
        if os.getpid() != self._pid:
            raise GangError("Only a rank can call gang.should_stop(), and this is another process.")
        return self._stop_switch.is_on()

    @property
    def was_signalled(self) -> bool:
        return self._stop_switch.was_signalled

    def has_stopped(self) -> bool:
        """Whether the step knows of a stop, so that its return is no success."""
        return self._stop_switch.was_seen_on or self.was_signalled

    def watch_reads(self, read_back: ReadBack) -> None:
        self._figures.read_back = read_back
        sys.addaudithook(read_back.hear)

    def begin_body(self, shield: bool = False) -> None:
        """Call once the framework is loaded. A SIGTERM handler of the framework's own saves nothing."""
        self._stop_switch.shield = Shield() if shield else None
        self._abort_watch.enter_context(_before_abort(self._send_account))
        self._stop_switch.pass_over_handler()

    def report_return(self, digests: dict[str, str], hang_up: Callable[[], None]) -> messages.StoreArtifacts:
        """Waits until the node's other ranks have returned too."""
        self._stop_reporting()
        # The flight recorder can still show the last collective as under way.
        self.send(Status(self._framework.activity(None), trails=self._framework.trails()))
        # A gang that was stopped keeps no artifacts, and may have little time left.
        has_stopped = self.has_stopped()
        self.send(messages.Returned({} if has_stopped else digests, has_stopped, self._stop_switch.calls))
        while not isinstance(message := self._inboxes[None].get(), messages.StoreArtifacts):
            hang_up()
        return message

    def report_failure(self, error: BaseException, is_setup: bool) -> None:
        raised = Raised(Failure("setup", str(error)) if is_setup else from_exception(error, self._hidden))
        if isinstance(error, subprocess.CalledProcessError):
            raised = subprocesses.describe(error, raised.failure, self._hidden)
        elif raised.failure.exception_type == "bdb.BdbQuit" and self._was_debugged:
            raised = Raised(Failure("stopped", "the debugger was quit"))
        self.send(messages.LeftOpen(open_files.own_unfinished()))
        self.send(raised)
        self._stop_reporting()
        *later, first = chain = _chain(error)
        status = Status(
            stack=format_stack(traceback.extract_tb(error.__traceback__), self._hidden),
            trails=self._framework.trails(),
            unwinding=from_exception(first, self._hidden) if later else None,
            accuses=next((each.rank for each in chain if isinstance(each, PeerError)), None),
            is_last=True,
        )
        self.send(status)

    def _sort_messages(self) -> None:
        unread = b""
        with suppress(OSError):
            while heard := self._socket.recv(1 << 20):
                *lines, unread = (unread + heard).split(b"\n")
                for message in map(parse, lines):
                    inbox = self._inboxes[None] if message.id is None else self._inboxes.pop(message.id)
                    inbox.put(message)
        os._exit(1)  # The supervisor is gone.

    def _stop_reporting(self) -> None:
        if os.getpid() == self._pid and self._reporter.is_alive():
            self._questions.shutdown(socket.SHUT_RD)
            self._reporter.join()
            self._stop_switch.release()  # Nothing else could, and an exit handler may still ask.
        self._abort_watch.close()
        self._send_figures(with_curves=True)

    def _report_status(self) -> None:
        unread = b""
        with suppress(ConnectionError):
            for count in itertools.count():
                try:
                    if not (heard := self._questions.recv(4096)):
                        return
                except TimeoutError:
                    self._review_handler()
                    status = self._status()
                    self._figures.sample(status.activity.in_collective)
                    self.send(status)
                    self._send_figures(with_curves=count % REPORTS_BETWEEN_CURVES == 0)
                else:
                    *lines, unread = (unread + heard).split(b"\n")
                    for line in lines:
                        self._answer(parse(line))

    def _answer(self, message: Message) -> None:
        if isinstance(message, Hold):
            self.send(Held(self._stop_switch.hold()))
        elif isinstance(message, StopAt):
            self._stop_switch.turn_on_at(message.call)
        else:
            if isinstance(message, SignalHandlers):
                self._is_signal_wanted = True
                self._stop_switch.was_signalled |= message.is_sent and self._has_handler
            self._review_handler()
            self._send_account()

    def _review_handler(self) -> None:
        if (is_set := self._stop_switch.has_handler) != self._has_handler:
            self._has_handler = is_set
            self.send(messages.HandlesSigterm(is_set))
        if is_set and self._is_signal_wanted:
            self._stop_switch.signal_handler()

    def _send_account(self) -> None:
        self.send(replace(self._status(), trails=self._framework.trails()))

    def _send_figures(self, with_curves: bool) -> None:
        if with_curves and (curves := self._figures.curves()):
            self.send(messages.Curves(curves))
        self.send(messages.Measured(self._figures.summary() | {"memory": memory.resident()}))

    def _status(self) -> Status:
        main_thread = threading.main_thread().ident or 0
        innermost = sys._current_frames()[main_thread]
        frames, activity = traceback.extract_stack(innermost), self._framework.activity(innermost)
        activity = replace(activity, waits_in=self._gathers_in or activity.waits_in)
        logged_at, now = self._figures.logged_at, time.monotonic()
        # A rank that logs is at work, even with an asynchronous collective under way.
        progress = f"{activity.waits_in} {activity.progress} {logged_at}"
        if progress != self._progress:
            self._progress, self._progress_at = progress, now
        error = _exception_in_flight(main_thread)
        return Status(
            activity,
            waited=now - self._progress_at if activity.waits_in else 0.0,
            logged_ago=None if logged_at is None else now - logged_at,
            stack=format_stack(frames, self._hidden),
            memory=memory.resident(),
            unwinding=from_exception(error, self._hidden) if error else None,
        )


def _chain(error: BaseException) -> list[BaseException]:
    """An exception, and those during whose handling it was raised."""
    chain = [error]
    while (earlier := chain[-1].__context__) is not None and not any(earlier is each for each in chain):
        chain.append(earlier)
    return chain


def _disconnect(crash_fd: int, rank_pid: int) -> None:
    """A pool ends its workers with SIGTERM, and their stacks must not pass for the rank's."""
    if os.getppid() == rank_pid:  # Further down, the number may have become another file's.
        with open(os.devnull, "w") as nothing:
            os.dup2(nothing.fileno(), crash_fd, inheritable=False)


def _exception_in_flight(thread: int) -> BaseException | None:
    handled: Any = sys._current_exceptions().get(thread)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    return error if isinstance(error, Exception) else None


@contextmanager
def _before_abort(report: Callable[[], None]) -> Iterator[None]:
    """gloo answers a message that is larger than the rank's own tensor with an uncaught C++ exception.

    The rank's record of its calls would die with it, and with that the one way to tell whose was the odd one.
    """
    try:
        set_terminate = ctypes.CDLL("libstdc++.so.6", mode=os.RTLD_NOLOAD)["_ZSt13set_terminatePFvvE"]
    except OSError:  # The process has no C++ in it.
        yield
        return
    set_terminate.restype, pid = TerminateHandler, os.getpid()

    def terminate() -> None:
        try:
            if os.getpid() == pid:
                report()
                faulthandler.disable()  # It would show this function, and the report has the step's stack.
        finally:
            previous()  # It prints the exception and aborts.

    handler = TerminateHandler(terminate)
    previous = set_terminate(handler)
    try:
        yield
    finally:
        set_terminate(previous)
