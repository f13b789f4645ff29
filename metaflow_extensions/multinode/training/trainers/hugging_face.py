"""Hugging Face's Trainer writes a checkpoint on rank 0, but each rank adds its random state and reads all."""

import functools
import os
import tempfile
from numbers import Real
from types import ModuleType
from typing import Any

from torch.utils.data import BatchSampler
from transformers.trainer_callback import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from ...gang.errors import GangError
from ...gang.node.stop_switch import StepStopped
from ..base_loader import BaseLoader
from ..streams import StreamLoader
from . import START, GangLink, gang_of, resizing_gang_of, same_steps

HOW_TO_RESUME = "call trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))"
# The progress line has a speed of its own, and the card has room for few curves.
NOT_SHOWN = ("_runtime", "_per_second", "_preparation_time")
STEP_ROWS = "step_rows_v1"  # in the callback's entry of trainer_state.json


class GangCallback(TrainerCallback):
    """Shows the metrics, checks that ranks resume alike, saves before a stop, shares the best model."""

    _folders: list[str] | None = None  # while it trains: the gang's folders that hold its checkpoints
    _is_stopping = _has_saved = False

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        if gang := gang_of(args.world_size):
            steps, self._folders = gang.compare(state.global_step, [args.output_dir])
            is_kept = self._folders and os.path.isdir(args.output_dir)
            gang.check_start(steps, get_last_checkpoint(args.output_dir) if is_kept else None, HOW_TO_RESUME)
            if args.load_best_model_at_end and not args.save_on_each_node:
                _check_best_is_reached(gang, self._folders, args.output_dir)
            # To resume, it builds a plain DataLoader from this one's parts, and tells that one no epoch.
            if isinstance(train_dataloader, StreamLoader) and (self._folders or state.global_step):
                raise GangError(
                    "A Trainer cannot resume a gang.loader of a stream. Pass it as train_dataset."
                )
            if isinstance(train_dataloader, BaseLoader):
                train_dataloader.set_epoch(int(state.epoch or 0))
        if resizing_gang_of(args.world_size):
            rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            saved = state.stateful_callbacks.setdefault(type(self).__name__, {STEP_ROWS: rows})
            same_steps.require_same_rows(saved[STEP_ROWS], rows)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Not in on_save: other callbacks come after it, and training may be over.
        if self._has_saved and self._folders and (gang := resizing_gang_of(args.world_size)):
            gang.offer_to_grow(lambda: None)
        self._has_saved = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if gang := gang_of(args.world_size):
            gang.log(state.global_step, {})
            if self._folders and gang.should_stop():
                self._is_stopping = control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_saved = True
        if self._is_stopping:
            raise StepStopped

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if not (gang := gang_of(args.world_size)):
            return
        if "train_runtime" not in logs:
            shown = (name for name in logs if isinstance(logs[name], Real) and not name.endswith(NOT_SHOWN))
            gang.log(state.global_step, {name: logs[name] for name in shown})
        elif self._folders is not None:
            # The summary is the last event before the best model is loaded.
            if args.load_best_model_at_end and gang.topology.num_nodes > 1:
                _share_best(gang, self._folders, args, state)
            self._folders = None


def add_callback(module: ModuleType) -> None:
    module.DEFAULT_CALLBACKS.append(GangCallback)
    train = module.Trainer.train

    @functools.wraps(train)
    def train_alike(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (gang := resizing_gang_of(self.args.world_size)):
            return train(self, *args, **kwargs)
        make, given = self.get_train_dataloader, self.args.gradient_accumulation_steps
        self.get_train_dataloader = lambda: _take_turns(gang, self, make(), given)
        try:
            return train(self, *args, **kwargs)
        finally:
            self.get_train_dataloader, self.args.gradient_accumulation_steps = make, given

    module.Trainer.train = train_alike


def _take_turns(gang: GangLink, trainer: Any, loader: Any, accumulation: int) -> Any:
    args, accelerator = trainer.args, trainer.accelerator
    batches = getattr(getattr(loader, "base_dataloader", None), "batch_sampler", None)
    whole: Any = getattr(batches, "batch_sampler", batches)  # On one rank, Accelerate does not wrap it.
    order = type(whole.sampler).__name__ if type(whole) is BatchSampler else None
    is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    counts_tokens = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func
    odd = {
        "auto_find_batch_size=False": args.auto_find_batch_size,
        "ignore_data_skip=False": args.ignore_data_skip,
        "save_only_model=False": args.save_only_model,
        "average_tokens_across_devices=True": counts_tokens and not args.average_tokens_across_devices,
        "split_batches=False": accelerator.split_batches,
        "dispatch_batches=False": accelerator.dispatch_batches,
        "even_batches=True": not accelerator.even_batches,
        "use_seedable_sampler=True": not accelerator.use_seedable_sampler,
    }
    same_steps.refuse({f"Set {setting}": is_odd for setting, is_odd in odd.items()})
    same_steps.refuse(
        {
            "That needs plain DDP. Use no DeepSpeed, FSDP or parallelism_config, or write a loop with "
            "gang.shard": is_sharded or getattr(accelerator, "parallelism_config", None),
            "That needs its own loader, in random or sequential order, of a train_dataset with a length and "
            "indexing. For a stream or a sampler, write a loop with gang.loader(global_batch_size=...)": (
                order not in ("SeedableRandomSampler", "SequentialSampler")
                or whole.batch_size != args.train_batch_size
            ),
        }
    )
    at_once = whole.batch_size * same_steps.full_ranks(gang.topology)
    rows = same_steps.round_to(len(whole.sampler), at_once, down=whole.drop_last)
    turns = same_steps.Turns(gang.topology, whole.sampler, rows, whole.batch_size, interleaves=False)
    args.gradient_accumulation_steps = turns.accumulation(accumulation)
    vars(loader.base_dataloader)["batch_sampler"] = turns
    return loader


def _check_best_is_reached(gang: GangLink, folders: list[str], directory: str) -> None:
    """A rank that does not find the best checkpoint would keep its last weights."""
    if gang.topology.num_nodes == 1:
        return
    if folders:
        reached = gang.gather(START, gang.folders.shared.issuperset(folders))[:1]
    else:
        os.makedirs(directory, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=directory) as probe:
            first = gang.gather(START, os.path.basename(probe.name))[0]
            reached = gang.gather(START, os.path.exists(os.path.join(directory, first)))
    if not all(reached):
        raise GangError(
            f"load_best_model_at_end needs rank 0's checkpoints on every node, and {directory} is not "
            "shared. Set output_dir to gang.folder()."
        )


def _share_best(gang: GangLink, folders: list[str], args: Any, state: Any) -> None:
    """Other nodes lack the best checkpoint's weights, and name an older one if it was not on their disk."""
    best = state.best_model_checkpoint
    if not (
        name := gang.gather("load_best_model_at_end", best and os.path.relpath(best, args.output_dir))[0]
    ):
        return
    for folder in folders:
        gang.folders.save(folder)
    state.best_model_checkpoint = os.path.join(args.output_dir, name)
