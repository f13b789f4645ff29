"""Lightning writes a checkpoint on rank 0 alone, and reads it on every rank."""

import functools
import glob
import os
import re
from numbers import Real
from types import ModuleType
from typing import Any

import torch

from ...gang.node.stop_switch import StepStopped
from ..base_loader import BaseLoader
from ..group import gather
from ..loader import GangLoader
from ..passes import Passes
from ..randomness import GlobalRandomness
from . import gang_of, resizing_gang_of
from .lightning_sizes import Resizer

HOW_TO_RESUME = (
    "use ModelCheckpoint(dirpath=gang.folder(), save_last=True) with trainer.fit(..., ckpt_path='last')"
)
# A key of the checkpoint. Its value has each rank's generators, without which dropout would differ.
RANDOM_STATES = "multinode_random_states_v1"
# Another, with the states of each rank's loaders, where Lightning keeps only rank 0's.
POSITIONS = "multinode_positions_v1"


class GangHooks:
    """Shows the metrics, makes ranks resume alike and exactly, saves before a stop, shares checkpoints."""

    def __init__(self) -> None:
        self._shown: dict[str, float] = {}
        self._saves_randomness = False
        self._loaded: dict[str, Any] | None = None
        self._positions: list[Any] | None = None  # of a fit that resumes
        self._has_saved = False
        self.resizer = Resizer()

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or not gang_of(trainer.world_size):
            return
        self.resizer.load(checkpoint, len(checkpoint.get(RANDOM_STATES, ())) or trainer.world_size)
        # Lightning would not load them at all once it has asked its loaders for their length.
        state = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        self._positions = state.pop("combined_loader", [])
        if len(positions := checkpoint.get(POSITIONS, ())) == trainer.world_size:
            self._positions = positions[trainer.global_rank]
        if len(states := checkpoint.get(RANDOM_STATES, ())) == trainer.world_size:
            self._loaded = states[trainer.global_rank]
            self._restore_randomness(trainer)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if not (gang := gang_of(trainer.world_size)):
            return
        steps, folders = gang.compare(trainer.global_step, directories := _directories(trainer))
        # Without a dirpath, each start has a new version_N, in which ckpt_path="last" finds nothing.
        patterns = (re.sub(r"/version_\d+/", "/version_*/", glob.escape(each)) for each in directories)
        found = [path for pattern in patterns if folders for path in glob.glob(f"{pattern}/*.ckpt")]
        gang.check_start(steps, max(found, default=None), HOW_TO_RESUME)
        self._saves_randomness = bool(folders)
        for saver in trainer.checkpoint_callbacks:
            # It would save a resumed step again, in the middle of the next one's accumulation.
            if getattr(saver, "_every_n_train_steps", 0):
                saver._last_global_step_saved = trainer.global_step
        _leave_finished_epoch(trainer.fit_loop)
        if gang.topology.sizes:
            self.resizer.start(trainer)
        if self._positions is not None and not self.resizer.turns:
            _resume_loaders(trainer.fit_loop, self._positions, can_skip=bool(self._loaded))
        _enter_epoch(trainer.fit_loop)
        if trainer.fit_loop.restarting:
            # The loader has drawn a seed for this epoch, which in the first run it did before the checkpoint.
            self._restore_randomness(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        """A resumed Trainer starts its loaders before it tells their samplers the epoch, so worker processes
        would repeat the order of epoch 0. A loader that has a state knows its own place.
        """
        loop = trainer.fit_loop
        if gang_of(trainer.world_size):
            _enter_epoch(loop)
        is_first = self._loaded and getattr(loop, "is_resuming", False)
        if is_first and not _knows_its_place(loop):
            self._restore_randomness(trainer)
            iter(loop._data_fetcher)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self.resizer.save(checkpoint)
        if self._saves_randomness and (gang := gang_of(trainer.world_size)):
            self._has_saved = True
            randomness = GlobalRandomness(gang.topology.device).state_dict()
            own = randomness, trainer.fit_loop._combined_loader._state_dicts()
            states = gather(gang.topology, own) if gang.is_in_group() else [own] * trainer.world_size
            checkpoint[RANDOM_STATES], checkpoint[POSITIONS] = map(list, zip(*states, strict=True))

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._saves_randomness = False  # This rank may now save a checkpoint alone.
        self.resizer = self.resizer.undo(trainer)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        for passes in _passes(trainer.fit_loop):
            passes.step()  # Lightning goes on after its last batch, even if no optimizer stepped.
        interval = trainer.log_every_n_steps
        # Reading a value waits for the GPU, so it is done no more often than for a logger.
        if not (trainer.is_last_batch or (interval and trainer.global_step % interval == 0)):
            self._show(trainer, {})
        elif module.automatic_optimization and outputs and "loss" in outputs:
            loss = outputs["loss"] * trainer.accumulate_grad_batches
            self._show(trainer, {"loss": loss} | trainer.callback_metrics)
        else:
            self._show(trainer, trainer.callback_metrics)
        # Not between the batches of one step, nor just before the epoch's validation and checkpoints.
        is_good_moment = not (trainer.is_last_batch or trainer.fit_loop._should_accumulate())
        if resizing := resizing_gang_of(trainer.world_size):
            self.resizer.check_weights(resizing.topology, trainer)
        gang = gang_of(trainer.world_size)
        if not (gang and self._saves_randomness and is_good_moment):
            return
        if gang.should_stop():
            _save_as_last(trainer)
            raise StepStopped
        if resizing and self._has_saved:
            # The save that was made may not be the one that a restart takes.
            gang.offer_to_grow(lambda: _save_as_last(trainer))
            self._has_saved = False

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self._show(trainer, trainer.callback_metrics)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        for passes in _passes(trainer.fit_loop):
            passes.inside, passes.fetches_ahead = None, False
        self._show(trainer, trainer.callback_metrics)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        self._saves_randomness, self._loaded, self._positions = False, None, None
        self.resizer = self.resizer.undo(trainer)
        # Every rank reads the file for trainer.test(ckpt_path="best").
        if (gang := gang_of(trainer.world_size)) and gang.topology.num_nodes > 1:
            for folder in gang.compare(trainer.global_step, _directories(trainer))[1]:
                gang.folders.save(folder)

    def _restore_randomness(self, trainer: Any) -> None:
        if self._loaded and (gang := gang_of(trainer.world_size)):
            GlobalRandomness(gang.topology.device).load_state_dict(self._loaded)

    def _show(self, trainer: Any, metrics: dict[str, Any]) -> None:
        """Lightning keeps a metric until it is logged again, and a curve should have each value once."""
        if gang := gang_of(trainer.world_size):
            values = {name: float(value) for name, value in metrics.items() if _is_number(value)}
            new = {name: value for name, value in values.items() if self._shown.get(name) != value}
            self._shown |= new
            gang.log(trainer.global_step, new)


def add_callback(module: ModuleType) -> None:
    """Lightning comes under two names, and a Trainer takes only the callbacks of its own."""
    create = module.Trainer.__init__

    @functools.wraps(create)
    def create_with_callback(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        # Those that save come last.
        self.callbacks.insert(
            len(self.callbacks) - len(self.checkpoint_callbacks), _callback(module.Callback)
        )

    module.Trainer.__init__ = create_with_callback
    prepare = module._DataConnector._prepare_dataloader

    @functools.wraps(prepare)
    def prepare_alike(self: Any, dataloader: Any, shuffle: bool, mode: Any) -> Any:
        """No hook comes between a module's train_dataloader() and the count of its steps."""
        if mode == "train" and (gang := resizing_gang_of(self.trainer.world_size)):
            for hooks in self.trainer.callbacks:
                if isinstance(hooks, GangHooks) and not isinstance(dataloader, BaseLoader):
                    return hooks.resizer.take_turns(gang.topology, self.trainer, dataloader, shuffle)
        return prepare(self, dataloader, shuffle, mode)

    module._DataConnector._prepare_dataloader = prepare_alike


def _callback(base: Any) -> Any:
    class GangCallback(GangHooks, base):
        def __reduce__(self) -> tuple[Any, ...]:
            return _callback, (base,)

    return GangCallback()


def _save_as_last(trainer: Any) -> None:
    """Where ckpt_path="last" finds it."""
    keepers = (each for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", None))
    keeper = max(keepers, key=lambda each: bool(getattr(each, "save_last", False)))
    path = getattr(keeper, "last_model_path", "") or os.path.join(keeper.dirpath, "last.ckpt")
    keeper.last_model_path = path
    if trainer.is_global_zero and os.path.islink(keeper.last_model_path):
        os.unlink(keeper.last_model_path)  # save_last="link": its target is another checkpoint.
    trainer.save_checkpoint(keeper.last_model_path)


def _passes(loop: Any) -> list[Passes]:
    return [each._passes for each in loop._combined_loader.flattened if isinstance(each, BaseLoader)]


def _enter_epoch(loop: Any) -> None:
    fetcher = loop._data_fetcher
    for passes in _passes(loop):
        passes.enter(loop.epoch_progress.current.processed)
        passes.fetches_ahead = fetcher.length is None and hasattr(fetcher, "prefetch_batches")


def _leave_finished_epoch(loop: Any) -> None:
    """With max_steps, a Trainer that resumes at an epoch's end would take the next one for finished too."""
    if getattr(loop, "restarted_on_epoch_end", False):
        loop._restarting = loop.epoch_loop.restarting = False
        loop.reset()


def _knows_its_place(loop: Any) -> bool:
    """Beside a loader that has no state, the gang's are read again with it."""
    loaders = loop._combined_loader.flattened
    others = [each for each in loaders if not isinstance(each, BaseLoader)]
    return not others or any(hasattr(each, "state_dict") for each in others)


def _resume_loaders(loop: Any, positions: list[Any], can_skip: bool) -> None:
    """Resumed inside an epoch, Lightning would take its first batches again in place of its last."""
    loop.setup_data()  # If the loaders are due to be made anew, that would otherwise undo this.
    progress, loaders = loop.epoch_loop.batch_progress, loop._combined_loader
    if progress.is_last_batch and getattr(loop.epoch_loop, "restarted_on_train_batch_end", False):
        # Only this makes it count the next epoch from 0, which a stream or another gang's size would miss.
        progress.current.completed = loop.trainer.num_training_batches
    if _knows_its_place(loop):
        if loop.restarting or len(_passes(loop)) == len(loaders.flattened):
            loaders._load_state_dicts(positions)
            _enter_epoch(loop)
            iter(loop._data_fetcher)
        first, *others = loaders.flattened
        if isinstance(first, GangLoader) and not others and not progress.is_last_batch:
            # Lightning ends the epoch by its count of batches, whose size changes with the gang's.
            shift = first.batches_done() - progress.current.processed if loop.restarting else 0
            vars(progress.current).update({name: n + shift for name, n in vars(progress.current).items()})
        return
    if not can_skip or not getattr(loop, "restarted_mid_epoch", False) or progress.is_last_batch:
        return
    _enter_epoch(loop)
    for each in loaders.flattened:
        for holder in each, getattr(each, "batch_sampler", None):
            if set_epoch := getattr(getattr(holder, "sampler", None), "set_epoch", None):
                set_epoch(loop.epoch_progress.current.processed)
    fetcher = iter(loop._data_fetcher)
    fetched = fetcher.fetched
    for _ in range(progress.current.processed):
        next(fetcher, None)
    fetcher.fetched = fetched  # Lightning adds the finished batches itself.


def _directories(trainer: Any) -> list[str]:
    return [str(each.dirpath) for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", None)]


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, Real)
