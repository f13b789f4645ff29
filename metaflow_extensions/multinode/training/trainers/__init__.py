"""Gives every Hugging Face and Lightning Trainer of a rank a callback, so that existing code needs none.

Neither library is imported here: that takes seconds, and most steps use neither.
"""

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import machinery, metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from ...gang.errors import GangError
from ...gang.topology import Topology

HUGGING_FACE = "transformers.trainer"
# Lightning comes under two names, and a Trainer takes only the callbacks of its own.
ENTRY_POINTS = f"""
[lightning.pytorch.callbacks_factory]
multinode = {__name__}.lightning:for_lightning
[pytorch_lightning.callbacks_factory]
multinode = {__name__}.lightning:for_pytorch_lightning
"""


@dataclass(frozen=True)
class GangLink:
    """What a callback needs of its gang."""

    topology: Topology
    log: Callable[[int, Mapping[str, Any]], None]
    folders: Mapping[str, Path]  # those that this rank has opened, by name
    save_folder: Callable[[str], None]
    should_stop: Callable[[], bool]
    pid: int = field(default_factory=os.getpid)

    def gather(self, value: Any) -> list[Any]:
        """Over the Trainer's own process group, where a rank that never comes shows as a hang."""
        import torch.distributed as dist

        values = [value] * self.topology.world_size
        if len(values) > 1:
            dist.all_gather_object(values, value)
        return values

    def compare(self, step: int, directories: list[str]) -> tuple[list[int], list[str]]:
        """Every rank's step, and the names of the folders that hold rank 0's checkpoint directories."""
        names = [
            name
            for name, folder in self.folders.items()
            if any(Path(each).resolve().is_relative_to(folder.resolve()) for each in directories)
        ]
        answers = self.gather((step, names))
        return [step for step, _ in answers], answers[0][1]

    def check_start(self, steps: list[int], unused: str | None, how_to_resume: str) -> None:
        """`unused` is a checkpoint in the gang's folder, if there is one."""
        if odd := [rank for rank, step in enumerate(steps) if step != steps[0]]:
            raise GangError(
                f"Rank 0 starts at step {steps[0]} and rank {odd[0]} at step {steps[odd[0]]}, so they did "
                f"not load the same checkpoint. Keep checkpoints in gang.folder(), and {how_to_resume}."
            )
        if unused and steps[0] == 0 and self.topology.is_main:
            print(
                f"Warning: training starts at step 0, although the gang's folder holds {unused}. "
                f"To go on from a checkpoint, {how_to_resume}.",
                file=sys.stderr,
            )


# Not in the callbacks, because a Trainer may be pickled.
_link: GangLink | None = None


def connect(link: GangLink) -> None:
    """From now on, each new Trainer in this process has the gang's callback."""
    global _link
    _link = link
    sys.meta_path.insert(0, _Finder())
    if HUGGING_FACE in sys.modules:
        _add_default_callback(sys.modules[HUGGING_FACE])


def gang_of(world_size: int) -> GangLink | None:
    """The gang, if this process is one of its ranks and a Trainer of this size spans all of them."""
    is_whole = _link and _link.pid == os.getpid() and _link.topology.world_size == world_size
    return _link if is_whole else None


def _add_default_callback(module: ModuleType) -> None:
    module.DEFAULT_CALLBACKS.append(importlib.import_module(f"{__name__}.hugging_face").GangCallback)


class _Finder(metadata.DistributionFinder):
    """transformers has no plugins, so its import is followed. Lightning reads entry points, which are
    served from here because nothing installs this package on a node.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> machinery.ModuleSpec | None:
        spec = machinery.PathFinder.find_spec(name, path) if name == HUGGING_FACE else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec

    def find_distributions(self, context: Any = None) -> list[metadata.Distribution]:
        # Only a search of sys.path for all names, as entry_points() makes.
        return [] if context and vars(context) else [_EntryPoints()]


class _Loader(machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_default_callback(module)


class _EntryPoints(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        files = {"METADATA": "Name: multinode-callbacks\nVersion: 1\n", "entry_points.txt": ENTRY_POINTS}
        return files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path
