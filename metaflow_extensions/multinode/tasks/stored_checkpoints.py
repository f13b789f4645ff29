"""A gang's checkpoints in one process, such as a later step or a notebook. torch is imported on first use."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote

from metaflow import FlowSpec, Run, Step, Task
from metaflow.exception import MetaflowNotFound

from .. import internals
from ..gang.errors import GangError
from ..storage.lineage import Holds, run_of
from .checkpoint_places import METADATA_FIELD, checkpoint_urls, open_store

if TYPE_CHECKING:
    import torch

    from ..storage.checkpoints.history import History
    from ..training.checkpoint.catalog import StoredCheckpoint
    from ..training.checkpoint.models import Partly

T = TypeVar("T")
READ_ATTEMPTS = 3
KEEP_IT = (
    "A reader that may write to the datastore keeps its checkpoint. For one that may not, give the gang a "
    "higher METAFLOW_MULTINODE_KEEP_CHECKPOINTS."
)


def load_checkpoint(source: Any, which: str | None = None, /, **objects: Any) -> dict[str, Any]:
    """Load the gang's newest complete checkpoint into `objects`, and return its plain values.

    `source` is any of the gang's tasks (an input of its join, a `Task` or its pathspec), or its `Step` or
    `Run` if that had one gang. `which` is the tag or the id of a checkpoint to take instead of the newest.
    """
    from ..training.checkpoint import catalog

    return _reading(source, which, lambda history: catalog.load(history, objects))


def read_checkpoint(source: Any, *names: str, which: str | None = None) -> dict[str, Any]:
    """The values with these names, or all of them, on the CPU. An object comes as its `state_dict()`."""
    from ..training.checkpoint import catalog

    return _reading(source, which, lambda history: catalog.read(history, names))


def list_checkpoints(source: Any) -> list[StoredCheckpoint]:
    """The gang's complete checkpoints: newest first, then those with a tag, then those of runs it resumed."""
    from ..training.checkpoint import catalog

    urls = checkpoint_urls_of(source)
    return [each for url in urls for each in catalog.list_checkpoints(open_store(url), run_of(url))]


def export_checkpoint(
    source: Any,
    to: str | os.PathLike[str],
    name: str = "model",
    format: str = "safetensors",
    *,
    which: str | None = None,
) -> Path:
    """Write the value `name` into the folder `to`, a tensor at a time, and return that folder.

    `format` is "safetensors", or "dcp" for torch.distributed.checkpoint's. A transformers model gets its
    config.json too, so that `from_pretrained(to)` loads it.
    """
    from ..training.checkpoint.export import export

    return _reading(source, which, lambda history: export(history, to, name, format))


def partly(model: torch.nn.Module, *skip: str) -> Partly:
    """Pass this to `restore` or `load_checkpoint` in place of a model that has a new head.

    The model takes each saved tensor whose name and shape it has, except in the submodules named in `skip`.
    """
    from ..training.checkpoint.models import Partly

    return Partly(model, skip)


def checkpoint_urls_of(source: Any) -> list[str]:
    if isinstance(source, FlowSpec):
        task = internals.task_datastore_of(source)
        return checkpoint_urls(
            internals.flow_datastore_of(task), task.run_id, task.step_name, internals.gang_position(source)
        )
    if isinstance(source, str) and 1 <= (path := source.strip().rstrip("/")).count("/") <= 3:
        try:
            source = internals.in_any_namespace((Run, Step, Task)[path.count("/") - 1], path)
        except MetaflowNotFound:
            return _urls_without_metadata(path)
    if isinstance(source, Run):
        tasks = [task for step in source if step.task and _recorded_urls(step.task) for task in step]
    elif isinstance(source, Step | Task):
        tasks = list(source) if isinstance(source, Step) else [source]
    else:
        raise GangError(
            f"Cannot find a gang from {source!r}. Give an input of its join, a Task, a Step or a Run."
        )
    found = set(filter(None, map(_recorded_urls, tasks)))
    if not found and _gangs_listed(*source.pathspec.split("/")):  # Its nodes' metadata comes home at its end.
        return _urls_without_metadata(source.pathspec)
    if len(found) != 1:
        problem = "had several gangs. Give one of its tasks" if found else "is not a gang's"
        raise GangError(f"{source.pathspec} {problem}.")
    return list(json.loads(found.pop()))


def _reading(source: Any, which: str | None, read: Callable[[History], T]) -> T:
    """A reader that came too late for its hold, or may not write one, starts again with what is there now."""
    from ..storage.checkpoints import layout
    from ..storage.checkpoints.history import History

    stores = list(map(open_store, checkpoint_urls_of(source)))
    for _ in range(READ_ATTEMPTS):
        with Holds() as holds:
            history = History(stores, which, hold=holds.take)
            before = set(layout.complete(history.stores[0]))
            try:
                return read(history)
            except layout.Damaged as error:
                if before.issubset(layout.complete(history.stores[0])):
                    raise
                if which in before:
                    raise GangError(f"Checkpoint {which} was pruned while it was read. {KEEP_IT}") from error
    raise GangError(f"Each of {READ_ATTEMPTS} checkpoints in turn was pruned while it was read. {KEEP_IT}")


def _urls_without_metadata(path: str) -> list[str]:
    """With no metadata service, a node on Batch knows of no other run, and a laptop of no scheduled one."""
    flow, run, *steps = path.split("/")
    gangs = _gangs_listed(flow, run, *steps[:1])
    if len(gangs) > 1:
        raise GangError(
            f"{path} had several gangs, and without Metaflow's metadata only a step's one is found."
        )
    if not (steps := steps or [step for step, _ in gangs]) or not (datastore := _s3_datastore(flow)):
        raise GangError(
            f"Metaflow does not find {path!r}. Give it as FLOW/RUN/STEP, and work in the folder or with "
            "the profile that the run had."
        )
    return checkpoint_urls(datastore, run, steps[0], [])


def _gangs_listed(flow: str, run: str, *below: str) -> set[tuple[str, ...]]:
    """The step and main task of each. schedulers/listing.py writes these names."""
    names = internals.list_files(datastore, "multinode/gangs") if (datastore := _s3_datastore(flow)) else []
    listed = (tuple(map(unquote, name.split(",")[1:])) for name in names)
    return {ids[1:] for ids in listed if ids[: 1 + len(below)] == (run, *below)}


def _s3_datastore(flow: str) -> Any:
    root = internals.configured("DATASTORE_SYSROOT_S3", None)
    is_default = root and internals.configured("DEFAULT_DATASTORE", "local") == "s3"
    return internals.open_datastore(flow, "s3", root) if is_default else None


def _recorded_urls(task: Any) -> str | None:
    # A task that `resume` cloned has none of its origin's metadata.
    while METADATA_FIELD not in task.metadata_dict and task.origin_pathspec:
        task = internals.in_any_namespace(Task, task.origin_pathspec)
    recorded: str | None = task.metadata_dict.get(METADATA_FIELD)
    return recorded
