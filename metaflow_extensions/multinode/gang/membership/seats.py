"""The main node's side of membership: it gives nodes to the agents that wait, and records each change."""

import asyncio
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..control.board import Noticeboard
from ..control.messages import Assignment, CheckIn, Dismissed, GivenUp, Verdict
from ..control.roster import Member, Roster
from ..control.wire import ChannelClosed
from ..failure import Failure, name_all
from ..spec import GangSpec
from .generation import Generation
from .rules import End, best_size, is_short_for_good, shortage, what_next

HARDWARE = re.compile(
    r"\bXid\b.{0,30}\d|\bECC error|uncorrectable (ECC|NVLink)|(fallen|fell) off the bus|GPU is lost",
    re.IGNORECASE,
)
STRIKES = 2  # the rounds with such a failure after which a machine is swapped


class Seats:
    def __init__(
        self,
        spec: GangSpec,
        generation: Generation,
        roster: Roster,
        board: Noticeboard,
        say: Callable[[str], None],
        wake: Callable[[], None],
    ) -> None:
        self._spec, self._roster, self._board = spec, roster, board
        self._say, self._wake = say, wake
        self.generation = self._recorded = generation
        self._machine, self._recording = generation.main, asyncio.Lock()
        self._is_outvoted = self._is_closed = False
        # By machine, until its node has checked in.
        self._waiting: dict[int, Member] = {}
        self._arrived_at: dict[int, float] = {}
        self._strikes: Counter[int] = Counter()
        self._released: set[int] = set()  # the machines whose nodes a smaller gang no longer has
        self._short_since = time.monotonic()
        self._why_unfit = ""
        roster.machines = dict(enumerate(generation.machines[: 1 if spec.has_substitutes else None]))

    @property
    def has_handed_over(self) -> bool:
        """Whether the gang goes on under another main node."""
        return self._is_outvoted or self._machine in self.generation.gone

    @property
    def are_filled(self) -> bool:
        return not self._roster.missing and self._roster.num_nodes not in self.generation.unfit

    @property
    def can_grow(self) -> bool:
        size = self._roster.num_nodes
        return (best_size(self._spec, self.generation, size + len(self._spares)) or 0) > size

    def count_machines(self) -> int:
        """Those that have checked in and are not given up, with a node or without."""
        seated = (member.machine for member in self._roster.members.values())
        return len({*seated, *self._waiting, *self._released}.difference(self.generation.gone))

    async def attend(self, member: Member, check_in: CheckIn) -> None:
        """An agent that has no node. Returns when its connection is of no more use."""
        machine = member.machine
        if self.has_handed_over:
            return
        if self._is_closed:
            return member.channel.send(Dismissed())
        if machine in self._arrived_at or machine in self.generation.gone:
            return member.channel.send(GivenUp())
        self._arrived_at[machine] = -math.inf if machine in self._released else time.monotonic()
        if check_in.trouble:
            return await self._lose_waiting(member, check_in.trouble)
        self._waiting[machine] = member
        if machine not in (*self.generation.machines, *self._released):
            self._say(f"A spare is ready: machine {machine}, host {member.host}.")
        self._wake()
        try:
            while True:
                await member.channel.receive()
        except ChannelClosed as closed:
            if self._waiting.pop(machine, None):
                await self._lose_waiting(member, Failure("lost", f"the machine was lost: {closed}"))

    def has_joined(self, node: int) -> None:
        if member := self._waiting.pop(self._roster.machines[node], None):
            member.channel.close()

    async def begin(self) -> None:
        if not self.generation.began_at:
            await self._change(replace(self.generation, began_at=time.time()))

    async def conclude(self) -> None:
        """Before any node hears the verdict, since it is what keeps an agent from starting the gang again."""
        await self._change(replace(self.generation, is_over=not self.has_handed_over))

    def dismiss(self) -> None:
        """After a handover the agents are only cut off, and look for the next main node."""
        self._is_closed = True
        while self._waiting:
            channel = self._waiting.popitem()[1].channel
            if self.has_handed_over:
                channel.close()
            else:
                channel.send(Dismissed())

    async def go_on(self, failures: Sequence[Failure], *, uses_restart: bool) -> End | None:
        """Give up the machines at fault, unless the gang ends here or goes on under another main node."""
        worn_out = self._worn_out(failures) if uses_restart else []
        following = what_next(self._spec, self.generation, [*failures, *worn_out], uses_restart=uses_restart)
        if worn_out and isinstance(following, End):
            following = what_next(self._spec, self.generation, failures, uses_restart=uses_restart)
        if isinstance(following, End):
            return following
        self._short_since = time.monotonic()
        self._why_unfit = next((each.summary for each in failures if each.sizes), self._why_unfit)
        await self._change(following)
        return End() if self.has_handed_over else None

    async def fill(self) -> Failure | None:
        """Give the vacant nodes to waiting agents. A failure, if too few are left or still to come."""
        if self.has_handed_over:
            return Failure("lost", "the other nodes have given this one up", node=0)
        if is_short_for_good(self._spec, self.generation):
            lost, why = self.lack(), shortage(self._spec, self.generation)
            return replace(lost, details=f"{lost.details.rstrip()}\n{why.capitalize()}.".lstrip())
        if self._spec.can_resize and not self.generation.is_over:
            await self._resize()
        chosen = []
        for node in self._vacant:
            if (machine := self._choose(node)) is not None:
                member, news = self._waiting[machine], None
                self._roster.machines[node] = machine
                if machine != (last := self.generation.machines[node]):
                    more = await asyncio.to_thread(self._board.news_of, last)
                    was_node = machine in self._released
                    news = self._announce(self.generation.seating(node, machine, member.host, more, was_node))
                self._released.discard(machine)
                chosen.append((member, node, news))
        if chosen:
            # First, since it is what tells a machine that was given up to write nothing.
            await self._change(self.generation)
        for member, node, news in () if self.has_handed_over else chosen:
            member.channel.send(Assignment(node, news, self._recorded))
        return None

    def lack(self) -> Failure:
        """Why the gang cannot train."""
        return self.generation.unreplaced or Failure("resize", self._why_unfit)

    @property
    def _vacant(self) -> list[int]:
        return [node for node in range(self._roster.num_nodes) if node not in self._roster.machines]

    @property
    def _spares(self) -> list[int]:
        return sorted(self._waiting.keys() - set(self.generation.machines))

    def _announce(self, generation: Generation) -> str:
        self.generation, news = generation, generation.replacements[-1]
        self._say(f"{news.rstrip('.')}.")
        return news

    async def _resize(self) -> None:
        """A smaller gang lacks the last nodes. Their machines let go of them, and fill any gap as spares."""
        generation, roster, tuning = self.generation, self._roster, self._spec.step.tuning
        empty = [node for node in self._vacant if generation.machines[node] not in self._waiting]
        late = [node for node in empty if generation.machines[node] not in generation.gone]
        patience = tuning.silence_limit if generation.began_at else tuning.late_limit
        is_awaited = late or self._released - self._arrived_at.keys()
        size = best_size(self._spec, generation, roster.num_nodes - len(empty) + len(self._spares))
        if size is None or size == roster.num_nodes or roster.machines.keys() != roster.members.keys():
            return
        if size > roster.num_nodes:
            more = self._spares[len(empty) :][: size - roster.num_nodes]
            reason = f"{name_all('machine', more)} can join"
            self._announce(generation.resized((*generation.machines, *more), reason))
        elif is_awaited and time.monotonic() < self._short_since + patience:
            return
        else:
            lost = generation.unreplaced
            never_came = not generation.began_at and lost and lost.node in self._spec.absent
            reasons = [f"node {lost.node} is gone"] if lost else []
            reasons = ["the job did not get more machines"] if never_came else reasons
            reasons += [f"{name_all('node', late)} did not come within {patience:g} s"] if late else []
            reasons += [self._why_unfit] if size + 1 in generation.unfit and self._why_unfit else []
            self._announce(generation.resized(generation.machines[:size], "; ".join(reasons)))
        # With no wait since the change, in which a node that the gang no longer has could fail.
        for node in [node for node in roster.machines if node >= size]:
            self._release(node)
        await self._change(self.generation)
        self._short_since = time.monotonic()

    def _release(self, node: int) -> None:
        member, why = self._roster.members[node], Failure("resize", f"the gang has no node {node} any more")
        member.channel.send(Verdict(why, regroups=True, journal=None))
        self._roster.remove(node)
        self._released.add(member.machine)
        del self._arrived_at[member.machine]

    def _choose(self, node: int) -> int | None:
        if (own := self.generation.machines[node]) in self._waiting:
            return own
        # Machines come in any order, so a node's own is given a moment more than the spare took.
        patience = 0 if own in self.generation.gone else self._spec.step.tuning.silence_limit
        return next(
            (each for each in self._spares if self._arrived_at[each] <= time.monotonic() - patience), None
        )

    async def _change(self, generation: Generation) -> None:
        self.generation = generation
        async with self._recording:
            if self._spec.has_substitutes and not self._is_outvoted and self.generation != self._recorded:
                self.generation = proposed = replace(self.generation, number=self._recorded.number + 1)
                self._is_outvoted = not await asyncio.to_thread(self._board.propose, proposed)
                self._recorded = proposed
        for node, machine in list(self._roster.machines.items()):
            if machine in self.generation.gone and not self.has_handed_over:
                self._roster.remove(node)
        self._wake()

    async def _lose_waiting(self, member: Member, failure: Failure) -> None:
        machine, generation = member.machine, self.generation
        node = generation.machines.index(machine) if machine in generation.machines else None
        failure = replace(failure, node=node, host=member.host)
        await self._change(replace(generation, gone={**generation.gone, machine: failure}))
        if node is None:
            spare = f"machine {machine}, host {member.host}"
            self._say(f"Warning: a spare ({spare}) is gone: {failure.summary.rstrip('.')}.")

    def _worn_out(self, failures: Sequence[Failure]) -> list[Failure]:
        """Call once a round. The same trouble on other machines would be the program's or the driver's."""
        machines = self.generation.machines
        struck = {
            machines[each.node]: each for each in failures if each.node is not None and _blames_hardware(each)
        }
        self._strikes.update(struck.keys())
        suspects = [machine for machine in machines if self._strikes[machine]]
        if len(suspects) != 1 or suspects[0] not in struck or self._strikes[suspects[0]] < STRIKES:
            return []
        last = struck[suspects[0]]
        return [replace(last, kind="setup", summary=f"its hardware keeps failing: {last.summary}")]


def _blames_hardware(failure: Failure) -> bool:
    """By an exception's text or a dead rank's last output, and not by the source lines of a traceback."""
    return bool(HARDWARE.search(failure.details if failure.kind == "ended" else failure.text))
