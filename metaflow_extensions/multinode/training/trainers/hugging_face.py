"""Hugging Face's Trainer writes a checkpoint on rank 0, but each rank adds its random state and reads all."""

import os
import sys
from numbers import Real
from typing import Any

from transformers.trainer_callback import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from ...gang.node.stop_switch import StepStopped
from . import GangLink, gang_of

HOW_TO_RESUME = "call trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))"
# The progress line has a speed of its own, and the card has room for few curves.
NOT_SHOWN = ("_runtime", "_per_second", "_preparation_time")


class GangCallback(TrainerCallback):
    """Shows the metrics, checks that ranks resume alike, saves before a stop, shares the best model."""

    _folders: list[str] | None = None  # while it trains: the gang's folders that hold its checkpoints
    _is_stopping = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if gang := gang_of(args.world_size):
            steps, self._folders = gang.compare(state.global_step, [args.output_dir])
            is_kept = self._folders and os.path.isdir(args.output_dir)
            gang.check_start(steps, get_last_checkpoint(args.output_dir) if is_kept else None, HOW_TO_RESUME)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if gang := gang_of(args.world_size):
            gang.log(state.global_step, {})
            if self._folders and gang.should_stop():
                self._is_stopping = control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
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


def _share_best(gang: GangLink, folders: list[str], args: Any, state: Any) -> None:
    """Other nodes lack the best checkpoint's weights, and name an older one if it was not on their disk."""
    best = state.best_model_checkpoint
    if not (name := gang.gather(best and os.path.relpath(best, args.output_dir))[0]):
        return
    for folder in folders:
        gang.save_folder(folder)
    state.best_model_checkpoint = best = os.path.join(args.output_dir, name)
    if gang.topology.local_rank == 0 and not os.path.exists(os.path.join(best, "trainer_state.json")):
        print(
            f"Warning: the best checkpoint, {best}, is not on node {gang.topology.node_rank}, whose ranks "
            "will end with other weights than rank 0. Set output_dir to gang.folder().",
            file=sys.stderr,
        )
