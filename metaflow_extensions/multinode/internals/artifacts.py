"""A task's artifacts, and Metaflow's own among them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from metaflow.exception import MetaflowExceptionWrapper
from metaflow.tuple_util import ForeachFrame

from .datastore import open_datastore


def store_values(flow_datastore: Any, values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Serialise values into the flow's content store, where they belong to no task until `adopt`."""
    scratch = flow_datastore.get_task_datastore("-", "-", "-", attempt=0, mode="w")
    scratch.save_artifacts(iter(values))
    return dict(scratch.ds_metadata)


def load_values(flow_datastore: Any, places: Iterable[tuple[str, Any]]) -> list[Any]:
    """Each place is a value's entries under "objects" and "info" in the result of `store_values`."""
    keys, infos = ({str(at): part for at, part in enumerate(parts)} for parts in zip(*places, strict=True))
    stored = {"objects": keys, "info": infos}
    values = dict(flow_datastore.get_task_datastore("-", "-", "-", data_metadata=stored).load_artifacts(keys))
    return [values[name] for name in keys]


def open_task(task: Any) -> Any:
    """The datastore of the client's Task, or None if it has stored nothing."""
    if (artifact := next(iter(task), None)) is None:
        return None
    flow, *path = task.path_components
    record = artifact._object
    flow_datastore = open_datastore(flow, record["ds_type"], record["location"].removeprefix(":root:"))
    return flow_datastore.get_task_datastore(*path, attempt=record["attempt_id"])


def adopt(task_datastore: Any, stored: Mapping[str, Any]) -> None:
    task_datastore._objects.update(stored["objects"])
    task_datastore._info.update(stored["info"])


def adopt_into_flow(flow: Any, stored: Mapping[str, Any]) -> None:
    """A task stores what its parent has, overlaid with its own attributes."""
    adopt(flow._datastore, stored)
    for name in stored["objects"]:
        vars(flow).pop(name, None)


def before_persist(task_datastore: Any, callback: Callable[[], None]) -> None:
    persist = task_datastore.persist

    def persist_after_callback(flow: Any) -> None:
        callback()
        persist(flow)

    task_datastore.persist = persist_after_callback


def is_bookkeeping(flow: Any, name: str) -> bool:
    return name in flow._EPHEMERAL or name == "_transition" or name.startswith("__")


def task_datastore_of(join_input: Any) -> Any:
    return join_input._datastore


def in_any_namespace(client_class: Any, pathspec: str) -> Any:
    return client_class(pathspec, _namespace_check=False)


def gang_position(flow: Any) -> list[int]:
    """The gang's index in each foreach around it."""
    return [frame.index for frame in flow._foreach_stack[:-1]]


def wrapped_exception(type_name: str, text: str, stacktrace: str) -> Any:
    wrapper = MetaflowExceptionWrapper()
    wrapper.type, wrapper.exception, wrapper.stacktrace = type_name, text, stacktrace
    return wrapper


def set_task_exception(flow: Any, exception: Any) -> None:
    flow._exception = exception


def task_artifacts(parent: Any, step_name: str, exception: Any = None) -> Callable[[int], dict[str, Any]]:
    """For each index of a foreach, what Metaflow stores for a task. @catch has handled any `exception`."""
    stack, variable, size = (parent[f"_foreach_{name}"] for name in ("stack", "var", "num_splits"))
    values = parent.get("_foreach_values")
    return lambda index: (
        {
            "_foreach_stack": [
                *stack,
                ForeachFrame(step_name, variable, size, index, values and values[index]),
            ],
            "_foreach_var": None,
            "_foreach_num_splits": None,
            "_iteration_stack": [],
            "_current_step": step_name,
            "_task_ok": True,
            "_success": exception is None,
            "_exception": None,
        }
        | ({} if exception is None else {"_catch_exception": exception})
    )


def flow_datastore_of(task_datastore: Any) -> Any:
    return task_datastore.parent_datastore


def load_artifacts_through(flow: Any, loader: Callable[[str, int, Callable[[], Any]], Any]) -> None:
    """`loader(hash, size, fetch)` gives an artifact that the step reads. The first two are of its pickle."""
    parent = flow._datastore
    fetch = parent.load_artifacts

    def load(names: Iterable[str]) -> Iterator[tuple[str, Any]]:
        for name in names:
            size = parent._info.get(name, {}).get("size", 0)
            yield (
                name,
                loader(parent._objects[name], size, partial(lambda name: dict(fetch([name]))[name], name)),
            )

    parent.load_artifacts = load


def watch_artifacts(flow: Any, on_load: Callable[[str, Any], None], on_assign: Callable[[str], None]) -> None:
    """Metaflow caches an artifact that it has loaded by assigning it, so `on_assign` precedes `on_load`."""
    cls: Any = type(flow)
    load, assign = cls.__getattr__, cls.__setattr__

    def load_and_tell(target: Any, name: str) -> Any:
        value = load(target, name)
        if target is flow and name in vars(flow):
            on_load(name, value)
        return value

    def assign_and_tell(target: Any, name: str, value: Any) -> None:
        assign(target, name, value)
        if target is flow:
            on_assign(name)

    cls.__getattr__, cls.__setattr__ = load_and_tell, assign_and_tell
