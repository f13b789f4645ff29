"""Tells the user what a job is waiting for."""

import time

from ...gang.failure import describe_duration
from ...tasks.logs.console import Console
from .api import Job

REPEAT_SECONDS = 30.0
MAX_REPEAT_SECONDS = 300.0
STATES = {
    "RUNNABLE": "Waiting for instances",
    "STARTING": "The main node is pulling its image",
    "RUNNING": "The main node is running",
}
# Batch puts its code before or after other text.
REASONS = {
    "INSUFFICIENT_INSTANCE_CAPACITY": (
        "EC2 has no such instances right now. Wait, or give a queue_timeout and more to fall back on: "
        "types in instance_type, or zones in the pool"
    ),
    "COMPUTE_ENVIRONMENT_MAX_RESOURCE": (
        "The gang is larger than its compute environment may grow. Use fewer nodes, or raise maxvCpus"
    ),
    "JOB_RESOURCE_REQUIREMENT": (
        "No running instance has the vCPUs, memory and GPUs that a node asks for. Batch can also say this "
        "while instances start. If it lasts, ask for less"
    ),
    "SERVICE_ROLE_PERMISSIONS": (
        "Batch's service role may not start instances. Give the environment the service-linked role"
    ),
    "EC2_INSTANCE_CONFIGURATION_UNSUPPORTED": (
        "EC2 refuses the instance type with this zone, machine image or launch template. "
        "Run `metaflow multinode doctor`"
    ),
    "ACTION_REQUIRED": (
        "The queue's compute environments are INVALID, and start nothing until someone repairs them. "
        "`metaflow multinode doctor` shows Batch's reason"
    ),
    "UNDETERMINED": "Batch cannot tell why no instance starts. Run `metaflow multinode doctor`",
}
# Instances usually join within five minutes. Batch is silent about a quota or a subnet with no way out.
USUAL_WAIT_SECONDS = 600.0
LONG_WAIT = "This is long, and Batch gives no reason. Run `metaflow multinode doctor`"


def explain(reason: str) -> str:
    """The meaning and fix of a job's statusReason, or nothing if it is not one that we know."""
    return next((f"{text}." for code, text in REASONS.items() if code in reason), "")


class StatusLine:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._started = self._changed_at = self._said_at = time.monotonic()
        self._state: tuple[str, str] | None = None

    def update(self, job: Job) -> None:
        state, now = (job["status"], job.get("statusReason", "")), time.monotonic()
        # A wait of hours should not fill the log.
        pause = min(max(REPEAT_SECONDS, (now - self._changed_at) / 10), MAX_REPEAT_SECONDS)
        if state != self._state:
            self._state, self._changed_at = state, now
        elif job["status"] == "RUNNING" or now - self._said_at < pause:
            return
        status, reason = state
        if meaning := explain(reason):
            reason = f"{meaning} Batch says: {reason}"
        elif status == "RUNNABLE" and not reason and now - self._changed_at > USUAL_WAIT_SECONDS:
            reason = LONG_WAIT
        facts = [status, describe_duration(now - self._started)]
        # Once the main node runs, it counts the nodes itself.
        if status != "RUNNING" and (nodes := job.get("nodeProperties", {}).get("numNodes")):
            facts.append(f"0 of {nodes} nodes have checked in")
        head = f"{STATES.get(status, 'Batch has the job')} ({', '.join(facts)})"
        self._said_at = now
        self._console.say(f"{head}: {reason}" if reason else head)
