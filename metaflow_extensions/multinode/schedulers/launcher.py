"""Joins or submits a gang's job, and falls back to other machines. watching.py follows each job.

Under `run` and `resume`, Metaflow's runtime starts this module as the gang's control task.
"""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..gang.errors import GangError
from ..gang.failure import describe_error
from ..gang.plain import Json, revive
from ..gang.processes.title import show_role
from ..gang.spec import GangSpec
from ..tasks.logs.console import Console, RuntimeConsole
from . import interrupts
from .interface import Scheduler, scheduler_class

if TYPE_CHECKING:
    from .watching import Result

# Metaflow's runtime does not retry a task that exits with this.
EXIT_WITHOUT_RETRY = 202


def run_attempt(scheduler: Scheduler, *, fetch_metadata: bool = True, code: Json | None = None) -> "Result":
    """When told to stop, this raises Stopped and leaves a remote job alive: another launcher may follow."""
    requests, listing, kind = scheduler.requests(), None, type(scheduler)
    spec, console = scheduler.spec, scheduler.console
    if _may_have_earlier_job(spec):
        from ..tasks.records import Records
        from .joining import give_way, last_job

        # A person may `resume` one run twice, to try two things.
        if (last := last_job(spec)) and (
            result := give_way(Records(last.spec, last.id), spec, console, insists=not spec.attempt)
        ):
            return result
    for request in requests:
        job_id = scheduler.submit(request)
        # Late, so that Metaflow is imported here while a local gang imports its framework.
        from .joining import Job, give_way
        from .listing import Listing
        from .watching import Watch

        watch = Watch(scheduler, job_id, request.machines)
        if scheduler.outlives_launcher:
            name = f"{kind.__module__}:{kind.__name__}"
            job = Job(name, spec, job_id, request.machines, scheduler.handle(), code or {})
            watch.patiently(partial(job.record, watch.records))
        watch.patiently(watch.records.begin_attempt)
        listing = listing or Listing(watch.records, console)
        if not (status := watch.follow(listing)).found_no_capacity:
            break
        if request is not requests[-1]:
            if result := watch.patiently(partial(give_way, watch.records, spec, console)):
                return result
            console.say(f"No capacity for {request.machines}. Trying the next choice.")
    assert listing
    return watch.conclude(status, listing, fetch_metadata)


def _may_have_earlier_job(spec: GangSpec) -> bool:
    return bool(spec.attempt or spec.origin_run_id)


@contextmanager
def _answering_for(scheduler: Scheduler) -> Iterator[None]:
    """Ends the job with the launcher, and exits, unless only the terminal has gone."""
    console, stop = scheduler.console, scheduler.stop_request
    try:
        yield
    except BaseException as error:
        if stop.leaves_job and scheduler.outlives_launcher:
            sys.exit(1)
        try:
            scheduler.stop(stop.reason or "its launcher failed")
        except GangError as second_error:
            console.say(f"The gang's job may still run, so {scheduler.how_to_stop_by_hand}: {second_error}.")
        if isinstance(error, interrupts.Stopped):
            console.say(f"Terminated the gang's {scheduler.name} job: {error}.")
            sys.exit(EXIT_WITHOUT_RETRY)
        if not isinstance(error, GangError):
            raise
        console.say(f"The gang could not be run on {scheduler.name}: {describe_error(error)}.")
        sys.exit(1)


def _run(file: Path, instructions: Json, spec: GangSpec, console: Console) -> "Result":
    stop = interrupts.StopRequest()
    interrupts.on_signals(stop.request)
    interrupts.on_signals(stop.leave, [signal.SIGHUP])
    # A run that ends in order decides about its jobs itself, and removes the file. A killed one cannot.
    interrupts.on_runtime_exit(lambda reason: stop.request(reason) if file.exists() else stop.leave(reason))
    if _may_have_earlier_job(spec):
        from . import gang_code, joining

        if job := joining.earlier_job(spec):
            required = {} if instructions["joins_old_code"] else instructions["code"]
            changed, theirs = gang_code.changed(job.code, required), job.attach(console, stop)
            with ExitStack() as stack:
                if not changed:  # Whatever befalls a run that does not join the job, it must not end it.
                    stack.enter_context(joining.noted(job, file))
                    stack.enter_context(_answering_for(theirs))
                if result := joining.join(job, theirs, spec, changed):
                    return result
    scheduler = scheduler_class(instructions["scheduler"])(spec, instructions["config"], console, stop)
    with _answering_for(scheduler):
        return run_attempt(scheduler, code=instructions["code"])


def main(file: Path) -> int:
    show_role("launcher")
    instructions = json.loads(file.read_text())
    sys.path.append(instructions["flow_directory"])  # A user's own scheduler may lie there.
    spec, console = revive(GangSpec, instructions["spec"]), RuntimeConsole()
    try:
        if spec.attempt > spec.step.retries:
            from ..tasks.stand_ins import write_caught_tasks

            write_caught_tasks(spec, console)
            return 0
        result = _run(file, instructions, spec, console)
        return 0 if result.failure is None else 1 if result.may_retry else EXIT_WITHOUT_RETRY
    except interrupts.Stopped:  # before it had a job to answer for
        return EXIT_WITHOUT_RETRY
    except GangError as error:
        console.say(f"The gang could not be run: {describe_error(error)}.")
        return 1
    finally:
        console.flush()


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
