"""The coordinator's states. These tests start no process."""

import re

import pytest
from gang.played import BAD_ROW, play

from metaflow_extensions.multinode.gang.failure import Failure
from metaflow_extensions.multinode.gang.spec import Tuning


def test_success_waits_until_the_other_nodes_have_stored():
    async def script(gang):
        await gang.check_in({}, {})
        start = await gang.start_round()
        assert (start["restart_count"], start["main_port"], start["node_ips"][1]) == (0, 5, "10.0.0.1")
        await gang.finish_round()
        assert not gang.result.done()
        gang.nodes[1].send("stored")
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
            assert (await gang.start_round())["restart_count"] == restart_count
            await gang.fail_round(BAD_ROW)
        assert sum("Restarting all ranks" in text for text in gang.said) == 2
        return await gang.failed()

    assert play(script, max_restarts=2).summary == BAD_ROW.summary


def test_restarted_gang_can_succeed():
    async def script(gang):
        await gang.check_in({}, {})
        await gang.start_round()
        await gang.fail_round(BAD_ROW)
        await gang.start_round()
        await gang.finish_round()
        gang.nodes[1].send("stored")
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
        await gang.hear("stop", "stopped", failures=[], states=[])
        return await gang.failed()

    failure = play(script, max_restarts=3)
    assert (failure.kind, failure.node, failure.host) == ("lost", 1, "host-1")


def test_timeout_takes_the_stacks_and_stops_the_gang():
    async def script(gang):
        await gang.check_in({}, {})
        await gang.hear("prepare")
        await gang.hear("survey", "states", states=[])
        await gang.hear("stop", "stopped", failures=[], states=[])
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
