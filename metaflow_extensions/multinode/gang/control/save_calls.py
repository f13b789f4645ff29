"""Which ranks are in `gang.save_folder()`, which all must call together."""

import time
from dataclasses import replace

from ..failure import Failure, name_all
from . import collectives
from .stalls import Activity, RankState
from .wire import Message

SAME_CALLS = "Every rank must call gang.save_folder() at the same point"


class SaveCalls:
    def __init__(self, num_nodes: int) -> None:
        self._num_nodes, self._saves, self._is_saving = num_nodes, 0, False
        self._calls: dict[int, Message] = {}
        self._called_at: dict[int, float] = {}  # by rank

    def take(self, node: int, message: Message) -> Message | None:
        """The call, once all ranks have made it."""
        if message["saves"] != self._saves or self._is_saving:
            return None
        self._calls[node] = message
        for ranks in message["saving"].values():
            self._called_at |= {rank: time.monotonic() for rank in ranks if rank not in self._called_at}
        if len(self._calls) < self._num_nodes or self._ranks("running") or self._ranks("returned"):
            return None
        if len(names := list(self._saving())) != 1:
            return None
        self._is_saving = True
        return {"name": names[0], "fetches": any(calls["fetches"] for calls in self._calls.values())}

    def end(self) -> None:
        self._saves, self._is_saving, self._calls, self._called_at = self._saves + 1, False, {}, {}

    def failure(self) -> Failure | None:
        """A call that can never be complete."""
        saving, returned = self._saving(), self._ranks("returned")
        sides = {f"gang.save_folder({name!r})": ranks for name, ranks in saving.items()}
        if saving and returned:
            summary = f"{collectives.describe(sides, 'called')}, while {name_all('rank', returned)} returned"
            fewest: list[int] = min([returned, *saving.values()], key=len)
            rank = min(fewest)
            return Failure("returned", f"{summary} from the step without it. {SAME_CALLS}", rank=rank)
        if len(saving) > 1:
            return Failure("hang", f"{collectives.describe(sides, 'called')}. {SAME_CALLS}")
        return None

    @property
    def waited(self) -> float:
        """For how long a rank has been in save_folder while another has not come."""
        now = time.monotonic()
        return now - min(self._called_at.values(), default=now) if self._ranks("running") else 0.0

    def with_waits(self, states: list[RankState]) -> list[RankState]:
        """A framework does not know that its rank waits in save_folder."""
        called_at, now = self._called_at if self.waited else {}, time.monotonic()
        return [
            replace(state, activity=Activity("gang.save_folder()"), waited=now - called_at[state.rank])
            if state.rank in called_at
            else state
            for state in states
        ]

    def _saving(self) -> dict[str, list[int]]:
        saving: dict[str, list[int]] = {}
        for _, calls in sorted(self._calls.items()):
            for name, ranks in calls["saving"].items():
                saving.setdefault(name, []).extend(ranks)
        return saving

    def _ranks(self, doing: str) -> list[int]:
        return [rank for calls in self._calls.values() for rank in calls[doing]]
