"""Keeps a rank that calls `should_stop()` alive where a scheduler sends SIGTERM to every process of a job."""

import _thread
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from typing import Any

LOADERS = ("torch.utils.data.", "torchdata.")


class Shield:
    def __init__(self) -> None:
        self._covered: Any = signal.SIG_DFL
        self._ignore = lambda *_: None  # SIG_IGN would pass to the programs that the rank starts.
        os.register_at_fork(after_in_child=self._take_down)
        multiprocessing.util.register_after_fork(self, Shield._cover_worker)

    def put_up(self) -> None:
        is_up = signal.getsignal(signal.SIGTERM) is self._ignore
        if not is_up and threading.current_thread() is threading.main_thread():
            self._covered = signal.signal(signal.SIGTERM, self._ignore) or signal.SIG_DFL

    def _take_down(self) -> None:
        """A pool ends its workers with SIGTERM."""
        if signal.getsignal(signal.SIGTERM) is self._ignore:
            signal.signal(signal.SIGTERM, self._covered)

    def _cover_worker(self) -> None:
        """A loader's worker sets a handler of its own that dies, and its death raises in the rank."""
        target = getattr(multiprocessing.current_process(), "_target", None)
        if str(getattr(target, "__module__", "")).startswith(LOADERS):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            _thread.start_new_thread(_obey_parent_alone, ())


def _obey_parent_alone() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
