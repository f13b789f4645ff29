"""The typed way in. Metaflow adds `multinode` and `current.multinode` at run time, unseen by editors.

from metaflow_extensions.multinode.api import current_gang, multinode
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeVar, overload

import metaflow

from .frameworks.torch.pytorch import Torch
from .gang.errors import GangError, ScriptError
from .gang.framework import Framework
from .tasks.gang import Gang
from .tasks.rank_values import rank_values
from .tasks.stored_checkpoints import (
    export_checkpoint,
    list_checkpoints,
    load_checkpoint,
    partly,
    read_checkpoint,
)
from .tasks.stored_folders import download_folder
from .tasks.stored_metrics import read_metrics

__all__ = [
    "Framework",
    "Gang",
    "GangError",
    "ScriptError",
    "Torch",
    "current_gang",
    "download_folder",
    "export_checkpoint",
    "list_checkpoints",
    "load_checkpoint",
    "multinode",
    "partly",
    "rank_values",
    "read_checkpoint",
    "read_metrics",
]

Step = TypeVar("Step", bound=Callable[..., Any])


@overload
def multinode(step: Step, /) -> Step: ...


@overload
def multinode(
    *,
    procs_per_node: int | None = None,
    instance_type: str | Sequence[str] | None = None,
    framework: str = "torch",
    max_restarts: int = 0,
    spare_nodes: int = 0,
    min_nodes: int | None = None,
    queue_timeout: float | str | None = None,
    start_timeout: float | str = 1800,
    hang_timeout: float | str | None = None,
    gpu_memory: float | str | None = None,
    pin_cores: bool = False,
    files: str | PathLike[str] | Sequence[str | PathLike[str]] | None = None,
    scheduler: str | None = None,
    sbatch: Mapping[str, Any] | str | None = None,
    hosts: str | Sequence[str] | None = None,
) -> Callable[[Step], Step]: ...


def multinode(*step: Any, **options: Any) -> Any:
    """Run the step after a foreach as a gang: one node for each item, all started together.

    The step's body runs once in each rank. Times are seconds, or text such as "10m".

    Args:
        procs_per_node: Ranks on each node. By default one for each GPU, or 1 without GPUs.
        instance_type: An EC2 instance type, or several in order of preference. Ignored in a local run.
        framework: What to set up in each rank before the body runs.
        max_restarts: How often to restart all ranks on the same nodes after a failure.
        spare_nodes: Machines held ready to take the place of a lost node. Needs max_restarts.
        min_nodes: The gang may start with, and go on with, this many nodes. Needs max_restarts.
        queue_timeout: How long to wait for capacity before trying the next instance type, or failing.
        start_timeout: How long to wait for all nodes to check in.
        hang_timeout: How long ranks may wait in a collective before the gang is stopped.
        gpu_memory: A cap for each rank: a fraction of its GPU, or a size such as "10GiB".
        pin_cores: Give each rank CPU cores of its own.
        files: Paths or globs, relative to the flow file, of what remote nodes get beside the flow's code.
        scheduler: "slurm", "ssh", "local", or the "package.module:Class" of your own Scheduler.
        sbatch: On Slurm: sbatch's options, such as {"partition": "gpu", "gpu_type": "a100"}.
        hosts: Over ssh: the machines. Those beyond the foreach's items are spares.
    """
    return vars(metaflow)["multinode"](*step, **options)


def current_gang() -> Gang:
    """`current.multinode`, with its type."""
    gang = metaflow.current.get("multinode")
    if not isinstance(gang, Gang):
        raise GangError("There is no gang here. Call current_gang() inside a step that has @multinode.")
    return gang
