"""The one rule for a datastore that does not answer: a node's request is sent again, for up to a limit.

It lies in the boto3 client, so it holds for each part of an upload, and for Metaflow's own reads and writes.
"""

import math
import random
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from ..gang.errors import OutageError
from ..gang.failure import describe_duration

LONGEST_PAUSE = 8.0
TELL_AFTER, TELL_EVERY = 10.0, 300.0
LAST_WORDS = 5.0  # the limit once it has run out, for what a failed gang still tries to store
# Ours are the only retries. boto3's adaptive ones would hold requests back long after an outage.
# A wait can be ended only between attempts, so one that reaches nobody must not take boto3's minute.
CLIENT_CONFIG: dict[str, Any] = {
    "retries": {"mode": "standard", "total_max_attempts": 1},
    "connect_timeout": 5,
}


@dataclass(eq=False)
class Patience:
    """What a process does while its requests wait. Each hook may be called in any thread."""

    limit: float
    say: Callable[[str], None] = lambda _: None
    remark: Callable[[], str] = lambda: ""  # follows the line that says so
    waiting: Callable[[], AbstractContextManager[object]] = nullcontext  # around each pause
    check: Callable[[float], None] = lambda _: None  # gets the seconds so far, and raises to end the wait
    fence: Callable[[], None] = lambda: None  # before a write is sent again: the gang may have moved on
    on_spent: Callable[[OutageError], None] = lambda _: None
    _told_at: float = field(default=-math.inf, init=False)
    _told_of: Any = field(default=None, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def lend_to(self, client: Any) -> Any:
        """For a client that was made with CLIENT_CONFIG."""
        client.meta.events.register("needs-retry.s3", self._after_attempt)
        return client

    def run_out(self) -> None:
        self.limit = min(self.limit, LAST_WORDS)

    def _after_attempt(
        self, response: Any, caught_exception: Exception | None, request_dict: Any, attempts: int, **_: Any
    ) -> float | None:
        """Returns None to accept the outcome, and otherwise the seconds that boto3 is still to wait."""
        context = request_dict["context"]
        if not (trouble := _trouble(response, caught_exception)):
            if context is self._told_of:
                waited, self._told_at = time.monotonic() - context["failing_since"], -math.inf
                self.say(f"The datastore answers again, after {describe_duration(waited)}.")
            return None
        since = context.setdefault("failing_since", time.monotonic())
        # So that a gang's requests do not all come back at once. The global generator is the user's.
        share = random.SystemRandom().uniform(0.5, 1)
        until = time.monotonic() + share * min(0.05 * 2 ** min(attempts, 10), LONGEST_PAUSE)
        with self.waiting():
            while (now := time.monotonic()) < until:
                self._review(context, now - since, trouble)
                time.sleep(min(until - now, 0.1))
            # A write that is conditional is how the gang decides, and needs no fence.
            if not (request_dict["method"] in ("GET", "HEAD") or "If-None-Match" in request_dict["headers"]):
                self.fence()
        return 0

    def _review(self, request: object, waited: float, trouble: str) -> None:
        if waited >= self.limit:
            self.on_spent(error := outage_error(waited, trouble))
            self.run_out()
            raise error
        self.check(waited)
        with self._lock:
            if waited >= TELL_AFTER and time.monotonic() >= self._told_at + TELL_EVERY:
                self._told_at, self._told_of = time.monotonic(), request
                self.say(
                    f"The datastore has not answered for {describe_duration(waited)} ({trouble}). What needs "
                    f"it waits, for up to {describe_duration(self.limit)}. {self.remark()}".strip()
                )


def outage_error(waited: float, trouble: str) -> OutageError:
    return OutageError(
        f"the datastore did not answer for {describe_duration(waited)} ({trouble}). Once it does, `resume` "
        "carries on from what was stored. To wait longer, raise METAFLOW_MULTINODE_OUTAGE_LIMIT"
    )


def _trouble(response: Any, error: Exception | None) -> str | None:
    """None for an answer, which may be a refusal."""
    from botocore.exceptions import ConnectionError, HTTPClientError

    if response is None:
        return type(error).__name__ if isinstance(error, ConnectionError | HTTPClientError) else None
    status, code = response[0].status_code, response[1].get("Error", {}).get("Code")
    is_passing = (status >= 500 and status != 501) or status in (408, 429) or code == "RequestTimeout"
    return str(code or status) if is_passing else None
