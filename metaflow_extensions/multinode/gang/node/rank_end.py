"""A rank after its step: Python waits for its threads and runs its exit handlers."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from ..failure import format_stack
from ..processes import ending
from .rank_link import STATUS_INTERVAL, RankLink
from .rank_messages import Ended, Lingering

SHUT_DOWN_SECONDS = 30.0
THREADS_CURE = (
    "Stop or join it, make it a daemon if its work may be cut short, or raise METAFLOW_MULTINODE_EXIT_GRACE"
)


def watch_end(link: RankLink, shut_down: Callable[[], None], grace: float, hidden: Sequence[str]) -> None:
    """`shut_down` comes last, since threads and exit handlers may still use the framework's connections."""
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(STATUS_INTERVAL):
            main = threading.main_thread()
            threads = [each for each in threading.enumerate() if not each.daemon and each is not main]
            what = name_threads(threads) if threads else "an exit handler"
            with suppress(ConnectionError):
                link.send(Lingering(what, show_stacks(threads or [main], hidden)))
        shut_down()

    def end() -> None:
        link.send(Ended(is_writing=bool(ending.written_descriptors())))
        has_ended.set()
        # NCCL's shutdown can wait for ever, for a live CUDA graph among others.
        watcher.join(min(SHUT_DOWN_SECONDS, grace / 2))

    # Started now, since Python 3.12 starts no thread at exit.
    watcher = threading.Thread(target=watch, name="multinode-end", daemon=True)
    watcher.start()
    ending.after_exit_handlers(end)


def name_threads(threads: Iterable[threading.Thread]) -> str:
    return " and ".join(f"thread {thread.name!r}" for thread in threads)


def show_stacks(threads: Iterable[threading.Thread], hidden: Sequence[str] = ()) -> str:
    frames, hidden = sys._current_frames(), (*hidden, threading.__file__)
    return "".join(
        f"{thread.name} was at:\n{format_stack(traceback.extract_stack(frame), hidden)}"
        for thread in threads
        if (frame := frames.get(thread.ident or 0))
    )
