"""Makes one fit of Lightning take the same steps at any size. It counts in the batches of one rank."""

import copy
import os
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ...gang.topology import Topology
from ..loader import GangLoader
from . import same_steps

STEP_ROWS = "multinode_step_rows_v1"  # a key of the checkpoint
OWN_LOADER = "use gang.loader(global_batch_size=...), and multiply the loss by its weight"


class Resizer:
    def __init__(self) -> None:
        self.turns: same_steps.Turns | None = None  # unless the loaders are the gang's
        self._given: dict[str, Any] = {}  # the Trainer's settings, which are for the full size
        self._rows = self._saved_rows = self._saved_ranks = 0
        self._has_checked_weights = False

    def take_turns(self, topology: Topology, trainer: Any, loader: Any, shuffle: bool) -> Any:
        """A loader of the batches that Lightning's DistributedSampler gives at the full size."""
        _check(trainer, loader)
        sampler, batches, full = loader.sampler, loader.batch_sampler, same_steps.full_ranks(topology)
        shuffle, seed = getattr(sampler, "shuffle", shuffle), int(os.getenv("PL_GLOBAL_SEED", "0"))
        order = DistributedSampler[int](loader.dataset, 1, 0, shuffle, getattr(sampler, "seed", seed))
        rows = same_steps.round_to(len(order), full, down=getattr(sampler, "drop_last", False))
        rows -= rows % (batches.batch_size * full) if batches.drop_last else 0
        turns = self.turns = same_steps.Turns(topology, order, rows, batches.batch_size, interleaves=True)
        names = "accumulate_grad_batches", "val_check_interval"
        self._given = self._given or {name: getattr(trainer, name) for name in names}
        accumulation, interval = self._given.values()
        if isinstance(interval, float) and interval < 1:
            interval = max(1, int(turns.total // full * interval))
        intervals = [interval] if isinstance(interval, int) else []
        trainer.accumulate_grad_batches = turns.accumulation(accumulation, *intervals)
        if intervals:
            trainer.val_check_interval = interval * full // topology.world_size
        self._rows = accumulation * full * turns.batch_size
        loader = copy.copy(loader)
        vars(loader).update(sampler=order, batch_sampler=turns, _iterator=None)
        return loader

    def undo(self, trainer: Any) -> "Resizer":
        """Give the Trainer its settings back, and return the resizer of its next fit."""
        vars(trainer).update(self._given)
        return Resizer()

    def save(self, checkpoint: dict[str, Any]) -> None:
        if self._rows:
            checkpoint[STEP_ROWS] = self._rows

    def load(self, checkpoint: dict[str, Any], ranks: int) -> None:
        self._saved_rows, self._saved_ranks = checkpoint.get(STEP_ROWS, 0), ranks

    def start(self, trainer: Any) -> None:
        if not self.turns:
            return
        loop, schedules = trainer.fit_loop, trainer.lr_scheduler_configs
        same_steps.refuse(
            {
                f"For several loaders, {OWN_LOADER}": len(loop._combined_loader.flattened) > 1,
                "A scheduler's frequency counts batches. Leave it at 1": any(
                    each.interval == "step" and each.frequency != 1 for each in schedules
                ),
            }
        )
        same_steps.require_same_rows(self._saved_rows or self._rows, self._rows)
        if not self._saved_ranks:
            return
        loop.setup_data()  # If the loader is due to be made anew, that would otherwise undo this.
        progress, epoch = loop.epoch_loop.batch_progress, loop.epoch_progress.current.processed
        # Batches whose gradients were still accumulating come again.
        steps = loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.current.completed
        done = min(steps * trainer.accumulate_grad_batches, len(self.turns))
        earlier = progress.total.processed - progress.current.processed
        earlier = earlier * self._saved_ranks // trainer.world_size
        for counts, count in (progress.current, done), (progress.total, earlier + done):
            vars(counts).update({name: n + count - counts.processed for name, n in vars(counts).items()})
        self.turns.done = {epoch: done} if loop.restarting and not progress.is_last_batch else {}
        self.turns.sampler.set_epoch(epoch)
        iter(loop._data_fetcher)

    def check_weights(self, topology: Topology, trainer: Any) -> None:
        """After the first batch: a module that leaves out a loader's weight needs it to be 1 throughout."""
        for loader in () if self._has_checked_weights else trainer.fit_loop._combined_loader.flattened:
            steps = getattr(loader, "_global", None)
            if not steps or steps.micro_rows or loader._has_told_weight:
                continue
            rows = loader.sampler.rows if isinstance(loader, GangLoader) else 1  # A stream may end anywhere.
            counts = [steps.rows, 0 if steps.drops_last else rows]
            cause = "The rows do not divide evenly. Multiply the loss by trainer.train_dataloader.weight"
            same_steps.refuse({cause: any(count % same_steps.full_ranks(topology) for count in counts)})
            same_steps.require_even_shares(topology, counts, "The loss does not use the loader's weight")
        self._has_checked_weights = True


def _check(trainer: Any, loader: Any) -> None:
    is_plain = isinstance(loader, DataLoader) and type(loader.batch_sampler) is BatchSampler
    sampler: Any = loader.sampler if is_plain and not hasattr(loader, "state_dict") else None
    is_divided = type(sampler) is DistributedSampler and sampler.num_replicas == trainer.world_size
    is_whole = type(sampler) in (RandomSampler, SequentialSampler)
    will_divide = is_whole and trainer._accelerator_connector.use_distributed_sampler
    kinds = {kind.__name__ for each in trainer.callbacks for kind in type(each).__mro__}
    cases = {
        "a stream, a sampler or a loader of your own": not (is_divided or will_divide),
        "a strategy other than DDP": (
            type(trainer.strategy).__name__ not in ("DDPStrategy", "SingleDeviceStrategy")
        ),
        "manual optimization": not trainer.lightning_module.automatic_optimization,
        "a GradientAccumulationScheduler": "GradientAccumulationScheduler" in kinds,
        "limit_train_batches": repr(trainer.limit_train_batches) != "1.0",  # 1 means one batch
    }
    same_steps.refuse({f"With {case}, {OWN_LOADER}": is_so for case, is_so in cases.items()})
