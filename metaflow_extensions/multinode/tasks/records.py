"""The small JSON records that a gang keeps beside its tasks in the datastore."""

import io
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property
from typing import Any, cast

from .. import internals
from ..gang.control.board import Invitation
from ..gang.errors import GangError
from ..gang.failure import Failure
from ..gang.membership.generation import Generation
from ..gang.plain import readable, revive
from ..gang.spec import GangSpec
from ..storage.s3 import S3Store
from ..storage.store import BlobStore, DirectoryStore
from . import checkpoint_places

VERSION = 2
# A flow that an earlier release deployed runs on with that release, and must still hear people's commands.
UNCHANGED = {"stop": 1, "question": 1}
ROOT_CAUSE_FIELD = "multinode-root-cause"  # in a task's metadata
DATASTORE_THREADS = 16


class TaskRecords:
    """Those of a whole gang, which lie beside the task of its main node."""

    def __init__(self, datastore: Any, run_id: str, step_name: str, task_id: str, attempt: int) -> None:
        self.datastore, self._step_path = datastore, (run_id, step_name)
        self._task_id, self._attempt = task_id, attempt

    def put(self, name: str, value: Any, attempt: int | None = None) -> None:
        _write(self._open(self._task_id, "w", attempt), name, value)

    def get(self, name: str, attempt: int | None = None) -> Any:
        return _read(self._open(self._task_id, "r", attempt), name)

    def request_stop(self, reason: str) -> None:
        """A person's request holds for every attempt, so it lies beside the first."""
        self.put("stop", reason, attempt=0)

    def stop_request(self) -> Failure | None:
        reason = self.get("stop", attempt=0)
        return Failure("stopped", reason) if reason else None

    def places(self) -> list[str]:
        """The gang's `checkpoint_urls`, once a main node has started."""
        found = (self.get("places", attempt) for attempt in reversed(range(self._attempt + 1)))
        return next(filter(None, found), [])

    def put_metrics(self, key: str, content: bytes) -> None:
        self._metrics.put(key, io.BytesIO(content))

    @cached_property
    def _metrics(self) -> BlobStore:
        return checkpoint_places.open_store(checkpoint_places.beside(self.places()[0], "metrics"))

    def root_cause(self) -> Failure | None:
        found = self.get("root_cause")
        return revive(Failure, found) if found else None

    def has_ended(self) -> bool:
        """The main node stores its task last."""
        return internals.is_done(self._open(self._task_id, "r", None))

    def has_succeeded(self) -> bool:
        if not self.has_ended():
            return False
        task = self.datastore.get_task_datastore(*self._step_path, self._task_id, attempt=self._attempt)
        return bool(task["_task_ok"])

    def _open(self, task_id: str, mode: str, attempt: int | None) -> Any:
        attempt = self._attempt if attempt is None else attempt
        return self.datastore.get_task_datastore(
            *self._step_path, task_id, attempt=attempt, mode=mode, data_metadata={}
        )


class Records(TaskRecords):
    def __init__(self, spec: GangSpec, launch_id: str = "") -> None:
        """`launch_id` tells apart the jobs of one attempt, when the first found no capacity."""
        self.spec, step = spec, spec.step
        self.move_to(launch_id)
        datastore = internals.open_datastore(step.flow_name, step.datastore_type, step.datastore_root)
        checkpoint_places.outlast_outages(datastore, checkpoint_places.patience)
        super().__init__(datastore, spec.run_id, step.name, spec.control_task_id, spec.attempt)

    def move_to(self, launch_id: str) -> None:
        """Each later lap of a job that is queued again has records of its own, as `JOB+LAP`."""
        self.launch_id, self.job_id = launch_id, launch_id.partition("+")[0]
        self._generation = Generation.first(self.spec.num_nodes, self.spec.absent)

    @cached_property
    def metadata(self) -> Any:
        return internals.open_metadata(self.spec.step.flow_name, self.spec.step.metadata_type, self.datastore)

    def task(self, node: int, mode: str, attempt: int | None = None) -> Any:
        """A node's task, finished or not, by default at this attempt."""
        return self._open(self.spec.task_id(node), mode, attempt)

    def begin_attempt(self) -> None:
        """Mark the attempt on every node, and any earlier one whose launcher died before it could.

        Metaflow never looks past an attempt that a task has missed, and would give the join a failed one.
        """

        def mark(node: int) -> None:
            for earlier in range(self.spec.attempt):
                if not internals.has_begun(self.task(node, "r", earlier)):
                    self.task(node, "w", earlier).init_task()
            self.task(node, "w").init_task()

        with ThreadPoolExecutor(DATASTORE_THREADS) as pool:
            list(pool.map(mark, range(self.spec.num_nodes)))

    def upload_local_metadata(self, node: int) -> None:
        """With no metadata service, a container's metadata goes home through the datastore."""
        internals.upload_local_metadata(self.task(node, "w"))

    def download_local_metadata(self) -> None:
        for node in range(self.spec.num_nodes):
            internals.download_local_metadata(self.task(node, "r"))

    def publish(self, invitation: Invitation, main: int) -> None:
        self.put(self._name_of("invitation", 0, main), asdict(invitation))

    def invitation(self, main: int) -> Invitation | None:
        found = self.get(self._name_of("invitation", 0, main))
        return Invitation(**found) if found else None

    def generation(self) -> Generation:
        """The latest."""
        latest = self._generation
        while self.spec.has_substitutes and (found := self.get(self._generation_name(latest.number + 1))):
            self._generation = latest = revive(Generation, found)
        return latest

    def propose(self, generation: Generation) -> bool:
        """Whether this is what stands under its number."""
        return (
            revive(Generation, self.claim(self._generation_name(generation.number), asdict(generation)))
            == generation
        )

    def machine(self, node: int) -> int:
        """For a node that a smaller gang lacks, a number that no machine has."""
        machines = self.generation().machines
        return machines[node] if node < len(machines) else -1

    def holds(self, machine: int, node: int) -> bool:
        """False once another machine has the node or the job is over. This one must then write nothing."""
        return not self.is_closed() and (not self.spec.may_be_replaced(node) or self.machine(node) == machine)

    def close(self) -> None:
        """For whoever is about to carry on from the job, or from this lap of it."""
        self.put(f"closed_{self.launch_id}", True)

    def is_closed(self) -> bool:
        return self.spec.supply.leaves_strays and bool(self.get(f"closed_{self.launch_id}"))

    def pause(self, reason: str) -> None:
        """The job is to run again. Its nodes store no task, since the attempt goes on."""
        self.put(f"pause_{self.launch_id}", reason)

    def why_paused(self) -> str | None:
        return self.get(f"pause_{self.launch_id}") if self.spec.supply.requeues else None

    def enlist(self, place: int, identity: str) -> int:
        """The number of a machine whose scheduler may have started others in its place before it."""
        numbers = itertools.count(place, self.spec.num_machines)
        return next(each for each in numbers if self.claim(self._machine_name(each), identity) == identity)

    def machine_of(self, place: int, identity: str) -> tuple[int, bool]:
        """The number that it has enlisted under or would have, and whether it has."""
        while (found := self.get(self._machine_name(place))) not in (None, identity):
            place += self.spec.num_machines
        return place, found is not None

    def relay(self, machine: int, end: Failure) -> None:
        """For a launcher, which can see why a machine ended. The gang only says so when it replaces it."""
        self.put(f"news_{self.launch_id}_{machine}", asdict(end))

    def news_of(self, machine: int) -> Failure | None:
        found = self.get(f"news_{self.launch_id}_{machine}")
        return revive(Failure, found) if found else None

    def _generation_name(self, number: int) -> str:
        return f"generation_{self.launch_id}_{number}"

    def _machine_name(self, machine: int) -> str:
        return f"machine_{self.launch_id}_{machine}"

    def claim(self, name: str, value: Any) -> Any:
        """Write the record unless it exists. Returns the value that stands."""
        content = json.dumps({"version": VERSION, "value": value}).encode()
        while (found := self.get(name)) is None:
            self._own_folder.create(f"{self.spec.attempt}.{_file_name(name)}", content)
        return found

    @cached_property
    def _own_folder(self) -> S3Store | DirectoryStore:
        url = internals.datastore_url(self.datastore, self.spec.task_paths[0])
        return cast(S3Store | DirectoryStore, checkpoint_places.open_store(url))

    def record_failure(self, node: int, failure: Failure, machine: int) -> None:
        self._record_of_node("failure", node, failure, machine)

    def failure(self, node: int = 0) -> Failure | None:
        """What a node knew when it failed."""
        return self._of_node("failure", node)

    def record_end(self, node: int, failure: Failure, machine: int) -> None:
        self._record_of_node("end", node, failure, machine)

    def end(self, node: int) -> Failure | None:
        """How a node ended, as its container's first process saw it."""
        return self._of_node("end", node)

    def _record_of_node(self, kind: str, node: int, failure: Failure, machine: int) -> None:
        if self.holds(machine, node):
            _write(self.task(node, "w"), self._name_of(kind, node, machine), asdict(failure))

    def _of_node(self, kind: str, node: int) -> Failure | None:
        found = _read(self.task(node, "r"), self._name_of(kind, node, self.machine(node)))
        return revive(Failure, found) if found else None

    def _name_of(self, kind: str, node: int, machine: int) -> str:
        return f"{kind}_{self.launch_id}" + (f"_{machine}" if machine != node else "")

    def record_root_cause(self, failure: Failure) -> None:
        """The launcher's last word on the attempt."""
        self.put("root_cause", asdict(failure))


class Fence:
    """Raises once another machine has the node. It can be pickled, and opens the records only if it must."""

    def __init__(self, spec: GangSpec, launch_id: str, machine: int, node: int) -> None:
        self._spec, self._launch_id, self._machine, self._node = spec, launch_id, machine, node

    def __call__(self) -> None:
        may_lose_node = self._spec.may_be_replaced(self._node) or self._spec.supply.leaves_strays
        if may_lose_node and not self._records.holds(self._machine, self._node):
            raise GangError(f"this machine is no longer node {self._node}, so it stores nothing more")

    def __reduce__(self) -> tuple[Any, ...]:
        return Fence, (self._spec, self._launch_id, self._machine, self._node)

    @cached_property
    def _records(self) -> Records:
        return Records(self._spec, self._launch_id)


def _write(task: Any, name: str, value: Any) -> None:
    task.save_metadata({_file_name(name): {"version": UNCHANGED.get(name, VERSION), "value": value}})


def _read(task: Any, name: str) -> Any:
    try:
        record = task.load_metadata([_file_name(name)])[_file_name(name)]
    except json.JSONDecodeError:
        return None  # Still being written: the local datastore of Metaflow 2.19.0 writes in place.
    return readable(record, VERSION, f"this gang's {name} record")["value"] if record else None


def _file_name(name: str) -> str:
    return f"multinode_{name}.json"
