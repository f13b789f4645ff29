"""The coordinator's states. These tests start no process."""

import asyncio
import re
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from gang.played import BAD_ROW, play, training

from metaflow_extensions.multinode.gang.control import coordinator, reporter
from metaflow_extensions.multinode.gang.control import messages as m
from metaflow_extensions.multinode.gang.control.gathers import Gathers
from metaflow_extensions.multinode.gang.failure import Failure, from_exception
from metaflow_extensions.multinode.gang.membership.seats import Seats
from metaflow_extensions.multinode.gang.spec import Tuning


def test_success_waits_until_the_other_nodes_have_stored():
    async def script(gang):
        await gang.check_in({}, {})
        start = await gang.start_round()
        assert (start.restart_count, start.main_port, start.node_ips[1]) == (0, 5, "10.0.0.1")
        await gang.finish_round()
        assert not gang.result.done()
        gang.nodes[1].send(m.Stored())
        assert (await gang.result, gang.recorded) == (None, [])

    play(script)


def test_node_that_never_checks_in_is_named():
    async def script(gang):
        return await gang.result

    assert re.match(r"nodes 0\D+1 did not check in", play(script, start_timeout=0.01).summary)


def test_nodes_that_differ_start_no_rank():
    async def script(gang):
        await gang.check_in({"torch version": "2.9"}, {"torch version": "2.6"})
        return await gang.failed()

    assert "differ in torch version" in play(script).summary


def test_failure_restarts_the_ranks_until_no_restart_is_left():
    async def script(gang):
        await gang.check_in({}, {})
        for restart_count in range(3):
            assert (await gang.start_round()).restart_count == restart_count
            await gang.fail_round(BAD_ROW)
        assert sum("Restarting all ranks" in text for text in gang.said) == 2
        return await gang.failed()

    assert play(script, max_restarts=2).summary == BAD_ROW.summary


def test_other_failures_are_awaited_only_while_a_rank_is_left(monkeypatch):
    monkeypatch.setattr(coordinator, "SETTLE_SECONDS", 3600)

    async def script(gang):
        await training(gang)
        for node in 1, 0:
            gang.nodes[node].send(m.Failed(replace(BAD_ROW, node=node, rank=node)))
            gang.nodes[node].send(m.Doings(have_exited=True))
        await gang.hear(m.Stop, m.Stopped([], []))
        return await gang.failed()

    assert play(script).aftermath == "Rank 1 failed in the same way."


def test_restarted_gang_can_succeed():
    async def script(gang):
        await gang.check_in({}, {})
        await gang.start_round()
        await gang.fail_round(BAD_ROW)
        await gang.start_round()
        await gang.finish_round()
        gang.nodes[1].send(m.Stored())
        return await gang.result

    assert play(script, max_restarts=1) is None


@pytest.mark.parametrize("kind", ["setup", "unstored", "stopped"])
def test_failure_that_would_only_repeat_uses_no_restart(kind):
    async def script(gang):
        await gang.check_in({}, {})
        await gang.start_round()
        await gang.fail_round(Failure(kind, "it cannot", node=1))
        return await gang.failed()

    assert play(script, max_restarts=3).kind == kind


def test_lost_node_ends_the_gang():
    async def script(gang):
        await gang.check_in({}, {})
        await gang.start_round()
        gang.nodes.pop().close()
        await gang.hear(m.Stop, m.Stopped([], []))
        return await gang.failed()

    failure = play(script, max_restarts=3)
    assert (failure.kind, failure.node, failure.host) == ("lost", 1, "host-1")


def test_timeout_takes_the_stacks_and_stops_the_gang():
    async def script(gang):
        await gang.check_in({}, {})
        await gang.hear(m.Prepare)
        await gang.hear(m.Survey, m.States([]))
        await gang.hear(m.Stop, m.Stopped([], []))
        return await gang.failed()

    assert play(script, timeout=0.01, max_restarts=3).kind == "timeout"


@pytest.mark.parametrize(
    ("leaves", "words"), [(True, "before its artifacts"), (False, "did not finish storing")]
)
def test_node_that_does_not_store_turns_success_into_failure(leaves, words):
    async def script(gang):
        await gang.check_in({}, {})
        await gang.start_round()
        await gang.finish_round()
        if leaves:
            gang.nodes.pop().close()
        assert [await gang.result] == gang.recorded
        return gang.recorded[0]

    failure = play(script, tuning=None if leaves else Tuning(exit_grace=0.01, store_timeout=0.01))
    assert failure.node == 1 and words in failure.summary


@pytest.fixture
def outages(monkeypatch):
    """Each entry moves the coordinator's clock on by two hours. Only its own probes reach the datastore."""
    outages = []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 7200 * len(outages))
    for module in (coordinator, reporter):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(reporter, "POLL_SECONDS", 0)
    monkeypatch.setattr(reporter.Reporter, "start", lambda self, *_: setattr(self, "_tasks", []))
    return outages


def test_no_node_is_late_while_the_datastore_is_away(outages):
    async def script(gang):
        await training(gang)
        await gang.finish_round()
        gang.board.put = lambda *_: outages.append("two hours")
        while len(outages) < 3 and not gang.result.done():
            await asyncio.sleep(0.01)
        gang.nodes[1].send(m.Stored())
        return await gang.result

    assert play(script) is None


def test_failure_of_any_size_arrives():
    huge = replace(BAD_ROW, details="x" * 20_000_000)

    async def script(gang):
        await training(gang)
        await gang.fail_round(huge)
        return await gang.failed()

    assert play(script) == huge
    assert len(from_exception(SystemExit(list(range(300_000)))).summary) < 300


def test_message_that_the_coordinator_cannot_handle_fails_the_gang():
    async def script(gang):
        await training(gang)
        gang.nodes[1].send(m.Progress([{"no rank": 1}], None, 0))
        await gang.hear(m.Stop, m.Stopped([], []))
        return await gang.failed()

    assert "KeyError" in play(script, max_restarts=1).summary


def test_late_reply_does_not_answer_the_next_rounds_request():
    async def script(gang):
        await gang.check_in({}, {})
        first = await gang.hear(m.Prepare)
        await gang.fail_round(BAD_ROW)
        second = await gang.hear(m.Prepare)
        for request, port in ((first, 5), (second, 6), (first, 7)):
            for node in gang.nodes:
                node.send(m.Ready(port, [], id=request.id))
        return await gang.hear(m.Start)

    assert play(script, max_restarts=1).main_port == 6


def test_gathers_of_different_calls_keep_apart():
    async def script(gang):
        await training(gang)
        for rank, call in ((1, "a"), (0, "b"), (1, "b")):
            gang.nodes[rank].send(m.Arrived(call, f"{call}{rank}", False, rank, 2))
        assert await gang.hear(m.Gathered) == m.Gathered("b", ["b0", "b1"])
        gang.nodes[0].send(m.Arrived("a", "a0", False, 0, 2))
        assert await gang.hear(m.Gathered) == m.Gathered("a", ["a0", "a1"])

    play(script)


@pytest.mark.parametrize(
    ("calls", "returned", "culprit", "words"),
    [
        ({0: "f()", 1: "f()"}, [], None, None),
        ({0: "f()", 1: "meet"}, [], None, None),
        ({0: "meet"}, [1], None, None),
        ({0: "f()", 1: "g()"}, [], None, "rank 0 called f(), while rank 1 called g()"),
        ({0: "f()", 2: "f()"}, [1], 1, "ranks 0, 2 called f(), while rank 1 returned"),
        ({1: "f()"}, [0, 2], 1, "rank 1 called f(), while ranks 0, 2 returned"),
    ],
)
def test_gather_that_can_never_be_complete(calls, returned, culprit, words):
    gathers = Gathers()
    for rank, call in calls.items():
        gathers.take(m.Arrived(call, None, call != "meet", rank, 3))
    failure = gathers.failure(returned)
    assert failure.rank == culprit and words in failure.summary if words else failure is None


def test_start_timeout_stands_still_in_an_outage(outages):
    async def script(gang):
        gang.board.put = lambda *_: outages.append("two hours")
        await gang.check_in({})
        while len(outages) < 2 and not gang.result.done():
            await asyncio.sleep(0.01)
        await gang.check_in({})
        await gang.start_round()

    play(script)


def test_main_node_rests_while_it_waits_for_another(monkeypatch):
    looks, fill = [], Seats.fill
    monkeypatch.setattr(Seats, "fill", lambda seats: looks.append(None) or fill(seats))

    async def script(gang):
        await gang.check_in({})
        for _ in range(1000):
            await asyncio.sleep(0)

    play(script)
    assert 0 < len(looks) < 20
