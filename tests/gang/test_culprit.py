"""The root cause for each kind of evidence. No process is started."""

import itertools
from dataclasses import replace
from signal import Signals

import pytest

from metaflow_extensions.multinode.gang.control.collectives import Trail
from metaflow_extensions.multinode.gang.control.culprit import Evidence, root_cause
from metaflow_extensions.multinode.gang.control.stalls import JOINING, Activity, RankState
from metaflow_extensions.multinode.gang.errors import OutageError, PeerError
from metaflow_extensions.multinode.gang.failure import OUTAGE_STATUS, Failure, from_exception

OWN = ValueError("bad row")
CLOSED = RuntimeError("[gloo/transport/tcp/pair.cc:553] Connection closed by peer")
LATE = RuntimeError("[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 5000ms")
PEER = PeerError("the save failed on rank 1")
HANDLING = from_exception(OWN)
TIMEOUT = Failure("timeout", "timed out")
PERSON = Failure("stopped", "terminated from outside")
UNPLACED = Failure("setup", "too few GPUs", node=1)


def raised(rank, error=OWN):
    return replace(from_exception(error), node=rank, rank=rank)


def killed(rank, signal, stderr=""):
    summary = f"was killed by {signal} before the step returned"
    return Failure("ended", summary, stderr, rank, rank, status=-Signals[signal])


def lost(node, summary="its connection dropped"):
    return Failure("lost", summary, node=node)


def stopped(node):
    return Failure("stopped", "was sent SIGTERM", node=node)


def trail(calls, members=(), **fields):
    return Trail(f"gloo {members}", members, 1, calls.split(), len(calls.split()), **fields)


def running(rank, calls="", members=(), before=(), is_pending=False, **fields):
    """A rank, on the node of its number, that has made `calls` in one group and has trails `before`."""
    last = [trail(calls, members, current=len(calls.split()), is_pending=is_pending)] if calls else []
    fields.setdefault("activity", Activity(has_joined=bool(calls)))
    return RankState(rank, rank, f"host{rank}", trails=[*before, *last], **fields)


def waiting(rank, calls, waited=100, **fields):
    activity = Activity(calls.split()[-1], has_joined=True)
    return running(rank, calls, is_pending=True, activity=activity, waited=waited, **fields)


def unrecorded(rank, call):
    return running(rank, activity=Activity(call, has_joined=True), waited=100)


def joining(rank, awaits_gang=True):
    return running(rank, activity=Activity(JOINING, awaits_gang), waited=0)


def failed(rank, calls="", **fields):
    return running(rank, calls, failed=True, activity=Activity("barrier"), **fields)


def returned(rank, calls="", **fields):
    return running(rank, calls, returned=True, **fields)


# The failures and states that the coordinator has; then the kind, the node and a part of the report.
INSIDE = {
    "an outage, whoever met it": (
        [raised(0, CLOSED), raised(1, OutageError("no answer")), lost(2)],
        [],
        ("outage", None, "Root cause: no answer"),
    ),
    "the lowest of those that fail alike": (
        [raised(0, CLOSED), killed(1, "SIGABRT", "  what(): gloo/transport"), raised(2), raised(3)],
        [],
        ("raised", 2, "Ranks 0-1 then lost contact with the gang.\nRank 3 failed in the same way."),
    ),
    "SIGKILL, whatever was on stderr": (
        [raised(0, CLOSED), killed(1, "SIGKILL", "gloo/transport")],
        [],
        ("ended", 1, "SIGKILL"),
    ),
    "a word in a line of source": (
        [
            raised(0, CLOSED),
            replace(raised(1), details='  File "f", line 1\n    f(DistStoreError)\nValueError'),
        ],
        [],
        ("raised", 1, "bad row"),
    ),
    "a lost node, which cannot be restarted": ([raised(0), lost(1)], [], ("lost", 1, "Rank 0 also raised")),
    "a timeout and a lost node": ([lost(0), TIMEOUT], [], ("timeout", None, "timed out")),
    "a failed save": ([raised(0, PEER), raised(1), raised(2, PEER)], [], ("raised", 1, "bad row")),
    "a failed save whose rank is still cleaning up": (
        [raised(0, PEER)],
        [failed(0), running(1, unwinding=HANDLING)],
        ("raised", 1, "bad row"),
    ),
    "a failed save whose rank has yet to learn of it": (
        [raised(0, PEER)],
        [failed(0, accuses=1), running(1), returned(2)],
        ("raised", 1, "failed on rank 1"),
    ),
    "nothing but consequences": ([raised(1, CLOSED), raised(0, CLOSED)], [], ("raised", 0, "closed")),
    "torch's timeout": (
        [raised(0, LATE)],
        [failed(0, "a b"), running(1, "a b"), running(2, "a", alive_ago=1)],
        ("hang", 2, "until torch's timeout"),
    ),
    "an early return": (
        [raised(0, CLOSED)],
        [failed(0, "a b"), returned(1, "a"), waiting(2, "a b")],
        ("returned", 1, "while ranks 0, 2 waited for it in a collective, b"),
    ),
    "an early return, and not a timely one": (
        [raised(2, CLOSED)],
        [returned(0), returned(1, "a", members=[1, 2]), failed(2, "a b", members=[1, 2])],
        ("returned", 1, "b in the group of ranks 1-2"),
    ),
    "an early return, after which the others fall out of step": (
        [raised(0, CLOSED), raised(2, CLOSED)],
        [failed(0, "a b barrier"), returned(1, "a"), failed(2, "a b c")],
        ("returned", 1, "returned from the step"),
    ),
    "a death, after which the others fall out of step": (
        [raised(0, CLOSED), killed(1, "SIGKILL")],
        [failed(0, "a b barrier"), failed(1), waiting(2, "a b c"), waiting(3, "a b c")],
        ("ended", 1, "SIGKILL"),
    ),
    "one call more than those that returned": (
        [],
        [waiting(0, "a b"), returned(1, "a"), returned(2, "a")],
        ("returned", 0, "rank 0 called b, while ranks 1-2 returned"),
    ),
    "a return before any group, with no wait": ([], [joining(0), returned(1)], ("returned", 1, JOINING)),
    "a world that does not need the returned rank": ([], [joining(0, False), returned(1)], None),
    "a slow collective that the returned rank was in": ([], [waiting(0, "a", 10), returned(1, "a")], None),
    "another call": (
        [],
        [waiting(0, "a b", 1), waiting(1, "a x", 1), waiting(2, "a b", 1)],
        ("hang", 1, "rank 1 called x, while ranks 0, 2 called b, as collective 2"),
    ),
    "the first difference, and not those that follow": (
        [],
        [waiting(0, "a b c"), waiting(1, "x a b"), waiting(2, "a b d")],
        ("garbled", 1, "rank 1 called x"),
    ),
    "another call, that makes an innocent rank raise": (
        [raised(0)],
        [failed(0, "b"), waiting(1, "b"), waiting(2, "x")],
        ("hang", 2, "Rank 0 also raised"),
    ),
    "another call, after which its rank raised": (
        [raised(2)],
        [waiting(0, "b"), waiting(1, "b"), failed(2, "x")],
        ("raised", 2, "rank 2 called x, while ranks 0-1 called b"),
    ),
    "another call, that nobody noticed": (
        [],
        [returned(0, "x b"), returned(1, "a b"), returned(2, "a b")],
        ("garbled", 0, "wrong result"),
    ),
    "two calls and no majority": (
        [],
        [waiting(0, "a"), waiting(1, "b")],
        ("hang", None, "no side has a majority: rank 0 called a, while rank 1 called b"),
    ),
    "a majority in `finally`": (
        [],
        [waiting(0, "a"), waiting(1, "b", unwinding=HANDLING), waiting(2, "b", unwinding=HANDLING)],
        ("hang", 1, "bad row, and then entered a collective"),
    ),
    "another call, where all train inside `except`": (
        [],
        [waiting(rank, call, unwinding=HANDLING) for rank, call in enumerate("aab")],
        ("hang", 2, "rank 2 called b"),
    ),
    "another call in a subgroup": (
        [],
        [returned(0), *(waiting(rank, call, members=[1, 2, 3]) for rank, call in enumerate("aab", 1))],
        ("hang", 3, "in the group of ranks 1-3"),
    ),
    "a call in another group": (
        [],
        [waiting(0, "a"), waiting(1, "a"), waiting(2, "x", members=[1, 2])],
        ("hang", 2, "rank 2 waited in x in the group of ranks 1-2, while ranks 0-1 waited in a"),
    ),
    "another call, with no recorder": (
        [],
        [unrecorded(0, "barrier"), unrecorded(1, "broadcast"), unrecorded(2, "barrier")],
        ("hang", 1, "rank 1 waited in broadcast, while ranks 0, 2 waited in barrier"),
    ),
    "other sizes, with no recorder": (
        [
            raised(0, CLOSED),
            killed(1, "SIGABRT", "gloo/transport/tcp/pair.cc] op.preamble.length <= op.nbytes"),
        ],
        [failed(0), failed(1)],
        ("hang", None, "tensors of different sizes"),
    ),
    "a dead network under groups of two sizes": (
        [],
        [waiting(0, "a", members=[0, 1]), waiting(1, "a", members=[0, 1])]
        + [waiting(rank, "b", members=[2, 3, 4]) for rank in (2, 3, 4)],
        ("hang", None, "network is down"),
    ),
    "an absent member, and not a busy outsider": (
        [],
        [running(0), waiting(1, "a", members=[1, 2]), running(2)],
        ("hang", 2, "rank 2 has not arrived"),
    ),
    "the end of a chain of waits": (
        [],
        [waiting(0, "a", members=[0, 1]), waiting(1, "b", members=[1, 2]), running(2)],
        ("hang", 2, "rank 0 waited in a, while rank 1 waited in b"),
    ),
    "a wait within the limit": ([], [waiting(0, "a", 59), running(1)], None),
    "an absent rank that logs": ([], [waiting(0, "a"), running(1, alive_ago=1)], None),
    "one that logs, beside a quiet outsider": (
        [],
        [running(0), waiting(1, "a", members=[1, 2]), running(2, alive_ago=1)],
        None,
    ),
    "one that has logged and just arrived": ([], [waiting(0, "a"), waiting(1, "a", 1, alive_ago=2)], None),
    "one that has stopped logging": (
        [],
        [waiting(0, "a"), running(1, alive_ago=61)],
        ("hang", 1, "is 60 s"),
    ),
    "one that logs and one that does not": (
        [],
        [waiting(0, "a"), running(1, alive_ago=1), running(2)],
        ("hang", 2, "rank 2 has not arrived"),
    ),
    "a wait that ended between the ranks' answers": (
        [],
        [running(0, "a", alive_ago=1), running(1, "a"), waiting(2, "a")],
        None,
    ),
    "one that has logged, arrived and returned": (
        [],
        [returned(0, "a", alive_ago=1), running(1, "a"), waiting(2, "a")],
        None,
    ),
    "one that has logged and just arrived, beside a quiet outsider": (
        [],
        [waiting(0, "a", 1, members=[0, 2], alive_ago=2), running(1), waiting(2, "a", members=[0, 2])],
        None,
    ),
    "one that logs, beside a short wait in another group": (
        [],
        [
            running(0, alive_ago=1),
            waiting(1, "a", members=[0, 1]),
            waiting(2, "b", 1, members=[2, 3]),
            running(3),
        ],
        None,
    ),
    "a chain of waits whose last is short, beside a quiet outsider": (
        [],
        [running(0), waiting(1, "a", members=[1, 2]), waiting(2, "b", 1, members=[2, 3]), running(3)],
        ("hang", 3, "rank 3 has not arrived"),
    ),
    "one that froze in the call, where all have stopped logging": (
        [],
        [waiting(0, "a", alive_ago=100), waiting(1, "a", alive_ago=100, silent_for=99)],
        ("hang", 1, "no answer"),
    ),
}
HOST_GONE, EXITED = "Host EC2 terminated", "exit code 1"
# What a launcher has.
OUTSIDE = {
    "a verdict, after which all nodes exit": (
        Evidence(records={0: raised(1)}, ends={0: lost(0, EXITED), 1: lost(1, EXITED)}),
        ("raised", 1, "bad row"),
    ),
    "a verdict before the timeout": (
        Evidence(records={0: raised(1)}, interruption=TIMEOUT),
        ("raised", 1, ""),
    ),
    "a node lost to the timeout": (
        Evidence(records={0: lost(1)}, interruption=TIMEOUT),
        ("timeout", None, ""),
    ),
    "a node that alone shows the timeout": (
        Evidence(records={0: lost(1)}, ends={1: TIMEOUT}),
        ("timeout", None, ""),
    ),
    "a peer lost to the timeout": (
        Evidence(records={0: raised(0, CLOSED)}, interruption=TIMEOUT),
        ("timeout", None, ""),
    ),
    "a node lost to a person": (
        Evidence(records={0: lost(1)}, first_end=1, interruption=PERSON),
        ("stopped", None, "from outside"),
    ),
    "a lost host": (
        Evidence(records={0: lost(2)}, ends={0: lost(0, EXITED), 2: lost(2, HOST_GONE)}),
        ("lost", 2, f"its connection dropped; {HOST_GONE}"),
    ),
    "a host that sent SIGTERM as it went": (
        Evidence(records={0: stopped(2)}, ends={0: lost(0, EXITED), 2: lost(2, HOST_GONE)}),
        ("lost", 2, HOST_GONE),
    ),
    "a node that never checked in, for which we ended the job": (
        Evidence(records={0: stopped(0)}, ends={0: lost(0, EXITED), 1: lost(1, "no image")}, first_end=1),
        ("lost", 1, "no image"),
    ),
    "a node that could not place its ranks": (
        Evidence(records={0: stopped(0)}, ends={1: UNPLACED}, first_end=1),
        ("setup", 1, "too few GPUs"),
    ),
    "a main node that a child outlived": (
        Evidence(records={1: lost(0)}, ends={0: lost(0, HOST_GONE), 1: lost(1, EXITED)}, first_end=1),
        ("lost", 0, HOST_GONE),
    ),
    "a child that was cut off, and blames the main node": (
        Evidence(records={0: lost(1, "silent"), 1: lost(0)}, ends={1: lost(1, EXITED)}, first_end=1),
        ("lost", 1, "silent"),
    ),
    "a main node that left no record": (Evidence(ends={0: lost(0, HOST_GONE)}), ("lost", 0, HOST_GONE)),
    "an outage that could leave no record": (
        Evidence(ends={0: lost(0), 1: replace(lost(1), status=OUTAGE_STATUS)}, first_end=0),
        ("outage", None, "the datastore did not answer"),
    ),
    "nothing": (Evidence(), None),
}


def check(cause, expected):
    if expected is None:
        assert cause is None
    else:
        kind, node, words = expected
        assert (cause.kind, cause.node) == (kind, node) and words in cause.report(), cause.report()


@pytest.mark.parametrize("name", INSIDE)
def test_what_the_nodes_report_in_any_order(name):
    failures, states, expected = INSIDE[name]
    orders = itertools.product(itertools.permutations(failures), (states, states[::-1]))
    (cause,) = {root_cause(Evidence(*order, hang_timeout=60)) for order in orders}
    check(cause, expected)


@pytest.mark.parametrize("name", OUTSIDE)
def test_what_a_launcher_finds(name):
    evidence, expected = OUTSIDE[name]
    check(root_cause(evidence), expected)


@pytest.mark.parametrize("depth", [*range(8), 30])
def test_what_a_rank_does_stays_below_the_root_cause_however_deep_its_stack(depth):
    stack = '  File "train.py", line 1, in train\n    step()\n' * depth
    states = [replace(waiting(0, "a"), stack=stack), running(1, silent_for=61, stack=stack)]
    screen = root_cause(Evidence([], states, hang_timeout=60)).report().partition("Root cause:")[2]
    assert "Rank 1: no answer" in screen and len(screen.splitlines()) < 20
