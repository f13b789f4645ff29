"""Submits a gang's job, follows it from lap to lap, and cancels it."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ... import internals, settings
from ...gang import values
from ...gang.errors import GangError
from ...gang.failure import Failure
from ...gang.options import Options
from ...gang.plain import Json, revive
from ...gang.spec import Supply
from ...tasks.logs.console import Console
from ...tasks.records import Records
from ..findings import Finding, ok, warning
from ..hosts.fleet import HALT, ORDER
from ..hosts.scheduler import HostScheduler
from ..inside import is_heard_from
from ..interface import Request, Status, Unavailable
from ..interrupts import StopRequest
from ..steps import stand_in_spec
from . import commands, laps, reasons, script
from .commands import ENDED, Job

# How long a job may go on after its gang, before it is cancelled or no longer waited for.
LINGER_SECONDS = 30
# Other refusals may be of the one node that stands in for a foreach that has not run yet.
AT_ANY_SIZE = re.compile(r"Invalid|unrecognized|option|not available|can ?not be satisfied")
USUALLY_PRIVATE = ("/tmp/", "/var/tmp/", "/dev/shm/")
FOR_BOOTSTRAP = ("METAFLOW_S3_ENDPOINT_URL", "METAFLOW_S3_VERIFY_CERTIFICATE")


class SlurmScheduler(HostScheduler):
    """`describe` gives the job's `sbatch` options, and the `most_nodes` that its partition has."""

    name = "Slurm"
    supply = Supply(leaves_strays=True, requeues=True)
    how_to_stop_by_hand = "cancel it with `scancel`"
    agent = f"{__package__}.agent"
    _said: frozenset[str] = frozenset()
    _over_since: float | None = None

    @classmethod
    def describe(cls, step: Any, options: Options, say: Callable[[str], None]) -> Json:
        profile, own = script.given_options(options)
        resources, timeout = (internals.find_decorator(step.decorators, n) for n in ("resources", "timeout"))
        given = (
            {name: resources.attributes[name] for name in internals.user_defined(resources)}
            if resources
            else {}
        )
        try:
            partitions = commands.partitions(str((profile | own).get("partition") or ""))
        except GangError as error:
            say(f"The partition's limits and its shares of a GPU are not taken into account: {error}.")
            partitions = []
        seconds = internals.timeout_seconds(timeout) if timeout else None
        return {
            "sbatch": script.choose(profile, own, given, options, seconds, partitions),
            "most_nodes": max((each.nodes for each in partitions), default=None),
            "max_idle_laps": settings.setting("MAX_IDLE_LAPS", 3, values.whole_number),
        }

    @classmethod
    def examine(cls, step: Any, options: Options, nodes: int | None) -> Iterator[Finding]:
        yield ok(commands.call("sbatch", "--version").strip(), "Slurm")
        spec = stand_in_spec(step, options, nodes or options.min_nodes or 1)
        (request,) = cls(spec, cls.preview(step, spec, lambda _: None), Console(), StopRequest()).requests()
        try:
            commands.call("sbatch", "--test-only", given=request.body["script"], env=commands.environment())
            yield ok(f"Slurm accepts a job of {request.machines}", "job")
        except GangError as error:
            if not isinstance(error, Unavailable) and (nodes or AT_ANY_SIZE.search(str(error))):
                raise GangError(f"Slurm refuses a job of {request.machines}. {error}") from None
            yield warning(f"the job could not be checked yet. {error}", "job")
        if f"{spec.step.datastore_root}/".startswith(USUALLY_PRIVATE):
            yield warning(f"nodes seldom share {spec.step.datastore_root}, the datastore", "datastore")

    def requests(self) -> list[Request]:
        spec, sbatch, most = self.spec, self.config["sbatch"], self.config["most_nodes"]
        fewest = spec.sizes.start if spec.step.options.min_nodes else spec.num_machines
        if most is not None and fewest > most:
            raise GangError(f"the gang needs {fewest} nodes, and a job in its partition can have {most}")
        count = "-".join(map(str, sorted({fewest, min(spec.num_machines, most or spec.num_machines)})))
        names = [name for name in self._environment() if name.startswith("METAFLOW_")]
        variables = sorted({"PATH", *names, *self.config["declared"]})
        text = script.render(sbatch, self._names[-1], count, self.config["python"], self.order_url, variables)
        shown = [f"{name}={sbatch[name]}" for name in ("partition", "gres", "time") if name in sbatch]
        machines = f"{count} node{'s' * (count != '1')}" + (f" ({', '.join(shown)})" if shown else "")
        return [Request(0, machines, {"script": text})]

    def submit(self, request: Request) -> str:
        sbatch, (*earlier, name) = self.config["sbatch"], self._names
        if not Records(self.spec).get(ORDER):
            gpus = script.names_gpus(sbatch)
            self.place_order(int(gpus), name=name, has_gpus=gpus, max_idle_laps=self.config["max_idle_laps"])
        while True:
            try:
                self._cancel(*earlier)
                job_id = next((job.id for job in commands.jobs(name)), "") or self._send(request)
                break
            except Unavailable as error:
                self._say_once(f"Slurm does not answer, and this keeps trying: {error}.")
                self.stop_request.pause(30)  # A submission that was not answered may still be made.
        self._say_once(f"Submitted Slurm job {job_id}: {request.machines}.")
        self.follow(job_id)
        return job_id

    def handle(self) -> Json:
        return {"sbatch": {"job-name": self.config["sbatch"].get("job-name")}}

    def observe(self) -> Status:
        found = commands.jobs(self._names[-1])
        job = next((each for each in found if each.id == self.records.job_id), None)
        # A file system may take a minute to show a new file, unless its folder is read.
        if self.records.datastore.TYPE == "local":
            internals.list_files(self.records.datastore, self.spec.task_paths[0])
        if (launch_id := self.records.get(laps.LAUNCH)) not in (None, self.records.launch_id):
            self.follow(launch_id)
            self._over_since, self._said = None, frozenset()
        status = self._status(job) if job else self._when_forgotten()
        return replace(status, launch_id=self.records.launch_id)

    def stop(self, reason: str) -> None:
        try:
            super().stop(reason)  # First, so that no agent queues the job again.
        finally:
            self._cancel(*self._names)

    @property
    def _names(self) -> list[str]:
        """Of the jobs of all attempts so far."""
        step = self.spec.step
        title = re.sub(
            r"[^\w.-]", "_", self.config["sbatch"].get("job-name") or f"{step.flow_name}.{step.name}"
        )
        return [f"{title[:80]}-{self.gang_id}-{attempt}" for attempt in range(self.spec.attempt + 1)]

    def _environment(self) -> dict[str, str]:
        env, configured = commands.environment(), internals.whole_configuration()
        if "CUDA_VISIBLE_DEVICES" not in self.config["declared"]:
            env.pop("CUDA_VISIBLE_DEVICES", None)  # It means this machine's GPUs.
        return env | {name: configured[name] for name in FOR_BOOTSTRAP if name in configured}

    def _send(self, request: Request) -> str:
        said = commands.call("sbatch", "--parsable", given=request.body["script"], env=self._environment())
        if not (found := re.search(r"^(\d+)(;\S+)?$", said, re.MULTILINE)):
            raise GangError(f"sbatch gave no job id: {said.strip()}")
        return found[1]

    def _cancel(self, *names: str) -> None:
        if live := [job.id for job in (commands.jobs(*names) if names else ()) if job.state not in ENDED]:
            commands.call("scancel", *live)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said |= {text}
            self.console.say(text)

    def _when_forgotten(self) -> Status:
        """A gang that still reports may be on another cluster."""
        if self.records.get(HALT) or not is_heard_from(self.records):
            self.records.close()
        return Status("failed", is_forgotten=True)

    def _status(self, job: Job) -> Status:
        records, fleet, lap = self.records, self.fleet, laps.lap_of(self.records.launch_id)
        is_halted, pause = bool(records.get(HALT)), records.why_paused()
        report = script.COMMENT.fullmatch(job.comment.strip())
        report = report if report and int(report[1]) == job.restarts else None
        if job.state in ENDED:
            return self._when_ended(job, pause if not is_halted else None, report)
        if job.restarts > lap or job.state not in ("RUNNING", "COMPLETING", "SIGNALING", "RESIZING"):
            if is_halted or records.has_ended() or records.get(laps.FRUITLESS):
                commands.call("scancel", job.id)
            if job.restarts > lap:
                why = pause or "Slurm took its nodes back"
                self._say_once(f"Slurm job {job.id} is queued again, since {why}. That uses no retry.")
            return self._while_waiting(job)
        fleet.look()
        if report and report[2].isdigit():
            fleet.lose(int(report[2]), _describe(report), report[3])
        if fleet.is_over and not pause:
            self._over_since = self._over_since or time.monotonic()
            is_late = time.monotonic() > self._over_since + LINGER_SECONDS
            if job.state == "RUNNING" and (is_late or fleet.lost & {*fleet.machines}):
                self.stop("the gang has ended")
            elif job.state == "COMPLETING" and (is_late or is_halted or records.has_succeeded()):
                return self.conclude()  # A node that was lost keeps it so for minutes.
        is_interrupted = bool(pause) or job.is_preempted or job.state == "COMPLETING"
        return Status(
            "running" if fleet.pulses else "starting",
            is_ending=is_halted or job.state == "COMPLETING",
            failed_machines=() if is_interrupted else tuple(fleet.ends),
        )

    def _while_waiting(self, job: Job) -> Status:
        if job.state != "PENDING":
            return Status("starting", f"The job is {job.state.lower().replace('_', ' ')}.")
        words, cure = reasons.explain(job.reason)
        if cure and "," not in job.partition:  # With several, the reason is that of one alone.
            self.stop(words)
            failure = Failure("setup", f"Slurm job {job.id} can never start, since {words}. {cure}")
            return Status("failed", interruption=failure, may_retry=False)
        if job.reason != "None":
            self._say_once(f"Waiting for Slurm job {job.id}: {words}.")
        waited = time.time() - (job.submitted_at or time.time())
        return Status("queued", f"Slurm job {job.id} waits: {words}.", queued_for=waited)

    def _when_ended(self, job: Job, pause: str | None, report: re.Match[str] | None) -> Status:
        records, fleet, cause = self.records, self.fleet, None
        if last := records.get(laps.FRUITLESS):
            cause = revive(Failure, last)
        elif pause and job.state != "CANCELLED" and not records.has_ended():
            try:
                if job.restarts > laps.lap_of(records.launch_id):
                    raise GangError(
                        _describe(report) if report else f"it ended as {job.state} ({job.reason})"
                    )
                commands.call("scontrol", "requeue", job.id)
                return Status("queued")
            except Unavailable:
                raise
            except GangError as error:
                cause = Failure("stopped", f"Slurm job {job.id} could not run again after {pause}: {error}")
        fleet.look()
        is_begun = job.restarts == laps.lap_of(records.launch_id)
        if report and is_begun and report[2].isdigit():
            fleet.lose(int(report[2]), _describe(report), report[3])
        status = self.conclude()
        if status.state == "succeeded" or cause:
            return replace(status, interruption=cause)
        if job.state == "CANCELLED" and not records.get(HALT):
            cause = Failure("stopped", f"Slurm job {job.id} was cancelled from outside")
            return replace(status, interruption=cause, may_retry=False)
        if report and not (is_begun and fleet.pulses):
            cause = Failure("setup", _describe(report), host=report[3])
        elif job.state != "CANCELLED" and not (records.failure() or fleet.ends):
            cause = Failure("lost", f"Slurm ended job {job.id} as {job.state} ({job.reason})")
        return replace(status, interruption=cause)


def _describe(report: re.Match[str]) -> str:
    status, said = int(report[4]), report[5].strip()
    if status == 1 and said:
        return said
    hint = ". Set METAFLOW_MULTINODE_PYTHON to a Python that the nodes have" if status == 127 else ""
    who = "srun" if report[2] == "all" else "the node's agent"
    return f"{who} exited with status {status}. {said}{hint}".strip()
