"""The small JSON records that a gang keeps beside its tasks in the datastore."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property
from typing import Any

from .. import internals
from ..gang.errors import GangError
from ..gang.failure import Failure
from ..gang.node.supervisor import Invitation
from ..gang.spec import GangSpec

VERSION = 1
ROOT_CAUSE_FIELD = "multinode-root-cause"  # in a task's metadata
DATASTORE_THREADS = 16


class Records:
    def __init__(self, spec: GangSpec, launch_id: str = "") -> None:
        """`launch_id` tells apart the jobs of one attempt, when the first found no capacity."""
        self.spec = spec
        self._launch_id = launch_id
        step = spec.step
        self.datastore = internals.open_datastore(step.flow_name, step.datastore_type, step.datastore_root)

    @cached_property
    def metadata(self) -> Any:
        return internals.open_metadata(self.spec.step.flow_name, self.spec.step.metadata_type, self.datastore)

    def task(self, node: int, mode: str, attempt: int | None = None) -> Any:
        """A node's task, finished or not, by default at this attempt."""
        spec = self.spec
        attempt = spec.attempt if attempt is None else attempt
        return self.datastore.get_task_datastore(
            spec.run_id, spec.step.name, spec.task_id(node), attempt=attempt, mode=mode, data_metadata={}
        )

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

    def put(self, name: str, value: Any, node: int = 0) -> None:
        self.task(node, "w").save_metadata({_file_name(name): {"version": VERSION, "value": value}})

    def get(self, name: str, node: int = 0) -> Any:
        try:
            record = self.task(node, "r").load_metadata([_file_name(name)])[_file_name(name)]
        except json.JSONDecodeError:
            return None  # Still being written: the local datastore of Metaflow 2.19.0 writes in place.
        if record and record["version"] > VERSION:
            raise GangError(
                f"A newer metaflow-multinode wrote this gang's {name} record. Upgrade to read it."
            )
        return record["value"] if record else None

    def publish(self, invitation: Invitation) -> None:
        self.put(f"invitation_{self._launch_id}", asdict(invitation))

    def invitation(self) -> Invitation | None:
        found = self.get(f"invitation_{self._launch_id}")
        return Invitation(**found) if found else None

    def record_failure(self, node: int, failure: Failure) -> None:
        self.put(f"failure_{self._launch_id}", asdict(failure), node)

    def failure(self, node: int = 0) -> Failure | None:
        """What a node knew when it failed."""
        found = self.get(f"failure_{self._launch_id}", node)
        return Failure.from_json(found) if found else None

    def record_end(self, node: int, failure: Failure) -> None:
        self.put(f"end_{self._launch_id}", asdict(failure), node)

    def end(self, node: int) -> Failure | None:
        """How a node ended, as its container's first process saw it."""
        found = self.get(f"end_{self._launch_id}", node)
        return Failure.from_json(found) if found else None

    def record_root_cause(self, failure: Failure) -> None:
        """The launcher's last word on the attempt."""
        self.put("root_cause", asdict(failure))

    def root_cause(self) -> Failure | None:
        found = self.get("root_cause")
        return Failure.from_json(found) if found else None


def _file_name(name: str) -> str:
    return f"multinode_{name}.json"
