"""The collectives that each rank has called, and the first place where ranks called different ones."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..failure import name_all

Sides = dict[str, list[int]]  # a call, and the ranks that made it
MAX_SIDES = 4


@dataclass(frozen=True)
class Trail:
    """One rank's latest collectives in one group. The group's members number theirs alike."""

    group: str
    members: Sequence[int]  # empty for the whole gang
    first: int  # the number of calls[0]
    calls: Sequence[str]  # equal if they fit together; empty where unknown
    entered: int  # the number of the newest, which may lie beyond `calls`
    current: int | None = None  # in one of a rank's trails: the call that it is in, or made last
    is_pending: bool = False  # the current call has not ended

    @property
    def key(self) -> tuple[str, tuple[int, ...]]:
        return self.group, tuple(self.members)

    @property
    def place(self) -> str:
        return f" in the group of {name_all('rank', self.members)}" if self.members else ""

    def has_member(self, rank: int) -> bool:
        return not self.members or rank in self.members

    def has_passed(self, number: int) -> bool:
        return self.entered > number and self.current != number

    def call(self, number: int) -> str:
        return self.calls[number - self.first] if 0 <= number - self.first < len(self.calls) else ""


@dataclass(frozen=True)
class Mismatch:
    trails: Mapping[int, Trail]  # of the ranks that made the call
    number: int
    sides: Sides

    @property
    def group(self) -> Trail:
        return next(iter(self.trails.values()))


def find_mismatches(trails: Mapping[int, Sequence[Trail]]) -> Iterator[Mismatch]:
    """The first in each group. Later ones follow from it."""
    groups: dict[object, dict[int, Trail]] = defaultdict(dict)
    for rank in sorted(trails):
        for trail in trails[rank]:
            groups[trail.key][rank] = trail
    for members in groups.values():
        # In a large gang nearly all trails are equal.
        seen: dict[int, set[str]] = defaultdict(set)
        for first, calls in {(trail.first, tuple(trail.calls)) for trail in members.values()}:
            for number, call in enumerate(calls, first):
                seen[number].add(call)
        if differing := [number for number, calls in seen.items() if len(calls - {""}) > 1]:
            number = min(differing)
            callers = {rank: trail for rank, trail in members.items() if trail.call(number)}
            yield Mismatch(callers, number, sides_of({r: trail.call(number) for r, trail in callers.items()}))


def sides_of(calls: Mapping[int, str]) -> Sides:
    """The smallest side first."""
    sides: Sides = defaultdict(list)
    for rank in sorted(calls):
        sides[calls[rank]].append(rank)
    return dict(sorted(sides.items(), key=lambda side: len(side[1])))


def odd_ranks(sides: Sides) -> list[int]:
    """The ranks outside the largest side. None, if no side is the largest."""
    *smaller, largest = sides.values()
    if not smaller or len(smaller[-1]) == len(largest):
        return []
    return [rank for side in smaller for rank in side]


def describe(sides: Sides, verb: str) -> str:
    *others, last = [f"{name_all('rank', ranks)} {verb} {call}" for call, ranks in sides.items()]
    if len(others) >= MAX_SIDES:
        others[MAX_SIDES - 1 :] = ["others differed too"]
    return f"{', '.join(others)}, while {last}" if others else last
