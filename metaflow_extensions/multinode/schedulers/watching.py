"""Follows one job to its end. No error in watching ends a remote one, however long it lasts."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import TypeVar

from .. import internals
from ..gang.errors import GangError
from ..gang.failure import Failure, describe_duration, describe_error
from ..gang.membership.rules import stranded_node
from ..gang.plain import revive
from ..tasks.records import Records
from ..tasks.trackers import for_mlflow
from . import conclusion
from .inside import is_heard_from
from .interface import Scheduler, Status, Unavailable
from .interrupts import Stopped
from .listing import Listing
from .log_tail import LogTail

T = TypeVar("T")

MAX_POLL_SECONDS = 10.0
COMPLAIN_SECONDS = 30.0
# After a verdict of failure, the main node has its task, log and card to store.
WIND_UP_SECONDS = 180.0


@dataclass(frozen=True)
class Result:
    failure: Failure | None
    may_retry: bool = True


class Watch:
    def __init__(self, scheduler: Scheduler, job_id: str, machines: str) -> None:
        self.records, self._machines = Records(scheduler.spec, job_id), machines
        self._scheduler, self._console, self._stop = scheduler, scheduler.console, scheduler.stop_request
        self._first_end: int | None = None  # a node that failed before the coordinator had a verdict
        self._reason = ""  # why we end the job
        self._stop_at: float | None = None

    def patiently(self, call: Callable[[], T], advice: str = "") -> T:
        began, say_at = time.monotonic(), 0.0
        while True:
            try:
                return call()
            except Exception as error:
                if isinstance(error, Stopped) or not self._scheduler.outlives_launcher:
                    raise
                if (lasted := time.monotonic() - began) >= say_at:
                    text = str(error) if isinstance(error, GangError) else describe_error(error)
                    since = f" for {describe_duration(lasted)}" if say_at else ""
                    self._console.say(
                        f"No news of the job{since}: {text.rstrip('.')}. It is left alone, and this keeps "
                        f"trying. {advice}".strip()
                    )
                    say_at = lasted + max(COMPLAIN_SECONDS, lasted / 10)
            self._stop.pause(_poll_seconds(lasted))
            # Credentials may have been renewed. If they are still bad, the next call says so.
            with suppress(Exception):
                self._scheduler.reconnect()
                internals.reconnect(self.records.datastore)

    def observe(self) -> Status:
        """The datastore has the last word on a job that was ended from outside, or is forgotten."""
        status, records = self._scheduler.observe(), self.records
        if status.launch_id not in ("", records.launch_id):
            records.move_to(status.launch_id)
        if (status.is_forgotten or status.interruption) and status.has_ended:
            if records.has_succeeded():
                return Status("succeeded")
            if status.is_forgotten and is_heard_from(records) and not records.failure():
                raise Unavailable(
                    f"{self._scheduler.name} does not know job {records.job_id}, whose gang still "
                    "reports. Check your region, cluster or kubeconfig's context"
                )
        return status

    def follow(self, listing: Listing) -> Status:
        """When told to stop, this raises Stopped and leaves a remote job alive."""
        scheduler, stop, state, changed_at = self._scheduler, self._stop, "", 0.0
        tail = LogTail(self.records, self._console) if scheduler.outlives_launcher else None
        try:
            while not (status := self.patiently(lambda: self._look(listing))).has_ended:
                if tail and status.state == "running":
                    tail.start()
                if status.state != state:
                    state, changed_at = status.state, time.monotonic()
                stop.sleep(_poll_seconds(time.monotonic() - changed_at))
                if stop.reason and scheduler.outlives_launcher:
                    raise Stopped(stop.reason)
                if stop.reason:
                    scheduler.stop(stop.reason)
        except (Stopped, GangError) as error:
            if stop.leaves_job and scheduler.outlives_launcher:
                listing.leave()
            else:  # Under Step Functions another launcher may follow, whose entry then counts.
                listing.close("failed" if isinstance(error, GangError) else "stopped", str(error), 1.0)
            raise
        if tail and not status.found_no_capacity:
            tail.finish()
        return status

    def conclude(self, status: Status, listing: Listing, fetch_metadata: bool = True) -> Result:
        scheduler, stop, spec = self._scheduler, self._stop, self._scheduler.spec
        if fetch_metadata and scheduler.runs_package and spec.step.metadata_type == "local":
            self.patiently(self.records.download_local_metadata)
        if status.state == "succeeded":
            listing.close("succeeded")
            return Result(None)
        failure, may_retry = self.patiently(lambda: self._explain(status))
        ending = "stopped" if failure.kind == "stopped" and (stop.reason or not may_retry) else "failed"
        conclusion.announce(self.records, failure, ending, self._console)
        if places := self.patiently(self.records.places):  # The main node may not have lived to do this.
            for_mlflow.close(places, spec.attempt, failure, self._console.say)
        if may_retry and spec.attempt < spec.step.retries and not stop.reason:
            listing.close("waiting", f"for a retry, after this failure: {failure.summary}")
        else:
            listing.close(ending, failure.summary)
        return Result(failure, may_retry)

    def _look(self, listing: Listing) -> Status:
        status, records, now = self.observe(), self.records, time.monotonic()
        if not self._reason and (node := self._stranded_node(status)) is not None:
            # A scheduler may let the other nodes wait for ever. A verdict means that they are ending.
            self._first_end = None if records.failure() else node
            self._reason = f"node {node} failed"
            self._stop_at = now + (WIND_UP_SECONDS if self._first_end is None else 0)
        if status.has_ended:
            if status.state == "failed" and (gave_up := records.get(f"gave_up_{records.job_id}")):
                return Status("failed", interruption=revive(Failure, gave_up), found_no_capacity=True)
            return status
        if status.state == "running":
            listing.post("running")
        else:
            listing.post("waiting", status.reason)
            if not self._reason and (reason := self._why_to_wait_no_longer(status, listing)):
                self._reason, self._stop_at = reason, now
        if self._stop_at is not None and now >= self._stop_at:
            self._scheduler.stop(self._reason)
            self._stop_at = None
        return status

    def _why_to_wait_no_longer(self, status: Status, listing: Listing) -> str | None:
        if asked := listing.stop_request:
            return asked.summary
        limit = self._scheduler.spec.step.options.queue_timeout
        if not (status.state == "queued" and limit and status.queued_for >= limit):
            return None
        reason = f"no capacity within queue_timeout, {limit:g} s. {status.reason}".strip()
        failure = Failure("setup", f"no capacity was found for {self._machines}: {reason}", status.advice)
        # Stored, since it may be another launcher that sees the job end.
        self.records.put(f"gave_up_{self.records.job_id}", asdict(failure))
        return reason

    def _stranded_node(self, status: Status) -> int | None:
        if not status.failed_machines:
            return None
        generation = self.records.generation()
        is_open = generation.main in status.failed_machines and bool(self.records.invitation(generation.main))
        return stranded_node(self.records.spec, generation, status.failed_machines, is_open)

    def _explain(self, status: Status) -> tuple[Failure, bool]:
        """The root cause, and whether a retry may follow."""
        records, scheduler = self.records, self._scheduler
        interruption, asked_to_stop = status.interruption, records.stop_request()
        if self._stop.reason and not scheduler.outlives_launcher:
            interruption = Failure("stopped", self._stop.reason)
        elif asked_to_stop and not records.failure():
            interruption = asked_to_stop

        def end_of(node: int) -> Failure | None:
            if status.interruption:
                return None
            end = records.end(node) or (
                None if status.is_forgotten else scheduler.end_of(records.machine(node))
            )
            return end if end is None or end.node in (None, 0) else replace(end, node=node)

        failure = conclusion.find_root_cause(records, end_of, self._first_end, interruption)
        return failure, status.may_retry and not asked_to_stop


def _poll_seconds(unchanged_for: float) -> float:
    return min(0.5 + unchanged_for / 20, MAX_POLL_SECONDS)
