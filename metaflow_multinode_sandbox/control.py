"""The server's control API: inspection and faults. `remote.Remote` calls these methods by name."""

import threading
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import Any

from .batch.api import BatchApi
from .batch.job import BatchJob
from .batch.scheduler import Scheduler
from .batch.views import as_record
from .clients import Identities
from .containers.container import Container
from .containers.image import Images
from .faults import Fault, FaultTable
from .gateway import Gateway
from .records import Json, SandboxError
from .step_functions.executions import Executions


class Control:
    def __init__(
        self,
        identities: Identities,
        faults: FaultTable,
        images: Images,
        scheduler: Scheduler,
        batch: BatchApi,
        gateway: Gateway,
        executions: Executions,
    ) -> None:
        self.blocked: list[str] = []
        self._identities = identities
        self._faults = faults
        self._scheduler = scheduler
        self._changed = scheduler.changed
        self._batch = batch
        self._gateway = gateway
        self._executions = executions
        self.define_image, self.time_out = images.define, executions.time_out
        self.fire_schedule, self.wait_for_execution = executions.fire_schedule, executions.wait

    def add_fault(self, **fields: Any) -> None:
        self._faults.add(Fault(**fields))

    def clear_faults(self, kinds: list[str] | None = None) -> None:
        with self._changed:
            self._faults.clear(kinds)
            self._changed.notify_all()

    def lose_host(self, job_id: str, node: int, sigterm: bool) -> None:
        with self._changed:
            container = self._container(job_id, node)
            self._job(job_id).nodes[node].host_lost = True
            if sigterm:
                container.terminate()
                threading.Timer(self._scheduler.stop_wait, container.kill).start()
            else:
                container.kill()

    def partition(self, job_id: str, node: int, cut: bool) -> None:
        with self._changed:
            self._container(job_id, node).link.partition(cut)

    def fast_forward(self, job_id: str, seconds: float) -> None:
        with self._changed:
            job = self._job(job_id)
            job.clock_offset += seconds
            job.created_at -= int(seconds * 1000)
            self._changed.notify_all()

    def jobs(self, name: str, multinode: bool | None) -> list[Json]:
        with self._changed:
            return [as_record(job) for job in self._select(name, multinode)]

    def job_definitions(self) -> list[Json]:
        with self._changed:
            return list(self._batch.definitions.all)

    def wait_for_job(
        self,
        job: str,
        statuses: list[str],
        multinode: bool | None,
        node: int | None,
        output: str | None,
        reason: str | None,
        timeout: float,
    ) -> Json:
        def reached(candidate: BatchJob) -> bool:
            if reason is not None:
                return reason in (candidate.reason or "")
            nodes = [each for each in candidate.nodes if node in (None, each.index)]
            if output is not None:
                return any(each.container and output in each.container.output() for each in nodes)
            history = candidate.history if node is None else [s for each in nodes for s in each.history]
            return any(status in history for status in statuses)

        def first() -> BatchJob | None:
            return next(filter(reached, self._select(job, multinode)), None)

        with self._changed:
            named = self._scheduler.jobs.get(job)
            self._changed.wait_for(lambda: first() or (named and named.ended), timeout)
            if found := first():
                return as_record(found)
            seen = [f"{each.name} is {each.status} ({each.reason})" for each in self._select(job, multinode)]
            goal = repr(reason or output) if reason or output else " or ".join(statuses)
            message = f"No job {job} reached {goal}: {'; '.join(seen) or 'there is none'}"
            raise SandboxError(message) if named and named.ended else TimeoutError(message)

    def calls(self) -> list[Json]:
        return [asdict(call) for call in list(self._gateway.calls)]

    def blocked_requests(self) -> list[str]:
        return list(self.blocked)

    def reset(self) -> None:
        self._executions.stop_all()
        # What is still winding down must not reach the next test's jobs, faults or call log.
        self._identities.revoke_issued()
        self._scheduler.clear()
        self._faults.clear()
        self._gateway.calls.clear()
        self.blocked.clear()

    def _select(self, pattern: str, multinode: bool | None) -> list[BatchJob]:
        return [
            job
            for job in self._scheduler.jobs.values()
            if (job.id == pattern or fnmatchcase(job.name, pattern)) and multinode in (None, job.multinode)
        ]

    def _job(self, job_id: str) -> BatchJob:
        if job_id not in self._scheduler.jobs:
            raise SandboxError(f"There is no job {job_id}.")
        return self._scheduler.jobs[job_id]

    def _container(self, job_id: str, index: int) -> Container:
        for node in self._job(job_id).nodes:
            if node.index == index and node.container and node.status == "RUNNING":
                return node.container
        raise SandboxError(f"Node {index} of job {job_id} is not running.")
