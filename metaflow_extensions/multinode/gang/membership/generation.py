"""The record of which machine is which node. Each is written only if absent, so one proposal wins.

A machine's number is its own for the whole job. A gang that can do without no machine stays in generation 0,
which is never stored.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from ..failure import Failure


@dataclass(frozen=True)
class Generation:
    number: int
    machines: tuple[int, ...]  # by node. One that is gone keeps its node until another takes it.
    gone: Mapping[int, Failure] = field(default_factory=dict)  # the machines that were given up, and why
    restarts: int = 0
    resizes: int = 0  # the rounds that ended for another size, and used no restart
    unfit: tuple[int, ...] = ()  # the sizes on which the step cannot run
    began_at: float | None = None  # when the gang was first whole
    replacements: tuple[str, ...] = ()  # in words
    is_over: bool = False  # There is a verdict, so a lost main node is not replaced any more.

    @classmethod
    def first(cls, num_nodes: int, absent: Collection[int] = ()) -> "Generation":
        why = "the job did not get a machine for it"
        gone = {each: Failure("lost", why, node=each if each < num_nodes else None) for each in absent}
        return cls(0, tuple(range(num_nodes)), gone)

    @property
    def main(self) -> int:
        return self.machines[0]

    @property
    def unreplaced(self) -> Failure | None:
        """The loss of the first node that has no machine again yet."""
        return next((self.gone[machine] for machine in self.machines if machine in self.gone), None)

    def seating(
        self, node: int, machine: int, host: str, more: Failure | None, was_node: bool = False
    ) -> "Generation":
        """With the node given to another machine. `more` is how its last one ended, as seen from outside."""
        lost = self.gone.get(self.machines[node])
        was = f", which was host {lost.host}" if lost and lost.host else ""
        reason = (
            "; ".join(each.summary for each in (lost, more) if each) or "its own machine has not checked in"
        )
        who = "another node" if was_node or machine in self.machines else "a spare"
        news = f"Replaced node {node}{was}, by {who} (machine {machine}, host {host}): {reason}"
        # One that had a node leaves that one to be filled.
        swap = {machine: self.machines[node], self.machines[node]: machine}
        machines = tuple(swap.get(each, each) for each in self.machines)
        return replace(self, machines=machines, replacements=(*self.replacements, news))

    def resized(self, machines: tuple[int, ...], reason: str) -> "Generation":
        news = f"The gang goes from {len(self.machines)} to {len(machines)} nodes: {reason}"
        return replace(self, machines=machines, replacements=(*self.replacements, news))
