"""A foreach as a gang, under `run` and `resume`."""

from collections.abc import Callable, Iterable
from typing import Any

from metaflow._vendor import click

from .artifacts import adopt, store_values


def start_one_control_task(flow: Any) -> None:
    """Called at the end of a foreach step: the runtime then starts one task, and leaves the rest to it."""
    flow._unbounded_foreach = True


def report_one_split(flow: Any) -> None:
    """Called once the foreach step is stored, for the hook that tells Step Functions how wide to map."""
    flow._foreach_num_splits = 1


def leave_items_unread(step_name: str) -> None:
    """The runtime would unpickle the items for a control task, where their libraries may be missing."""
    from metaflow.runtime import NativeRuntime

    queue = NativeRuntime._queue_task_foreach

    def queue_without_items(runtime: Any, parent: Any, next_steps: list[str]) -> None:
        if next_steps == [step_name]:
            get, items = parent.results.get, parent.results["_foreach_var"]
            parent.results.get = lambda name, default=None: default if name == items else get(name, default)
        queue(runtime, parent, next_steps)

    NativeRuntime._queue_task_foreach = queue_without_items


def keep_inputs_in_order(flow_datastore: Any) -> None:
    """Before 2.19.23, Metaflow hands a join more than four inputs in any order."""
    list_tasks = flow_datastore.get_task_datastores

    def list_in_order(*args: Any, **kwargs: Any) -> list[Any]:
        places = {path.split("/")[2]: i for i, path in enumerate(kwargs.get("pathspecs") or ())}
        return sorted(list_tasks(*args, **kwargs), key=lambda task: places.get(task.task_id, 0))

    flow_datastore.get_task_datastores = list_in_order


def foreach_size(flow_datastore: Any, path: str) -> int:
    return int(flow_datastore.get_task_datastore(*path.split("/"))["_foreach_num_splits"])


def foreach_position(flow_datastore: Any, path: str) -> list[int]:
    """The `gang_position` of the gang that this foreach task leads to."""
    return [frame.index for frame in flow_datastore.get_task_datastore(*path.split("/"))["_foreach_stack"]]


def control_artifacts(task_paths: list[str]) -> dict[str, Any]:
    return {"_control_mapper_tasks": task_paths, "_control_task_is_mapper_zero": True}


def transition_to(step_name: str) -> dict[str, Any]:
    return {"_transition": ([step_name], None)}


def clone_whole_gangs_only(
    flow_datastore: Any, step_name: str, on_origin: Callable[[str, list[Any]], None]
) -> None:
    """Have `resume` see a gang as finished only if all its nodes are, also after an earlier `resume`.

    No hook tells a decorator which run is being resumed, so `on_origin` gets its id and its tasks.
    """
    list_tasks = flow_datastore.get_task_datastores

    def list_with_whole_gangs(run_id: str, *args: Any, **kwargs: Any) -> list[Any]:
        tasks = list(list_tasks(run_id, *args, **kwargs))
        nodes = {task.task_id: task for task in tasks if task.step_name == step_name}
        for control in [task for task in nodes.values() if "_control_mapper_tasks" in task]:
            listed = control["_control_mapper_tasks"]
            members: list[Any] = [control, *(nodes.get(path.split("/")[2]) for path in listed[1:])]
            if not all(member is not None and member["_task_ok"] for member in members):
                tasks.remove(control)
            elif listed[0] != control.pathspec:
                # A cloned control task still lists the tasks of the run that it came from.
                paths = [member.pathspec for member in members]
                adopt(control, store_values(flow_datastore, control_artifacts(paths).items()))
        on_origin(run_id, tasks)
        return tasks

    flow_datastore.get_task_datastores = list_with_whole_gangs


def way_to_become_latest(state: Any, run_id: str) -> Callable[[], None]:
    """A bare `resume` takes the latest run, and Metaflow notes only a `run`. One that began since wins."""
    from metaflow.util import get_latest_run_id, write_latest_run_id

    before = get_latest_run_id(state.echo, state.flow.name)

    def become_latest() -> None:
        if get_latest_run_id(state.echo, state.flow.name) == before:
            write_latest_run_id(state, run_id)

    return become_latest


def steps_to_rerun(graph: Any) -> set[str]:
    """Those that `resume STEP` runs again although they have finished."""
    steps = {click.get_current_context().params["step_to_rerun"]} - {None}
    while following := {name for step in steps for name in graph[step].out_funcs} - steps:
        steps |= following
    return steps


def finished_foreaches(tasks: Iterable[Any], step_name: str) -> set[tuple[int, ...]]:
    """The positions, as `gang_position` gives them, of the gangs that the step's finished tasks lead to."""
    finished = (task for task in tasks if task.step_name == step_name and task["_task_ok"])
    return {tuple(frame.index for frame in task["_foreach_stack"]) for task in finished}


def finished_gangs(tasks: Iterable[Any], step_name: str) -> set[tuple[int, ...]]:
    """Their positions. A gang whose failure @catch has handled did not finish."""
    controls = (task for task in tasks if task.step_name == step_name and "_control_mapper_tasks" in task)
    finished = (task for task in controls if task["_success"])
    return {tuple(frame.index for frame in task["_foreach_stack"][:-1]) for task in finished}


def describe_without_input(flow: Any, text: str) -> None:
    """Metaflow prints a failed flow with its input, which would unpickle the whole foreach."""
    flow.__class__.__str__ = lambda _: text


def foreach_items(flow: Any) -> list[Any]:
    return list(getattr(flow, flow._foreach_stack[-1].var))
