"""The launcher job that a state machine runs for a gang. It never imports the flow file.

Batch starts this job again if it is lost. Metaflow's attempts, the user's retries, are counted here from the
datastore, so that each start carries on where the last one was.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from botocore.exceptions import ClientError

from ... import internals
from ...gang.errors import GangError
from ...gang.plain import Json, revive
from ...gang.processes.title import show_role
from ...gang.spec import GangSpec, StepSpec
from ...tasks.logs.console import Console
from ...tasks.records import Records
from ...tasks.stand_ins import write_caught_tasks
from .. import interrupts
from ..batch.api import DENIED_CODES, AccessDenied, BatchApi, aws_errors
from ..containers import own_instructions
from ..interface import Scheduler, Unavailable
from ..launcher import run_attempt
from .guard import FOR_NODES, GUARD_VARIABLE, GuardedBatchScheduler, stand_guard

MAX_STARTS = 5
# Batch starts the launcher again after any exit code but this one.
EXIT_FOR_GOOD = 3
# To a role that may not list the bucket, S3 refuses a read of a key that does not exist.
S3_READ_PERMISSIONS = "s3:GetObject or s3:ListBucket"


def describe_gang(step: StepSpec, parent_step: str) -> GangSpec:
    env = os.environ
    run_id = f"sfn-{env['METAFLOW_RUN_ID']}"
    input_path = f"{run_id}/{parent_step}/{env['METAFLOW_PARENT_TASK_ID']}"
    datastore = internals.open_datastore(step.flow_name, step.datastore_type, step.datastore_root)
    return GangSpec(
        step=step,
        run_id=run_id,
        control_task_id=env["AWS_BATCH_JOB_ID"],
        input_path=input_path,
        num_nodes=internals.foreach_size(datastore, input_path),
        task_metadata={
            "aws-step-functions-execution": env["METAFLOW_RUN_ID"],
            "aws-step-functions-state-machine": env["SFN_STATE_MACHINE"],
        },
    )


def run_attempts(first: GangSpec, template: Json, console: Console, stop: interrupts.StopRequest) -> bool:
    """Whether the flow goes on: an attempt succeeded, or @catch took the failure."""
    step = first.step
    for attempt in range(step.retries + 1):
        spec = replace(first, attempt=attempt)
        if failure := Records(spec).root_cause():
            console.say(f"Attempt {attempt} has failed already.\n{failure.report()}")
            continue
        if attempt:
            console.say(f"Retrying the gang: attempt {attempt}, of attempts 0 to {step.retries}.")
        config = {"template": template, "launcher_job_id": spec.control_task_id}
        scheduler = GuardedBatchScheduler(spec, config, console, stop)
        with _leaving_no_orphan(scheduler), _naming_s3_permissions():
            result = run_attempt(scheduler, fetch_metadata=False)
        if result.failure is None or not result.may_retry:
            return result.failure is None
    if step.catch is not None:
        write_caught_tasks(replace(first, attempt=step.retries + 1), console)
    return step.catch is not None


@contextmanager
def _leaving_no_orphan(scheduler: Scheduler) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        try:
            if reason := _why_no_start_follows(error):
                scheduler.stop(reason)
        except GangError as second_error:
            scheduler.console.say(
                f"If the gang runs, it stops by itself once this job has ended: {second_error}."
            )
        raise


def _why_no_start_follows(error: Exception) -> str | None:
    """None if Batch will start this job again. Ending the gang then would cost the user a retry."""
    if _is_final(error):
        return "its launcher failed"
    # SIGTERM comes from a stopped execution, but also from a host that is going away.
    if isinstance(error, interrupts.Stopped):
        job = BatchApi().describe(os.environ["AWS_BATCH_JOB_ID"])
        if job and (job.get("isTerminated") or job.get("isCancelled")):
            return "its execution was stopped"
    return "its launcher will not be started again" if _start_number() >= MAX_STARTS else None


def _is_final(error: Exception) -> bool:
    return isinstance(error, GangError) and not isinstance(error, Unavailable)


def _start_number() -> int:
    return int(os.environ["AWS_BATCH_JOB_ATTEMPT"])


@contextmanager
def _naming_s3_permissions() -> Iterator[None]:
    """Metaflow's datastore reports a refusal with the URL alone. boto3's error is behind it."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, (ClientError, GangError)):
            cause = cause.__context__
        # The reply to a HEAD request has no body, and so only its status for a code.
        if isinstance(cause, ClientError) and cause.response["Error"].get("Code") in (*DENIED_CODES, "403"):
            is_read = cause.operation_name.startswith(("Get", "Head", "List"))
            permission = S3_READ_PERMISSIONS if is_read else "s3:PutObject"
            raise AccessDenied(permission, cause.response["Error"].get("Message") or "") from None
        raise


def launch(console: Console, stop: interrupts.StopRequest) -> bool:
    instructions = own_instructions()
    spec = describe_gang(revive(StepSpec, instructions["step"]), instructions["parent_step"])
    # The ids are known already, and a missing permission should not wait for the end of the training.
    with aws_errors("dynamodb:UpdateItem"):
        foreach_task_id = os.environ["METAFLOW_SPLIT_PARENT_TASK_ID_FOR_FOREACH_JOIN"]
        internals.record_join_inputs(foreach_task_id, spec.task_ids)
    template, env = instructions["plan"], os.environ
    for name in instructions["carried"]:
        template["environment"][name] = env.get(FOR_NODES + name, env.get(name, ""))
    if names := instructions.get("in_parameters"):
        if not (job := BatchApi().describe(spec.control_task_id)):
            raise Unavailable(f"Batch does not know job {spec.control_task_id}")
        template["environment"] |= {name: job["parameters"][FOR_NODES + name] for name in names}
    return run_attempts(spec, template, console, stop)


def main() -> int:
    show_role("launcher")
    console, stop = Console(), interrupts.StopRequest()
    if GUARD_VARIABLE in os.environ:
        interrupts.on_signals(lambda reason: sys.exit(reason))
        stand_guard(console)
        return 0
    interrupts.on_signals(stop.request)
    if _start_number() > 1:
        console.say(f"The launcher was lost. This is its start {_start_number()} of {MAX_STARTS}.")
    try:
        with _naming_s3_permissions():
            return 0 if launch(console, stop) else EXIT_FOR_GOOD
    except interrupts.Stopped:
        console.say("The launcher was told to stop.")
        return 1
    except GangError as error:
        console.say(f"The gang could not be run on Batch: {error}.")
        return EXIT_FOR_GOOD if _is_final(error) else 1


if __name__ == "__main__":
    sys.exit(main())
