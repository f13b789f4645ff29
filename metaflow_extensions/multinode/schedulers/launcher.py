"""The one loop that submits a gang, watches it, falls back to other machines, relays logs and concludes.

Under `run` and `resume`, Metaflow's runtime starts this module as the gang's control task.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..gang.errors import GangError
from ..gang.failure import Failure
from ..gang.membership.rules import stranded_node
from ..gang.processes.title import show_role
from ..gang.spec import GangSpec
from ..tasks.logs.console import RuntimeConsole
from . import interrupts
from .interface import NO_CAPACITY, Scheduler, Status, Unavailable, scheduler_class

if TYPE_CHECKING:
    from ..tasks.records import Records
    from .listing import Listing

MAX_POLL_SECONDS = 10.0
COMPLAIN_SECONDS = 30.0
# A laptop that loses its network for a while should find its gang still running.
GIVE_UP_SECONDS = 1800.0
# After a verdict of failure, the main node has its task, log and card to store.
WIND_UP_SECONDS = 180.0
# Metaflow's runtime does not retry a task that exits with this.
EXIT_WITHOUT_RETRY = 202


@dataclass(frozen=True)
class Result:
    failure: Failure | None
    may_retry: bool = True


def run_attempt(scheduler: Scheduler, *, fetch_metadata: bool = True) -> Result:
    """When told to stop, this raises Stopped and leaves a remote job alive: another launcher may follow."""
    spec, console, stop = scheduler.spec, scheduler.console, scheduler.stop_request
    requests, listing = scheduler.requests(), None
    for request in requests:
        job_id = scheduler.submit(request)
        # Late, so that Metaflow is imported here while a local gang imports its framework.
        from ..tasks.records import Records
        from . import conclusion
        from .listing import Listing
        from .log_tail import LogTail

        records = Records(spec, job_id)
        records.begin_attempt()
        tail = LogTail(records, console) if scheduler.is_remote else None
        listing = listing or Listing(records, console)
        try:
            status, first_end = _watch(
                scheduler, job_id, records, listing, tail.start if tail else lambda: None
            )
        except (interrupts.Stopped, GangError) as error:
            # Under Step Functions another launcher may follow, whose entry then counts.
            listing.close("failed" if isinstance(error, GangError) else "stopped", str(error), patience=1.0)
            raise
        if not status.found_no_capacity:
            break
        if request is not requests[-1]:
            console.say(f"No capacity for {request.machines}. Trying the next choice.")
    assert listing
    if tail:
        tail.finish()
        if fetch_metadata and spec.step.metadata_type == "local":
            records.download_local_metadata()
    if status.state == "succeeded":
        listing.close("succeeded")
        return Result(None)
    interruption, asked_to_stop = status.interruption, records.stop_request()
    if stop.reason and not scheduler.is_remote:
        interruption = Failure("stopped", stop.reason)
    elif asked_to_stop and not records.failure():
        interruption = asked_to_stop

    def end_of(node: int) -> Failure | None:
        end = None if status.interruption else records.end(node) or scheduler.end_of(records.machine(node))
        return end if end is None or end.node in (None, 0) else replace(end, node=node)

    failure = conclusion.find_root_cause(records, end_of, first_end, interruption)
    may_retry = status.may_retry and not asked_to_stop
    ending = "stopped" if failure.kind == "stopped" and (stop.reason or not may_retry) else "failed"
    conclusion.announce(records, failure, ending, console)
    if may_retry and spec.attempt < spec.step.retries and not stop.reason:
        listing.close("waiting", f"for a retry, after this failure: {failure.summary}")
    else:
        listing.close(ending, failure.summary)
    return Result(failure, may_retry)


def _failed_node(status: Status, records: "Records") -> int | None:
    if not status.failed_machines:
        return None
    generation = records.generation()
    is_open = generation.main in status.failed_machines and bool(records.invitation(generation.main))
    return stranded_node(records.spec, generation, status.failed_machines, is_open)


def _watch(
    scheduler: Scheduler, job_id: str, records: "Records", listing: "Listing", on_running: Callable[[], None]
) -> tuple[Status, int | None]:
    """The job's last status, and a node that failed before the coordinator had a verdict."""
    stop, queue_timeout = scheduler.stop_request, scheduler.spec.step.options.queue_timeout
    changed_at = answered_at = complained_at = time.monotonic()
    state, first_end, stop_at, reason = "", None, None, ""
    while True:
        now = time.monotonic()
        try:
            status = scheduler.observe()
            if not reason and (failed_node := _failed_node(status, records)) is not None:
                # A scheduler may let the other nodes wait for ever. A verdict means that they are ending.
                first_end = None if records.failure() else failed_node
                stop_at = now + (WIND_UP_SECONDS if first_end is None else 0)
                reason = f"node {failed_node} failed"
            if status.has_ended:
                return status, first_end
            if status.state == "running":
                listing.post("running")
                on_running()
            else:
                listing.post("waiting", status.reason)
                if not reason and (asked := listing.stop_request):
                    stop_at, reason = now, asked.summary
            if (
                status.state == "queued"
                and queue_timeout
                and status.queued_for >= queue_timeout
                and not reason
            ):
                stop_at, reason = now, f"{NO_CAPACITY}, {queue_timeout:g} s. {status.reason}".strip()
            if stop_at is not None and now >= stop_at:
                scheduler.stop(reason)
                stop_at = None
            state, changed_at, answered_at = status.state, changed_at if status.state == state else now, now
        except Unavailable as error:
            if now - answered_at > GIVE_UP_SECONDS:
                raise GangError(
                    f"{error}. Job {job_id} may still run: {scheduler.how_to_stop_by_hand}"
                ) from None
            if now - max(answered_at, complained_at) > COMPLAIN_SECONDS:
                scheduler.console.say(f"No news of the job for {now - answered_at:.0f} s: {error}")
                complained_at = now
        stop.sleep(min(0.5 + (now - changed_at) / 20, MAX_POLL_SECONDS))
        if stop.reason and scheduler.is_remote:
            raise interrupts.Stopped(stop.reason)
        if stop.reason:
            scheduler.stop(stop.reason)


def _run_as_control_task(scheduler: Scheduler) -> int:
    console = scheduler.console
    try:
        result = run_attempt(scheduler)
    except BaseException as error:
        try:
            scheduler.stop(scheduler.stop_request.reason or "its launcher failed")
        except GangError as second_error:
            console.say(f"The gang's job may still run, so {scheduler.how_to_stop_by_hand}: {second_error}.")
        if isinstance(error, interrupts.Stopped):
            console.say(f"Terminated the gang's {scheduler.name} job: {error}.")
            return EXIT_WITHOUT_RETRY
        if not isinstance(error, GangError):
            raise
        console.say(f"The gang could not be run on {scheduler.name}: {error}.")
        return 1
    return 0 if result.failure is None else 1 if result.may_retry else EXIT_WITHOUT_RETRY


def main(instructions_file: str) -> int:
    show_role("launcher")
    instructions = json.loads(Path(instructions_file).read_text())
    spec, console = GangSpec.from_json(instructions["spec"]), RuntimeConsole()
    try:
        if spec.attempt > spec.step.retries:
            from .conclusion import write_caught_tasks

            write_caught_tasks(spec, console)
            return 0
        stop = interrupts.StopRequest()
        interrupts.on_signals(stop.request)
        interrupts.on_runtime_exit(stop.request)
        scheduler = scheduler_class(instructions["scheduler"])(spec, instructions["config"], console, stop)
        return _run_as_control_task(scheduler)
    finally:
        console.flush()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
