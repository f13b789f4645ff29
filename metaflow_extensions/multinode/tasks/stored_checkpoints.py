"""Loads a gang's checkpoint into one process, in a later step or a notebook."""

import json
from typing import Any

from metaflow import FlowSpec, Run, Step, Task

from .. import internals
from ..gang.errors import GangError
from .checkpoint_places import METADATA_FIELD, checkpoint_urls, open_store


def load_checkpoint(source: Any, /, **objects: Any) -> dict[str, Any]:
    """Load the gang's newest complete checkpoint into `objects`, and return its plain values.

    `source` is any of the gang's tasks (an input of its join, a `Task` or its pathspec), or its `Step` or
    `Run` if that had one gang.
    """
    from ..training import checkpoint

    return checkpoint.load_checkpoint(*map(open_store, checkpoint_urls_of(source)), **objects)


def checkpoint_urls_of(source: Any) -> list[str]:
    if isinstance(source, FlowSpec):
        task = internals.task_datastore_of(source)
        return checkpoint_urls(
            internals.flow_datastore_of(task), task.run_id, task.step_name, internals.gang_position(source)
        )
    if isinstance(source, str) and 1 <= (path := source.strip().rstrip("/")).count("/") <= 3:
        source = internals.in_any_namespace((Run, Step, Task)[path.count("/") - 1], path)
    if isinstance(source, Run):
        tasks = [task for step in source if step.task and _recorded_urls(step.task) for task in step]
    elif isinstance(source, Step | Task):
        tasks = list(source) if isinstance(source, Step) else [source]
    else:
        raise GangError(
            f"Cannot find a gang from {source!r}. Give an input of its join, a Task, a Step or a Run."
        )
    found = set(filter(None, map(_recorded_urls, tasks)))
    if len(found) != 1:
        problem = "had several gangs. Give one of its tasks" if found else "is not a gang's"
        raise GangError(f"{source.pathspec} {problem}.")
    return list(json.loads(found.pop()))


def _recorded_urls(task: Any) -> str | None:
    # A task that `resume` cloned has none of its origin's metadata.
    while METADATA_FIELD not in task.metadata_dict and task.origin_pathspec:
        task = internals.in_any_namespace(Task, task.origin_pathspec)
    recorded: str | None = task.metadata_dict.get(METADATA_FIELD)
    return recorded
