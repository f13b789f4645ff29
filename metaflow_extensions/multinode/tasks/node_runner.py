"""The agents of the machines that one computer holds: all of them in a local run, one in a container.

An agent outlives its node's supervisor. With no node, it waits for one in a process of its own (spare.py).
"""

import os
import queue
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..frameworks import get_framework
from ..gang.control.messages import Assignment, Dismissed, Failed, GivenUp
from ..gang.control.wire import Message, parse
from ..gang.errors import GangError, OutageError
from ..gang.failure import OUTAGE_STATUS, Failure, describe_exit, from_setup_error, outage
from ..gang.machine import memory
from ..gang.machine.devices import discover_machine
from ..gang.machine.placement import NodePlacement, place_node
from ..gang.membership.generation import Generation
from ..gang.membership.rules import ends_with_main
from ..gang.node.lines import write_all
from ..gang.node.output import STDERR, STDOUT
from ..gang.processes import reaping
from ..gang.processes.spawner import Child, ForkServer
from ..gang.spec import GangSpec, StepSpec
from ..storage.checkpoints.keeper import Keeper
from ..storage.folders.disk import Claim
from ..storage.outages import Patience
from .logs.console import Console
from .logs.log_format import stamp
from .logs.node_log import STREAM_NAMES, NodeLog

if TYPE_CHECKING:
    from .records import Records

NODE_ENTRY = "metaflow_extensions.multinode.tasks.node:main"
SUPERVISOR = "metaflow_extensions.multinode.gang.node.supervisor"  # imports most of gang/, and no Metaflow
CHECKPOINTS = "metaflow_extensions.multinode.training.checkpoint"
SPARE_ENTRY = "metaflow_extensions.multinode.tasks.spare:main"
REPLACEMENT_FIELD = "multinode-replacement"  # in a task's metadata
LEFT_ITS_TASK = 75  # the exit status of a node whose task is to be run again
STATUS_OF_SPARE = {Dismissed: 0, GivenUp: LEFT_ITS_TASK}
# How long nodes may take to end when told to, beyond their ranks' grace.
STOP_SECONDS = 3.0


@dataclass(frozen=True)
class Site:
    """What the scheduler knows of this machine's place in the gang."""

    machines: Sequence[int]  # numbered from 0: the nodes' own, the spares, and those that came later
    launch_id: str
    main_ip: str
    bind_address: str
    own_ip: str = ""  # where there is no `main_ip`: for the others, should this machine be the main one
    in_container: bool = False
    ignore_gpus: bool = False
    task_metadata: Mapping[str, str] = field(default_factory=dict)
    log_beginning: bytes = b""
    before_storing: Callable[[], object] = lambda: None  # called while a node waits to store its task


def place_nodes(
    step: StepSpec, count: int, environ: Mapping[str, str], ignore_gpus: bool, in_container: bool = False
) -> list[NodePlacement]:
    machine, options = discover_machine(environ, ignore_gpus=ignore_gpus), step.options
    # A laptop may happen to have a GPU. On Batch the job asked for it, so there the rank's check fails.
    if machine.gpus and not in_container and get_framework(options.framework).is_cpu_only():
        note = f"Running on the CPU, because this {options.framework} is a CPU-only build."
        machine = replace(machine, gpus=(), mps_directory=None, notes=(note,))
    return [
        place_node(
            machine,
            procs_per_node=options.procs_per_node,
            slot=slot,
            slots=count,
            gpu_memory=options.gpu_memory,
            pin_cores=options.pin_cores,
        )
        for slot in range(count)
    ]


def _shared_modules(step: StepSpec, in_container: bool) -> list[str]:
    """What the fork server imports beside the framework, so that no supervisor or rank has to."""
    # A flow file may set Metaflow's variables before it imports it. A local run has them already.
    modules = [SUPERVISOR, "requests"] if in_container else [NODE_ENTRY.partition(":")[0]]
    modules += ["boto3"] if step.datastore_type == "s3" else []
    return modules + (
        [CHECKPOINTS] if step.options.max_restarts and step.options.framework == "torch" else []
    )


def _claim_scratch(step: StepSpec, stack: ExitStack) -> dict[str, str]:
    """Where this machine's nodes keep their downloads. Only a step that needs it fails for want of one."""
    try:
        claim = Claim(step.tuning.scratch_directory, "data")
    except GangError as error:
        return {"error": str(error)}
    stack.callback(claim.release)
    return {"path": str(claim.path)}


class NodeRunner:
    """Starts the machine's nodes, stores their logs, and sees that no process of theirs is left."""

    def __init__(
        self, spec: GangSpec, site: Site, console: Console, on_change: Callable[[], None] = lambda: None
    ) -> None:
        """`on_change` is called when a node fails, and when all have ended."""
        self._spec, self.site, self._console, self._on_change = spec, site, console, on_change
        # A machine's exit status, or what it said while it waited for a node. None is a request to stop.
        self._events: queue.SimpleQueue[tuple[int, int | Message] | None] = queue.SimpleQueue()
        self._children: dict[int, Child] = {}  # by machine
        self._spares: dict[int, Child] = {}
        self._logs: dict[int, NodeLog] = {}
        self._keepers: dict[int, Keeper] = {}
        self.nodes: dict[int, int] = {}
        self._mains: dict[int, int] = {}  # the main machine under which each became its node
        self._statuses: dict[int, int] = {}
        # Where the main node is here, it speaks for all: it ends last, and succeeds only if they did.
        self._speaker = site.machines[0]
        self._is_over = threading.Event()
        self._patience = Patience(spec.step.tuning.outage_limit, fence=self._require_own_node)
        self.stop_reason: str | None = None
        self.ends: dict[int, Failure] = {}  # of the machines that failed before we told any to stop, in order

    @cached_property
    def records(self) -> "Records":
        # Late, so that Metaflow is imported here while the fork server imports the framework.
        from . import checkpoint_places
        from .records import Records

        if self.site.in_container:  # Otherwise this process is the launcher too.
            checkpoint_places.patience = self._patience
        records = Records(self._spec, self.site.launch_id)
        checkpoint_places.outlast_outages(records.datastore, self._patience)
        return records

    @property
    def exit_status(self) -> int:
        """Of a container whose node has failed."""
        (status,) = self._statuses.values() or [1]
        return status if status == OUTAGE_STATUS else 1

    @property
    def was_given_up(self) -> bool:
        """Of a runner with one machine: the gang goes on without it."""
        return list(self._statuses.values()) == [LEFT_ITS_TASK]

    def request_stop(self, reason: str) -> None:
        """Safe in a signal handler or another thread."""
        self.stop_reason = self.stop_reason or reason
        self._events.put(None)

    def start(self) -> Future[bool]:
        """The result is whether the nodes here succeeded."""
        step, site, succeeded = self._spec.step, self.site, Future[bool]()
        succeeded.add_done_callback(lambda _: self._on_change())
        # A user's own framework may lie beside the flow file.
        sys.path.insert(0, flow_directory := os.path.dirname(os.path.realpath(step.flow_command[0])))
        try:
            framework = get_framework(step.options.framework)
            slots = min(len(site.machines), self._spec.num_nodes)
            self._placed = placed = place_nodes(step, slots, os.environ, site.ignore_gpus, site.in_container)
        except Exception as error:
            self.ends[site.machines[0]] = from_setup_error(error, site.machines[0], os.uname().nodename)
            succeeded.set_result(False)
            return succeeded
        # One order for sets on all nodes, and in every retry and resumed run, which share checkpoints.
        os.environ["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED") or "0"
        reaping.adopt_orphans()
        with ExitStack() as stack:
            self._directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="multinode-")))
            self._scratch = _claim_scratch(step, stack)
            fork_server = ForkServer(
                framework=framework,
                modules=_shared_modules(step, site.in_container),
                fork=step.tuning.start_method == "fork",
                directory=flow_directory,
                # Maths libraries read this as they load.
                env=os.environ | {k: v for k, v in placed[0].ranks[0].env.items() if k == "OMP_NUM_THREADS"},
            )
            stack.callback(self._clean_up, fork_server)
            self._spawner = fork_server.spawner
            for machine in site.machines:
                if machine and self._spec.has_substitutes:
                    self._start_spare(machine)
                else:
                    self._start_node(
                        machine, machine, Generation.first(self._spec.num_nodes, self._spec.absent)
                    )
            _ = self.records  # Here, since two threads must not import Metaflow at once.
            threading.Thread(target=self._store_logs_periodically, daemon=True).start()
            threading.Thread(target=self._finish, args=(stack.pop_all(), succeeded)).start()
        return succeeded

    def _finish(self, clean_up: ExitStack, succeeded: Future[bool]) -> None:
        try:
            with clean_up:
                result = self._wait()
            succeeded.set_result(result)
        except BaseException as error:
            succeeded.set_exception(error)

    def _clean_up(self, fork_server: ForkServer) -> None:
        self._is_over.set()
        fork_server.close()
        for keeper in self._keepers.values():
            keeper.close()
        reaping.kill_descendants()
        for machine, log in self._logs.items():
            log.wait_for_end()
            self._store_log(machine)

    def _arguments(self, machine: int, node: int) -> dict[str, Any]:
        site = self.site
        return {
            "spec": asdict(self._spec),
            "machine": machine,
            "node_rank": node,
            "placement": asdict(self._placed[node % len(self._placed)]),
            "scratch": self._scratch | {"slot": str(site.machines.index(machine))},
            "launch_id": site.launch_id,
            "main_ip": site.main_ip,
            "own_ip": site.own_ip,
            "bind_address": site.bind_address,
            "task_metadata": dict(site.task_metadata),
        }

    def _keeper_of(self, machine: int) -> tuple[int, str] | None:
        """It outlives the machine's supervisors, as it does their ranks."""
        step = self._spec.step
        limit = step.tuning.checkpoint_memory
        limit = memory.limit() // 4 // len(self._placed) if limit is None else limit << 20
        if not (limit and step.options.framework == "torch" and sys.platform == "linux"):
            return None
        if machine not in self._keepers:
            self._keepers[machine] = Keeper(self.site.bind_address, limit)
        return self._keepers[machine].contact

    def _start_spare(self, machine: int) -> None:
        messages, tell = os.pipe()
        with open(os.devnull) as nothing:
            child = self._spawner.spawn(
                SPARE_ENTRY,
                self._arguments(machine, machine) | {"former_main": self._mains.get(machine)},
                role=f"spare {machine}",
                env=os.environ,
                streams=(nothing.fileno(), STDERR, STDERR),
                files=[tell],
            )
        os.close(tell)
        self._children[machine] = self._spares[machine] = child

        def listen() -> None:
            with open(messages, "rb") as pipe:
                line = pipe.readline()
            self._events.put((machine, parse(line) if line else child.wait()))

        threading.Thread(target=listen, daemon=True).start()

    def _start_node(
        self, machine: int, node: int, generation: Generation, replacement: str | None = None
    ) -> None:
        site, arguments = self.site, self._arguments(machine, node) | {"generation": asdict(generation)}
        arguments |= {"keeper": self._keeper_of(machine), "in_container": site.in_container}
        is_back = machine in self.nodes
        has_log = generation.replacements or is_back or self._spec.past.laps
        earlier = self._take_over_log(node, machine) if has_log else dict.fromkeys(STREAM_NAMES, b"")
        if node == 0:
            self._speaker = machine
        if replacement:
            arguments["task_metadata"][REPLACEMENT_FIELD] = replacement
            earlier[STDERR] += b"".join(stamp([replacement.encode(errors="replace")], store_only=True))
        (answers, answer), (stdout, node_stdout), (stderr, node_stderr) = os.pipe(), os.pipe(), os.pipe()
        streams = (answers, node_stdout, node_stderr)
        child = self._spawner.spawn(
            NODE_ENTRY,
            arguments,
            role=f"node {node}",
            env=os.environ,
            streams=streams,
            files=[self._spawner.requests.fileno()],
        )
        for fd in streams:
            os.close(fd)

        def flush() -> None:
            try:
                self._store_log(machine)
                site.before_storing()
                step = self._spec.step
                if site.in_container and step.metadata_type == "local" and step.datastore_type != "local":
                    self.records.upload_local_metadata(node)
            finally:
                write_all(answer, b".")

        self._children[machine], self.nodes[machine], self._mains[machine] = child, node, generation.main
        self._logs[machine] = log = NodeLog(
            node, self._directory / f"{machine}-{generation.number}", self._console, flush
        )
        log.follow(STDOUT, stdout, earlier[STDOUT] + (b"" if is_back else site.log_beginning))
        log.follow(STDERR, stderr, earlier[STDERR])
        threading.Thread(target=lambda: self._events.put((machine, child.wait())), daemon=True).start()

    def _take_over_log(self, node: int, successor: int) -> dict[int, bytes]:
        """The node's log so far. If its last machine is here too, that first has to let go of its devices."""
        for machine in (
            machine for machine, own in self.nodes.items() if own == node or machine == successor
        ):
            if self._children[machine] is not self._spares.get(machine):
                self._children[machine].send_signal(signal.SIGKILL)
            self._logs[machine].wait_for_end()
            self._store_log(machine)
        task = self.records.task(node, "r")
        return {stream: task.load_logs(["task"], name)[0][1] for stream, name in STREAM_NAMES.items()}

    def _wait(self) -> bool:
        statuses, deadline = self._statuses, None
        while len(statuses) < len(self._children):
            try:
                event = self._events.get(timeout=deadline and max(deadline - time.monotonic(), 0))
            except queue.Empty:
                break
            if event and (status := self._take(*event, is_stopping=bool(deadline))) is not None:
                statuses[event[0]] = status
            if not deadline and (event is None or self._has_main_node_ended()):
                tuning = self._spec.step.tuning
                # Ranks may be saving. A scheduler that sent the signal has a limit of its own.
                saving = tuning.save_grace if self.site.in_container else 0
                deadline = time.monotonic() + saving + tuning.stop_grace + STOP_SECONDS
                for child in self._children.values() if statuses.get(self._speaker) != 0 else ():
                    child.send_signal(signal.SIGTERM)
        return statuses.get(self._speaker) == 0

    def _has_main_node_ended(self) -> bool:
        """For good, so that the other machines here have nothing to wait for."""
        is_shared = len(self._children) > 1 and self._speaker in self._statuses
        if is_shared and self._statuses[self._speaker] == OUTAGE_STATUS:
            return True
        return is_shared and ends_with_main(self._spec, self.records.generation())

    def _take(self, machine: int, event: int | Message, is_stopping: bool) -> int | None:
        """The machine's exit status, unless it goes on as a node."""
        if event == OUTAGE_STATUS:
            self._patience.run_out()
        may_return = self._spec.may_be_replaced(0) or self._spec.can_resize
        if event == LEFT_ITS_TASK and may_return and not is_stopping:
            self._start_spare(machine)
            return None
        if isinstance(event, int):
            status, failure = event, None
        elif isinstance(event, Assignment) and not is_stopping:
            self._start_node(machine, event.node, event.generation, event.replacement)
            return None
        else:
            status = STATUS_OF_SPARE.get(type(event), 1)
            failure = event.failure if isinstance(event, Failed | GivenUp) else None
        if keeper := self._keepers.get(machine):
            keeper.close()
        if spare := self._spares.get(machine):
            spare.send_signal(signal.SIGKILL)  # or the gang would go on waiting for its node to check in
        if status and not is_stopping:
            self.ends[machine] = failure or self._describe_end(machine, status)
            self._on_change()
        return status

    def _describe_end(self, machine: int, status: int) -> Failure:
        if status == OUTAGE_STATUS:
            return outage()
        if log := self._logs.get(machine):
            log.wait_for_end()
        tail = b"\n".join(log.tail if log else ()).decode(errors="replace")
        details = f"The end of its log:\n{tail}" if tail else ""
        summary = f"the node's supervisor {describe_exit(status)}"
        return Failure(
            "lost", summary, details, node=self.nodes.get(machine, machine), host=os.uname().nodename
        )

    def _store_logs_periodically(self) -> None:
        started, pause = time.monotonic(), 0.5
        while not self._is_over.wait(pause):
            began = time.monotonic()
            for machine in list(self._logs):
                self._store_log(machine)
            # A short log is uploaded whole each time, so uploads thin out with the job's age.
            pause = min(0.5 + (began - started) / 60, 15) - (time.monotonic() - began)

    def _require_own_node(self) -> None:
        for machine, node in self.nodes.items() if self.site.in_container else ():
            if not self.records.holds(machine, node):
                raise GangError("another machine has taken the node")

    def _store_log(self, machine: int) -> None:
        node, log = self.nodes[machine], self._logs[machine]
        try:
            # Machines on one computer hand a log over themselves.
            if log.has_news and (not self.site.in_container or self.records.holds(machine, node)):
                log.store(self.records.task(node, "w"))
        except OutageError:
            pass  # The node says so.
        except Exception as error:
            self._console.say(f"The log of node {node} could not be stored: {error}")
