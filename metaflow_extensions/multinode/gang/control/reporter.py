"""The main node's contact with people: the progress line, the card, and the commands that look inside.

A laptop cannot reach the nodes, so its commands go through the datastore. Only the main node looks there.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from ..errors import OutageError
from ..failure import Failure, describe_error
from ..metrics.journal import Journal
from ..plain import Json
from ..spec import StepSpec
from .board import Noticeboard

# Each update of a card runs the flow file once more, so they thin out as the gang ages.
CARD_SECONDS = (5.0, 60.0)
POLL_SECONDS = 2.0
# The names of records.
PROGRESS, QUESTION, STACKS, FOLLOWER = "progress", "question", "stacks", "follower"
FOLLOWER_SECONDS = 30.0  # after its last word, `multinode sync --follow` counts as gone


class Reporter:
    def __init__(
        self,
        step: StepSpec,
        journal: Journal,
        board: Noticeboard,
        say: Callable[[str], None],
        show: Callable[[Json], None],
        unstored_since: Callable[[], float | None],
    ) -> None:
        self._step, self._journal, self._board, self._say, self._show = step, journal, board, say, show
        self._unstored_since = unstored_since
        self._answered: str | None = None
        self._has_warned, self._probed_at = False, 0.0
        self._follower: tuple[object, float] = None, 0.0  # its last word, and until when that counts

    def start(self, stacks: Callable[[], Awaitable[str]], stop: Callable[[Failure], None]) -> None:
        duties = self._tell_progress(), self._update_card(), self._serve_commands(stacks, stop)
        self._tasks = set(map(asyncio.create_task, duties))

    def is_followed(self) -> bool:
        return time.monotonic() < self._follower[1]

    async def carry_on(self) -> None:
        async def read() -> None:
            if summary := await asyncio.to_thread(self._board.get, PROGRESS):
                self._journal.carry_on(summary)

        await self._unless_it_fails(read())

    def store_logged(self, then: Callable[[], None]) -> None:
        async def store() -> None:
            await self._unless_it_fails(self._store_logged())
            then()

        self._tasks.add(task := asyncio.create_task(store()))
        task.add_done_callback(self._tasks.discard)

    async def finish(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._say_progress()
        await self._unless_it_fails(self._post_progress())

    async def wait_for_datastore(self, since: float) -> float:
        """For a wait that began at `since`: the seconds in which no node could come, and so none was late."""
        if (now := time.monotonic()) < max(since, self._probed_at) + POLL_SECONDS:
            return 0.0
        await self._unless_it_fails(self._post_progress())
        self._probed_at = time.monotonic()
        return self._probed_at - now

    def _say_progress(self) -> None:
        if line := self._journal.progress_line():
            self._say(line)

    async def _tell_progress(self) -> None:
        while True:
            await asyncio.sleep(self._step.tuning.progress_interval)
            self._say_progress()

    async def _update_card(self) -> None:
        started = time.monotonic()
        while self._step.has_card:
            await asyncio.sleep(min(CARD_SECONDS[0] + (time.monotonic() - started) / 10, CARD_SECONDS[1]))
            await asyncio.to_thread(self._show, self._journal.for_card())

    async def _serve_commands(
        self, stacks: Callable[[], Awaitable[str]], stop: Callable[[Failure], None]
    ) -> None:
        async def serve() -> None:
            if request := await asyncio.to_thread(self._board.stop_request):
                stop(request)
            if (question := await asyncio.to_thread(self._board.get, QUESTION)) not in (None, self._answered):
                answer = {"question": question, "text": await stacks()}
                await asyncio.to_thread(self._board.put, STACKS, answer)
                self._answered = question
            if (word := await asyncio.to_thread(self._board.get, FOLLOWER)) != self._follower[0]:
                self._follower = word, time.monotonic() + FOLLOWER_SECONDS
            await self._post_progress()

        while True:
            await self._unless_it_fails(serve())
            await asyncio.sleep(POLL_SECONDS)

    async def _post_progress(self) -> None:
        progress = self._journal.summary() | {"folders_unstored_since": self._unstored_since()}
        # First, so that a step which `status` shows is in `read_metrics`.
        await self._unless_it_fails(self._store_logged())
        await asyncio.to_thread(self._board.put, PROGRESS, progress)

    async def _store_logged(self) -> None:
        if self._journal.archive.has_news:
            await asyncio.to_thread(self._journal.archive.store, self._board.put_metrics)

    async def _unless_it_fails(self, work: Awaitable[None]) -> None:
        """Training does not depend on being watched."""
        try:
            await work
        except Exception as error:
            if not (self._has_warned or isinstance(error, OutageError)):
                self._say(
                    f"Warning: `multinode` commands and read_metrics may not work: {describe_error(error)}"
                )
            self._has_warned = True
