"""Which size a gang with min_nodes takes. These tests start no process."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest
from gang.played import BAD_ROW, gang_spec, play
from gang.test_assignments import EVICTED, assemble, become_node, lose, succeed

from metaflow_extensions.multinode.gang.control import messages as m
from metaflow_extensions.multinode.gang.control.wire import ChannelClosed
from metaflow_extensions.multinode.gang.errors import SizeError
from metaflow_extensions.multinode.gang.failure import Failure, from_exception
from metaflow_extensions.multinode.gang.membership.generation import Generation
from metaflow_extensions.multinode.gang.membership.rules import best_size, stranded_node, what_next
from metaflow_extensions.multinode.gang.spec import Supply, Tuning

FOUR, THREE = Generation.first(4), Generation(1, (0, 3, 2), {1: Failure("lost", "gone", node=1)})
EVEN = Failure("resize", "mesh(dp=-1, pp=2) does not fit", node=0, rank=0, sizes=(2, 4))


def lost(node):
    return Failure("lost", "it is gone", node=node)


# The failures, the generation, the supply, and the restarts used or words of why the gang ends.
CASES = {
    "a lost node": ([lost(1)], FOUR, Supply(), 1),
    "down to min_nodes": ([lost(1), lost(0)], FOUR, Supply(), 1),
    "below min_nodes": ([lost(1), lost(2)], THREE, Supply(), "too few machines"),
    "below min_nodes, and more can come": ([lost(1), lost(2)], THREE, Supply(brings_new=True), 1),
    "the main node on Batch": ([lost(0)], FOUR, Supply(outlives_main=False), "main node"),
    "after the verdict": ([lost(1)], replace(FOUR, is_over=True), Supply(), "no spare"),
    "another size, with no restart left": ([EVEN], replace(THREE, restarts=2), Supply(), 2),
    "another size and an exception": ([EVEN, BAD_ROW], THREE, Supply(), 1),
    "no size at all": ([from_exception(SizeError("none fits"))], replace(THREE, restarts=1), Supply(), 2),
    "only a size that cannot come": ([replace(EVEN, sizes=(4,))], THREE, Supply(), "no size that fits"),
}


@pytest.mark.parametrize("name", CASES)
def test_what_follows(name):
    failures, generation, supply, expected = CASES[name]
    spec = gang_spec(4, max_restarts=2, min_nodes=2, supply=supply)
    found = what_next(spec, generation, failures, uses_restart=True)
    assert found.restarts == expected if isinstance(expected, int) else expected in found.reason


def test_best_size_is_the_largest_that_fits():
    spec, generation = gang_spec(4, min_nodes=2), replace(FOUR, unfit=(3,))
    assert [best_size(spec, generation, count) for count in range(1, 6)] == [None, 2, 2, 4, 4]
    assert [stranded_node(spec, FOUR, failed, True) for failed in ([1, 2], [1, 2, 3])] == [None, 1]


def resizing(script, **options):
    return play(script, **{"num_nodes": 4, "min_nodes": 2, "max_restarts": 1} | options)


async def let_go(gang, machine):
    """The last node's machine comes back as an agent."""
    assert (await gang.nodes.pop().receive()).regroups
    return await gang.connect(machine, None)


async def gather(gang, call):
    for rank, node in enumerate(gang.nodes):
        node.send(m.Arrived(call, None, False, rank, len(gang.nodes)))


async def offer_to_grow(gang):
    await gather(gang, m.AT_CHECKPOINT)
    return (await gang.hear(m.Gathered)).values[0]


def test_last_node_fills_the_gap_and_a_new_machine_joins_at_a_checkpoint_with_no_restart():
    async def script(gang):
        await assemble(gang, nodes=4, spares=0)
        await lose(gang, 1)
        gang.nodes.insert(1, None)
        assert "by another node (machine 3" in (await become_node(gang, 3, await let_go(gang, 3))).replacement
        assert (await gang.start_round()).node_ips[1:] == ("10.0.0.3", "10.0.0.2")
        assert not await offer_to_grow(gang)
        new = await gang.connect(5, None)
        await gang.says("A spare is ready: machine 5")
        assert await offer_to_grow(gang)
        await gather(gang, m.READY_TO_GROW)
        await gang.hear(m.Stop, m.Stopped([], []))
        assert (await become_node(gang, 5, new)).node == 3
        assert (await gang.start_round()).restart_count == 2
        await succeed(gang)
        assert (gang.board.generation().machines, gang.board.generation().restarts) == ((0, 3, 2, 5), 1)
        return [text for text in gang.said if text.startswith("The gang goes")]

    assert resizing(script, supply=Supply(brings_new=True)) == [
        "The gang goes from 4 to 3 nodes: node 1 is gone.",
        "The gang goes from 3 to 4 nodes: machine 5 can join.",
    ]


def hang_up_while_recording(gang, channel, is_meant):
    """The write of such a generation lasts until the coordinator has seen the connection end."""
    propose, loop, has_ended = gang.board.propose, asyncio.get_running_loop(), asyncio.Event()

    async def hang_up():
        channel._writer.write_eof()
        with suppress(ChannelClosed):
            while True:
                await channel.receive()
        channel.close()
        has_ended.set()

    def slowly(generation):
        if is_meant(generation) and not has_ended.is_set():
            asyncio.run_coroutine_threadsafe(hang_up(), loop).result()
        return propose(generation)

    gang.board.propose = slowly
    return has_ended


def test_last_node_may_leave_while_the_smaller_gang_is_recorded():
    async def script(gang):
        await assemble(gang, nodes=4, spares=0)
        has_left = hang_up_while_recording(gang, gang.nodes[3], lambda each: len(each.machines) == 3)
        await lose(gang, 1)
        await has_left.wait()
        gang.nodes[1:] = [None, gang.nodes[1]]
        await become_node(gang, 3, await gang.connect(3, None))
        assert (await gang.start_round()).node_ips[1:] == ("10.0.0.3", "10.0.0.2")
        await succeed(gang)

    resizing(script)


def test_end_of_a_machine_is_not_held_against_its_successor():
    async def script(gang):
        await gang.check_in({})
        await become_node(gang, 1, await gang.connect(1, None))
        spare = await gang.connect(4, None)
        await gang.says("A spare is ready")
        hang_up_while_recording(gang, gang.nodes[1], lambda each: 1 in each.gone)
        gang.nodes[1].send(m.Failed(EVICTED))
        await become_node(gang, 4, spare)
        for machine in (2, 3):
            await become_node(gang, machine, await gang.connect(machine, None))
        assert gang.board.generation().gone.keys() == {1}
        await gang.start_round()
        await succeed(gang)

    resizing(script, spare_nodes=1)


def test_spare_comes_before_a_smaller_size():
    async def script(gang):
        (spare,) = await assemble(gang, nodes=4, spares=1)
        await lose(gang, 3)
        await become_node(gang, 4, spare)
        assert len((await gang.start_round()).node_ips) == 4

    resizing(script, spare_nodes=1)


def test_it_starts_without_the_late_once_it_has_min_nodes():
    async def script(gang):
        await gang.check_in({})
        await become_node(gang, 1, await gang.connect(1, None))
        assert len((await gang.start_round()).node_ips) == 2
        await gang.says("from 4 to 2 nodes: nodes 2-3 did not come within")
        await succeed(gang)

    resizing(script, tuning=Tuning(late_limit=0.01))


def test_size_that_does_not_fit_is_passed_over_both_ways():
    async def script(gang):
        await assemble(gang, nodes=4, spares=0)
        await lose(gang, 3)
        await gang.start_round()
        await gang.fail_round(EVEN)
        await let_go(gang, 2)
        assert len((await gang.start_round()).node_ips) == 2
        await gang.says(f"from 3 to 2 nodes: {EVEN.summary}")
        assert not await offer_to_grow(gang)
        await succeed(gang)

    resizing(script)


def test_gang_that_is_asked_to_stop_does_not_grow():
    async def script(gang):
        await assemble(gang, nodes=2, spares=0)
        await gang.connect(2, None)
        await gang.says("A spare is ready")
        gang.nodes[1].send(m.Doings(heed_stop=True))
        gang.nodes[1].send(m.Signalled(Failure("stopped", "the node was sent SIGTERM", node=1)))
        await gang.hear(m.SignalHandlers, m.Saving([]))
        await gang.hear(m.Hold)
        assert not await offer_to_grow(gang)

    resizing(script, tuning=Tuning(late_limit=0.01))


def test_below_min_nodes_it_waits_no_longer_than_start_timeout():
    async def script(gang):
        await assemble(gang, nodes=2, spares=0)
        await lose(gang, 1)
        return await gang.failed()

    failure = resizing(
        script, tuning=Tuning(late_limit=0.01), start_timeout=3, supply=Supply(brings_new=True)
    )
    assert failure.node == 1 and "no machine came within 3 s" in failure.summary
