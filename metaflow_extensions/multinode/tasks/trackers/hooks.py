"""Connects a rank to whichever trackers its code comes to import."""

from collections.abc import Callable
from functools import partial

from ...gang.imports import after_import
from . import for_mlflow, for_tensorboard, for_wandb
from .runs import Runs

LIGHTNING = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
EVENT_WRITERS = ("tensorboard.summary.writer.event_file_writer", "tensorboardX.event_file_writer")


def connect(runs: Runs, has_stopped: Callable[[], bool]) -> None:
    for_wandb.set_defaults(runs)
    after_import(
        {
            "mlflow.tracking.client": partial(for_mlflow.join, runs),
            "wandb": partial(for_wandb.join, runs, has_stopped),
            **dict.fromkeys(EVENT_WRITERS, partial(for_tensorboard.join_writer, runs)),
            **{
                f"{each}.loggers.tensorboard": partial(for_tensorboard.join_logger, runs)
                for each in LIGHTNING
            },
        }
    )
