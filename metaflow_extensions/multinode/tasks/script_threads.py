"""Waits for what a script left running. Executors stay up, since a library may need its own again."""

import gc
import multiprocessing
import sys
import threading
import time
from concurrent.futures import Future
from concurrent.futures import thread as thread_pools
from typing import Any

from ..gang.errors import GangError
from ..gang.node.rank_end import THREADS_CURE, name_threads, show_stacks

POLL_SECONDS = 0.02


class ScriptThreads:
    """Make it before the script starts: what runs already is the step's."""

    def __init__(self) -> None:
        self._steps_own = {*threading.enumerate(), *multiprocessing.active_children(), *_submitted()}

    def wait(self, script: str, grace: float) -> None:
        deadline = time.monotonic() + grace
        # Each may start more of the others.
        while unfinished := [*self._busy_threads(), *self._processes(), *_submitted() - self._steps_own]:
            while any(map(_is_busy, unfinished)):
                if time.monotonic() > deadline:
                    raise GangError(self._describe(script, grace))
                time.sleep(POLL_SECONDS)

    def _busy_threads(self) -> list[threading.Thread]:
        new = set(threading.enumerate()) - self._steps_own
        return [thread for thread in new if not thread.daemon and _is_busy(thread)]

    def _processes(self) -> list[Any]:
        # An executor's workers and a Manager's server wait for requests until Python exits.
        pools = [getattr(thread, "processes", {}) for thread in threading.enumerate() if _is_manager(thread)]
        workers = {worker for pool in pools for worker in pool.copy().values()}
        new = set(multiprocessing.active_children()) - self._steps_own - workers
        return [process for process in new if not process.daemon and "Manager-" not in process.name]

    def _describe(self, script: str, grace: float) -> str:
        threads = self._busy_threads()
        what = name_threads(threads) or "a process or an executor's thread"
        text = f"{script} had ended, and {grace:g} s later {what} was still at work. {THREADS_CURE}."
        return f"{text}\n{show_stacks(threads)}".rstrip()


def _submitted() -> set[Future[Any]]:
    """The unfinished calls of all executors: of threads, of processes, and joblib's."""
    if not any(
        thread in thread_pools._threads_queues or _is_manager(thread) for thread in threading.enumerate()
    ):
        return set()
    calls = (found for found in gc.get_objects() if type(found).__name__ == "_WorkItem")
    return {future for call in calls if (future := getattr(call, "future", None)) and not future.done()}


def _is_manager(thread: threading.Thread) -> bool:
    """Whether it feeds an executor's processes."""
    return hasattr(thread, "pending_work_items")


def _is_busy(work: Any) -> bool:
    if isinstance(work, Future):
        return not work.done()
    if work in thread_pools._threads_queues:
        # A future's callbacks run after it is done.
        frame = sys._current_frames().get(work.ident)
        return frame is not None and frame.f_code is not thread_pools._worker.__code__
    return bool(work.is_alive()) and not _is_manager(work)
