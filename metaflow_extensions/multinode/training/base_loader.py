"""What the loaders of indexed data sets and of streams have in common."""

import functools
import importlib
import operator
from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from ..gang.errors import GangError
from .global_batch import GlobalBatch
from .passes import Passes, Position
from .stream_reader import Reader

T = TypeVar("T")


class BaseLoader(DataLoader[T]):
    """A DataLoader that counts its epochs, and whose position can go into a checkpoint."""

    _passes: Passes
    _train: bool
    _global: GlobalBatch | None = None
    _is_prepared = _has_told_length = _has_told_weight = False
    _evaluations = 0  # passes under way

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches = self._passes.run(self._read) if self._train else self._evaluate()
        return self._for_accelerate(batches) if self._is_prepared else batches

    def __len__(self) -> int:
        self._has_told_length = True
        return super().__len__()

    @property
    def weight(self) -> float:
        """For this rank's mean loss, so that the ranks' average is the mean over the step's rows."""
        if (weight := self._passes.at_hand().weight if self._global else 1.0) is None:
            raise GangError("weight belongs to a batch. Read it inside `for batch in batches`.")
        self._has_told_weight = True
        return weight

    def epochs(self, count: int) -> Iterator[int]:
        """Yield the epochs below `count` that are not finished, and set each."""
        return self._passes.epochs(count)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A restored position holds only for its own epoch."""
        self._passes.choose(operator.index(epoch))

    def expect_steps(self) -> None:
        """An optimizer is saved with this loader, so no batch counts before the first step."""
        if self._train:
            self._passes.expect_steps()

    def state_dict(self) -> dict[str, Any]:
        """The position of the last optimizer step, or while there is none, of the last batch."""
        if self._evaluations:
            raise GangError(
                "A loader with train=False always starts at its first row, so after a restore this pass "
                "would give its rows again. Leave it out of the checkpoint, or to resume, pass train=True."
            )
        return self._passes.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass carry on from `state`. An evaluation pass always starts at its first row."""
        self._passes.restore(state)

    def _join_accelerate(self) -> bool:
        if not self._train or (self._has_told_length and not self._is_prepared):
            raise GangError(
                "Accelerate expects as many batches on all ranks, which train=False does not give, and a "
                "len() before prepare() that counts those of all ranks. Give prepare() a plain DataLoader."
            )
        if isinstance(self.dataset, IterableDataset):
            vars(self)["dataset"] = Reader(self.dataset, None)
        self._is_prepared = True
        return True

    # Only `Accelerator.prepare` asks. It then keeps this loader, and does not divide its rows again.
    _is_accelerate_prepared = property(_join_accelerate, lambda *_: None)

    def _for_accelerate(self, batches: Iterator[Any]) -> Iterator[Any]:
        """As Accelerate's own loaders do, so that `accumulate` steps on an epoch's last batch."""
        accelerate = importlib.import_module("accelerate")
        state = accelerate.data_loader.DataLoaderStateMixin()
        state.gradient_state = accelerate.state.GradientState()
        state.begin()
        try:
            for batch in batches:
                state.end_of_dataloader = self._batches_after(self._passes.at_hand()) == 0
                yield accelerate.utils.send_to_device(batch, accelerate.PartialState().device)
        finally:
            state.end()

    def _batches_after(self, position: Position) -> int | None:
        """In its epoch, if that is known."""
        return None

    def _divide(self, steps: GlobalBatch | None) -> None:
        self._global = steps
        if steps and steps.micro_rows:
            self.collate_fn = functools.partial(steps.collate, self.collate_fn)

    def _weigh(self, batch: Any, rows: int) -> tuple[Any, float]:
        return self._global.weigh(batch, rows) if self._global else (batch, 1.0)

    def _evaluate(self) -> Iterator[Any]:
        epoch = self._passes.next_start().epoch
        self._evaluations += 1
        try:
            yield from (batch for batch, _ in self._read(Position(epoch), True))
        finally:
            self._evaluations -= 1
        self._passes.choose(epoch + 1)

    def _read(self, start: Position, measures: bool) -> Iterator[tuple[Any, Position]]:
        raise NotImplementedError


def require_even(rows: int, odd: int, step: int, what: str) -> None:
    """`odd` of an epoch's `rows` are repeated or dropped, and a step has `step`."""
    if odd - step > rows / 20:
        raise GangError(f"{what} Divide the rows more evenly, or accept it with allow_uneven=True.")
