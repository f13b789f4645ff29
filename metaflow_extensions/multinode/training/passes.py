"""Where a loader stands, and where its next pass begins.

The position is that of the last optimizer step, or while there is none, of the last batch taken; a pass that
runs to its end finishes its epoch. A pass continues a restored position, and otherwise begins the next epoch.
Under `torch.no_grad()`, or outside `epochs()` where that is used, it begins at row 0, and only steps move it.
"""

import functools
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ..gang.errors import GangError
from ..gang.plain import readable
from .row_order import Witness

VERSION = 2  # of a stored position. The first had no number, and differs only in which keys it has.
ALL_ROWS = sys.maxsize
# So many passes of one batch in a row are peeks. More are a loop that trains on next(iter(batches)).
PEEKS = 2
# More batches between two saves than any step accumulates.
MOST_BATCHES_IN_A_STEP = 1000
_MEASURED = (
    "A pass took the rest of the restored epoch {} and no optimizer stepped. If it measures, put the whole "
    "loop under torch.no_grad(), so that it sees every row."
)


@dataclass(frozen=True)
class Position:
    epoch: int
    rows: int = 0  # taken by all ranks together; of a stream, the steps
    order: dict[str, Any] = field(default_factory=dict)  # what the loader needs to end the epoch as it began
    trains: bool | None = None  # whether gradients were on
    weight: float | None = field(default=None, compare=False)  # of the batch that has led here


@dataclass(eq=False)
class Pass:
    epoch: int
    taken: Position
    before: Position  # the last batch
    measures: bool
    collectives: int | None  # as it began, until the ranks have compared their epochs
    batches: int = 0
    stepped: int = 0  # of those batches
    is_open: bool = True
    is_peek: bool = False


class Passes:
    def __init__(self, epoch: int, witness: Witness | None = None) -> None:
        self.inside: int | None = None  # the epoch that epochs(), or a Trainer, is at
        self.fetches_ahead = False  # by one batch, as Lightning does
        self.on_step: Callable[[Optimizer], None] | None = None  # for the first after each batch
        self._position = self._chosen = Position(epoch)
        self._mover: Pass | None = None  # the last to move the position since it was chosen
        self._newest: Pass | None = None  # whose batch the loop has
        self._takers: list[Pass] = []  # since the last step
        self._stride: int | None = None  # the most batches that a step has had, if steps are what counts
        self._unstepped: int | None = None  # batches since the first save after the last step
        self._rest: Pass | None = None  # that has finished a restored epoch
        self._is_restored = self._uses_epochs = self._is_saved_after_break = False
        self._witness, self._peeks, self._trained = witness, 0, 0

    def __getstate__(self) -> dict[str, Any]:
        """A loader that is stored as an artifact opens where its gang is gone."""
        return {"next_epoch": self.next_start().epoch}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Passes(state["next_epoch"])))

    def epochs(self, count: int) -> Iterator[int]:
        self._position, self._mover = self._chosen if self._stride is None else self._position, None
        self.enter(self._position.epoch)
        try:
            for epoch in range(self._position.epoch, operator.index(count)):
                yield epoch
                self._go_to(epoch + 1)
        finally:
            self.inside = None

    def enter(self, epoch: int) -> None:
        self.inside, self._uses_epochs = epoch, True
        self.choose(epoch)

    def choose(self, epoch: int) -> None:
        self._go_to(epoch)
        self._is_saved_after_break = False

    def suggest(self, epoch: int) -> None:
        """For a library that counts the epochs itself, and knows nothing of a restore."""
        if self.inside is None and self._is_restored and epoch < self._position.epoch:
            raise GangError(
                f"The loader was restored to epoch {self._position.epoch}, and its sampler is now set back "
                f"to epoch {epoch}, as Fabric does. Loop with `for epoch in batches.epochs(n)`."
            )
        if self.inside is None:
            self.choose(epoch)

    def expect_steps(self) -> None:
        if self._stride is None:
            self._stride, self._position, self._mover = 0, self._chosen, None

    def next_start(self) -> Position:
        start = Position(self._position.epoch + 1) if self._mover and self._position.rows else self._position
        return start if self.inside is None or self.inside == start.epoch else Position(self.inside)

    def at_hand(self) -> Position:
        """The position after the batch that the loop is working on."""
        if not self._newest:
            return self._position
        return self._newest.before if self.fetches_ahead else self._newest.taken

    def run(self, read: Callable[[Position, bool], Iterator[tuple[Any, Position]]]) -> Iterator[Any]:
        """One pass. `read(start, measures)` gives each batch with the position after it."""
        _listeners().add(self)
        start, trains, has_trained = self.next_start(), torch.is_grad_enabled(), self._position.trains
        measures = bool(has_trained and not trains) or (self._uses_epochs and self.inside is None)
        if trains and has_trained is False and not self._stride:
            start = Position(self._chosen.epoch)  # What came before has only measured.
        start = replace(Position(start.epoch) if measures else start, trains=trains)
        current = Pass(start.epoch, start, start, measures, collectives() if self._witness else None)
        outer = self._newest
        try:
            for batch, position in read(start, measures) if start.rows < ALL_ROWS else ():
                current.batches += 1
                self._take(current, replace(position, trains=trains))
                yield batch
            if start.rows and current.batches and self._stride and not current.stepped:
                self._rest = current
                if current.batches > 2 * self._stride:
                    raise GangError(_MEASURED.format(start.epoch))
            self._take(current, Position(start.epoch + 1, trains=trains))
            if (current is self._mover or start.rows) and not self.fetches_ahead:
                self._move(current, current.taken)
        finally:
            current.is_open = False
            if outer and outer.is_open and self._newest is current:
                self._newest = outer

    def step(self, optimizer: Optimizer | None = None) -> None:
        """The weights now hold the batches that were taken."""
        takers = [
            each for each in reversed(self._takers) if each.is_open or not (each.measures or each.is_peek)
        ]
        self._takers, self._unstepped = [], None
        if takers:
            # The others are looks from inside the loop, or iterators that were kept.
            current = max(takers, key=lambda each: (not each.measures, each.is_open, each is self._mover))
            if not current.stepped:
                self._check_first_step(current)
            self._stride = max(self._stride or 0, current.batches - current.stepped)
            current.stepped, self._uses_epochs = current.batches, self.inside is not None
            self._move(current, current.before if self.fetches_ahead and current.is_open else current.taken)
            if optimizer and self.on_step:
                self.on_step(optimizer)

    def state(self) -> dict[str, Any]:
        if self._stride is None and (open_ := [p for p in self._takers if p.is_open and not p.measures]):
            self._move(open_[-1], open_[-1].taken)  # A pass that saves is no peek.
        self._unstepped = self._unstepped or 0
        if self._stride is not None and self._unstepped > MOST_BATCHES_IN_A_STEP:
            raise GangError(
                f"The loader's position is that of the last optimizer step, and {self._unstepped} batches "
                "have had none. Call optimizer.step() outside CUDA graphs, or measure under torch.no_grad()."
            )
        at = self._position
        self._is_saved_after_break = bool(at.rows and self._mover and not self._mover.is_open)
        own = {"version": VERSION, "stride": self._stride, "uses_epochs": self._uses_epochs}
        return at.order | own | {"epoch": at.epoch, "rows": at.rows, "trains": at.trains}

    def restore(self, state: dict[str, Any]) -> None:
        order = readable({"version": 1} | state, VERSION, "this loader's position")
        del order["version"]
        epoch, rows, trains = order.pop("epoch"), order.pop("rows"), order.pop("trains", True)
        if order.pop("ends_epoch", False):
            epoch, rows = epoch + 1, 0
        self._stride, self._uses_epochs = order.pop("stride", None), order.pop("uses_epochs", False)
        self._position, self._mover, self._is_restored = Position(epoch, rows, order, trains), None, True
        self._rest = None
        self.choose(epoch)

    def _move(self, mover: Pass, position: Position) -> None:
        self._position, self._mover, self._is_restored = position, mover, False

    def _go_to(self, epoch: int) -> None:
        at = self._position
        if self._mover or at.epoch != epoch:
            # A loop that saved after a pass, under that pass's number, finds nothing left of it.
            is_over = self._is_restored and (at.epoch, at.rows) == (epoch + 1, 0)
            self._position, self._is_restored = replace(at, epoch=epoch, rows=is_over * ALL_ROWS), False
        self._chosen, self._mover, self._takers = self._position, None, []
        self.inside = None if self.inside is None else epoch

    def _take(self, current: Pass, position: Position) -> None:
        current.before, current.taken, self._newest = current.taken, position, current
        self._peeks = self._peeks + 1 if current.batches == 1 and position.rows else 0
        current.is_peek = 0 < self._peeks <= PEEKS
        others = [
            p for p in self._takers if p is not current and (p.is_open or current.measures > p.measures)
        ]
        self._takers = [*others, current]
        if current.measures:
            return
        if self._unstepped is not None:
            self._unstepped += 1
        if current.batches > 1 and any(each.taken == position and not each.measures for each in others):
            raise GangError("Two passes take turns at this loader, and get the same rows. Make a second one.")
        if self._stride is None and not current.is_peek:
            self._move(current, position)
        if current.collectives is not None and current.batches and current.collectives != collectives():
            # The ranks have communicated, so all are in this pass, even if no optimizer says so.
            self._require_same_epoch(f"{current.collectives}/{collectives()}", current.epoch)
            current.collectives = None

    def _check_first_step(self, current: Pass) -> None:
        if current.measures and self._is_restored and self._position.rows:
            raise GangError(
                "The loader was restored inside an epoch, and this pass trains from row 0, as it is under "
                "torch.no_grad() or outside epochs(). Train inside `for epoch in batches.epochs(n)`."
            )
        if (rest := self._rest) and rest is not current and rest.epoch == current.epoch and not rest.stepped:
            raise GangError(_MEASURED.format(current.epoch))
        if self._is_saved_after_break:
            raise GangError(
                "The loader was saved after a break, so a restore would go on with that epoch, but the loop "
                "has begun another. If a break ends an epoch, call set_epoch(epoch + 1) before saving."
            )
        self._trained += 1
        self._require_same_epoch(str(self._trained), current.epoch)

    def _require_same_epoch(self, moment: str, epoch: int) -> None:
        if self._witness and (ranks := self._witness.disagreeing(moment, str(epoch))):
            raise GangError(
                f"The loader gives {ranks} different epochs (this one has {epoch}), so some rows would be "
                "lost and others doubled. Loop with `for epoch in batches.epochs(n)`, or give all ranks the "
                "same set_epoch(). A pass that only some ranks make belongs under torch.no_grad()."
            )


@functools.cache
def _listeners() -> "weakref.WeakSet[Passes]":
    """Those that hear of every optimizer's steps."""
    listeners = weakref.WeakSet[Passes]()

    def announce(optimizer: Optimizer, *_: object) -> None:
        for passes in list(listeners):
            passes.step(optimizer)

    register_optimizer_step_post_hook(torch.compiler.disable(announce))
    return listeners


def collectives() -> int:
    return sum(map(collectives_of, dist.distributed_c10d._world.pg_map))


def collectives_of(group: Any) -> int:
    """How many collectives the group has started."""
    # From the backends, since on torch 2.6 a group with one for each device cannot tell.
    return sum(group._get_backend(device)._get_sequence_number_for_group() for device in group._device_types)
