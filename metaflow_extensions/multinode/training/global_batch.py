"""Steps that have the same rows at any world size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class GlobalBatch:
    """The `parts` take turns at the rows of a step. This rank is one of them."""

    rows: int
    part: int
    parts: int
    drops_last: bool
    micro_rows: int | None  # the most in one forward pass

    def own(self, step: Sequence[T]) -> Sequence[T]:
        """A rank with no row must still join the collectives, so it repeats one, with no weight."""
        return step[self.part :: self.parts] or step[:1]

    def positions(self, epoch: range) -> Iterator[int]:
        for at in range(0, len(epoch) - self.drops_last * (self.rows - 1), self.rows):
            yield from self.own(epoch[at : at + self.rows])

    def count(self, epoch: range) -> int:
        """How many `positions` there are."""
        steps, rest = divmod(len(epoch), self.rows)
        return steps * len(self.own(range(self.rows))) + len(self.own(range(0 if self.drops_last else rest)))

    def collate(self, collate: Callable[[Any], Any], rows: Sequence[Any]) -> list[Any]:
        size = self.micro_rows or len(rows)
        return [collate(rows[at : at + size]) for at in range(0, len(rows), size)]

    def weigh(self, batch: Any, rows: int) -> tuple[Any, float]:
        """What the loop gets of a step with so many rows, and the factor for this rank's mean loss."""
        own, each = range(self.part, rows, self.parts), self.parts / rows
        if size := self.micro_rows:
            # All ranks make as many forward passes as the one with the most rows.
            starts = enumerate(range(0, -(-rows // self.parts), size))
            batch = [(batch[min(n, len(batch) - 1)], len(own[at : at + size]) * each) for n, at in starts]
        return batch, len(own) * self.parts / rows
