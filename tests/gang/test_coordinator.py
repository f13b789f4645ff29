"""The coordinator's states. The test plays the nodes' side of the control channel, and starts no process."""

import asyncio
import re
from dataclasses import asdict

import pytest

from metaflow_extensions.multinode.gang.control.coordinator import Coordinator
from metaflow_extensions.multinode.gang.control.wire import Channel
from metaflow_extensions.multinode.gang.failure import Failure
from metaflow_extensions.multinode.gang.machine import network
from metaflow_extensions.multinode.gang.options import Options
from metaflow_extensions.multinode.gang.spec import GangSpec, StepSpec, Tuning

BAD_ROW = Failure("raised", "raised ValueError: a bad row", node=1, rank=1)


class Gang:
    def __init__(self, listener, options, timeout, tuning):
        step = StepSpec("Flow", "train", "join", [], [], "local", "", "local", options, tuning, timeout)
        self.said, self.recorded, self.nodes = [], [], []
        spec = GangSpec(step, "1", "2", "1/start/1", num_nodes=2)
        coordinator = Coordinator(spec, "secret", self.said.append, self.recorded.append, print, None)
        self.result, self._address = asyncio.create_task(coordinator.run(listener)), listener.getsockname()

    async def check_in(self, *facts):
        for own in facts:
            streams = await asyncio.open_connection(*self._address)
            channel = await Channel.open(*streams, "secret", accepting=False, silence_limit=60)
            node = len(self.nodes)
            channel.send("check_in", node=node, host=f"host-{node}", ip=f"10.0.0.{node}", facts=own)
            self.nodes.append(channel)

    async def hear(self, expected, reply=None, **fields):
        messages = [await channel.receive() for channel in self.nodes]
        assert [message["type"] for message in messages] == [expected] * len(self.nodes)
        for channel in self.nodes if reply else ():
            channel.send(reply, **fields)
        return messages[0]

    async def start_round(self):
        await self.hear("prepare", "ready", main_port=5, ports=[])
        start = await self.hear("start", "loaded")
        await self.hear("go")
        return start

    async def finish_round(self):
        for channel in self.nodes:
            channel.send("finished", states=[])
        assert (await self.hear("verdict"))["failure"] is None

    async def fail_round(self, failure):
        self.nodes[failure.node].send("failed", failure=asdict(failure))
        await self.hear("stop", "stopped", failures=[], states=[])

    async def failed(self):
        verdict = Failure.from_json((await self.hear("verdict", "stored"))["failure"])
        assert self.recorded == [verdict] == [await self.result]
        return verdict


def play(script, timeout=None, tuning=None, **options):
    async def run():
        with network.listen(network.LOOPBACK) as listener:
            gang = Gang(listener, Options(**options), timeout, tuning or Tuning())
            try:
                return await asyncio.wait_for(script(gang), 120)
            finally:
                for channel in gang.nodes:
                    channel.close()

    return asyncio.run(run())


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
