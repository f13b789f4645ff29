"""Which machine is which node, in a gang with spares.

A machine has the number that its scheduler gave it. All but the main one wait until they are given a node,
which is the one of their own number if that is free. A machine gets one node in its life, so its number
also tells a node's assignments apart.
"""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..failure import Failure
from ..metrics.journal import Journal
from ..spec import GangSpec
from .board import Noticeboard
from .roster import Member, Roster
from .wire import ChannelClosed, Message

HARDWARE = re.compile(
    r"\bXid\b.{0,30}\d|\bECC error|uncorrectable (ECC|NVLink)|(fallen|fell) off the bus|GPU is lost",
    re.IGNORECASE,
)
STRIKES = 2  # the rounds with such a failure after which a machine is swapped


class Spares:
    def __init__(
        self,
        spec: GangSpec,
        roster: Roster,
        journal: Journal,
        board: Noticeboard,
        say: Callable[[str], None],
        wake: Callable[[], None],
    ) -> None:
        self._roster, self._journal, self._board, self._say, self._wake = roster, journal, board, say, wake
        self._are_used, self._patience = spec.step.options.spare_nodes > 0, spec.step.tuning.silence_limit
        self._recorded = list(range(spec.num_nodes))
        self._unseen = set(range(1, spec.num_machines) if self._are_used else ())
        # By machine, until its node has checked in.
        self._waiting: dict[int, Member] = {}
        self._arrived_at: dict[int, float] = {}
        self._losses: dict[int, Failure] = {}  # by node, until it has a machine again
        self._strikes: Counter[int] = Counter()  # by machine
        self._is_over = False
        for node in self._unseen:
            roster.machines.pop(node, None)

    async def attend(self, member: Member, check_in: Message) -> None:
        """A machine that has no node yet. Returns when its connection is of no more use."""
        if (machine := member.machine) not in self._unseen or self._is_over:
            member.channel.send("dismissed")
            return
        self._unseen.remove(machine)
        if check_in["trouble"]:
            self._lose_waiting(member, Failure.from_json(check_in["trouble"]))
            return
        self._waiting[machine], self._arrived_at[machine] = member, time.monotonic()
        if machine >= self._roster.num_nodes or machine in self._roster.machines:
            self._say(f"A spare is ready: machine {machine}, host {member.host}.")
        self._wake()
        try:
            while True:
                await member.channel.receive()
        except ChannelClosed as closed:
            if self._waiting.pop(machine, None):
                self._lose_waiting(member, Failure("lost", f"the machine was lost: {closed}"))

    def has_joined(self, node: int) -> None:
        if member := self._waiting.pop(self._roster.machines[node], None):
            member.channel.close()

    def dismiss(self) -> None:
        self._is_over = True
        while self._waiting:
            self._waiting.popitem()[1].channel.send("dismissed")

    @property
    def vacant(self) -> list[int]:
        return [node for node in range(self._roster.num_nodes) if node not in self._roster.machines]

    def is_machine_fault(self, failure: Failure) -> bool:
        """Whether another machine may do better. A node that is stopped alone is being taken away."""
        is_taken_away = failure.kind == "stopped" and failure.rank is None
        is_of_node = self._are_used and failure.node is not None
        return is_of_node and (failure.kind in ("lost", "setup") or is_taken_away)

    def obstacle(self, failures: Sequence[Failure]) -> str | None:
        """Why the machines at fault cannot all be replaced."""
        nodes = {each.node for each in failures if self.is_machine_fault(each)}
        if 0 in nodes:
            return "no spare can take the place of the main node"
        return "no spare is left" if len(nodes | {*self.vacant}) > self._available else None

    def give_up(self, failures: Sequence[Failure]) -> list[Failure]:
        """Free the nodes of the machines at fault, if all can be replaced. Returns the other failures."""
        if self.obstacle(failures):
            return list(failures)
        for failure in filter(self.is_machine_fault, failures):
            self._vacate(failure)
        return [failure for failure in failures if not self.is_machine_fault(failure)]

    def swap_failing_hardware(self, failures: Sequence[Failure]) -> None:
        """Once a round. The same trouble on other machines would be the program's or the driver's."""
        machines = self._roster.machines
        struck = {each.node: each for each in failures if each.node in machines and _blames_hardware(each)}
        self._strikes.update(machines[node] for node in machines if node in struck)
        suspects = [node for node, machine in machines.items() if self._strikes[machine]]
        if len(suspects) != 1 or (node := suspects[0]) == 0 or node not in struck:
            return
        if self._strikes[machines[node]] >= STRIKES and self._available > len(self.vacant):
            self._vacate(replace(struck[node], summary=f"its hardware keeps failing: {struck[node].summary}"))

    async def fill(self) -> Failure | None:
        """Give the vacant nodes to waiting machines. A failure, if too few are left or still to come."""
        if len(vacant := self.vacant) > self._available:
            lost = self._losses[min(self._losses.keys() & vacant)]  # Any other has its own machine to come.
            return replace(lost, details=f"{lost.details.rstrip()}\nNo spare is left to take its place.")
        chosen = []
        for node in vacant:
            if (machine := self._choose(node, vacant)) is not None:
                self._roster.machines[node] = self._recorded[node] = machine
                member = self._waiting[machine]
                chosen.append((member, node, self._announce(node, member) if machine != node else None))
        if any(news for _, _, news in chosen):
            # First, since it is what tells a machine that was given up to write nothing.
            await asyncio.to_thread(self._board.record_machines, list(self._recorded))
        for member, node, news in chosen:
            member.channel.send("assignment", node=node, replacement=news)
        return None

    @property
    def _idle(self) -> list[int]:
        return sorted(self._waiting.keys() - self._roster.machines.values())

    @property
    def _available(self) -> int:
        return len(self._idle) + len(self._unseen)

    def _choose(self, node: int, vacant: list[int]) -> int | None:
        if node in (idle := self._idle):
            return node
        # Machines come in any order, so a node's own is given a moment more than the spare took.
        latest = time.monotonic() - (self._patience if node in self._unseen else 0)
        return next((each for each in idle if each not in vacant and self._arrived_at[each] <= latest), None)

    def _announce(self, node: int, member: Member) -> str:
        lost = self._losses.pop(node, None)
        was = f", which was host {lost.host}" if lost and lost.host else ""
        reason = lost.summary if lost else "its own machine has not checked in"
        news = (
            f"Replaced node {node}{was}, by a spare (machine {member.machine}, host {member.host}): {reason}"
        )
        self._journal.replacements.append(news)
        self._say(f"{news.rstrip('.')}.")
        return news

    def _vacate(self, failure: Failure) -> None:
        if (node := failure.node) is not None and node in self._roster.machines:
            self._losses[node] = failure
            self._roster.remove(node)
            self._journal.lose_machine()

    def _lose_waiting(self, member: Member, failure: Failure) -> None:
        given = [node for node, machine in self._roster.machines.items() if machine == member.machine]
        failure = replace(failure, node=given[0] if given else member.machine, host=member.host)
        if given:
            self._vacate(failure)
        else:
            self._journal.lose_machine()
            if member.machine in self.vacant:
                self._losses[member.machine] = failure
            else:
                self._say(
                    f"Warning: a spare (machine {member.machine}, host {member.host}) is gone: "
                    f"{failure.summary.rstrip('.')}."
                )
        self._wake()


def _blames_hardware(failure: Failure) -> bool:
    """By an exception's text or a dead rank's last output, and not by the source lines of a traceback."""
    return bool(HARDWARE.search(failure.details if failure.kind == "ended" else failure.text))
