"""An agent's side of membership, while it has no node: it asks the main node for one, or takes its place.

The main node counts as lost when it refuses a connection, or has not answered for a second `silence_limit`.
By then a main node that is well has given up this machine, and it is that record which stands.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from ..control.board import NO_ANSWER, Noticeboard, dial, why_unreached
from ..control.messages import Assignment, CheckIn, Failed, GivenUp
from ..control.wire import Channel, ChannelClosed, Message
from ..failure import Failure
from ..spec import GangSpec
from .generation import Generation
from .rules import End, ends_with_main, what_next

T = TypeVar("T")


@dataclass(frozen=True)
class Applicant:
    machine: int
    host: str
    trouble: Failure | None = None  # from its node checks
    former_main: int | None = None  # the main machine under which it has been a node


class Waiting:
    def __init__(
        self, spec: GangSpec, board: Noticeboard, main_ip: str, me: Applicant, tell: Callable[[Message], None]
    ) -> None:
        """`tell` gets the one outcome: an assignment, a dismissal, or that it is given up or has failed."""
        self._spec, self._board, self._main_ip, self._me, self._tell = spec, board, main_ip, me, tell
        self._main: int | None = None
        self._is_known = False  # whether this main node's silence is news of it, and not of our network
        self._since = time.monotonic()  # of its last sign of life, or of our first look

    async def run(self) -> None:
        while not await self._look():
            await asyncio.sleep(min(0.02 + (time.monotonic() - self._since) / 20, 2.0))

    async def _look(self) -> bool:
        """True once the outcome is told."""
        me, generation = self._me, await self._read(self._board.generation)
        if me.machine in generation.gone:
            return self._fail(generation.gone[me.machine], is_given_up=not me.trouble)
        if generation.main != self._main:
            is_successor = (me.machine - generation.main) % self._spec.num_machines == 0
            self._is_known = is_successor or generation.main == me.former_main
            self._main, self._since = generation.main, time.monotonic()
        if generation.main in generation.gone:
            return await self._await_main_node(generation)
        invitation = await self._read(self._board.invitation, generation.main)
        try:
            if invitation:
                with suppress(*NO_ANSWER):
                    return await self._apply(await dial(self._spec.step, self._main_ip, invitation))
        except ChannelClosed as closed:
            return await self._lose_main_node(str(closed))
        quiet, limit = time.monotonic() - self._since, self._spec.step.tuning.silence_limit
        if self._is_known and quiet >= limit:
            return await self._lose_main_node(f"it was silent for {limit:g} s")
        if quiet >= self._spec.step.options.start_timeout:
            return self._fail(Failure("setup", why_unreached(self._main_ip, invitation), host=me.host))
        return False

    async def _read(self, call: Callable[..., T], *arguments: int) -> T:
        """While the datastore is away, nobody is late."""
        asked_at, found = time.monotonic(), await asyncio.to_thread(call, *arguments)
        self._since += time.monotonic() - asked_at
        return found

    async def _apply(self, channel: Channel) -> bool:
        me = self._me
        channel.send(CheckIn(me.machine, me.host, channel.local_ip, None, {}, me.trouble))
        try:
            answer = await channel.receive()
        except ChannelClosed:
            if not self._spec.may_be_replaced(0):
                raise
            self._is_known, self._since = True, time.monotonic()
            return False
        self._tell(answer)
        # Until its node has checked in, this connection is what shows that the machine is there.
        with suppress(ChannelClosed):
            while isinstance(answer, Assignment):
                await channel.receive()
        return True

    async def _lose_main_node(self, how: str) -> bool:
        lost = Failure("lost", f"the main node was lost: {how}", node=0)
        generation = await asyncio.to_thread(self._board.generation)
        if generation.main != self._main or {generation.main, self._me.machine} & generation.gone.keys():
            return False
        if ends_with_main(self._spec, generation):
            return self._fail(self._me.trouble or lost)
        following = what_next(self._spec, generation, [lost], uses_restart=generation.began_at is not None)
        if isinstance(following, End):
            return await self._end(generation, lost, following.reason)
        await self._propose(following)
        return False

    async def _await_main_node(self, generation: Generation) -> bool:
        me, lost = self._me, generation.gone[generation.main]
        if generation.is_over:
            return self._fail(lost)
        if me.trouble:
            await self._propose(replace(generation, gone={**generation.gone, me.machine: me.trouble}))
        elif me.machine not in generation.machines or self._spec.can_resize:
            more = await asyncio.to_thread(self._board.news_of, generation.main)
            if seated := await self._propose(generation.seating(0, me.machine, me.host, more)):
                self._tell(Assignment(0, seated.replacements[-1], seated))
                return True
        elif time.monotonic() - self._since > (limit := self._spec.patience_for_machine):
            return await self._end(generation, lost, f"no machine took its place within {limit:g} s")
        return False

    async def _end(self, generation: Generation, lost: Failure, reason: str | None) -> bool:
        """Whoever finds that the gang cannot go on gives the verdict that its main node cannot."""
        verdict = replace(lost, summary=", and ".join(filter(None, (lost.summary, reason))))
        if not await self._propose(replace(generation, is_over=True)):
            return False
        await asyncio.to_thread(self._board.record_failure, 0, verdict, generation.main)
        return self._fail(verdict)

    async def _propose(self, changed: Generation) -> Generation | None:
        proposed = replace(changed, number=changed.number + 1)
        return proposed if await asyncio.to_thread(self._board.propose, proposed) else None

    def _fail(self, failure: Failure, is_given_up: bool = False) -> bool:
        self._tell(GivenUp(failure) if is_given_up else Failed(failure))
        return True
