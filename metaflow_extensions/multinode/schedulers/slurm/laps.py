"""Decides whether a job runs again. Each time that it has its nodes is a lap."""

from dataclasses import replace

from ...gang.control.stopping import OUT_OF_TIME
from ...gang.failure import Failure
from ...gang.plain import Json
from ...gang.spec import Past
from .commands import Job

# Records of an attempt: the launch id of the lap that ran last, and why no further one follows.
LAUNCH, FRUITLESS = "launch", "fruitless"
# So long before its end, a job that is still at work queues itself again. Slurm would end it for good.
LAST_SECONDS = 3
# Another lap would hide these, or end in the same way.
FINAL = ("timeout", "garbled", "unstored", "setup", "outage")
TIME_LIMIT = "it reached its time limit"


def launch_id(job_id: str, lap: int) -> str:
    return f"{job_id}+{lap}" if lap else job_id


def lap_of(launch_id: str) -> int:
    return int(launch_id.partition("+")[2] or 0)


def why_interrupted(job: Job | None, lap: int, verdict: Failure | None, now: float) -> str | None:
    """None if the gang's end is its own doing or a person's."""
    if verdict and verdict.kind in FINAL:
        return None
    if verdict and verdict.summary == OUT_OF_TIME.summary:
        return TIME_LIMIT
    if job is None:
        return None
    if job.restarts > lap:
        return "Slurm took its nodes back"
    if job.is_preempted:
        return "it was preempted"
    is_due = job.state == "RUNNING" and job.ends_at is not None and now >= job.ends_at - LAST_SECONDS
    return TIME_LIMIT if job.reason == "TimeLimit" or (is_due and not verdict) else None


def after_lap(past: Past, began_at: float, progress: Json) -> Past:
    """`progress` is the main node's last report, which may be that of an earlier lap.

    Where the step numbers its steps, progress is a higher one. Elsewhere it is a checkpoint, a snapshot, or
    a newer file of an earlier lap that a rank has read back.
    """
    now = past = past if past.laps else replace(past, read_back_at=began_at)
    if progress.get("now", past.reported_at) != past.reported_at:
        stored = {field: progress[field] for field in ("checkpoint_at", "snapshot_at") if progress[field]}
        seconds = past.seconds + max(progress["now"] - began_at, 0)
        now = replace(past, reported_at=progress["now"], seconds=seconds, **stored)
        now = replace(now, read_back_at=max(past.read_back_at, progress.get("read_back_at", 0)))
    has_progressed = (now.checkpoint_at, now.snapshot_at) != (past.checkpoint_at, past.snapshot_at)
    has_progressed |= now.read_back_at > past.read_back_at
    step = progress.get("numbered_step")
    if step is not None or past.best_step is not None:
        has_progressed = step is not None and (past.best_step is None or step > past.best_step)
    return replace(
        now,
        laps=past.laps + 1,
        idle_laps=0 if has_progressed else past.idle_laps + 1,
        best_step=step if has_progressed else past.best_step,
    )


def fruitless(past: Past, limit: int) -> Failure | None:
    if past.idle_laps < limit:
        return None
    lack = (
        "stored no checkpoint or snapshot, and read no new file of its own back"
        if past.best_step is None
        else f"got no further than step {past.best_step}"
    )
    return Failure(
        "stopped",
        f"the job is not queued again, since it made no progress: {past.idle_laps} times in a row, it {lack}",
        "Save when gang.should_stop() is true, and restore at the start. Files of your own need an "
        "absolute path on the shared file system. If you save elsewhere, call gang.log(step=...). "
        "If it is preempted that often, raise METAFLOW_MULTINODE_MAX_IDLE_LAPS.",
    )
