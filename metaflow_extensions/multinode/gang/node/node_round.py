"""One round on one node: its ranks, from their start until their artifacts are stored or they are stopped."""

import asyncio
import os
import signal
import socket
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ..control import messages
from ..control.stalls import ABANDONED_AFTER, RankState
from ..control.wire import Channel, Message, Reply
from ..failure import Failure, describe_exit
from ..framework import Framework
from ..machine import devices, network
from ..machine.placement import NodePlacement
from ..membership.generation import Generation
from ..metrics.logbook import Speakers
from ..processes.spawner import Child, Spawner
from ..spec import GangSpec
from ..topology import Topology
from . import rank_messages as by_rank
from .folders import Folders, RoundFolders
from .output import STDERR, NodeOutput
from .rank_process import M, RankProcess, exit_status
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
        self._doings: messages.Doings | None = None
        self._occupied = messages.Occupied([])
        self._gathering: list[tuple[RankProcess, by_rank.Gather]] = []
        self._hold: messages.Hold | None = None
        self._is_over = False
        self._service: Child | None = None
        self._main_socket: socket.socket | None = None
        self._reserved: list[socket.socket] = []
        self._gpu_use: list[dict[str, int]] = [{} for _ in node.placement.ranks]
        self._reporters: list[asyncio.Task[None]] = []
        self.speakers, self._storing = Speakers(), list[by_rank.StoreLogged]()

    def prepare(self) -> messages.Ready:
        node = self._node
        wanted = node.framework.ports_per_rank * len(node.placement.ranks)
        self._reserved = [network.listen(node.bind_address) for _ in range(wanted)]
        ports = [reserved.getsockname()[1] for reserved in self._reserved]
        main_port = None
        if node.index == 0:
            self._main_socket = network.listen(node.bind_address)
            main_port = self._main_socket.getsockname()[1]
        return messages.Ready(main_port, ports)

    async def start(self, start: messages.Start) -> None:
        node, self._start = self._node, start
        own_ip = start.node_ips[node.index]
        interfaces = network.interface_environment(own_ip, network.interface_addresses(), os.environ)
        if self._main_socket and node.framework.main_service:
            self._start_service(node.framework.main_service, self._main_socket)
        self._release_ports()
        for local_rank, placement in enumerate(node.placement.ranks):
            topology = Topology(
                node_ips=start.node_ips,
                main_port=start.main_port,
                node_rank=node.index,
                local_rank=local_rank,
                local_world_size=len(node.placement.ranks),
                restart_count=start.restart_count,
                device=placement.device,
                backend=node.spec.step.tuning.backend or placement.backend,
                sizes=tuple(node.spec.sizes) if node.spec.step.options.min_nodes else (),
            )
            injected = node.framework.environment(
                topology,
                ports=start.ports,
                gang_id=node.spec.task_paths[0].replace("/", "-"),
                max_restarts=node.spec.step.options.max_restarts,
            )
            arguments = {**node.rank_arguments, "topology": asdict(topology), "placement": asdict(placement)}
            arguments["folders_whole_since"] = start.folders_whole_since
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

    def go(self) -> None:
        self._answer_all(by_rank.Loaded)
        self._reporters.append(asyncio.create_task(self._report_progress_periodically()))
        if self._node.spec.step.has_card and self._node.placement.gpu_count:
            self._reporters.append(asyncio.create_task(self._measure_gpus_periodically()))

    def resume(self) -> None:
        self._answer_all(by_rank.Pause)
        self._occupied = messages.Occupied([])
        self._review()

    def end_gather(self, gathered: messages.Gathered) -> None:
        for rank, gather in [each for each in self._gathering if each[1].call == gathered.call]:
            self._gathering.remove((rank, gather))
            rank.send(by_rank.Values(gathered.values, id=gather.id))

    def end_storing(self) -> None:
        if self._storing:
            self.ranks[0].send(Reply(id=self._storing.pop(0).id))

    def turn_stop_switch(self, message: messages.Hold | messages.StopAt) -> None:
        self._hold = message if isinstance(message, messages.Hold) else None
        for rank in self.ranks:
            rank.tell_status_thread(message)
        self._review()

    async def survey(self) -> list[RankState]:
        await asyncio.gather(*(rank.refresh() for rank in self.ranks))
        return self._states()

    async def stop(self) -> messages.Stopped:
        """End the ranks, and return what they reported before this call: the rest is our doing."""
        self._is_over = True
        await self.folders.stop()
        self._report_progress()
        states = await self.survey()
        await self._end(signal.SIGTERM, self._node.spec.step.tuning.stop_grace)
        self._report_progress()
        await self.drain_output(timeout=1.0)
        return messages.Stopped(states, [rank.failure() for rank in self._failed])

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

    def _states(self) -> list[RankState]:
        return [rank.state() for rank in self.ranks]

    def _answer_all(self, kind: type[Message]) -> None:
        for rank in self.ranks:
            for request in rank.take_requests(kind):
                rank.send(Reply(id=request.id))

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
                self._channel.send(messages.Failed(Failure("lost", summary, node=0, host=self._node.host)))

        self._service, self._service_watch = service, asyncio.create_task(watch())

    def _review(self) -> None:
        """Tell the coordinator what has changed, whenever a rank speaks or ends."""
        self.saving.review()
        self.folders.review()  # Signal and exit handlers still use folders.
        self._pass_on_gathers()
        for request in self.ranks[0].take_requests(by_rank.StoreLogged) if self.ranks else ():
            self._storing.append(request)
            self._report_progress()
            self._channel.send(messages.StoreLogged())
        if self._is_over or len(self.ranks) < len(self._node.placement.ranks):
            return
        for rank in self.ranks:
            if rank.has_failed and rank not in self._failed:
                self._failed.append(rank)
                self._channel.send(messages.Failed(rank.failure()))
        if self._first_time("loaded", all(rank.said(by_rank.Loaded) for rank in self.ranks)):
            self._channel.send(Reply(id=self._start.id))
        if self._first_time("store", all(rank.has_returned for rank in self.ranks)):
            self._assign_artifacts()
        self._report_doings()
        if self._first_time("finished", all(rank.has_finished for rank in self.ranks)):
            self._report_progress()
            self._announce_finish()
        counts = [rank.said(messages.Held) or rank.said(by_rank.Returned) for rank in self.ranks]
        if self._hold and self._first_time("held", all(counts)):
            self._channel.send(messages.Held(max(each.calls for each in counts if each), id=self._hold.id))
        if (occupied := messages.Occupied(sorted({r.occupation for r in self.ranks}))) != self._occupied:
            self._occupied = occupied
            self._channel.send(occupied)

    def _pass_on_gathers(self) -> None:
        for rank in self.ranks:
            for gather in rank.take_requests(by_rank.Gather):
                self._gathering.append((rank, gather))
                place = rank.topology.rank, rank.topology.world_size
                self._channel.send(messages.Arrived(gather.call, gather.value, gather.is_watched, *place))

    def _announce_finish(self) -> None:
        for rank in self.ranks:
            if rank.status:
                self._node.output.say(
                    f"Warning: rank {rank.topology.rank} {describe_exit(rank.status)} as Python shut down. "
                    "Its threads and exit handlers had ended, and it had no file open for writing."
                )
        has_stopped = any(each.has_stopped for each in self.said(by_rank.Returned))
        is_replaceable = self._node.index > 0 and self._node.spec.has_substitutes
        artifacts = [each.artifacts for each in self.said(by_rank.StoredArtifacts) if is_replaceable]
        self._channel.send(messages.Finished(self._states(), has_stopped, artifacts))

    def said(self, kind: type[M]) -> list[M]:
        """The last message of this kind from each rank that has sent one."""
        return [message for rank in self.ranks if (message := rank.said(kind))]

    def _first_time(self, event: str, has_happened: bool) -> bool:
        if not has_happened or event in self._announced:
            return False
        self._announced.add(event)
        return True

    def _assign_artifacts(self) -> None:
        """Each distinct value of an artifact is serialised once, by the lowest local rank that has it."""
        taken: set[tuple[str, str]] = set()
        for rank, returned in zip(self.ranks, self.said(by_rank.Returned), strict=True):
            values = returned.digests.items() - taken
            taken |= values
            rank.send(by_rank.StoreArtifacts(list(returned.digests), sorted(name for name, _ in values)))

    def _report_progress(self) -> None:
        if self.ranks:
            rows = [rank.figures() | use for rank, use in zip(self.ranks, self._gpu_use, strict=False)]
            drawn, gpus = self.ranks[0].take(by_rank.Curves), self._node.placement.gpu_count
            logged = self.speakers.choose((rank.topology.rank, rank.logbook.take()) for rank in self.ranks)
            times = self.ranks[0].logbook.times
            self._channel.send(messages.Progress(rows, drawn.curves if drawn else None, gpus, logged, times))

    async def _report_progress_periodically(self) -> None:
        while True:
            await asyncio.sleep(max(PROGRESS_SECONDS, self._node.spec.num_nodes / PROGRESS_REPORTS_A_SECOND))
            self._report_progress()

    async def _measure_gpus_periodically(self) -> None:
        gpus = [devices.selector_of(its.device, os.environ | its.env) for its in self._node.placement.ranks]
        while True:
            self._gpu_use = await asyncio.to_thread(devices.measure_use, gpus)
            await asyncio.sleep(GPU_USE_SECONDS)

    def _report_doings(self) -> None:
        running = [rank.wait for rank in self.ranks if not rank.has_returned]
        waits = list(filter(None, running))
        doings = messages.Doings(
            waited=int(max((wait.waited for wait in waits), default=0)),
            wait_for_gang=any(wait.activity.awaits_gang for wait in waits),
            all_wait=len(waits) == len(running),
            returned=tuple(rank.topology.rank for rank in self.ranks if rank.has_returned),
            are_debugged=any(each.is_on for each in self.said(by_rank.Debugging)),
            heed_stop=bool(self.said(by_rank.HeedsStop)),
            have_stored=len(self.said(by_rank.StoredArtifacts)) == len(self.ranks),
            have_exited=all(rank.status is not None for rank in self.ranks),
        )
        # gloo's closed connections tell those who wait for a rank that it has returned.
        if doings.all_wait and doings.waited >= ABANDONED_AFTER:
            for rank in self.ranks:
                if self._first_time(f"hang_up {rank.topology.rank}", rank.has_returned):
                    rank.send(by_rank.HangUp())
        if doings != self._doings:
            self._doings = doings
            self._channel.send(doings)
