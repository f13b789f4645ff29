"""Everything that defines one attempt of one gang, as plain data that travels between processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .options import Options

CARD_TYPE = "multinode"


@dataclass(frozen=True)
class Tuning:
    """The settings that nodes need. They travel with the gang, since a container has no profile."""

    stop_grace: float = 1.0
    exit_grace: float = 300.0
    silence_limit: float = 20.0
    hang_warning: float = 120.0
    start_method: str = "fork"
    backend: str | None = None
    keep_checkpoints: int = 2
    checkpoint_memory: int | None = None  # MiB
    progress_interval: float = 20.0
    store_timeout: float = 600.0
    trainer_callbacks: bool = True
    folder_settle: float = 5.0
    scratch_directory: str | None = None
    save_grace: float = 300.0
    outage_limit: float = 3600.0
    late_limit: float = 120.0
    price: float | None = None  # dollars a node-hour
    trackers: bool = True

    @property
    def folder_patience(self) -> float:
        """How long a change waits for a quiet moment, before a snapshot takes it all the same."""
        return 12 * self.folder_settle


@dataclass(frozen=True)
class StepSpec:
    """What is known of a gang step before any run: how to start its tasks, and its rules."""

    flow_name: str
    name: str
    next_step: str
    flow_command: list[str]  # the flow file and its top-level options
    step_arguments: list[str]  # tags and namespace
    datastore_type: str
    datastore_root: str
    metadata_type: str
    options: Options
    tuning: Tuning
    timeout: float | None = None
    retries: int = 0
    catch: dict[str, Any] | None = None  # the attributes of @catch
    has_card: bool = False  # of CARD_TYPE
    terminal: str | None = None  # the device on which a local run was started


@dataclass(frozen=True)
class Hardware:
    """What the scheduler was asked to give each node."""

    gpus: int = 0
    efa_devices: int = 0
    shared_memory_mib: int = 0
    scratch: str | None = None  # where the node sees its host's own disks
    has_own_disk: bool = True  # No other node can have the same scratch directory.


@dataclass(frozen=True)
class Supply:
    """What a scheduler does when a machine is lost."""

    outlives_main: bool = True  # The job goes on without its first machine.
    brings_new: bool = False  # It starts another machine in the lost one's place.
    leaves_strays: bool = False  # A machine that is cut off runs on after its job has ended.
    requeues: bool = False  # It takes machines back with SIGTERM to every process, and runs the job again.


@dataclass(frozen=True)
class Past:
    """What a gang has done in the earlier laps of a job that was queued again."""

    laps: int = 0
    idle_laps: int = 0  # how many of the last ones made no progress
    seconds: float = 0.0
    reported_at: float = 0.0
    checkpoint_at: float = 0.0
    snapshot_at: float = 0.0
    read_back_at: float = 0.0  # Only a file that was written later shows progress.
    best_step: int | None = None


@dataclass(frozen=True)
class GangSpec:
    step: StepSpec
    run_id: str
    control_task_id: str
    input_path: str
    num_nodes: int  # one for each item
    attempt: int = 0
    origin_run_id: str | None = None
    task_metadata: dict[str, str] = field(default_factory=dict)
    hardware: Hardware | None = None  # None in a local run and in a rehearsal
    submitted_at: float | None = None  # when its job entered the queue
    job_time_limit: Sequence[float] | None = None  # when the scheduler began to count, and its seconds
    machines_leave_at: float | None = None
    supply: Supply = Supply()
    price: float | None = None  # dollars a node-hour, if the scheduler knows better than `Tuning.price`
    absent: tuple[int, ...] = ()  # the machines that the job did not get
    past: Past = Past()

    @property
    def can_resize(self) -> bool:
        return len(self.sizes) > 1

    @property
    def num_machines(self) -> int:
        return self.num_nodes + self.step.options.spare_nodes

    @property
    def sizes(self) -> range:
        """The numbers of nodes with which the gang may train."""
        return range(self.step.options.min_nodes or self.num_nodes, self.num_nodes + 1)

    @property
    def may_lack(self) -> int:
        """How many of its machines it can do without."""
        return self.num_machines - self.sizes.start

    @property
    def has_substitutes(self) -> bool:
        """Whether it can outlive a node."""
        return self.may_lack > 0 or (self.supply.brings_new and self.step.options.max_restarts > 0)

    def may_be_replaced(self, node_rank: int) -> bool:
        return self.has_substitutes and (node_rank > 0 or self.supply.outlives_main)

    @property
    def patience_for_machine(self) -> float:
        """How long the gang waits for one to take a lost node's place."""
        options = self.step.options
        return options.start_timeout + (options.queue_timeout or 0) * self.supply.brings_new

    def task_id(self, node_rank: int) -> str:
        if node_rank == 0:
            return self.control_task_id
        # `resume` clones nodes under their old ids, which a new gang must not take.
        run = f"-{self.run_id}" if self.origin_run_id else ""
        return f"{self.control_task_id}{run}-node-{node_rank}"

    @property
    def task_ids(self) -> list[str]:
        return [self.task_id(node_rank) for node_rank in range(self.num_nodes)]

    @property
    def task_paths(self) -> list[str]:
        return [f"{self.run_id}/{self.step.name}/{task_id}" for task_id in self.task_ids]

    def task_command(self, node_rank: int, extra_options: Sequence[str] = ()) -> list[str]:
        """Metaflow's own `step` command for a node, less the interpreter."""
        resumed = ["--clone-run-id", self.origin_run_id] if self.origin_run_id else []
        return [
            *self.step.flow_command,
            *extra_options,
            *("step", self.step.name),
            *("--run-id", self.run_id),
            *("--task-id", self.task_id(node_rank)),
            *("--input-paths", self.input_path),
            *("--split-index", str(node_rank)),
            *("--retry-count", str(self.attempt)),
            *("--max-user-code-retries", str(self.step.retries)),
            *resumed,
            *self.step.step_arguments,
        ]
