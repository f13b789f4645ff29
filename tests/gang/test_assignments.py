"""Which machine the coordinator makes which node, in a gang with spares. These tests start no process."""

from dataclasses import replace

import pytest
from gang.played import BAD_ROW, play

from metaflow_extensions.multinode.gang.control import messages as m
from metaflow_extensions.multinode.gang.control.wire import ChannelClosed
from metaflow_extensions.multinode.gang.failure import Failure
from metaflow_extensions.multinode.gang.spec import Tuning

NO_GPU = Failure("setup", "7 of its 8 GPUs are there")
EVICTED = Failure("stopped", "the node was sent SIGTERM", node=1)
XID = Failure(
    "raised", "raised RuntimeError: CUDA error: uncorrectable ECC error encountered", node=1, rank=1
)


async def become_node(gang, machine, waiting):
    """Returns the assignment."""
    given = await waiting.receive()
    gang.nodes[given.node : given.node + 1] = [await gang.connect(machine, given.node)]
    return given


async def assemble(gang, nodes=2, spares=1):
    """Returns the spares' connections, once the ranks run."""
    await gang.check_in({})
    waiting = [await gang.connect(machine, None) for machine in range(1, nodes + spares)]
    for machine in range(1, nodes):
        assert (await become_node(gang, machine, waiting[machine - 1])).node == machine
    for machine in range(nodes, nodes + spares):
        await gang.says(f"A spare is ready: machine {machine}")
    await gang.start_round()
    return waiting[nodes - 1 :]


async def lose(gang, *nodes):
    for node in sorted(nodes, reverse=True):
        gang.nodes.pop(node).close()
    await gang.hear(m.Stop, m.Stopped([], []))


async def succeed(gang):
    await gang.finish_round()
    for channel in gang.nodes:
        channel.send(m.Stored())
    assert await gang.result is None


def with_spares(script, spare_nodes=1, max_restarts=5, **options):
    return play(script, spare_nodes=spare_nodes, max_restarts=max_restarts, **options)


def test_training_starts_without_the_spare_which_can_still_step_in_later():
    async def script(gang):
        await assemble(gang, spares=0)
        await lose(gang, 1)
        given = await become_node(gang, 2, await gang.connect(2, None))
        assert "Replaced node 1, which was host host-1, by a spare" in given.replacement
        assert gang.board.generation().machines == (0, 2)
        start = await gang.start_round()
        assert (start.restart_count, start.node_ips[1]) == (1, "10.0.0.2")
        await succeed(gang)

    with_spares(script)


def test_unused_spare_is_dismissed_and_a_lost_one_is_a_warning():
    async def script(gang):
        lost, unused = await assemble(gang, spares=2)
        lost.close()
        await gang.says("Warning: a spare (machine 2, host host-2) is gone")
        await succeed(gang)
        assert await unused.receive() == m.Dismissed()

    with_spares(script, spare_nodes=2)


def test_machine_that_fails_its_check_at_the_start_costs_no_restart():
    async def script(gang):
        await gang.check_in({})
        await gang.connect(1, None, trouble=NO_GPU)
        given = await become_node(gang, 2, await gang.connect(2, None))
        assert given.node == 1 and NO_GPU.summary in given.replacement
        assert (await gang.start_round()).restart_count == 0
        await succeed(gang)

    with_spares(script)


def test_check_that_every_machine_fails_is_the_root_cause():
    async def script(gang):
        await gang.check_in({})
        for machine in (1, 2):
            await gang.connect(machine, None, trouble=NO_GPU)
        return await gang.failed()

    failure = with_spares(script)
    assert (failure.node, failure.summary) == (1, NO_GPU.summary) and "No spare is left" in failure.details


@pytest.mark.slow
def test_spare_takes_the_node_of_a_machine_that_does_not_come():
    async def script(gang):
        await gang.check_in({})
        given = await become_node(gang, 2, await gang.connect(2, None))
        assert given.node == 1 and "has not checked in" in given.replacement
        await gang.connect(1, None)
        await gang.says("A spare is ready: machine 1")

    with_spares(script, tuning=Tuning(silence_limit=8))


def test_machine_that_was_given_up_cannot_join_again():
    async def script(gang):
        (spare,) = await assemble(gang)
        await lose(gang, 1)
        assert (await spare.receive()).node == 1
        with pytest.raises(ChannelClosed):
            await (await gang.connect(1, 1)).receive()
        assert (await (await gang.connect(1, None)).receive()) == m.GivenUp()
        gang.nodes.append(await gang.connect(2, 1))
        await gang.start_round()
        await succeed(gang)

    with_spares(script)


def test_two_nodes_that_are_lost_at_once_cost_one_restart():
    async def script(gang):
        spares = await assemble(gang, nodes=3, spares=2)
        await lose(gang, 1, 2)
        assert [(await become_node(gang, 3 + i, spare)).node for i, spare in enumerate(spares)] == [1, 2]
        assert (await gang.start_round()).restart_count == 1
        await succeed(gang)

    with_spares(script, spare_nodes=2, num_nodes=3)


def test_spare_that_is_lost_before_it_has_become_its_node_is_replaced_too():
    async def script(gang):
        first, second = await assemble(gang, spares=2)
        await lose(gang, 1)
        await first.receive()
        first.close()
        assert (await become_node(gang, 3, second)).node == 1
        assert gang.board.generation().machines == (0, 3)
        await gang.start_round()
        await succeed(gang)

    with_spares(script, spare_nodes=2)


@pytest.mark.parametrize(("spare_nodes", "max_restarts"), [(1, 5), (2, 1)])
def test_gang_ends_when_spares_or_restarts_have_run_out(spare_nodes, max_restarts):
    async def script(gang):
        spare, *_ = await assemble(gang, spares=spare_nodes)
        await lose(gang, 1)
        await become_node(gang, 2, spare)
        await gang.start_round()
        await lose(gang, 1)
        return await gang.failed()

    failure = with_spares(script, spare_nodes, max_restarts)
    assert (failure.kind, failure.node, failure.host) == ("lost", 1, "host-2")
    assert ("no spare is left" in failure.details) == (spare_nodes == 1)


def test_spare_stores_the_task_of_a_node_that_is_lost_after_the_verdict():
    async def script(gang):
        (spare,) = await assemble(gang)
        await gang.finish_round()
        gang.nodes.pop().close()
        await become_node(gang, 2, spare)
        verdict = await gang.nodes[1].receive()
        assert (verdict.failure, verdict.artifacts) == (None, [{"stored": "by the ranks"}])
        gang.nodes[1].send(m.Stored())
        assert await gang.result is None

    with_spares(script)


@pytest.mark.parametrize("calls_should_stop", [False, True])
def test_spare_follows_a_sigterm_whether_or_not_the_code_calls_should_stop(calls_should_stop):
    async def script(gang):
        (spare,) = await assemble(gang)
        if calls_should_stop:
            gang.nodes[1].send(m.Doings(heed_stop=True))
        gang.nodes[1].send(m.Signalled(EVICTED))
        await gang.hear(m.SignalHandlers, m.Saving([]))
        if calls_should_stop:
            await gang.hear(m.Hold, m.Finished([], True, []))
        await gang.hear(m.Stop, m.Stopped([], []))
        assert "SIGTERM" in (await become_node(gang, 2, spare)).replacement
        assert (await gang.start_round()).restart_count == gang.board.generation().restarts == 1
        await succeed(gang)

    with_spares(script)


def test_main_node_that_is_taken_away_hands_the_gang_over_and_gives_no_verdict():
    async def script(gang):
        (spare,) = await assemble(gang)
        gang.nodes[0].send(m.Signalled(replace(EVICTED, node=0)))
        await gang.hear(m.SignalHandlers, m.Saving([]))
        await gang.hear(m.Stop, m.Stopped([], []))
        assert (await gang.hear(m.Verdict, m.Stored())).regroups
        with pytest.raises(ChannelClosed):
            await spare.receive()
        latest = gang.board.generation()
        assert ([*latest.gone], latest.restarts, latest.is_over, gang.recorded) == ([0], 1, False, [])

    with_spares(script)


def test_main_node_that_was_given_up_lets_no_node_store_its_success():
    async def script(gang):
        await assemble(gang)
        latest = gang.board.generation()
        assert gang.board.propose(replace(latest, number=latest.number + 1, gone={0: EVICTED}))
        for channel in gang.nodes:
            channel.send(m.Finished([], False, []))
        verdict = await gang.hear(m.Verdict, m.Stored())
        assert verdict.regroups and verdict.failure and not gang.board.generation().is_over

    with_spares(script)


def test_machine_whose_hardware_fails_twice_is_swapped():
    async def script(gang):
        (spare,) = await assemble(gang)
        await gang.fail_round(XID)
        await gang.start_round()
        assert gang.board.generation().gone == {}
        await gang.fail_round(XID)
        assert "its hardware keeps failing" in (await become_node(gang, 2, spare)).replacement
        await gang.start_round()
        await succeed(gang)

    with_spares(script)


@pytest.mark.parametrize(
    "failures",
    [
        [BAD_ROW] * 3,
        [replace(BAD_ROW, details='  File "a.py", line 1\n    check("no ECC error", Xid=79)')] * 3,
        [replace(XID, node=0, rank=0), XID, XID],
    ],
    ids=["the user's exception", "words in its source", "on other machines too"],
)
def test_other_failures_use_up_no_spare(failures):
    async def script(gang):
        (spare,) = await assemble(gang)
        for failure in failures:
            await gang.fail_round(failure)
            await gang.start_round()
        await succeed(gang)
        assert await spare.receive() == m.Dismissed()

    with_spares(script)
