"""A node's side of a planned stop, for ranks that learn of it through a SIGTERM handler."""

import asyncio
from collections.abc import Sequence

from ..control.messages import Saving, SignalHandlers
from ..control.wire import Channel
from .rank_messages import HandlesSigterm
from .rank_process import RankProcess


class SavingRanks:
    def __init__(self, ranks: Sequence[RankProcess], channel: Channel) -> None:
        self._ranks, self._channel = ranks, channel
        self._is_asked = False
        self._reported: list[int] | None = None

    async def signal(self, order: SignalHandlers) -> None:
        """The coordinator hears of these ranks first, so it cannot take their end for success or a crash."""
        await asyncio.gather(*(rank.refresh() for rank in self._ranks))
        self._is_asked = True
        self.review()
        for rank in self._ranks:
            rank.tell_status_thread(order)

    def review(self) -> None:
        saving = [
            rank.topology.rank
            for rank in self._ranks
            if rank.said(HandlesSigterm) == HandlesSigterm(True)
            and not rank.has_returned
            and rank.status is None
        ]
        if self._is_asked and saving != self._reported:
            self._reported = saving
            self._channel.send(Saving(saving))
