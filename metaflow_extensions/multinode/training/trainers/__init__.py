"""Gives every Hugging Face and Lightning Trainer of a rank a callback, so that existing code needs none.

Neither library is imported here: that takes seconds, and most steps use neither.
"""

import functools
import importlib
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from ...gang.errors import GangError
from ...gang.imports import after_import
from ...gang.topology import Topology

HUGGING_FACE = "transformers.trainer"
START = "the Trainer's training"  # as in "rank 0 called ..."
# The method that writes a checkpoint, and where to. Neither library has a hook on both sides of it.
SAVES: dict[str, tuple[str, Callable[..., Any]]] = {
    HUGGING_FACE: (
        "_save_checkpoint",
        lambda trainer, *_, **__: (trainer.args.world_size, trainer.args.output_dir),
    ),
    **dict.fromkeys(
        ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"),
        ("save_checkpoint", lambda trainer, filepath, *_, **__: (trainer.world_size, filepath)),
    ),
}


class Folders(Protocol):
    paths: dict[str, Path]  # of those that this rank has opened, by name
    shared: set[str]

    def was_restored(self, path: str) -> bool: ...
    def begin_save(self, name: str) -> None: ...
    def save(self, given: str, fetches: bool = True) -> None: ...


@dataclass(frozen=True)
class GangLink:
    """What a callback needs of its gang."""

    topology: Topology
    log: Callable[[int, Mapping[str, Any]], None]
    folders: Folders
    gather: Callable[[str, Any], list[Any]]
    should_stop: Callable[[], bool]
    offer_to_grow: Callable[[Callable[[], None]], None]
    begin_work: Callable[[], None] = lambda: None
    saving: Callable[[], AbstractContextManager[None]] = nullcontext
    pid: int = field(default_factory=os.getpid)

    def save(self, path: Any, write: Callable[[], Any]) -> Any:
        """A Trainer's save is in its folder whole, or not at all."""
        with self.saving():
            for name in (names := self._holding([path])):
                self.folders.begin_save(name)
            result = write()
            for name in self.gather("the Trainer's save", names)[0] if self.is_in_group() else names:
                self.folders.save(name, fetches=False)
        return result

    def is_in_group(self) -> bool:
        """Once the process group is gone, one rank may save alone."""
        import torch.distributed as dist

        return dist.is_initialized()

    def compare(self, step: int, directories: list[str]) -> tuple[list[int], list[str]]:
        """Every rank's step, and the names of the folders that hold rank 0's checkpoint directories."""
        answers = self.gather(START, (step, self._holding(directories)))
        self.begin_work()
        return [step for step, _ in answers], answers[0][1]

    def check_start(self, steps: list[int], unused: str | None, how_to_resume: str) -> None:
        """`unused` is a checkpoint in the gang's folder, if there is one."""
        if odd := [rank for rank, step in enumerate(steps) if step != steps[0]]:
            raise GangError(
                f"Rank 0 starts at step {steps[0]} and rank {odd[0]} at step {steps[odd[0]]}, so they did "
                f"not load the same checkpoint. Keep checkpoints in gang.folder(), and {how_to_resume}."
            )
        unused = unused if unused and self.folders.was_restored(unused) else None
        if steps[0] == 0 and (unused := self.gather(START, unused)[0]):
            raise GangError(
                f"Training would start again at step 0, although the gang's folder holds {unused} from an "
                f"earlier start. To go on from it, {how_to_resume}. To start afresh, delete it first."
            )

    def _holding(self, paths: list[Any]) -> list[str]:
        return [
            name
            for name, folder in self.folders.paths.items()
            if any(Path(each).resolve().is_relative_to(folder) for each in paths)
        ]


# Not in the callbacks, because a Trainer may be pickled.
_link: GangLink | None = None


def connect(link: GangLink) -> None:
    """From now on, each new Trainer in this process has the gang's callback."""
    global _link
    _link = link
    after_import(dict.fromkeys(SAVES, _join))


def gang_of(world_size: int) -> GangLink | None:
    """The gang, if this process is one of its ranks and a Trainer of this size spans all of them."""
    is_whole = _link and _link.pid == os.getpid() and _link.topology.world_size == world_size
    return _link if is_whole else None


def resizing_gang_of(world_size: int) -> GangLink | None:
    """The same, only under min_nodes."""
    return gang if (gang := gang_of(world_size)) and gang.topology.sizes else None


def _join(module: ModuleType) -> None:
    method, describe = SAVES[module.__name__]
    write = getattr(module.Trainer, method)

    @functools.wraps(write)
    def save(*args: Any, **kwargs: Any) -> Any:
        world_size, path = describe(*args, **kwargs)
        gang, call = gang_of(world_size), functools.partial(write, *args, **kwargs)
        return gang.save(path, call) if gang else call()

    setattr(module.Trainer, method, save)
    library = "hugging_face" if module.__name__ == HUGGING_FACE else "lightning"
    importlib.import_module(f"{__name__}.{library}").add_callback(module)
