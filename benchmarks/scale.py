"""The control channel and the launcher's Batch calls, from 10 to 1,000 nodes."""

import asyncio
import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace

from metaflow_extensions.multinode.gang.control import messages
from metaflow_extensions.multinode.gang.control.coordinator import Coordinator
from metaflow_extensions.multinode.gang.control.wire import MAX_MESSAGE_BYTES, Channel, Message, Reply
from metaflow_extensions.multinode.gang.failure import Failure
from metaflow_extensions.multinode.gang.machine import network
from metaflow_extensions.multinode.gang.membership.generation import Generation
from metaflow_extensions.multinode.gang.options import Options
from metaflow_extensions.multinode.gang.spec import GangSpec, StepSpec, Tuning
from metaflow_multinode_sandbox import Sandbox, account

from .trial import Sample, trial

SIZES = (10, 100, 1000)
SECRET = "benchmark"
WATCH_SECONDS = 20


def control(repeats: int) -> Iterator[Sample]:
    network.allow_many_connections()
    for size in SIZES * repeats:
        with network.listen(network.LOOPBACK) as listener:
            main = multiprocessing.get_context("fork").Process(target=_coordinate, args=(size, listener))
            main.start()
            for measure, seconds in asyncio.run(_play_nodes(size, listener.getsockname()[1], main)).items():
                yield f"{measure} (s)", f"{size:,} nodes", seconds


def calls(repeats: int) -> Iterator[Sample]:
    with Sandbox() as aws:
        room = {"maxvCpus": 1_000_000}
        aws.client("batch").update_compute_environment(
            computeEnvironment=account.CPU_QUEUE, computeResources=room
        )
        for size in SIZES:
            aws.faults.never_start("*")
            with trial(aws.environ(), nodes=size) as run:
                run.start(sys.executable, "waiting_flow.py", "--datastore=s3", "run")
                run.wait_until(lambda: any(job.status == "RUNNING" for job in aws.jobs()), pause=1)
                before = len(aws.calls("batch:*"))
                time.sleep(WATCH_SECONDS)
                made = len(aws.calls("batch:*")) - before
                yield "Batch calls a minute in a new job", f"{size:,} nodes", made * 60 / WATCH_SECONDS
            aws.reset()


def _ignore(*_: object) -> None:
    pass


def _coordinate(size: int, listener: socket.socket) -> None:
    step = StepSpec("Flow", "train", "join", [], [], "local", "", "local", Options(max_restarts=1), Tuning())
    spec = GangSpec(step, "1", "2", "1/start/1", size)

    async def run() -> None:
        board = SimpleNamespace(put=_ignore, get=_ignore, stop_request=_ignore)
        await Coordinator(spec, Generation.first(size), SECRET, board, _ignore, _ignore, _ignore, None).run(
            listener
        )
        os._exit(0)  # with its connections open, as the main node does

    asyncio.run(run())


async def _play_nodes(size: int, port: int, main: multiprocessing.process.BaseProcess) -> dict[str, float]:
    """Every node's side of a round that fails and one that succeeds, in one process."""

    async def join(node: int) -> Channel:
        streams = await asyncio.open_connection(network.LOOPBACK, port, limit=MAX_MESSAGE_BYTES)
        channel = await Channel.open(*streams, SECRET, accepting=False, silence_limit=60)
        ip = f"10.0.{node // 250}.{node % 250}"
        channel.send(messages.CheckIn(node, "host", ip, node, {}))
        return channel

    async def answer(order: type[Message], reply: Message | None = None) -> None:
        async def one(channel: Channel) -> None:
            heard = await channel.receive()
            assert isinstance(heard, order), heard
            if reply:
                channel.send(replace(reply, id=heard.id))

        await asyncio.gather(*map(one, channels))

    async def start_round() -> None:
        await answer(messages.Prepare, messages.Ready(1, []))
        await answer(messages.Start, Reply())
        await answer(messages.Go)

    seconds, began = {}, time.perf_counter()
    channels = await asyncio.gather(*map(join, range(size)))
    await start_round()
    seconds["check-in"], began = time.perf_counter() - began, time.perf_counter()
    failure = Failure("raised", "raised ValueError", node=size - 1, rank=size - 1)
    channels[-1].send(messages.Failed(failure))
    await answer(messages.Stop, messages.Stopped([], []))
    seconds["abort"] = time.perf_counter() - began
    await start_round()
    began = time.perf_counter()
    for channel in channels:
        channel.send(messages.Finished([], False, []))
    await answer(messages.Verdict, messages.Stored())
    await asyncio.to_thread(main.join)
    seconds["commit"] = time.perf_counter() - began
    for channel in channels:
        channel.close()
    return seconds
