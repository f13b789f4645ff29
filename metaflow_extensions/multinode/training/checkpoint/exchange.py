"""How ranks agree during a save or a restore: through the gang's TCP store, not a process group.

A background save thereby never interleaves with training's collectives, is not taken for a hang, and
survives the destroy_process_group() with which most scripts end.
"""

import itertools
import json
import logging
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar, cast

from ...frameworks.torch.torch_activity import store_calls
from ...gang.errors import GangError, OutageError, PeerError
from ...gang.topology import Topology
from ..group import shared_store

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")

_SHOW_AFTER_S, _WARN_AFTER_S = 1.0, 60.0
_ARRIVAL_TIMEOUT_S = 1800.0  # as long as a gloo collective waits
_VOTE_POLL_S = 2.0
_instances = itertools.count()
_log = logging.getLogger(__name__)


class Replaced(GangError):
    """A background save that waited for the datastore has given way to a newer one."""


_NOBODYS_FAULT = {kind.__name__: kind for kind in (Replaced, OutageError)}  # All ranks raise these.


class Exchange:
    """Rounds in which every rank reports and rank 0 decides. All ranks must run the same rounds."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._prefix = f"checkpoints/{next(_instances)}"
        self.next_round = 0

    @property
    def _store(self) -> Any:
        return shared_store(self._topology, self._prefix)

    def run(self, call: str, report: Callable[[], A], decide: Callable[[list[A]], B], *, opens: bool) -> B:
        """Run `report` here and `decide` on rank 0, and return the decision. Both results must be JSON.

        A rank that fails raises GangError at once, and the others PeerError. Only a round that `opens` a
        call has a deadline: later ones wait for storage, however slow, and a dead rank is the supervisor's to
        notice.
        """
        return self.deal(call, report, lambda reports: (decide(reports), list[None]()), opens=opens)[0]

    def deal(
        self,
        call: str,
        report: Callable[[], A],
        decide: Callable[[list[A]], tuple[B, list[C]]],
        *,
        opens: bool,
    ) -> tuple[B, C]:
        """As `run`, where the decision has a part for all ranks, and one for each that only it gets."""
        store_calls.entered += opens
        with self.guard(call):
            message: dict[str, Any] = {"call": call, "value": report()}
        number = self._count()
        self._post(number, message)
        own_key, own = f"{number}/{self._topology.rank}", None
        if self._topology.is_main:
            messages = self._collect(call, number, opens) if self._topology.world_size > 1 else [message]
            try:
                if not (verdict := _objection(messages)):
                    common, each = decide([each["value"] for each in messages])
                    verdict, own = {"value": common, "is_dealt": bool(each)}, each[0] if each else None
                    if each[1:]:  # in place of their reports
                        keys = [f"{number}/{rank}" for rank in range(1, len(each))]
                        self._store.multi_set(keys, list(map(_encode, each[1:])))
            except Exception as error:
                raise self._announce(call, number, error) from error
            self._publish(number, verdict)
        else:
            self._wait(call, number, opens, lambda: self._store.check([f"{number}/verdict"]))
            verdict = _decode(self._store.get(f"{number}/verdict"))
            own = _decode(self._store.get(own_key)) if verdict.get("is_dealt") else None
        if self._topology.world_size > 1:
            self._store.delete_key(own_key)
        if "kind" in verdict:
            raise _NOBODYS_FAULT[verdict["kind"]](verdict["error"])
        if "error" in verdict:
            error_text, culprits = verdict["error"], verdict["culprits"]
            raise (
                GangError(error_text)
                if self._topology.rank in culprits
                else PeerError(error_text, culprits[0])
            )
        return cast(B, verdict["value"]), cast(C, own)

    def leave(self, name: str, value: object) -> None:
        """In a round's `report`, for other ranks to `take` in theirs. It replaces the last of that name."""
        self._store.set(f"notes/{name}", _encode([self.next_round, value]))

    def take(self, name: str) -> Any:
        def find() -> Any:
            return self._store.check([f"notes/{name}"]) and _decode(self._store.get(f"notes/{name}"))

        began = time.monotonic()
        while not (note := find()) or note[0] != self.next_round:
            _pause(time.monotonic() - began)
        return note[1]

    def together(self, call: str, work: Callable[[], None]) -> None:
        """Return once `work` has succeeded on every rank."""
        self.run(call, work, lambda _: None, opens=False)

    def open_vote(self) -> "Vote":
        """Between two rounds."""
        return Vote(self._store if self._topology.world_size > 1 else None, f"{self.next_round}/vote")

    @contextmanager
    def guard(self, call: str) -> Iterator[None]:
        """A failure inside is this rank's report for the next round, so that the others hear of it."""
        try:
            yield
        except Exception as error:
            raise self._announce(call, self._count(), error) from error

    def _count(self) -> int:
        self.next_round += 1
        return self.next_round - 1

    def _announce(self, call: str, number: int, error: Exception) -> GangError:
        rank = self._topology.rank
        reason = str(error) if isinstance(error, GangError) else f"{type(error).__name__}: {error}"
        failure = {"error": f"{call} failed on rank {rank}: {reason}", "culprits": [rank]}
        if kind := _NOBODYS_FAULT.get(type(error).__name__):
            failure = {"error": reason, "kind": kind.__name__}
        (self._publish if self._topology.is_main else self._post)(number, failure)
        return (kind or GangError)(failure["error"])

    def _post(self, number: int, message: dict[str, Any]) -> None:
        if self._topology.world_size > 1:
            self._store.set(f"{number}/{self._topology.rank}", _encode(message))
            self._store.add(f"{number}/count", 1)

    def _publish(self, number: int, verdict: dict[str, Any]) -> None:
        if self._topology.world_size > 1:
            self._store.set(f"{number}/verdict", _encode(verdict))

    def _collect(self, call: str, number: int, opens: bool) -> list[dict[str, Any]]:
        self._wait(call, number, opens, lambda: self._have_all_arrived(number))
        keys = [f"{number}/{rank}" for rank in range(self._topology.world_size)]
        messages = list(map(cache(_decode), self._store.multi_get(keys)))  # In most rounds all say the same.
        # Every rank is in this round, so none still needs the one before.
        for key in f"{number - 1}/count", f"{number - 1}/verdict", f"{number}/vote":
            self._store.delete_key(key)
        return messages

    def _wait(self, call: str, number: int, opens: bool, ready: Callable[[], bool]) -> None:
        # Polled, because the store's own wait holds back signal handlers and logs each timeout.
        began = time.monotonic()
        warned = not self._topology.is_main
        is_shown = opens and threading.current_thread() is threading.main_thread()
        try:
            while not ready():
                waited = time.monotonic() - began
                if is_shown and waited > _SHOW_AFTER_S:
                    store_calls.waits_in = None if self._have_all_arrived(number) else call
                if opens and waited > _ARRIVAL_TIMEOUT_S and (absence := self._absence(call, number, waited)):
                    raise GangError(absence)
                if opens and waited > _WARN_AFTER_S and not warned:
                    warned = True
                    if absence := self._absence(call, number, waited):
                        _log.warning(absence)
                _pause(waited)
        finally:
            if is_shown:
                store_calls.waits_in = None

    def _have_all_arrived(self, number: int) -> bool:
        return bool(self._store.add(f"{number}/count", 0) == self._topology.world_size)

    def _absence(self, call: str, number: int, waited: float) -> str | None:
        ranks = range(self._topology.world_size)
        if self._have_all_arrived(number):
            return None
        missing = (rank for rank in ranks if not self._store.check([f"{number}/{rank}"]))
        return (
            f"{call} has waited {waited:.0f} s for other ranks, among them "
            f"{list(itertools.islice(missing, 8))}. Every rank must call it, not the main rank alone."
        )


class Vote:
    """A yes or no for all ranks, in which the first to speak decides. The others need not be there."""

    def __init__(self, store: Any, key: str) -> None:
        self._store, self._key = store, key
        self._known, self._is_yes = threading.Event(), False

    def cast(self, is_yes: bool) -> None:
        if not self._known.is_set():
            first = self._store.compare_set(self._key, "", str(is_yes)) if self._store else None
            self._is_yes = is_yes if first is None else first == b"True"
            self._known.set()

    def result(self) -> bool:
        while not self._known.wait(_VOTE_POLL_S):
            if self._store and self._store.check([self._key]):
                self.cast(False)
        return self._is_yes


def _pause(waited: float) -> None:
    time.sleep(min(0.0002 + waited / 10, 0.5))


def _objection(messages: list[dict[str, Any]]) -> dict[str, Any] | None:
    if failure := next((message for message in messages if "error" in message), None):
        return failure
    calls = [message["call"] for message in messages]
    [(usual, _)] = Counter(calls).most_common(1)
    if odd := [rank for rank, call in enumerate(calls) if call != usual]:
        return {
            "error": f"Rank {calls.index(usual)} called {usual} while rank {odd[0]} called {calls[odd[0]]}. "
            "All ranks must make the same calls, with the same names, in the same order.",
            "culprits": odd,
        }
    return None


def _encode(message: object) -> Any:
    # The store refuses values above 8 MB, which a large model's list of keys could reach.
    data = json.dumps(message).encode()
    return data if len(data) < 4096 else zlib.compress(data, 1)


def _decode(data: bytes) -> Any:
    return json.loads(zlib.decompress(data) if data.startswith(b"x") else data)  # as zlib's streams do
