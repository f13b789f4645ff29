"""Decides the root cause. Everything else only gathers evidence.

It goes by what happened and where, never by when: clocks and the order of reports decide nothing.
"""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..failure import OUTAGE_EXCEPTION, OUTAGE_STATUS, Failure, name_all, outage
from . import collectives, stalls
from .collectives import Mismatch
from .stalls import RankState

# How gloo, NCCL, torch's store, gRPC, JAX and our shared calls say that a peer has gone, is late or failed.
PEER_TROUBLE = re.compile(
    r"gloo/transport|connectFullMesh|Dist(Network|Store)Error|ncclRemoteError|NCCL communicator was aborted"
    r"|Watchdog caught collective operation timeout|remote process exited|errors_impl\.UnavailableError"
    r"|JAX distributed service detected fatal errors|\.gang\.errors\.PeerError\b"
)
TIMED_OUT = re.compile(r"[Tt]imed out|(operation|wait) timeout")
TOO_LARGE = "op.preamble.length <= op.nbytes"  # gloo's check of a message against its tensor
FRAME = re.compile(r'^ *File ".*\n(?: {4}.*\n)*', re.MULTILINE)
# What cannot be restarted comes first, so that it never hides behind what can.
PRECEDENCE = {"timeout": 0, "setup": 1, "lost": 2, "stopped": 3, "garbled": 4, "unstored": 5}
MAX_FATES = 5


@dataclass(frozen=True)
class Evidence:
    # What the coordinator knows.
    failures: Sequence[Failure] = ()
    states: Sequence[RankState] = ()
    hang_timeout: float | None = None
    # What a launcher knows.
    records: Mapping[int, Failure] = field(default_factory=dict)  # by node; node 0's is the verdict
    ends: Mapping[int, Failure] = field(default_factory=dict)  # how nodes ended, as seen from outside
    first_end: int | None = None  # a node that ended when there was no verdict yet
    interruption: Failure | None = None  # a person, a signal or the scheduler ended the whole gang


def root_cause(evidence: Evidence) -> Failure | None:
    """None if the evidence shows nothing wrong."""
    verdict = evidence.records.get(0) or _from_inside(evidence)
    if verdict and verdict.kind not in ("lost", "stopped") and not is_consequence(verdict):
        return verdict
    for end in evidence.ends.values():
        if end.kind == "outage" or end.status == OUTAGE_STATUS:
            return end if end.kind == "outage" else replace(outage(), details=end.details)
    # Whatever ends a job also signals its nodes and drops their connections.
    timeouts = (end for end in evidence.ends.values() if end.kind == "timeout")
    if interruption := evidence.interruption or next(timeouts, None):
        return interruption
    if evidence.first_end is not None and not (verdict and verdict.kind == "lost"):
        own = evidence.records.get(evidence.first_end)
        verdict = own if own and own.kind != "stopped" else evidence.ends.get(evidence.first_end, verdict)
    if verdict and verdict.kind in ("lost", "stopped") and verdict.node is not None:
        return _closest_account(verdict, verdict.node, evidence)
    return verdict or evidence.ends.get(0)


def is_consequence(failure: Failure) -> bool:
    """Whether it says only that a peer has gone. A script or a C++ library says that on stderr."""
    if failure.kind not in ("raised", "ended", "unstored"):
        return False
    # Nothing answers a lost peer with SIGKILL.
    was_killed = failure.status == -signal.SIGKILL or "Signals.SIGKILL" in (failure.exception_text or "")
    return not was_killed and bool(PEER_TROUBLE.search(_messages(failure)))


def _messages(failure: Failure) -> str:
    return f"{failure.exception_type}\n{failure.exception_text or ''}\n{FRAME.sub('', failure.details)}"


def _closest_account(seen: Failure, node: int, evidence: Evidence) -> Failure:
    """Other nodes saw only a connection end. The node itself, or its machine, may know why."""
    own, end = evidence.records.get(node), evidence.ends.get(node)
    if own and own.node == node and own.kind not in ("lost", "stopped"):
        return replace(own, aftermath=seen.aftermath)
    if end is None or end == seen:
        return seen
    summary = f"{seen.summary}; {end.summary}" if end.kind == "lost" else end.summary
    return replace(end, summary=summary, host=seen.host or end.host, aftermath=seen.aftermath)


def find_outage(failures: Sequence[Failure]) -> Failure | None:
    """Whoever met it first is not to blame."""
    return next((outage(each.text) for each in failures if each.exception_type == OUTAGE_EXCEPTION), None)


def _from_inside(evidence: Evidence) -> Failure | None:
    if cause := find_outage(evidence.failures):
        return cause
    failures = sorted(evidence.failures, key=lambda f: (PRECEDENCE.get(f.kind, 9), f.node or 0, f.rank or 0))
    states = [
        replace(state, unwinding=None) if state.unwinding and is_consequence(state.unwinding) else state
        for state in sorted(evidence.states, key=lambda state: state.rank)
    ]
    own = [failure for failure in failures if not is_consequence(failure)]
    cause = _from_mismatch(own, states) or next(iter(own), None)
    if not failures:
        return cause or stalls.find_abandoned_wait(states) or _from_hang(states, evidence.hang_timeout)
    cause = cause or _behind_consequences(failures, states) or failures[0]
    return replace(cause, aftermath=_aftermath(cause, failures))


def _from_hang(states: Sequence[RankState], limit: float | None) -> Failure | None:
    hang = stalls.explain_hang(states, limit) if limit is not None else None
    return hang and replace(hang, summary=f"{hang.summary} (hang_timeout is {limit:g} s)")


def _from_mismatch(own: Sequence[Failure], states: Sequence[RankState]) -> Failure | None:
    """Calls that do not fit can make any of their ranks fail, in any way."""
    if any(failure.kind not in ("raised", "ended") for failure in own):
        return None

    def came_first(mismatch: Mismatch) -> bool:
        # Once a rank has left, the others fall out of step as they clean up.
        returned = (
            state.rank for state in states if state.returned and mismatch.group.has_member(state.rank)
        )
        return all(rank in mismatch.trails for rank in (*returned, *(failure.rank for failure in own)))

    found = filter(came_first, collectives.find_mismatches({state.rank: state.trails for state in states}))
    mismatch = min(found, key=lambda each: not collectives.odd_ranks(each.sides), default=None)
    if mismatch is None:
        return None
    calls = collectives.describe(mismatch.sides, "called")
    calls += f", as collective {mismatch.number}{mismatch.group.place}"
    if failing := stalls.unwinding_side(mismatch.sides, states):
        return stalls.blame_unwinding(failing, calls, states)
    odd = collectives.odd_ranks(mismatch.sides)
    # An exception may have come before the call, which was then made in `finally`.
    if suspect := next((failure for failure in own if not odd or failure.rank in odd), None):
        return replace(suspect, details=f"{suspect.details.rstrip()}\nBefore that, {calls}.")
    callers = {state.rank: state for state in states if state.rank in mismatch.trails}
    details = stalls.group_stacks(list(callers.values()), last=odd)
    if all(
        callers[rank].returned or trail.has_passed(mismatch.number) for rank, trail in mismatch.trails.items()
    ):
        cause = Failure("garbled", f"{calls}, and went on with a wrong result. {stalls.SAME_CALLS}", details)
    else:
        cause = Failure("hang", f"{calls}. {stalls.SAME_CALLS}", details)
    if not odd:
        return replace(cause, summary=f"no side has a majority: {cause.summary}")
    return callers[odd[0]].blame(cause.kind, cause.summary, cause.details)


def _behind_consequences(failures: Sequence[Failure], states: Sequence[RankState]) -> Failure | None:
    """No rank failed on its own account. So one is still failing, has returned, or never came."""
    by_rank, first = {state.rank: state for state in states}, failures[0]
    for failure in failures:
        accuser = by_rank.get(failure.rank) if failure.rank is not None else None
        if accuser and accuser.accuses is not None and (accused := by_rank.get(accuser.accuses)):
            shown = accused.unwinding or failure
            return replace(shown, node=accused.node, rank=accused.rank, host=accused.host)
    if any(TOO_LARGE in _messages(failure) for failure in failures):
        summary = (
            "ranks met with tensors of different sizes, and torch kept no record of whose was the odd one. "
            f"Compare the stacks, or use torch 2.8 or newer. {stalls.SAME_CALLS}"
        )
        return Failure("hang", summary, stalls.group_stacks(states))
    failed = {failure.rank for failure in failures}
    stranded = [state for state in states if state.rank in failed]
    others = [state for state in states if state.rank not in failed]
    suspects = stalls.awaited(stranded, others) or others
    for state in suspects:
        if state.unwinding:
            return replace(state.unwinding, node=state.node, rank=state.rank, host=state.host)
    symptom = f"Rank {first.rank} {first.summary}"
    if stranded and (gone := [state for state in suspects if state.returned]):
        waiters = [state for state in states if state.rank in failed or state.is_waiting]
        cause = stalls.returned_early(gone, waiters, states)
        return replace(cause, details=f"{cause.details}\n{symptom}")
    if late := next((failure for failure in failures if TIMED_OUT.search(_messages(failure))), None):
        # torch's own timeout fails the ranks that waited, and not the one that they waited for.
        waiting = [state.before_failure() if state.rank in failed else state for state in states]
        if (hang := stalls.explain_hang(waiting, 0.0)) and hang.rank is not None:
            details = f"{hang.details}\nRank {late.rank} {late.summary}"
            return replace(hang, summary=f"{hang.summary}, until torch's timeout", details=details)
    return None


def _aftermath(cause: Failure, failures: Sequence[Failure]) -> str:
    groups: dict[str, set[int]] = {}
    for other in failures:
        if other.rank is None or other.rank == cause.rank:
            continue
        if other.summary == cause.summary:
            fate = "failed in the same way"
        else:
            fate = "then lost contact with the gang" if is_consequence(other) else f"also {other.summary}"
        groups.setdefault(fate, set()).add(other.rank)
    fates = [f"{name_all('rank', ranks).capitalize()} {fate}." for fate, ranks in groups.items()]
    return "\n".join(fates[:MAX_FATES])
