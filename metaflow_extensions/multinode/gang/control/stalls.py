"""Who waits for whom, from what each rank last reported."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..failure import Failure, Kind, name_all
from . import collectives
from .collectives import Trail

JOINING = "init_process_group"
# A rank reports twice a second, unless it is stopped or holds the GIL.
UNRESPONSIVE_AFTER = 3.0
# A collective that a returned rank did take part in ends long before this.
ABANDONED_AFTER = 3.0
MAX_STACK_GROUPS = 8
SAME_CALLS = "Every rank must call the same collectives, in the same order, on tensors of one size and type"


@dataclass(frozen=True)
class Activity:
    """What a rank's framework says of its communication."""

    waits_in: str | None = None  # the collective's name
    awaits_gang: bool = False  # it is forming a group that every rank must join
    progress: str = ""  # changes whenever any collective starts or ends
    has_joined: bool = False
    in_collective: bool = False  # at this instant, however briefly
    gang_calls: int = 0  # entered so far, of those that need every rank and are no collectives
    in_gang_call: bool = False  # it waits in the last of them


@dataclass(frozen=True)
class RankState:
    rank: int
    node: int
    host: str
    activity: Activity = field(default_factory=Activity)
    waited: float = 0.0
    silent_for: float = 0.0
    alive_ago: float | None = None  # seconds since it called gang.log, prepared data or came out of a wait
    returned: bool = False
    failed: bool = False
    stack: str = ""
    trails: Sequence[Trail] = ()
    unwinding: Failure | None = None  # an exception that it is handling, or was when it failed
    accuses: int | None = None  # the rank that its PeerError names

    @property
    def is_waiting(self) -> bool:
        is_there = not (self.returned or self.failed) and self.silent_for < UNRESPONSIVE_AFTER
        return bool(self.activity.waits_in) and is_there

    @property
    def quiet_for(self) -> float:
        return math.inf if self.alive_ago is None else self.alive_ago

    @property
    def current(self) -> Trail | None:
        """The trail of the call that it is in, or that its failure ended."""
        trail = next((trail for trail in self.trails if trail.current is not None), None)
        return trail if trail and (trail.is_pending or self.failed) else None

    def before_failure(self) -> "RankState":
        trails = [replace(trail, is_pending=True) for trail in self.trails]
        return replace(self, failed=False, silent_for=0.0, trails=trails)

    def blame(self, kind: Kind, summary: str, details: str) -> Failure:
        return Failure(kind, summary, details, self.node, self.rank, self.host)


def awaited(waiters: Sequence[RankState], states: Sequence[RankState]) -> list[RankState]:
    """The ranks that are known not to have entered a call that one of `waiters` is in."""
    furthest: dict[object, Trail] = {}
    for trail in filter(None, (waiter.current for waiter in waiters)):
        furthest[trail.key] = max(trail, furthest.get(trail.key, trail), key=lambda each: each.current or 0)
    is_forming = any(waiter.activity.awaits_gang for waiter in waiters)
    call = max((waiter.activity.gang_calls for waiter in waiters if waiter.activity.in_gang_call), default=0)

    def is_behind(state: RankState) -> bool:
        if state.activity.gang_calls < call:
            return True
        entered = {trail.key: trail.entered for trail in state.trails}
        return (is_forming and not state.activity.has_joined and not state.activity.awaits_gang) or any(
            trail.has_member(state.rank) and entered.get(trail.key, 0) < (trail.current or 0)
            for trail in furthest.values()
        )

    return list(filter(is_behind, states))


def explain_hang(states: Sequence[RankState], patience: float) -> Failure | None:
    """A wait that has lasted for `patience` seconds, with no sign of life from the rank that it needs."""
    waiting = [state for state in states if state.is_waiting]
    if not (overdue := [state for state in waiting if state.waited >= patience]):
        return None
    behind, elsewhere = _holding_up(overdue, states), [state for state in states if not state.is_waiting]
    needed = [state for state in behind if not state.is_waiting]
    # The rank that was needed may have just come: ranks leave a call, and answer, at different moments.
    if not needed and any(state.quiet_for < patience for state in states):
        return None
    absent = (
        needed
        or [state for state in elsewhere if not state.returned and not _await_each_other(waiting)]
        or [state for state in elsewhere if state.returned and not behind]
    )
    if not absent:
        # A rank that has only just arrived may be about to set the others free.
        return _explain_deadlock(waiting, states) if min(s.waited for s in waiting) >= patience else None
    if not (absent := [state for state in absent if state.quiet_for >= patience]):
        return None
    waits = collectives.sides_of({state.rank: state.activity.waits_in or "" for state in waiting})
    summary = (
        f"{_ranks(absent)} {'have' if len(absent) > 1 else 'has'} not arrived; "
        f"{collectives.describe(waits, 'waited in')} for {max(s.waited for s in overdue):.0f} s"
    )
    return absent[0].blame("hang", summary, group_stacks(states))


def _holding_up(waiters: Sequence[RankState], states: Sequence[RankState]) -> list[RankState]:
    """The ranks that `waiters` await, and those that these await in turn."""
    behind: list[RankState] = []
    while len(more := awaited([*waiters, *(s for s in behind if s.is_waiting)], states)) > len(behind):
        behind = more
    return behind


def _await_each_other(waiting: Sequence[RankState]) -> bool:
    """Whether every wait needs a rank that waits itself. Otherwise anyone may be the one that it needs."""
    waits = {(trail.key, trail.current) if (trail := s.current) else None: s for s in waiting}
    return all(awaited([waiter], waiting) for waiter in waits.values())


def _explain_deadlock(waiting: Sequence[RankState], states: Sequence[RankState]) -> Failure:
    sides = collectives.sides_of({state.rank: _wait_of(state) for state in waiting})
    waits = f"{collectives.describe(sides, 'waited in')} for {max(s.waited for s in waiting):.0f} s"
    if failing := unwinding_side(sides, states):
        return blame_unwinding(failing, waits, states)
    odd = set(collectives.odd_ranks(sides))
    most = [state for state in waiting if state.rank not in odd]
    suspects = [state for state in waiting if state.rank in odd]
    # Ranks of different groups also wait in different calls when only the network is at fault.
    if any(state.trails for state in waiting):
        suspects = awaited(most, suspects)
    if suspects:
        return suspects[0].blame("hang", f"{waits}. {SAME_CALLS}", group_stacks(states, last=odd))
    summary = f"{waits}. Every rank is waiting: they called different collectives, or the network is down"
    return Failure("hang", summary, group_stacks(states))


def _wait_of(state: RankState) -> str:
    trail = state.current
    return trail.call(trail.current or 0) + trail.place if trail else state.activity.waits_in or ""


def unwinding_side(sides: collectives.Sides, states: Sequence[RankState]) -> RankState | None:
    """A rank whose exception sets its side apart. Where all handle one, that is how the step works."""
    unwinding = {state.rank: state for state in states if state.unwinding}
    failing = [ranks for ranks in sides.values() if unwinding.keys() >= set(ranks)]
    return unwinding[failing[0][0]] if 0 < len(failing) < len(sides) else None


def blame_unwinding(state: RankState, calls: str, states: Sequence[RankState]) -> Failure:
    assert state.unwinding
    summary = f"{state.unwinding.summary}, and then entered a collective in `finally` or `except`; {calls}"
    return state.blame("hang", summary, f"{group_stacks(states)}\n{state.unwinding.details}")


def find_abandoned_wait(states: Sequence[RankState]) -> Failure | None:
    """A wait that can never end, because it needs a rank that has returned."""
    waiting = [s for s in states if s.is_waiting and (s.activity.awaits_gang or s.waited > ABANDONED_AFTER)]
    gone = awaited(waiting, [state for state in states if state.returned])
    return returned_early(gone, waiting, states) if gone else None


def returned_early(
    gone: Sequence[RankState], waiters: Sequence[RankState], states: Sequence[RankState]
) -> Failure:
    """Where most of a group have returned, the rank with one call more is the odd one out."""
    stranded = [waiter for waiter in waiters if awaited([waiter], gone[:1])] or waiters
    first, details = stranded[0], group_stacks(stranded)
    trail, call = first.current, _wait_of(first)
    members = [state for state in states if trail is None or trail.has_member(state.rank)]
    gone = [state for state in gone if trail is None or trail.has_member(state.rank)]
    if len(gone) > len(members) / 2:
        summary = f"{_ranks(stranded)} called {call or 'a collective'}, while {_ranks(gone)} returned"
        return first.blame("returned", f"{summary} from the step without it. {SAME_CALLS}", details)
    summary = f"returned from the step while {_ranks(stranded)} waited for it in a collective"
    return gone[0].blame("returned", f"{summary}{f', {call}' if call else ''}. {SAME_CALLS}", details)


def group_stacks(states: Sequence[RankState], last: Sequence[int] | set[int] = ()) -> str:
    """Each distinct stack once. The suspects come last, where the eye ends up, and are never left out."""
    groups: dict[str, list[RankState]] = {}
    for state in states:
        if state.returned:
            description = "returned."
        elif state.failed:
            description = f"failed at:\n{state.stack}"
        elif state.silent_for >= UNRESPONSIVE_AFTER:
            description = f"no answer (stopped, or holding the GIL), last seen at:\n{state.stack}"
        else:
            description = f"{'waiting' if state.is_waiting else 'running'} at:\n{state.stack}"
        groups.setdefault(description, []).append(state)

    def suspicion(members: list[RankState]) -> tuple[bool, bool, int]:
        return any(state.rank in last for state in members), not members[0].is_waiting, -len(members)

    ordered = sorted(groups.items(), key=lambda group: suspicion(group[1]))
    parts = [f"{_ranks(members).capitalize()}: {text.rstrip()}" for text, members in ordered]
    if len(parts) > MAX_STACK_GROUPS:
        parts = [f"({len(parts) - MAX_STACK_GROUPS} more stacks are left out.)", *parts[-MAX_STACK_GROUPS:]]
    return "\n".join(parts)


def _ranks(states: Sequence[RankState]) -> str:
    return name_all("rank", [state.rank for state in states])
