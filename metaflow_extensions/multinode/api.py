"""The typed way in. Metaflow adds `multinode` and `current.multinode` at run time, unseen by editors.

from metaflow_extensions.multinode.api import current_gang, multinode
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

import metaflow

from .gang.errors import GangError
from .tasks.gang import Gang
from .tasks.stored_checkpoints import load_checkpoint

__all__ = ["Gang", "GangError", "current_gang", "load_checkpoint", "multinode"]

Step = TypeVar("Step", bound=Callable[..., Any])


@overload
def multinode(step: Step, /) -> Step: ...


@overload
def multinode(
    *,
    procs_per_node: int | None = None,
    instance_type: str | Sequence[str] | None = None,
    framework: Literal["torch", "tensorflow", "ray", "dask", "none"] = "torch",
    max_restarts: int = 0,
    queue_timeout: float | str | None = None,
    start_timeout: float | str = 1800,
    hang_timeout: float | str | None = None,
    gpu_memory: float | str | None = None,
    pin_cores: bool = False,
) -> Callable[[Step], Step]: ...


def multinode(*step: Any, **options: Any) -> Any:
    """Run the step after a foreach as a gang: one node for each item, all started together."""
    return vars(metaflow)["multinode"](*step, **options)


def current_gang() -> Gang:
    """`current.multinode`, with its type."""
    gang = metaflow.current.get("multinode")
    if not isinstance(gang, Gang):
        raise GangError("There is no gang here. Call current_gang() inside a step that has @multinode.")
    return gang
