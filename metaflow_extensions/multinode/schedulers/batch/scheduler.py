"""AWS Batch as a scheduler: each attempt of a gang is one multi-node parallel job."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from metaflow.util import get_username

from ... import internals, settings
from ...gang.errors import GangError
from ...gang.failure import Failure
from ...gang.options import Options
from ...gang.plain import Json
from ...gang.spec import GangSpec, Supply
from ...tasks.logs.console import Console
from ...tasks.records import Records
from ..containers import store_instructions
from ..interface import Configure, Request, Scheduler, Status, Unavailable
from ..interrupts import StopRequest
from ..steps import retry_delay
from . import endings, job_template
from .api import ENDED, NO_JOB, OUR_REASON, QUEUED, BatchApi, Job, connect
from .queues import Catalogue
from .request import JobTemplate, job_name_prefix, submit_request, usable_choices
from .status_line import StatusLine, explain
from .step_preflight import require_aws

# How long Batch has to fail a job that was ended in the queue, before we go on as if it had.
WITHDRAWAL_SECONDS = 60.0
# A job can be missing from Batch's replies when it is new, and a day or more after its end.
NEW_SECONDS, KEPT_SECONDS = 60.0, 86400.0
# EC2 begins to terminate a Capacity Block's instances this long before its end.
BLOCK_ENDS_EARLY_SECONDS = 1800


class BatchScheduler(Scheduler):
    """`config` has a JobTemplate, the `delay` before a retry, and the `launcher_job_id` to end with."""

    name = "Batch"
    outlives_launcher = runs_package = needs_s3 = True
    supply = Supply(outlives_main=False)
    how_to_stop_by_hand = "end it with `batch kill`"
    planner, doctor = f"{__package__}.plan", f"{__package__}.doctor.examination:examine_steps"

    def __init__(self, spec: GangSpec, config: Json, console: Console, stop: StopRequest) -> None:
        super().__init__(spec, config, console, stop)
        self._job_id = self._stop_reason = ""
        self._withdrawn_at: dict[str, float] = {}

    @cached_property
    def api(self) -> BatchApi:
        return BatchApi()

    @cached_property
    def _template(self) -> JobTemplate:
        return JobTemplate.from_json(self.config["template"])

    @staticmethod
    def preflight(step: Any, options: Options, say: Callable[[str], None]) -> Configure:
        candidates = job_template.candidates(step.decorators, options)
        choices = job_template.register_choices(step, options, candidates, say)

        def configure(spec: GangSpec, environ: Mapping[str, str]) -> Json:
            package = internals.uploaded_package(internals.find_decorator(step.decorators, "batch"))
            template = job_template.build_template(step, choices, package, user=get_username())
            # Built here for its checks, so that a refusal ends the run at once and is not retried.
            submit_request(template, spec, usable_choices(template, spec)[0], package.url)
            if settings.is_rehearsal() and (gpus := candidates[0].container.gpus):
                say(f"Rehearsal: step {spec.step.name} asks for {gpus} GPUs a node, and runs on the CPU.")
            return {"template": asdict(template), "delay": retry_delay(step, spec)}

        return configure

    @staticmethod
    def before_resume(command: list[str]) -> None:
        require_aws(command)  # Without credentials, Metaflow would try for minutes to read the old run.

    def requests(self) -> list[Request]:
        return [
            Request(
                index,
                self._template.choices[index].machines,
                submit_request(self._template, self.spec, index),
            )
            for index in usable_choices(self._template, self.spec, self.console.say)
        ]

    def submit(self, request: Request) -> str:
        self.wait_before_retry()
        self._request, self._job_id, self._stop_reason = request, "", ""
        records = Records(self.spec)
        self._job_id = self._find(records)
        self._is_inherited = bool(self._job_id)
        if not self._is_inherited:
            self._send(records)
        self._follow(request.machines, time.time())
        return self._job_id

    def handle(self) -> Json:
        return {"submitted_at": self._submitted_at}

    def attach(self, job_id: str, machines: str, handle: Json) -> None:
        self._job_id, self._is_inherited = job_id, True
        self._follow(machines, handle["submitted_at"])

    def reconnect(self) -> None:
        self.api.client = connect("batch")

    def observe(self) -> Status:
        age = time.time() - self._submitted_at
        if not (job := self.api.describe(self._job_id)):
            if NEW_SECONDS < age < KEPT_SECONDS:
                raise Unavailable(f"Batch does not know job {self._job_id}. Check your region and account")
            return Status("failed", is_forgotten=True) if age >= KEPT_SECONDS else Status("starting")
        if self._lingers_withdrawn(job):
            reason = OUR_REASON + self._stop_reason if self._stop_reason else "it was ended in the queue"
            job |= {"status": "FAILED", "statusReason": reason}
        self._job = job
        if job["status"] in ENDED:
            return endings.final_status(job, self._machines)
        self._status_line.update(job)
        if self.api.may_have_submitted_twice:
            self._end_other_jobs("submitted twice")
        status = Status("starting", is_ending=bool(job.get("isTerminated") or job.get("isCancelled")))
        if job["status"] in QUEUED:
            reason = job.get("statusReason", "")
            advice = explain(reason) or "Raise queue_timeout, or run `metaflow multinode doctor`."
            # A laptop's clock may disagree with AWS's, so they are compared only where there is no other way.
            waited = time.time() - job["createdAt"] / 1000 if self._is_inherited else age
            return replace(status, state="queued", reason=reason, advice=advice, queued_for=waited)
        if job["status"] != "RUNNING":
            return status
        # Batch itself would ignore a failed child. It ends the job if the main node fails.
        failed = self.api.failed_nodes(self._job_id)
        return replace(status, state="running", failed_machines=() if 0 in failed else failed)

    def stop(self, reason: str) -> None:
        self._stop_reason = self._stop_reason or reason
        if self._job_id:
            self.api.terminate(self._job_id, reason)
        if self.config:  # A submission may have gone through without our hearing of it.
            self._end_other_jobs(reason)

    def end_of(self, machine: int) -> Failure | None:
        return endings.node_failure(self.api, self._job, machine)

    def before_sending(self, body: Json) -> None:
        """A subclass's chance to act before the job exists."""

    def _follow(self, machines: str, submitted_at: float) -> None:
        self._machines, self._submitted_at = machines, submitted_at
        self._status_line = StatusLine(self.console)

    def _find(self, records: Records) -> str:
        """The job that an earlier start of this launcher submitted, if any."""
        body, job_id = self._request.body, records.get(f"job_{self._request.choice}")
        if job_id is None:
            job_id = next((job["jobId"] for job in self.api.find(body["jobQueue"], body["jobName"])), "")
        if job_id:
            self.console.say(f"Found the gang's Batch job {job_id}.")
        return str(job_id)

    def _send(self, records: Records) -> None:
        if self.spec.attempt:
            for leftover in self._end_other_jobs("a new attempt is starting"):
                self._wait_for_end(leftover)
        choice = self._template.choices[self._request.choice]
        leave_at = self._when_machines_leave(choice.capacity_block) if choice.capacity_block else None
        spec = replace(
            self.spec,
            hardware=choice.hardware,
            submitted_at=time.time(),
            machines_leave_at=leave_at,
            price=choice.price,
        )
        instructions = {
            "spec": asdict(spec),
            "launcher_job_id": self.config.get("launcher_job_id"),
            "time_limit": self._template.timeout,
        }
        url = store_instructions(records.datastore, instructions)
        body = submit_request(self._template, self.spec, self._request.choice, url)
        self._require_permission_to_watch()
        self.before_sending(body)
        self.stop_request.pause(0)
        self._job_id = self.api.submit(body)
        with suppress(Exception):  # It can be found by its name too.
            records.put(f"job_{self._request.choice}", self._job_id)
        self.console.say(
            f"Submitted Batch job {self._job_id}: {self.spec.num_machines} x "
            f"{choice.instance_type or 'node'} on queue {choice.queue}."
        )

    def _require_permission_to_watch(self) -> None:
        """Once the job exists, a launcher would wait for ever for that."""
        with suppress(Unavailable):
            self.api.describe(NO_JOB)

    def _when_machines_leave(self, capacity_block: str) -> float | None:
        """Read for each job, since a block can be extended after a flow is deployed."""
        try:
            return Catalogue().end_of_reservation(capacity_block) - BLOCK_ENDS_EARLY_SECONDS
        except GangError as error:
            self.console.say(f"Warning: should_stop() cannot foresee the end of {capacity_block}: {error}.")
            return None

    def _end_other_jobs(self, reason: str) -> list[str]:
        """The live jobs of all of this gang's attempts are found by name, so none is missed."""
        live = [
            job["jobId"]
            for queue in dict.fromkeys(choice.queue for choice in self._template.choices)
            for job in self.api.find(queue, job_name_prefix(self._template, self.spec) + "*")
            if job["status"] not in ENDED and job["jobId"] != self._job_id
        ]
        for job_id in live:
            self.api.terminate(job_id, reason)
        return live

    def _wait_for_end(self, job_id: str) -> None:
        while not (
            (job := self.api.describe(job_id)) and (job["status"] in ENDED or self._lingers_withdrawn(job))
        ):
            self.stop_request.pause(1)

    def _lingers_withdrawn(self, job: Job) -> bool:
        if not endings.is_withdrawn(job):
            return False
        since = self._withdrawn_at.setdefault(job["jobId"], time.monotonic())
        return time.monotonic() - since >= WITHDRAWAL_SECONDS
