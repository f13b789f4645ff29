"""`--fire` and `--wait`: Step Functions from a shell or script inside the sandbox."""

import os

from .environment import INSIDE
from .records import Execution, Job, SandboxError
from .remote import Remote

_TAIL_LINES = 30


def fire_and_wait(rule: str | None, execution: str | None) -> int:
    """Do either or both, and return an exit status."""
    if INSIDE not in os.environ:
        raise SandboxError(
            "--fire and --wait work inside a sandbox. Start one with `metaflow multinode sandbox`."
        )
    remote = Remote(os.environ[INSIDE], os.environ.get("AWS_ACCESS_KEY_ID", ""))
    if rule:
        arn = remote("fire_schedule", rule=rule)
        print(f"Started sfn-{arn.rpartition(':')[2]}", flush=True)
        execution = execution and arn
    if not execution:
        return 0
    ended = Execution(**remote("wait_for_execution", execution=execution, timeout=None))
    if ended.status == "FAILED":
        print(_explain(ended, [Job.from_json(job) for job in remote("jobs", name="*", multinode=None)]))
    print(ended.run_id, ended.status)
    return 0 if ended.status == "SUCCEEDED" else 1


def _explain(execution: Execution, jobs: list[Job]) -> str:
    for job in jobs:
        if job.id in (execution.cause or ""):
            tail = job.nodes[0].output.splitlines()[-_TAIL_LINES:] if job.nodes else []
            return "\n".join([*tail, f"Job {job.name} failed: {job.reason}"])
    return f"{execution.error}: {execution.cause}"
