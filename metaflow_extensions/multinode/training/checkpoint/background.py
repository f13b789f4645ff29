"""The save that runs while training goes on. In an outage it gives way to a newer one."""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection
from concurrent import futures

from ...gang.failure import describe_duration
from ...storage import outages
from .exchange import Replaced

# A request that has failed for less is only slow. Giving way to each newer save, none would ever be stored.
GIVE_WAY_AFTER = 3.0
_log = logging.getLogger(__name__)


class Background:
    """Each rank gives way by itself, and the save's exchange then ends it on all."""

    def __init__(self, patience: outages.Patience, is_main: bool) -> None:
        self._patience, self._is_main, patience.check = patience, is_main, self._check
        self._pending: futures.Future[None] | None = None
        self._tag: str | None = None
        self._names, self._is_outdated = set[str](), False
        self._stored_at = self._behind_since = 0.0
        self._told_at = -math.inf

    @property
    def is_running(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def start(self, tag: str | None, names: Collection[str], work: Callable[[], None]) -> None:
        self._tag, self._names, self._pending = tag, set(names), in_thread(work)

    def note_stored(self) -> None:
        self._stored_at, self._behind_since = time.monotonic(), 0.0

    def wait(self, tag: str | None = None, names: Collection[str] = ()) -> None:
        """Raises the save's error. `tag` and `names` are those of the save that comes next."""
        if self._pending is None:
            return
        self._is_outdated = tag == self._tag and self._names.issubset(names)
        try:
            error, self._pending = self._pending.exception(), None
        finally:
            self._is_outdated = False
        if isinstance(error, Replaced):
            self._note_replaced()
        elif error:
            raise error

    def await_others(self, work: Callable[[], None], probe: Callable[[], None]) -> None:
        """For what another process stores. Only our own `probe` shows if that waits for the datastore."""
        done = in_thread(work)
        while futures.wait([done], timeout=1.0).not_done:
            if self._is_outdated:
                probe()
        done.result()

    def _check(self, waited: float) -> None:
        if self._is_outdated and waited >= GIVE_WAY_AFTER:
            raise Replaced("a newer save has taken its place")

    def _note_replaced(self) -> None:
        now = time.monotonic()
        self._behind_since = self._behind_since or now
        if (waited := now - self._behind_since) >= self._patience.limit:
            raise outages.outage_error(waited, "it took no checkpoint")
        if self._is_main and now >= self._told_at + outages.TELL_EVERY:
            age = describe_duration(now - self._stored_at)
            last = f"The last stored one is {age} old" if self._stored_at else "This round has stored none"
            _log.warning("A save that waits for the datastore gives way to a newer one. %s.", last)
            self._told_at = now


def in_thread(work: Callable[[], None]) -> "futures.Future[None]":
    done = futures.Future[None]()

    def run() -> None:
        try:
            work()
            done.set_result(None)
        except BaseException as error:
            done.set_exception(error)

    # A daemon, because a rank that has failed must not stay alive waiting for its peers.
    threading.Thread(target=run, name="multinode-checkpoint", daemon=True).start()
    return done
