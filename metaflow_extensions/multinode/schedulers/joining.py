"""A `resume` or a retry joins the gang that it continues, if that has outlived its launcher."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from .. import internals
from ..gang.failure import Failure, name_some
from ..gang.plain import Json, readable, revive
from ..gang.spec import GangSpec
from ..tasks.checkpoint_places import job_records
from ..tasks.logs.console import Console
from ..tasks.records import Records
from ..tasks.stand_ins import copy_tasks
from .inside import ENDED, is_heard_from
from .interface import Scheduler, Status, scheduler_class
from .interrupts import StopRequest
from .listing import Listing, read_entries
from .watching import Result, Watch

VERSION = 1
# A launcher notes the job that it has joined in such a file, since its run may have to end that job.
NOTE_SUFFIX = ".joined"


@dataclass(frozen=True)
class Job:
    """All that another launcher needs in order to follow a remote job."""

    scheduler: str  # as `module:Class`
    spec: GangSpec
    id: str
    machines: str
    handle: Json
    code: dict[str, str] = field(default_factory=dict)  # from `gang_code.digests`

    def record(self, records: Records) -> None:
        own, *_ = _places(records)
        internals.put_json(records.datastore, own, {"version": VERSION, "value": asdict(self)})

    def attach(self, console: Console, stop: StopRequest) -> Scheduler:
        scheduler = scheduler_class(self.scheduler)(self.spec, {}, console, stop)
        scheduler.attach(self.id, self.machines, self.handle)
        return scheduler


def earlier_job(spec: GangSpec) -> Job | None:
    """The last one, unless its failure was reported."""
    job = last_job(spec)
    return None if not job or Records(job.spec).root_cause() else job


def last_job(spec: GangSpec) -> Job | None:
    """Of this gang, in this run or one that it continues."""
    records = Records(spec)
    found = next(filter(None, (internals.get_json(records.datastore, at) for at in _places(records))), None)
    return revive(Job, readable(found, VERSION, "the gang's last job")["value"]) if found else None


def successor(ended: Records) -> str | None:
    """The run that carries on from the job."""
    found: str | None = ended.get(f"successor_{ended.job_id}")
    return found


def carried_on_by(run_id: str) -> Failure:
    return Failure("stopped", f"run {run_id} has carried on from it, so this run starts no second gang")


def give_way(ended: Records, spec: GangSpec, console: Console, insists: bool = False) -> Result | None:
    """None if `spec`'s run is the one to carry on from the job, which is then noted.

    Two runs may have watched it. If both went on, the older one would prune what the newer one builds on.
    """
    if insists or (other := successor(ended)) in (None, spec.run_id):
        ended.put(f"successor_{ended.job_id}", spec.run_id)
        return None
    return _stand_back(spec, carried_on_by(str(other)), console)


def _stand_back(spec: GangSpec, failure: Failure, console: Console) -> Result:
    console.say(f"The gang of step {spec.step.name} stopped: {failure.summary}.")
    Listing(Records(spec), console).close("stopped", failure.summary)
    return Result(failure, may_retry=False)


def join(job: Job, scheduler: Scheduler, spec: GangSpec, changed: Sequence[str]) -> Result | None:
    """The result of `spec`'s attempt, or None if that needs a gang of its own. The job has then ended.

    A job whose files have since `changed` is not joined. If it has succeeded it is reused, as any step is.
    """
    console, watch = scheduler.console, Watch(scheduler, job.id, job.machines)
    is_retry = job.spec.run_id == spec.run_id
    whose = f"attempt {job.spec.attempt}" if is_retry else f"run {job.spec.run_id}"
    status = _outwait_if_ending(watch, scheduler, whose)
    if status.state == "failed":
        if failure := watch.patiently(watch.records.failure):
            console.say(f"The gang of {whose} has ended, so a new one carries on: {failure.summary}")
        return None
    if changed and not status.has_ended:
        reason = (
            f"this run has started none, because that of {whose} still runs, with an older "
            f"{name_some(changed)}. First end that with `multinode stop {job.spec.run_id}`, or set "
            "METAFLOW_MULTINODE_JOIN_OLD_CODE=1 to join it as it is"
        )
        return _stand_back(spec, Failure("stopped", reason), console)
    console.say(
        f"Joining the gang of {whose}, {scheduler.name} job {job.id}. It keeps the code and options that it "
        "started with."
    )
    listing = Listing(watch.records, console, also_as=spec)
    status = watch.follow(listing)
    result = watch.conclude(status, listing)
    if (failure := result.failure) is None:
        watch.patiently(lambda: copy_tasks(watch.records, Records(spec)))
        return result
    if result.may_retry and (is_retry or status.found_no_capacity):
        return watch.patiently(partial(give_way, watch.records, spec, console))
    watch.patiently(partial(Records(spec).record_root_cause, failure))  # for @catch
    return result


@contextmanager
def noted(job: Job, instructions: Path) -> Iterator[None]:
    (note := instructions.with_suffix(NOTE_SUFFIX)).write_text(json.dumps(asdict(job)))
    yield
    note.unlink(missing_ok=True)


def noted_jobs(directory: Path) -> list[Job]:
    return [revive(Job, json.loads(note.read_text())) for note in directory.glob(f"*{NOTE_SUFFIX}")]


def _outwait_if_ending(watch: Watch, scheduler: Scheduler, whose: str) -> Status:
    """A gang that is about to fail is not joined. Its ranks may still be saving, which a new one must see."""
    records, has_said = watch.records, False

    def look() -> Status:
        asked = records.stop_request()
        try:
            status = watch.observe()
            if asked and status.state in ("queued", "starting"):
                scheduler.stop(asked.summary)
        except Exception:
            if (asked or _is_listed_as_ended(records)) and not is_heard_from(records):
                return Status("failed")
            raise
        return replace(status, is_ending=bool(status.is_ending or asked or records.failure()))

    advice = f"If its gang is gone for good, say `multinode stop {records.spec.run_id}`."
    while (status := watch.patiently(look, advice)).is_ending and not status.has_ended:
        if not has_said:
            scheduler.console.say(f"Waiting for the gang of {whose} to end.")
        has_said = True
        scheduler.stop_request.pause(2)
    return status


def _is_listed_as_ended(records: Records) -> bool:
    spec = records.spec
    entries = read_entries(records.datastore, {spec.run_id})
    return any(entry.task_id == spec.control_task_id and entry.state in ENDED for entry in entries)


def _places(records: Records) -> list[str]:
    spec = records.spec
    position = internals.foreach_position(records.datastore, spec.input_path)
    return job_records(records.datastore, spec.run_id, spec.step.name, position)
