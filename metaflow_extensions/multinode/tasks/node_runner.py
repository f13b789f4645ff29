"""Runs the nodes that one machine holds: all of them in a local run, one in a container."""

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
from typing import TYPE_CHECKING

from ..frameworks import get_framework
from ..gang.errors import GangError
from ..gang.failure import Failure, describe_exit, from_setup_error
from ..gang.machine.devices import discover_machine
from ..gang.machine.placement import NodePlacement, place_node
from ..gang.node.lines import write_all
from ..gang.node.output import STDERR, STDOUT
from ..gang.processes import reaping
from ..gang.processes.spawner import Child, ForkServer, Spawner
from ..gang.spec import GangSpec, StepSpec
from ..storage.folders.disk import Claim
from .logs.console import Console
from .logs.node_log import NodeLog

if TYPE_CHECKING:
    from .records import Records

NODE_ENTRY = "metaflow_extensions.multinode.tasks.node:main"
# How long nodes may take to end when told to, beyond their ranks' grace.
STOP_SECONDS = 3.0


@dataclass(frozen=True)
class Site:
    """What the scheduler knows of this machine's place in the gang."""

    node_ranks: Sequence[int]
    launch_id: str
    main_ip: str
    bind_address: str
    in_container: bool = False
    ignore_gpus: bool = False
    task_metadata: Mapping[str, str] = field(default_factory=dict)
    log_beginning: bytes = b""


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
        self._events: queue.SimpleQueue[tuple[int, int] | None] = queue.SimpleQueue()
        self._children: dict[int, Child] = {}
        self._logs: dict[int, NodeLog] = {}
        self._is_over = threading.Event()
        self.stop_reason: str | None = None
        self.ends: dict[int, Failure] = {}  # of the nodes that failed before we told any to stop, in order

    @cached_property
    def records(self) -> "Records":
        # Late, so that Metaflow is imported here while the fork server imports the framework.
        from .records import Records

        return Records(self._spec, self.site.launch_id)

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
            placed = place_nodes(step, len(site.node_ranks), os.environ, site.ignore_gpus, site.in_container)
        except Exception as error:
            self.ends[site.node_ranks[0]] = from_setup_error(error, site.node_ranks[0], os.uname().nodename)
            succeeded.set_result(False)
            return succeeded
        # One order for sets on all nodes, and in every retry and resumed run, which share checkpoints.
        os.environ["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED") or "0"
        reaping.adopt_orphans()
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="multinode-")))
            self._scratch = _claim_scratch(step, stack)
            fork_server = ForkServer(
                framework=framework,
                # A flow file may set Metaflow's variables before it imports it. A local run has them already.
                modules=[] if site.in_container else [NODE_ENTRY.partition(":")[0]],
                fork=step.tuning.start_method == "fork",
                directory=flow_directory,
                # Maths libraries read this as they load.
                env=os.environ | {k: v for k, v in placed[0].ranks[0].env.items() if k == "OMP_NUM_THREADS"},
            )
            stack.callback(self._clean_up, fork_server)
            for node, placement in zip(site.node_ranks, placed, strict=True):
                self._start_node(fork_server.spawner, node, placement, directory)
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
        reaping.kill_descendants()
        for node, log in self._logs.items():
            log.wait_for_end()
            self._store_log(node)

    def _start_node(self, spawner: Spawner, node: int, placement: NodePlacement, directory: Path) -> None:
        (answers, answer), (stdout, node_stdout), (stderr, node_stderr) = os.pipe(), os.pipe(), os.pipe()
        site = self.site
        arguments = {
            "spec": asdict(self._spec),
            "node_rank": node,
            "placement": asdict(placement),
            "scratch": self._scratch | {"slot": str(site.node_ranks.index(node))},
            "launch_id": site.launch_id,
            "main_ip": site.main_ip,
            "bind_address": site.bind_address,
            "task_metadata": dict(site.task_metadata),
        }
        streams = (answers, node_stdout, node_stderr)
        child = spawner.spawn(
            NODE_ENTRY,
            arguments,
            role=f"node {node}",
            env=os.environ,
            streams=streams,
            files=[spawner.requests.fileno()],
        )
        for fd in streams:
            os.close(fd)

        def flush() -> None:
            try:
                self._store_log(node)
                if site.in_container and self._spec.step.metadata_type == "local":
                    self.records.upload_local_metadata(node)
            finally:
                write_all(answer, b".")

        self._children[node] = child
        self._logs[node] = log = NodeLog(node, directory, self._console, flush)
        log.follow(STDOUT, stdout, site.log_beginning)
        log.follow(STDERR, stderr)
        threading.Thread(target=lambda: self._events.put((node, child.wait())), daemon=True).start()

    def _wait(self) -> bool:
        # Where the main node is here, it speaks for all: it ends last, and succeeds only if they did.
        first, statuses, deadline = self.site.node_ranks[0], dict[int, int](), None
        while len(statuses) < len(self._children):
            try:
                event = self._events.get(timeout=deadline and max(deadline - time.monotonic(), 0))
            except queue.Empty:
                break
            if event:
                node, status = event
                statuses[node] = status
                if status and not deadline:
                    self.ends[node] = self._describe_end(node, status)
                    self._on_change()
            if not deadline and (event is None or first in statuses):
                deadline = time.monotonic() + self._spec.step.tuning.stop_grace + STOP_SECONDS
                for child in self._children.values() if statuses.get(first) != 0 else ():
                    child.send_signal(signal.SIGTERM)
        return statuses.get(first) == 0

    def _describe_end(self, node: int, status: int) -> Failure:
        self._logs[node].wait_for_end()
        tail = b"\n".join(self._logs[node].tail).decode(errors="replace")
        details = f"The end of its log:\n{tail}" if tail else ""
        summary = f"the node's supervisor {describe_exit(status)}"
        return Failure("lost", summary, details, node=node, host=os.uname().nodename)

    def _store_logs_periodically(self) -> None:
        started, pause = time.monotonic(), 0.5
        while not self._is_over.wait(pause):
            began = time.monotonic()
            for node in self._logs:
                self._store_log(node)
            # Each upload is the whole log, so they thin out with the job's age and their own cost.
            now = time.monotonic()
            pause = max(min(0.5 + (now - started) / 60, 15), (now - began) * 20)

    def _store_log(self, node: int) -> None:
        try:
            self._logs[node].store(self.records.task(node, "w"))
        except Exception as error:
            self._console.say(f"The log of node {node} could not be stored: {error}")
