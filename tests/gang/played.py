"""Plays the nodes' side of the control channel against a real coordinator, in this process."""

import asyncio
import threading
from dataclasses import replace

from metaflow_extensions.multinode.gang.control import messages as m
from metaflow_extensions.multinode.gang.control.board import Invitation
from metaflow_extensions.multinode.gang.control.coordinator import Coordinator
from metaflow_extensions.multinode.gang.control.wire import MAX_MESSAGE_BYTES, Channel, Reply
from metaflow_extensions.multinode.gang.failure import Failure
from metaflow_extensions.multinode.gang.machine import network
from metaflow_extensions.multinode.gang.membership.generation import Generation
from metaflow_extensions.multinode.gang.options import Options
from metaflow_extensions.multinode.gang.spec import GangSpec, StepSpec, Supply, Tuning

BAD_ROW = Failure("raised", "raised ValueError: a bad row", node=1, rank=1)


class Board:
    """Nobody looks into this gang."""

    def __init__(self, num_nodes):
        self.generations, self.invitations, self.verdicts = [Generation.first(num_nodes)], {}, []
        self.metrics = {}
        self.put_metrics = self.metrics.__setitem__
        self.invitation, self._lock = self.invitations.get, threading.Lock()

    def generation(self):
        return self.generations[-1]

    def propose(self, generation):
        with self._lock:
            if generation.number == len(self.generations):
                self.generations.append(generation)
            return self.generations[generation.number] == generation

    def record_failure(self, node, failure, machine):
        self.verdicts.append(failure)

    def put(self, *_):
        pass

    get = stop_request = news_of = put


def gang_spec(num_nodes=2, timeout=None, tuning=None, supply=None, **options):
    rules = Options(**options), tuning or Tuning(), timeout
    step = StepSpec("Flow", "train", "join", [], [], "local", "", "local", *rules)
    return GangSpec(step, "1", "2", "1/start/1", num_nodes, supply=supply or Supply())


class Gang:
    def __init__(self, listener, spec):
        self.spec, self.said, self.recorded, self.nodes, self.board = spec, [], [], [], Board(spec.num_nodes)
        self._news, self.connections, first = asyncio.Event(), [], self.board.generation()
        coordinator = Coordinator(
            spec, first, "secret", self.board, self._say, self.recorded.append, print, None
        )
        self.result, self._address = asyncio.create_task(coordinator.run(listener)), listener.getsockname()
        self.board.invitations[0] = Invitation(self._address[1], "secret")

    def _say(self, text):
        self.said.append(text)
        self._news.set()

    async def says(self, words):
        while not any(words in text for text in self.said):
            self._news.clear()
            await self._news.wait()

    async def connect(self, machine, node, facts=None, trouble=None):
        streams = await asyncio.open_connection(*self._address, limit=MAX_MESSAGE_BYTES)
        channel = await Channel.open(*streams, "secret", accepting=False, silence_limit=60)
        place = machine, f"host-{machine}", f"10.0.0.{machine}", node
        channel.send(m.CheckIn(*place, facts or {}, trouble=trouble))
        self.connections.append(channel)
        return channel

    async def check_in(self, *facts):
        for own in facts:
            self.nodes.append(await self.connect(len(self.nodes), len(self.nodes), own))

    async def hear(self, expected, reply=None):
        messages = [await channel.receive() for channel in self.nodes]
        assert list(map(type, messages)) == [expected] * len(self.nodes)
        for channel in self.nodes if reply else ():
            channel.send(replace(reply, id=messages[0].id))
        return messages[0]

    async def start_round(self):
        await self.hear(m.Prepare, m.Ready(5, []))
        start = await self.hear(m.Start, Reply())
        await self.hear(m.Go)
        return start

    async def finish_round(self):
        for channel in self.nodes:
            channel.send(m.Finished([], False, [{"stored": "by the ranks"}]))
        assert (await self.hear(m.Verdict)).failure is None

    async def fail_round(self, failure):
        self.nodes[failure.node].send(m.Failed(failure))
        await self.hear(m.Stop, m.Stopped([], []))

    async def failed(self):
        verdict = (await self.hear(m.Verdict, m.Stored())).failure
        assert self.recorded == [verdict] == [await self.result]
        return verdict


async def training(gang):
    await gang.check_in({}, {})
    await gang.start_round()


def play(script, **options):
    async def run():
        with network.listen(network.LOOPBACK) as listener:
            gang = Gang(listener, gang_spec(**options))
            try:
                return await asyncio.wait_for(script(gang), 120)
            finally:
                for channel in gang.connections:
                    channel.close()

    return asyncio.run(run())
