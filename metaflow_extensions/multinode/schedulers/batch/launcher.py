"""Submits one attempt of a gang to Batch, or finds it there, and watches it to its end."""

import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from ...gang.errors import GangError
from ...gang.failure import Failure
from ...gang.spec import GangSpec
from ...tasks.logs.console import Console
from ...tasks.records import Records
from .. import conclusion
from ..interrupts import StopRequest
from ..step_functions.guard import guard_request
from . import endings
from .api import ENDED, OUR_REASON, QUEUED, BatchApi, Job, Unavailable
from .instructions import store_instructions
from .log_tail import LogTail
from .request import JobTemplate, job_name, job_name_prefix, submit_request, usable_choices
from .status_line import StatusLine

MAX_POLL_SECONDS = 10.0
# A laptop that loses its network for a while should find its gang still running.
GIVE_UP_SECONDS = 1800.0
# After a verdict of failure, the main node has its task, log and card to store.
WIND_UP_SECONDS = 180.0
# How long Batch has to fail a job that was ended in the queue, before we go on as if it had.
WITHDRAWAL_SECONDS = 60.0


@dataclass(frozen=True)
class Result:
    failure: Failure | None
    may_retry: bool = True


def end_jobs(
    api: BatchApi, plan: JobTemplate, spec: GangSpec, reason: str, spare: str | None = None
) -> list[str]:
    """Terminate the live jobs of all of this gang's attempts. They are found by name, so none is missed."""
    live = [
        job["jobId"]
        for queue in dict.fromkeys(choice.queue for choice in plan.choices)
        for job in api.find(queue, job_name_prefix(plan, spec) + "*")
        if job["status"] not in ENDED and job["jobId"] != spare
    ]
    for job_id in live:
        api.terminate(job_id, reason)
    return live


class Launcher:
    def __init__(
        self,
        spec: GangSpec,
        plan: JobTemplate,
        console: Console,
        stop: StopRequest,
        launcher_job_id: str | None = None,
    ) -> None:
        """The gang stops by itself if the job `launcher_job_id` ends."""
        self._spec, self._plan, self._console, self._stop = spec, plan, console, stop
        self._launcher_job_id = launcher_job_id
        self._api = BatchApi()
        self._records = Records(spec)
        self._job_id: str | None = None
        self._withdrawn_at: dict[str, float] = {}

    def run(self) -> Result:
        """Raises Stopped, with the job still alive, when asked to stop."""
        self._records.begin_attempt()
        usable = usable_choices(self._plan, self._spec.num_nodes)
        for index in usable:
            found = self._find(index)
            self._job_id = found or self._submit(index)
            records = Records(self._spec, self._job_id)
            tail = LogTail(records, self._console)
            job, first_end = self._watch(self._job_id, records, tail, is_inherited=bool(found))
            interruption = endings.interruption(job)
            if not endings.found_no_capacity(job):
                break
            wanted = self._plan.choices[index].instance_type or f"queue {self._plan.choices[index].queue}"
            interruption = endings.capacity_failure(job, wanted)
            if index != usable[-1]:
                self._console.say(f"No capacity for {wanted}. Trying the next instance type.")
        tail.finish()
        if self._launcher_job_id is None and self._spec.step.metadata_type == "local":
            records.download_local_metadata()
        if job["status"] == "SUCCEEDED":
            return Result(None)

        def end_of(node: int) -> Failure | None:
            return None if interruption else records.end(node) or endings.node_failure(self._api, job, node)

        failure = conclusion.find_root_cause(records, end_of, first_end, interruption)
        conclusion.announce(records, failure, self._console)
        return Result(failure, may_retry=not endings.was_ended_by_someone(job))

    def terminate(self, reason: str) -> None:
        if self._job_id:
            self._api.terminate(self._job_id, reason)
        # A submission may have gone through without our hearing of it.
        end_jobs(self._api, self._plan, self._spec, reason, spare=self._job_id)

    def _find(self, index: int) -> str | None:
        """The job that an earlier life of this launcher submitted."""
        job_id = self._records.get(f"job_{index}")
        if job_id is None:
            found = self._api.find(self._plan.choices[index].queue, job_name(self._plan, self._spec, index))
            job_id = found[0]["jobId"] if found else None
        if job_id:
            self._console.say(f"Found the gang's Batch job {job_id}.")
        return job_id and str(job_id)

    def _submit(self, index: int) -> str:
        if self._spec.attempt:
            for leftover in end_jobs(self._api, self._plan, self._spec, "a new attempt is starting"):
                self._wait_for_end(leftover)
        spec = replace(self._spec, hardware=self._plan.choices[index].hardware, submitted_at=time.time())
        order = {"spec": asdict(spec), "launcher_job_id": self._launcher_job_id}
        request = submit_request(
            self._plan, self._spec, index, store_instructions(self._records.datastore, order)
        )
        if self._launcher_job_id:
            self._post_guard(self._launcher_job_id, request)
        self._stop.pause(0)
        self._job_id = job_id = self._api.submit(request)
        self._records.put(f"job_{index}", job_id)
        self._console.say(
            f"Submitted Batch job {job_id}: {self._spec.num_nodes} x "
            f"{self._plan.choices[index].instance_type or 'node'} on queue {request['jobQueue']}."
        )
        return job_id

    def _post_guard(self, launcher_job_id: str, gang_request: dict[str, Any]) -> None:
        """Before the gang, so that there is no moment at which it waits unguarded."""
        try:
            if not (launcher := self._api.describe(launcher_job_id)):
                raise Unavailable(f"Batch does not know job {launcher_job_id}")
            self._api.submit(guard_request(launcher, gang_request))
        except GangError as error:
            self._console.say(f"Warning: if this launcher is lost, its gang may stay in the queue: {error}.")

    def _watch(
        self, job_id: str, records: Records, tail: LogTail, *, is_inherited: bool
    ) -> tuple[Job, int | None]:
        """The ended job, and a node that failed before any verdict. Batch would have ignored a child."""
        status_line, started = StatusLine(self._console), time.monotonic()
        answered_at, first_end, end_at, end_reason = started, None, None, ""
        queue_timeout = self._spec.step.options.queue_timeout
        while True:
            now = time.monotonic()
            try:
                if not (job := self._api.describe(job_id)):
                    raise Unavailable(f"Batch does not know job {job_id}")
                if job["status"] in ENDED:
                    return job, first_end
                if self._lingers_withdrawn(job):
                    reason = OUR_REASON + end_reason if end_reason else "it was ended in the queue"
                    return job | {"status": "FAILED", "statusReason": reason.strip()}, first_end
                status_line.update(job)
                if self._api.may_have_submitted_twice:
                    end_jobs(self._api, self._plan, self._spec, "submitted twice", spare=job_id)
                if job["status"] == "RUNNING":
                    tail.start()
                    if not end_reason and (node := self._api.first_failed_node(job_id)):
                        first_end, end_at = (
                            (None, now + WIND_UP_SECONDS) if records.failure() else (node, now)
                        )
                        end_reason = f"node {node} failed"
                elif job["status"] in QUEUED and queue_timeout and not end_reason:
                    # A laptop's clock may disagree with AWS's, but only a launcher on AWS inherits a job.
                    waited = time.time() - job["createdAt"] / 1000 if is_inherited else now - started
                    if waited >= queue_timeout:
                        end_at, reason = now, job.get("statusReason", "")
                        end_reason = f"{endings.NO_CAPACITY}, {queue_timeout:g} s. {reason}"
                if end_at is not None and now >= end_at:
                    self._api.terminate(job_id, end_reason.strip())
                    end_at = None
                answered_at = now
            except Unavailable as error:
                if now - answered_at > GIVE_UP_SECONDS:
                    raise GangError(
                        f"{error}. Job {job_id} may still run: end it with `batch kill`"
                    ) from None
                status_line.complain(str(error), silent_for=now - answered_at)
            self._stop.pause(min(0.5 + status_line.seconds_in_state / 20, MAX_POLL_SECONDS))

    def _wait_for_end(self, job_id: str) -> None:
        while not (
            (job := self._api.describe(job_id)) and (job["status"] in ENDED or self._lingers_withdrawn(job))
        ):
            self._stop.pause(1)

    def _lingers_withdrawn(self, job: Job) -> bool:
        if not endings.is_withdrawn(job):
            return False
        since = self._withdrawn_at.setdefault(job["jobId"], time.monotonic())
        return time.monotonic() - since >= WITHDRAWAL_SECONDS
