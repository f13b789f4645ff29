"""When a checkpoint is due: the interval that loses the least time, to saving and to failures together."""

import math
import time
from collections.abc import Callable, Collection, Sequence

from ...gang.topology import Topology
from .exchange import Exchange

# However often the gang fails, training gets this many times as long as a save.
LEAST_WORK_PER_SAVE = 10
# The ranks confer at least this often, in case their steps have become slower.
_LONGEST_SILENCE_S, _LONGEST_STRIDE = 30.0, 100
# Memory is of no use to @retry and `resume`, which lose no more than this on its account.
LONGEST_UNSTORED_S = 600.0


def interval(cost: float, age: float, restarts: int) -> float:
    """Young's rule. The next failure is taken to be as far off as the gang's rounds have been long."""
    return max(math.sqrt(2 * cost * age / (restarts + 1)), LEAST_WORK_PER_SAVE * cost)


class Pacing:
    """The ranks confer at only a few calls, and agree there on which call is the next such."""

    def __init__(self, topology: Topology, began: float, clock: Callable[[], float] = time.time) -> None:
        """`began` is when the gang's first round did."""
        self._restarts, self._began, self._clock = topology.restart_count, began, clock
        self._exchange = Exchange(topology)  # not the one that a background save is using
        self._cost, self._safe_at, self._has_saved = 0.0, clock(), False
        self._store_cost, self._stored_at, self._has_resumed = 0.0, -math.inf, False
        self._conferred_at, self._stride, self._calls_left = clock(), 1, 0
        self._is_due, self._names = False, set[str]()  # what it takes to continue training

    @property
    def has_prompted(self) -> bool:
        return self._is_due

    def is_time_to_store(self) -> bool:
        """The same rule, for all that storing takes, and for the failures that memory has not mended."""
        now, restarts = self._clock(), 0 if self._has_resumed else self._restarts
        wait = interval(self._store_cost, max(now - self._began, 0), restarts)
        return not 0 <= now - self._stored_at < min(wait, LONGEST_UNSTORED_S)

    def note_stored(self, began: float) -> None:
        self._store_cost, self._stored_at = self._clock() - began, began

    def export(self) -> Sequence[float]:
        """For the next round, or a gang that often restarts would never store."""
        return self._cost, self._store_cost, self._stored_at, self._clock()

    def resume(self, exported: Sequence[float], is_stored: bool) -> None:
        """`is_stored` is whether the save that came with it has reached the store."""
        self._cost, self._store_cost, stored_at, saved_at = exported
        self._stored_at, self._has_resumed = saved_at if is_stored else stored_at, True

    def note_save(self, began: float, names: Collection[str]) -> bool:
        """Whether it puts off the next one. A save of other things, such as the best model, does not."""
        if self._is_due:
            self._is_due, self._names = False, set(names)
        if counts := bool(self._names) and self._names.issubset(names):
            self._cost, self._safe_at, self._has_saved = self._clock() - began, self._clock(), True
        return counts

    def note_restore(self, began: float, names: Collection[str]) -> None:
        """Until there has been a save, this is the best guess at its cost and its names."""
        if not self._has_saved:
            self._names, self._safe_at = set(names), self._clock()
            self._cost = self._cost if self._has_resumed else self._clock() - began

    def is_due(self, is_saving: bool) -> bool:
        self._calls_left -= 1
        if self._calls_left > 0:
            return False
        self._is_due, self._stride = self._exchange.run(
            "checkpoint_due()", lambda: (self._cost, is_saving), self._decide, opens=True
        )
        self._calls_left = self._stride
        return self._is_due

    def _decide(self, reports: list[tuple[float, bool]]) -> tuple[bool, int]:
        now = self._clock()
        per_call, self._conferred_at = max(now - self._conferred_at, 1e-9) / self._stride, now
        # A rank that came early has also waited for the others, which it would have done anyway.
        cost = min(cost for cost, _ in reports)
        left = self._safe_at + interval(cost, max(now - self._began, 0), self._restarts) - now
        if left <= 0 and not any(is_saving for _, is_saving in reports):
            return True, 1
        # Half way, so that an estimate of the pace that is off by half is not yet too late.
        calls = int(min(abs(left) / 2, _LONGEST_SILENCE_S) / per_call)
        return False, max(1, min(calls, 4 * self._stride, _LONGEST_STRIDE))
