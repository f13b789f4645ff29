"""The gang's time limits, and the coordinator's side of a planned stop.

Ranks count their calls of `gang.should_stop()` and send nothing. To stop them, the coordinator has all of
them hold their next call and say their count. The call after the highest count is the first that none has
made, so that one is true.

Ranks with a SIGTERM handler get that signal. The round has then failed, but goes on until they have ended.
"""

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ..failure import TIMEOUT_EXCEPTION, Failure, name_all
from ..spec import GangSpec
from .messages import Held, Hold, SignalHandlers, StopAt
from .roster import Replies, Roster

# The most of a short time limit that is set aside for saving.
SHARE_FOR_SAVING = 0.25
OUT_OF_TIME = Failure("stopped", "the job is about to reach its time limit")
SAVED = "The ranks returned because gang.should_stop() was true. `resume` carries on from what they saved."


class Stopping:
    def __init__(self, spec: GangSpec, roster: Roster, say: Callable[[str], None]) -> None:
        self._spec, self._roster, self._say = spec, roster, say
        self._grace = spec.step.tuning.save_grace
        self._reason: Failure | None = None
        self._notices: list[tuple[float, Failure]] = []  # when to ask the ranks to stop, and why
        self._times_out_at = self._cut_off_at = math.inf
        self._counts: Replies[Held] | None = None  # once the ranks have been told to hold
        self.is_heeded = False  # whether a rank of this round has called should_stop
        self._requests: list[Failure] = []  # of people and signals, which the ranks were asked to heed
        self._is_running = False
        self._saving: dict[int, list[int] | None] = {}  # by node: its signalled ranks, or no answer yet
        self._signalled_for: Failure | None = None  # until a rank has a handler
        self._signalled_at = 0.0

    def start_clock(self, began_at: float | None) -> None:
        """`began_at` is when the gang began under an earlier main node."""
        spec, step, now = self._spec, self._spec.step, time.monotonic()
        if step.timeout:
            used = spec.past.seconds + (time.time() - began_at if began_at else 0)
            self._times_out_at = now + step.timeout - used
            self._give_notice_of_timeout(step.timeout, self._times_out_at)
        if spec.job_time_limit:
            began, limit = spec.job_time_limit
            why = OUT_OF_TIME if spec.supply.requeues else None
            self._give_notice_of_timeout(limit, now + began + limit - time.time(), why)
        if spec.machines_leave_at:
            when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(spec.machines_leave_at))
            failure = Failure("stopped", f"the Capacity Block's instances are taken away at {when}")
            self._notices.append((now + spec.machines_leave_at - time.time() - self._grace, failure))

    def _give_notice_of_timeout(self, limit: float, at: float, why: Failure | None = None) -> None:
        summary = f"step {self._spec.step.name} would have timed out after {limit:g} s (@timeout)"
        failure = why or Failure("timeout", summary, exception_type=TIMEOUT_EXCEPTION)
        self._notices.append((at - min(self._grace, limit * SHARE_FOR_SAVING), failure))

    def postpone(self, seconds: float) -> None:
        self._times_out_at += seconds
        self._notices = [(at + seconds, failure) for at, failure in self._notices]

    def begin_training(self) -> None:
        self._is_running = True

    def end_round(self) -> None:
        self._is_running, self.is_heeded, self._counts, self._saving = False, False, None, {}

    def ask(self, failure: Failure) -> Failure | None:
        """Stop within the grace. Returns the failure if no rank would hear of it: it then counts at once."""
        self._signal_handlers(failure)
        if not self.is_heeded:
            return failure
        if failure not in self._requests:
            self._requests.append(failure)
        if self._cut_off_at == math.inf:
            self._reason = Failure("stopped", _in_gang(failure))
            self._cut_off_at = time.monotonic() + self._grace
        self._hold()
        return None

    def take_requests(self, failures: list[Failure]) -> list[Failure]:
        """The round's failures as they would be had no rank heeded a request: it then counts by itself."""
        if not (requests := self._requests):
            return failures
        told = {_in_gang(request) for request in requests}
        self._requests, self._reason, self._cut_off_at = [], None, math.inf
        return [*requests, *(failure for failure in failures if failure.summary not in told)]

    @property
    def has_timed_out(self) -> bool:
        return time.monotonic() > self._times_out_at

    @property
    def is_asked(self) -> bool:
        return bool(self._reason or self._saving)

    def review(self) -> Failure | None:
        """Call often. A failure, once ranks that were asked to stop have had their time."""
        now = time.monotonic()
        self._reason = self._reason or next((why for at, why in self._notices if at <= now), None)
        if self._reason:
            self._signal_handlers(self._reason)
        self._hold()
        if self._reason and now > self._cut_off_at:
            note = (
                f"The ranks did not return within {self._grace:g} s. Call gang.should_stop() more often, or "
                "raise METAFLOW_MULTINODE_SAVE_GRACE."
            )
            return replace(self._reason, details=note)
        return None

    def note_held(self) -> None:
        if self._counts and len(self._counts) == self._roster.num_nodes:
            self._roster.broadcast(StopAt(max(held.calls for held in self._counts.values()) + 1))

    def note_saving(self, node: int, ranks: list[int]) -> Failure | None:
        """The reason to stop, once a rank is signalled for it."""
        if node in self._saving:
            self._saving[node] = ranks
            if ranks and (reason := self._signalled_for):
                self._signalled_for = None
                self._say(f"Sending SIGTERM to the ranks that handle it: {_in_gang(reason)}.")
                return reason
        return None

    async def let_handlers_save(self, until: Callable[..., Awaitable[bool]]) -> None:
        def unfinished() -> list[list[int] | None]:
            return [ranks for node in self._roster.present if (ranks := self._saving.get(node, [])) != []]

        deadline = min(self._signalled_at + self._grace, self._times_out_at)
        await until(lambda: not unfinished(), deadline - time.monotonic())
        if late := [rank for ranks in unfinished() for rank in ranks or ()]:
            self._say(
                f"Ending {name_all('rank', late)}, still running {deadline - self._signalled_at:.0f} s after "
                "SIGTERM. Exit once you have saved, or raise METAFLOW_MULTINODE_SAVE_GRACE."
            )

    def after_return(self) -> Failure:
        assert self._reason
        return replace(self._reason, details=SAVED)

    def _signal_handlers(self, reason: Failure) -> None:
        if self._is_running and not self._saving:
            self._saving = dict.fromkeys(self._roster.present)
            self._signalled_for, self._signalled_at = reason, time.monotonic()
            is_sent = self._spec.supply.requeues and reason.node is not None
            self._roster.broadcast(SignalHandlers(is_sent=is_sent))

    def _hold(self) -> None:
        if self._reason and self.is_heeded and self._counts is None:
            self._say(f"Asking the ranks to save and stop: {self._reason.summary}.")
            self._counts = self._roster.ask(Hold())


def _in_gang(failure: Failure) -> str:
    """A request to stop names a node only if it is that node's signal."""
    return failure.summary if failure.node is None else f"node {failure.node} was sent SIGTERM"
