"""One round on one node: its ranks, from their start until their artifacts are stored or they are stopped."""

import asyncio
import os
import signal
import socket
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ..control.stalls import ABANDONED_AFTER
from ..control.wire import Channel, Message
from ..failure import Failure, describe_exit
from ..framework import Framework
from ..machine import devices, network
from ..machine.placement import NodePlacement
from ..membership.generation import Generation
from ..processes.spawner import Child, Spawner
from ..spec import GangSpec
from ..topology import Topology
from .folders import Folders, RoundFolders
from .output import STDERR, NodeOutput
from .rank_process import RankProcess, exit_status
from .saving_ranks import SavingRanks

# A process stuck in a driver can survive SIGKILL; the gang must end all the same.
KILL_SECONDS = 30.0
# Nodes of a large gang report less often, so that the main node's work does not grow with it.
PROGRESS_SECONDS = 1.0
PROGRESS_REPORTS_A_SECOND = 20
GPU_USE_SECONDS = 15.0


@dataclass(frozen=True)
class Node:
    """What stays the same on a node from round to round."""

    spec: GangSpec
    index: int
    machine: int
    generation: Generation  # when the node began
    host: str
    placement: NodePlacement
    framework: Framework
    spawner: Spawner
    output: NodeOutput
    folders: Folders
    bind_address: str
    own_ip: str  # for the other machines, unless the scheduler tells them
    rank_entry: str
    rank_arguments: Mapping[str, Any]


class NodeRound:
    def __init__(self, node: Node, channel: Channel, token: str) -> None:
        self._node, self._channel = node, channel
        self._credentials = node.framework.credentials(token)
        self.ranks: list[RankProcess] = []
        self.folders = RoundFolders(node.index, self.ranks, channel, node.folders, node.spec.step.tuning)
        self._announced: set[str] = set()
        self.saving = SavingRanks(self.ranks, channel)
        self._failed: list[RankProcess] = []
        self._waiting: Message = {}
        self._occupations: list[str] = []
        self._debugged: list[int] = []
        self._is_over = self._is_holding = False
        self._service: Child | None = None
        self._main_socket: socket.socket | None = None
        self._reserved: list[socket.socket] = []
        self._gpu_use: list[dict[str, int]] = [{} for _ in node.placement.ranks]
        self._reporters: list[asyncio.Task[None]] = []

    def prepare(self) -> None:
        node = self._node
        wanted = node.framework.ports_per_rank * len(node.placement.ranks)
        self._reserved = [network.listen(node.bind_address) for _ in range(wanted)]
        ports = [reserved.getsockname()[1] for reserved in self._reserved]
        main_port = None
        if node.index == 0:
            self._main_socket = network.listen(node.bind_address)
            main_port = self._main_socket.getsockname()[1]
        self._channel.send("ready", main_port=main_port, ports=ports)

    async def start(self, message: Message) -> None:
        node = self._node
        own_ip = message["node_ips"][node.index]
        interfaces = network.interface_environment(own_ip, network.interface_addresses(), os.environ)
        if self._main_socket and node.framework.main_service:
            self._start_service(node.framework.main_service, self._main_socket)
        self._release_ports()
        for local_rank, placement in enumerate(node.placement.ranks):
            topology = Topology(
                node_ips=tuple(message["node_ips"]),
                main_port=message["main_port"],
                node_rank=node.index,
                local_rank=local_rank,
                local_world_size=len(node.placement.ranks),
                restart_count=message["restart_count"],
                device=placement.device,
                backend=node.spec.step.tuning.backend or placement.backend,
            )
            injected = node.framework.environment(
                topology,
                ports=message["ports"],
                gang_id=node.spec.task_paths[0].replace("/", "-"),
                max_restarts=node.spec.step.options.max_restarts,
            )
            arguments = {**node.rank_arguments, "topology": asdict(topology), "placement": asdict(placement)}
            env = {**os.environ, **interfaces, **placement.env, **injected, **self._credentials}
            # The flow file may have set this since the ranks were placed.
            if threads := os.environ.get("OMP_NUM_THREADS"):
                env["OMP_NUM_THREADS"] = threads
            if node.spec.step.has_card:
                env = {**node.framework.card_environment, **env}
            rank = RankProcess(topology, node.host, self._review)
            await rank.start(node.spawner, node.rank_entry, arguments, env, placement, node.output)
            self.ranks.append(rank)
        self._review()

    def tell_ranks(self, type_: str, **fields: Any) -> None:
        for rank in self.ranks:
            rank.send(type_, **fields)

    def go(self) -> None:
        self.tell_ranks("go")
        self._reporters.append(asyncio.create_task(self._report_progress_periodically()))
        if self._node.spec.step.has_card and self._node.placement.gpu_count:
            self._reporters.append(asyncio.create_task(self._measure_gpus_periodically()))

    def resume(self) -> None:
        for rank in self.ranks:
            if rank.said.pop("pause", None):
                rank.send("resume")
        self._occupations = []
        self._review()

    def turn_stop_switch(self, message: Message) -> None:
        self._is_holding = message["type"] == "hold"
        for rank in self.ranks:
            rank.tell_status_thread(message)
        self._review()

    async def survey(self) -> list[dict[str, Any]]:
        await asyncio.gather(*(rank.refresh() for rank in self.ranks))
        return self._states()

    async def stop(self) -> Message:
        """End the ranks, and return what they reported before this call: the rest is our doing."""
        self._is_over = True
        await self.folders.stop()
        self._report_progress()
        states = await self.survey()
        await self._end(signal.SIGTERM, self._node.spec.step.tuning.stop_grace)
        await self.drain_output(timeout=1.0)
        return {"states": states, "failures": [asdict(rank.failure()) for rank in self._failed]}

    async def let_ranks_exit(self) -> None:
        """Call once the whole gang has stored its artifacts, since an exit handler may wait for a peer."""
        grace = self._node.spec.step.tuning.exit_grace
        exits = [rank.exited for rank in self.ranks]
        await asyncio.wait(exits, timeout=grace)
        for rank in self.ranks:
            if rank.status is None and not self._is_over:
                rank.give_up(grace)
        await asyncio.wait(exits)
        if all(rank.has_finished for rank in self.ranks):
            await self._end(None, KILL_SECONDS)

    async def drain_output(self, timeout: float) -> None:
        pumps = [pump for rank in self.ranks for pump in rank.pumps if pump.is_alive()]
        await asyncio.gather(*(asyncio.to_thread(pump.join, timeout) for pump in pumps))

    async def _end(self, first_signal: int | None, patience: float) -> None:
        self._is_over = True
        for reporter in self._reporters:
            reporter.cancel()
        self._release_ports()
        if running := [rank.ended for rank in self.ranks]:
            if first_signal:
                self._signal_ranks(first_signal)
            await asyncio.wait(running, timeout=patience)
            self._signal_ranks(signal.SIGKILL)
            await asyncio.wait(running, timeout=KILL_SECONDS)
        if self._service:
            self._service.send_signal(signal.SIGKILL)

    def _states(self) -> list[dict[str, Any]]:
        return [asdict(rank.state()) for rank in self.ranks]

    def _signal_ranks(self, signal_number: int) -> None:
        for rank in self.ranks:
            rank.child.send_signal(signal_number)

    def _release_ports(self) -> None:
        for held in filter(None, (self._main_socket, *self._reserved)):
            held.close()

    def _start_service(self, entry: str, listener: socket.socket) -> None:
        with open(os.devnull, "r+") as nothing:
            streams = (nothing.fileno(), nothing.fileno(), STDERR)
            service = self._node.spawner.spawn(
                entry, {}, role="store", env=os.environ, streams=streams, files=[listener.fileno()]
            )

        async def watch() -> None:
            with service.lifeline:
                status = await exit_status(service)
            if not self._is_over:
                summary = f"the process that serves the gang's main port {describe_exit(status)}"
                failure = Failure("lost", summary, node=0, host=self._node.host)
                self._channel.send("failed", failure=asdict(failure))

        self._service, self._service_watch = service, asyncio.create_task(watch())

    def _review(self) -> None:
        """Tell the coordinator what has changed, whenever a rank speaks or ends."""
        self.saving.review()
        self.folders.review()  # Signal and exit handlers still use folders.
        if self._is_over or len(self.ranks) < len(self._node.placement.ranks):
            return
        for rank in self.ranks:
            if rank.has_failed and rank not in self._failed:
                self._failed.append(rank)
                self._channel.send("failed", failure=asdict(rank.failure()))
        if self._first_time("loaded", self._all_said("loaded")):
            self._channel.send("loaded")
        if self._all_said("meet"):
            self._channel.send("meet", values=[rank.said.pop("meet")["value"] for rank in self.ranks])
        if self._first_time("returned", any("returned" in rank.said for rank in self.ranks)):
            self._channel.send("returned")
        if self._first_time("store", self._all_said("returned")):
            self._assign_artifacts()
        if self._first_time("ending", self._all_said("stored")):
            self._channel.send("ending")
        if self._first_time("finished", all(rank.has_finished for rank in self.ranks)):
            self._report_progress()
            self._announce_finish()
        self._review_stop_switches()
        debugged = [rank.topology.rank for rank in self.ranks if rank.said.get("debugging", {}).get("is_on")]
        if debugged != self._debugged:
            self._debugged = debugged
            self._channel.send("debugging", ranks=debugged)
        self._report_waiting()
        if (occupations := sorted({str(rank.occupation) for rank in self.ranks})) != self._occupations:
            self._occupations = occupations
            self._channel.send("occupations", occupations=occupations)

    def _announce_finish(self) -> None:
        for rank in self.ranks:
            if rank.status:
                self._node.output.say(
                    f"Warning: rank {rank.topology.rank} {describe_exit(rank.status)} as Python shut down. "
                    "Its threads and exit handlers had ended, and it had no file open for writing."
                )
        has_stopped = any(rank.said["returned"]["has_stopped"] for rank in self.ranks)
        # With these a spare can store the task, should this machine be lost before it has.
        is_replaceable = self._node.index > 0 and self._node.spec.has_substitutes
        artifacts = [rank.said["stored"]["artifacts"] for rank in self.ranks if is_replaceable]
        self._channel.send("finished", states=self._states(), has_stopped=has_stopped, artifacts=artifacts)

    def _review_stop_switches(self) -> None:
        if self._first_time("stop_heeded", any("stop_heeded" in rank.said for rank in self.ranks)):
            self._channel.send("stop_heeded")
        answers = [rank.said.get("stop_held") or rank.said.get("returned") for rank in self.ranks]
        if self._first_time("stop_held", self._is_holding and all(answers)):
            self._channel.send("stop_held", calls=max(answer["calls"] for answer in filter(None, answers)))

    def _all_said(self, kind: str) -> bool:
        return all(kind in rank.said for rank in self.ranks)

    def _first_time(self, event: str, has_happened: bool) -> bool:
        if not has_happened or event in self._announced:
            return False
        self._announced.add(event)
        return True

    def _assign_artifacts(self) -> None:
        """Each distinct value of an artifact is serialised once, by the lowest local rank that has it."""
        taken: set[tuple[str, str]] = set()
        for rank in self.ranks:
            given = dict(rank.said["returned"]["artifacts"])
            values = given.items() - taken
            taken |= values
            rank.send("store", given=list(given), artifacts=sorted(name for name, _ in values))

    def _report_progress(self) -> None:
        if self.ranks:
            self._channel.send(
                "progress",
                ranks=[rank.figures() | use for rank, use in zip(self.ranks, self._gpu_use, strict=False)],
                curves=self.ranks[0].said.pop("curves", {}).get("curves"),
                gpus=self._node.placement.gpu_count,
            )

    async def _report_progress_periodically(self) -> None:
        while True:
            await asyncio.sleep(max(PROGRESS_SECONDS, self._node.spec.num_nodes / PROGRESS_REPORTS_A_SECOND))
            self._report_progress()

    async def _measure_gpus_periodically(self) -> None:
        gpus = [devices.selector_of(its.device, os.environ | its.env) for its in self._node.placement.ranks]
        while True:
            self._gpu_use = await asyncio.to_thread(devices.measure_use, gpus)
            await asyncio.sleep(GPU_USE_SECONDS)

    def _report_waiting(self) -> None:
        running = [rank.wait for rank in self.ranks if "returned" not in rank.said]
        waits = list(filter(None, running))
        waiting = {
            "seconds": int(max((seconds for seconds, _ in waits), default=0)),
            "for_gang": any(awaits_gang for _, awaits_gang in waits),
            "all_ranks": len(waits) == len(running),
        }
        # gloo's closed connections tell those who wait for a rank that it has returned.
        if waits and waiting["all_ranks"] and waiting["seconds"] >= ABANDONED_AFTER:
            for rank in self.ranks:
                if self._first_time(f"hang_up {rank.topology.rank}", "returned" in rank.said):
                    rank.send("hang_up")
        if waiting != self._waiting:
            self._waiting = waiting
            self._channel.send("waiting", **waiting)
