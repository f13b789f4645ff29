"""The decorators of a step, their hooks, and `current`."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from metaflow import current
from metaflow.decorators import StepDecorator
from metaflow.metaflow_current import Parallel

from .commands import user_defined

TASK_HOOKS = ("task_pre_step", "task_decorate", "task_post_step", "task_exception", "task_finished")
COMPUTE_DECORATORS = ("batch", "kubernetes")
CONTEXT_HOOKS = ("task_pre_step_ctx", "task_decorate_ctx", "task_step_completed_ctx", "task_finished_ctx")


def find_decorator(decorators: Any, name: str) -> Any:
    return next((decorator for decorator in decorators if decorator.name == name), None)


def merge_with_options(decorator_name: str) -> None:
    """Metaflow drops a `--with` decorator from a step that has one of that name. Have its options win."""
    from metaflow import decorators

    attach = decorators._attach_decorators_to_step

    def attach_or_merge(step: Any, specs: Iterable[str]) -> None:
        for spec in specs:
            present = [decorator for decorator in step.decorators if decorator.name == decorator_name]
            if present and spec.partition(":")[0] == decorator_name:
                given, _ = decorators.extract_step_decorator_from_decospec(spec)
                present[0].override({name: given.attributes[name] for name in user_defined(given)})
            else:
                attach(step, [spec])

    decorators._attach_decorators_to_step = attach_or_merge


def mute(decorator: Any, hooks: Collection[str] = TASK_HOOKS) -> None:
    """Make some of a decorator's task hooks do nothing."""
    for hook in hooks:
        setattr(decorator, hook, getattr(StepDecorator, hook).__get__(decorator))
    if hooks == TASK_HOOKS:
        for hook in CONTEXT_HOOKS:
            setattr(decorator, hook, None)


def replace_body(decorators: Sequence[Any], body: Callable[[], None]) -> None:
    """Have the step's decorators wrap `body` in place of the step's own."""
    first = decorators[0]
    decorate, decorate_in_context = first.task_decorate, getattr(first, "task_decorate_ctx", None)
    first.task_decorate = lambda _, *arguments: decorate(body, *arguments)
    if decorate_in_context:
        first.task_decorate_ctx = lambda step_name, _: decorate_in_context(step_name, body)


def set_current(**members: Any) -> None:
    current._update_env(members)


def set_current_as_compute_decorator_does(decorators: Sequence[Any]) -> None:
    attributes = next((each.attributes for each in decorators if each.name in COMPUTE_DECORATORS), None)
    if not attributes:
        return
    # The notice never appears. On Kubernetes, an eviction turns `should_stop()` true.
    set_current(spot_termination_notice="/tmp/spot_termination_notice")
    if not attributes["tmpfs_tempdir"]:
        set_current(tempdir=attributes["tmpfs_path"])


def set_current_parallel(main_ip: str, num_nodes: int, node_index: int, control_task_id: str) -> None:
    set_current(parallel=Parallel(main_ip, num_nodes, node_index, control_task_id), is_parallel=True)


def drop_user_decorators(step: Any) -> None:
    step.wrappers.clear()


def own_interpreter(step: Any) -> str | None:
    """That of @conda or @pypi, once the step has a task."""
    return getattr(find_decorator(step.decorators, "conda"), "interpreter", None)


def timeout_seconds(timeout_decorator: Any) -> int:
    return int(timeout_decorator.secs)
