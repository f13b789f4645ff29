"""The order that a user's sampler gives to each epoch: the same on all ranks, and again after a restore."""

from typing import Any

from ..gang.errors import GangError
from .randomness import GlobalRandomness
from .row_order import Witness, digest


class OwnOrder:
    """Draws from a sampler or a batch sampler once for each epoch, whatever passes a rank makes."""

    def __init__(self, sampler: Any, gives_batches: bool, seed: int, witness: Witness) -> None:
        self.sampler = sampler
        self.digests: dict[int, str] = {}  # by epoch, of the orders that were drawn or restored
        self._gives_batches, self._seed, self._witness = gives_batches, seed, witness
        self._drawn: dict[int, tuple[list[Any], str]] = {}
        self._next_epoch = 0

    def of(self, epoch: int, is_begun: bool) -> list[Any]:
        """The indices, or the batches of them, for all ranks together."""
        if epoch not in self._drawn:
            self._skip_to(epoch)
            order = self._draw(epoch)
            # Two are kept, because a look from inside a loop draws the next epoch's.
            self._drawn = dict([*self._drawn.items()][-1:]) | {epoch: (order, digest(order))}
            if ranks := self._witness.disagreeing(str(epoch), self._drawn[epoch][1]):
                raise GangError(
                    f"The sampler gives {ranks} different orders for epoch {epoch}, so some rows would be "
                    "lost and others doubled. loader() divides one order among the ranks: give all the same "
                    "sampler over the whole data set, not a DistributedSampler, and seed its generator alike."
                )
        order, found = self._drawn[epoch]
        if is_begun and self.digests.get(epoch, found) != found:
            raise GangError(
                f"The loader was saved inside epoch {epoch}, and its sampler now gives that epoch another "
                "order. Build the sampler as it was then, or leave the loader out of restore()."
            )
        self.digests[epoch] = found
        return order

    def _skip_to(self, epoch: int) -> None:
        """A sampler with a generator of its own has to pass through the epochs before a restored one."""
        before = None
        for _ in range(self._next_epoch, epoch):
            if before == (before := digest(self._draw(epoch))):
                break  # It has no such memory.
        self._next_epoch = max(self._next_epoch, epoch + 1)

    def _draw(self, epoch: int) -> list[Any]:
        for each in self.sampler, getattr(self.sampler, "sampler", None):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        randomness = GlobalRandomness()
        with randomness.kept():
            randomness.seed(self._seed + epoch)
            return [list(item) if self._gives_batches else item for item in self.sampler]
