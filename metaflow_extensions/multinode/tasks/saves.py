"""What a rank's saves mean for its figures: goodput, and metrics that are as safe as the checkpoint."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..gang.metrics.figures import Figures
from ..gang.metrics.ledger import Times
from ..gang.node.rank_link import RankLink
from ..gang.node.rank_messages import StoreLogged


class Saves:
    def __init__(self, figures: Figures, link: RankLink, is_main: bool) -> None:
        self._figures, self._link, self._is_main = figures, link, is_main
        self._began, self._times = time.monotonic(), Times()
        self._work: float | None = None  # when the last save was called for, unless it has a tag
        self._storing: float | None = None  # a checkpoint's work
        self._stored_calls = 0

    def begin_body(self) -> None:
        self._began = time.monotonic()

    def begin_work(self) -> None:
        """The step has restored its state, or has found none."""
        if self._times.saved is None and not self._times.saving:  # Otherwise it has trained already.
            self._note(set_up=time.monotonic() - self._began, saved=0.0)

    @contextmanager
    def waiting(self, is_resumable: bool = True) -> Iterator[None]:
        """Training stands still for a save."""
        began, times = time.monotonic(), self._times
        self._work = began - self._began - times.set_up - times.saving if is_resumable else None
        yield
        self._note(saving=self._times.saving + time.monotonic() - began)

    @contextmanager
    def whole(self) -> Iterator[None]:
        """A save that is stored once this ends."""
        with self.waiting():
            self._store_logged()
            yield
            self._note(saved=self._work)

    def begin_checkpoint(self, alongside: Callable[[], Callable[[], None]]) -> Callable[[], None]:
        """Adds the metrics to what is stored `alongside` it. The one before it has ended."""
        self._storing, store_others = self._work, alongside()

        def store() -> None:
            self._store_logged()
            store_others()

        return store

    def end_checkpoint(self) -> None:
        self._figures.note_checkpoint()
        self.keep_checkpoint(outlives_main=False)

    def keep_checkpoint(self, outlives_main: bool) -> None:
        """It is complete, if only in memory."""
        if outlives_main:
            self._store_logged()
        if (work := self._storing) is not None:
            self._note(saved=work)

    def _store_logged(self) -> None:
        """No restart logs these steps again, so they must not go down with the main node."""
        if self._is_main and self._stored_calls < (calls := self._figures.calls) and self._link.can_ask:
            with self._link.preparing(then_pause=False):
                self._link.ask(StoreLogged())
            self._stored_calls = calls

    def _note(self, **changes: float | None) -> None:
        vars(self._times).update(changes)  # in place, since a background save does this too
        if self._is_main:
            self._figures.write(vars(self._times))
