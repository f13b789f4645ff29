"""Under min_nodes a Trainer's settings are those of the full gang, and fewer ranks take turns at its batches.

Each step then has the very batches that it has at the full size, so a size fits if it divides their number.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...gang.errors import GangError, SizeError
from ...gang.topology import Topology


@dataclass
class Turns:
    """A batch sampler."""

    topology: Topology
    sampler: Any  # the order for the whole gang
    rows: int  # of an epoch, with what the library repeats or drops at the full size
    batch_size: int
    interleaves: bool  # whether the full gang's ranks take turns at rows, or else at batches
    done: dict[int, int] = field(default_factory=dict)  # this rank's batches of a resumed epoch

    @property
    def total(self) -> int:
        """The batches of all ranks in an epoch."""
        full = full_ranks(self.topology)
        return -(-self.rows // (self.batch_size * full)) * full

    def __len__(self) -> int:
        return self.total // self.topology.world_size

    def __iter__(self) -> Iterator[list[int]]:
        full, size = full_ranks(self.topology), self.batch_size
        own = range(self.topology.rank, self.total, self.topology.world_size)
        own = own[self.done.get(getattr(self.sampler, "epoch", 0), 0) :]
        order = list(itertools.islice(itertools.cycle(list(self.sampler)), self.rows))
        for turn, rank in (divmod(number, full) for number in own):
            rows = order[turn * full * size : (turn + 1) * full * size]
            yield rows[rank::full] if self.interleaves else rows[rank * size : (rank + 1) * size]

    def accumulation(self, given: int, *also: int) -> int:
        """What `given` is at this size. `also` are other counts of a rank's batches at the full size."""
        topology, full = self.topology, full_ranks(self.topology)
        counts = [self.total, *(count * full for count in (given, *also))]
        what = f"A step has {given * full} batches of {self.batch_size} rows, and an epoch {self.total}"
        require_even_shares(topology, counts, what)
        return given * full // topology.world_size


def full_ranks(topology: Topology) -> int:
    return topology.sizes[-1] * topology.local_world_size


def round_to(rows: int, multiple: int, *, down: bool) -> int:
    return rows - rows % multiple if down else rows + -rows % multiple


def require_even_shares(topology: Topology, counts: list[int], what: str) -> None:
    """Say which sizes divide all `counts`, and leave this one if it does not."""
    fit = tuple(n for n in topology.sizes if not any(c % (n * topology.local_world_size) for c in counts))
    text = f"{what}, so the Trainer makes the same steps on {' or '.join(map(str, fit))} node(s)"
    if unfit := [str(size) for size in topology.sizes if size not in fit]:
        text += f", and not on {' or '.join(unfit)}"
    if topology.num_nodes not in fit:
        raise SizeError(f"{text}.", fit)
    if topology.is_main:
        print(f"{text}.", flush=True)


def refuse(cases: Mapping[str, object]) -> None:
    """Each key is a cause with its cure."""
    for cause in filter(cases.get, cases):
        raise GangError(f"Under min_nodes the Trainer's steps must be the same at any size. {cause}.")


def require_same_rows(saved: int, now: int) -> None:
    cause = (
        f"Its checkpoint had {saved} rows in a step, and now there would be {now}. Set the batch size and "
        "the accumulation as they were, for the full gang, and do not compute them from gang.world_size"
    )
    refuse({cause: saved != now})
