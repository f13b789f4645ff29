"""What Batch says of a job or a node that failed, as a Failure."""

import re
from typing import Any

from ...gang.errors import GangError
from ...gang.failure import TIMEOUT_EXCEPTION, Failure
from ..interface import Status
from .api import ENDED, OUR_REASON, QUEUED, BatchApi, Job, aws_errors, connect
from .status_line import explain

LOG_TAIL_LINES = 30
LOG_TAIL_PAGES = 10
# Whoever ends a job gives any reason they like, so Batch's own are known only by their whole form.
TIMED_OUT = "Job attempt duration exceeded timeout"
QUEUE_LIMIT = re.compile(
    r"((Cancell?ed|Terminated) by JobStateTimeLimit action due to reason: )?"
    r"(CAPACITY|MISCONFIGURATION):(?P<code>[A-Z0-9]+_[A-Z_]+)\b"
)
# Another zone or instance type may have neither trouble.
NOT_TO_BE_HAD = ("INSUFFICIENT_INSTANCE_CAPACITY", "EC2_INSTANCE_CONFIGURATION_UNSUPPORTED")


def is_withdrawn(job: Job) -> bool:
    """The job will never start. Batch has been known to say FAILED only when it reaches the queue's head."""
    return job["status"] in QUEUED and bool(job.get("isTerminated") or job.get("isCancelled"))


def is_over(job: Job) -> bool:
    return job["status"] in ENDED or is_withdrawn(job)


def found_no_capacity(job: Job) -> bool:
    """The job was cancelled in the queue, by the queue's own time limit."""
    limit = QUEUE_LIMIT.match(job.get("statusReason", ""))
    return job["status"] == "FAILED" and limit is not None and limit["code"] in NOT_TO_BE_HAD


def final_status(job: Job, machines: str) -> Status:
    """Of a job that has ended, and that had asked for `machines`."""
    if job["status"] == "SUCCEEDED":
        return Status("succeeded")
    if not found_no_capacity(job):
        return Status("failed", interruption=interruption(job), may_retry=not was_ended_by_someone(job))
    reason = job["statusReason"]
    failure = Failure("setup", f"no capacity was found for {machines}: {reason}", explain(reason))
    return Status("failed", interruption=failure, found_no_capacity=True)


def was_ended_by_someone(job: Job) -> bool:
    reason = job.get("statusReason", "")
    by_rule = reason.startswith(OUR_REASON) or reason == TIMED_OUT or QUEUE_LIMIT.match(reason)
    return bool(job.get("isTerminated") or job.get("isCancelled")) and not by_rule


def interruption(job: Job) -> Failure | None:
    """What ended the job as a whole, unless one of its nodes did."""
    reason = job.get("statusReason", "no reason given")
    if was_ended_by_someone(job):
        return Failure("stopped", f"Batch job {job['jobId']} was terminated from outside: {reason}")
    if reason == TIMED_OUT:
        return _timeout_failure(job, reason)
    if not job.get("attempts") and not job.get("startedAt"):
        return Failure("setup", f"Batch job {job['jobId']} never started: {reason}", explain(reason))
    return None


def node_failure(api: BatchApi, job: Job, node: int) -> Failure | None:
    """None unless Batch says that the node failed. The job's own failure is that of the main node."""
    described = api.describe(f"{job['jobId']}#{node}") or (job if node == 0 else {})
    attempt = (described.get("attempts") or [{}])[-1]
    container = described.get("container", {}) | attempt.get("container", {})
    reason = described.get("statusReason") or attempt.get("statusReason") or ""
    # The job's timeout can end a child while the job itself is still listed as running.
    if reason == TIMED_OUT:
        return _timeout_failure(job, reason)
    if node and described.get("status") != "FAILED":
        return None
    facts = [
        reason,
        container.get("reason"),
        f"exit code {container['exitCode']}" if "exitCode" in container else None,
    ]
    summary = f"Batch says that the node ended: {'; '.join(filter(None, facts)) or 'no reason given'}"
    return Failure("lost", summary, _log_tail(container), node=node, status=container.get("exitCode"))


def _timeout_failure(job: Job, reason: str) -> Failure:
    seconds = job.get("timeout", {}).get("attemptDurationSeconds")
    summary = f"the step timed out after {seconds} s (@timeout, or Metaflow's default limit): {reason}"
    return Failure("timeout", summary, exception_type=TIMEOUT_EXCEPTION)


def _log_tail(container: dict[str, Any]) -> str:
    """A node that dies before it stores a log has only this."""
    if not (stream := container.get("logStreamName")):
        return ""
    options = container.get("logConfiguration", {}).get("options", {})
    group = options.get("awslogs-group", "/aws/batch/job")
    try:
        lines = _last_lines(group, stream)
    except GangError as error:
        return f"Its log is the CloudWatch stream {stream} in {group}, which could not be read: {error}."
    return "\n".join([f"The end of its CloudWatch stream {stream}:", *lines])


def _last_lines(group: str, stream: str) -> list[str]:
    """A page may be short or empty though earlier ones have events."""
    logs, lines = connect("logs", tries=3), list[str]()
    query = {"logGroupName": group, "logStreamName": stream, "limit": LOG_TAIL_LINES, "startFromHead": False}
    for _ in range(LOG_TAIL_PAGES):
        with aws_errors("logs:GetLogEvents"):
            page = logs.get_log_events(**query)
        if page["nextBackwardToken"] == query.get("nextToken"):
            break
        lines[:0] = [event["message"] for event in page["events"]]
        if len(lines) >= LOG_TAIL_LINES:
            break
        query["nextToken"] = page["nextBackwardToken"]
    return lines[-LOG_TAIL_LINES:]
