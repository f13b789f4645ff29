"""Calls in which every rank gives a small value and gets those of all. They need no framework."""

from collections import defaultdict
from collections.abc import Collection

from ..failure import Failure, name_all
from . import collectives
from .messages import Arrived, Gathered


class Gathers:
    def __init__(self) -> None:
        self._calls: dict[str, dict[int, Arrived]] = defaultdict(dict)

    def take(self, arrived: Arrived) -> Gathered | None:
        """The result, once all ranks have made the call."""
        ranks = self._calls[arrived.call]
        ranks[arrived.rank] = arrived
        if len(ranks) < arrived.world_size:
            return None
        del self._calls[arrived.call]
        return Gathered(arrived.call, [ranks[rank].value for rank in sorted(ranks)])

    def failure(self, returned: Collection[int]) -> Failure | None:
        """A watched call that can never be complete."""
        watched = (each for each in self._calls.items() if next(iter(each[1].values())).is_watched)
        if not (sides := {call: sorted(ranks) for call, ranks in watched}):
            return None
        calls, cure = collectives.describe(sides, "called"), "Every rank must make the same call there"
        if gone := sorted(set(returned).difference(*sides.values())):
            summary = f"{calls}, while {name_all('rank', gone)} returned from the step without it. {cure}"
            fewest: list[int] = min([gone, *sides.values()], key=len)
            return Failure("returned", summary, rank=fewest[0])
        return Failure("hang", f"{calls}. {cure}") if len(sides) > 1 else None
