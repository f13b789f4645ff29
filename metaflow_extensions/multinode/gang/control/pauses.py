"""Holds back the ranks whose node has its data, until the other nodes have theirs.

They would otherwise go on into a collective, and time out there. Unlike a meeting, a pause does not need
every rank: nodes may have different numbers of files to fetch, and one rank may fetch one alone.
"""

import asyncio
from collections.abc import Callable, Collection
from typing import Literal

Occupation = Literal["preparing", "busy", "waiting", "paused", "returned"]

# How long a pause lasts for a rank that may be on its way to the same call. One that seems busy may also be
# waiting for a paused rank in a way that we cannot see, so there has to be a limit.
PATIENCE: dict[Occupation, float] = {"busy": 30.0, "waiting": 2.0}


class Pauses:
    """Ends a pause when no rank prepares its node's data, or seems about to."""

    def __init__(self, num_nodes: int, resume: Callable[[], None]) -> None:
        self._num_nodes, self._resume = num_nodes, resume
        self._nodes: dict[int, Collection[Occupation]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def take(self, node: int, occupations: Collection[Occupation]) -> None:
        """A node says what its ranks do whenever that changes, and again after each pause."""
        if self._timer:
            self._timer.cancel()
        self._nodes[node] = occupations
        seen = {each for node in self._nodes.values() for each in node}
        if len(self._nodes) == self._num_nodes and "paused" in seen and "preparing" not in seen:
            delay = max(PATIENCE.get(each, 0) for each in seen)
            self._timer = asyncio.get_running_loop().call_later(delay, self._end)

    def _end(self) -> None:
        self._nodes.clear()
        self._resume()
