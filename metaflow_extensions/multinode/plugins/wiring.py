"""Fits a gang step into whichever Metaflow command is running."""

import functools
from typing import Any

from metaflow.decorators import StepDecorator

from .. import internals
from ..frameworks import refuse_what_has_no_effect
from ..gang.errors import GangError
from ..gang.options import parse_options
from ..schedulers.interface import prepare_command, scheduler_class, scheduler_name
from ..schedulers.steps import blaming, gang_options
from ..tasks import role
from . import graph_rules
from .files import Cargo
from .launch import GangStep


class ForeachBeforeGang(StepDecorator):
    """Added to the step before a gang, so that its foreach starts one launcher rather than N tasks."""

    name = "multinode_foreach_internal"

    def task_post_step(self, step_name: str, flow: Any, *args: Any) -> None:
        internals.start_one_control_task(flow)

    def task_finished(self, step_name: str, flow: Any, *args: Any) -> None:
        internals.report_one_split(flow)


def wire_step(decorator: Any, flow: Any, graph: Any, step_name: str) -> GangStep | None:
    """Returns what launches the gang under `run` and `resume`, or None if the step is no gang."""
    command = internals.command_line()
    if _launches_gangs(command):
        _warn_of_untested_metaflow()
    with blaming(step_name):
        if not graph_rules.is_gang(graph, step_name):
            return None
        decorator.options = options = parse_options(decorator.attributes)
        # A user's own framework may be missing where the flow's other steps run.
        if _launches_gangs(command) or ":" not in options.framework:
            refuse_what_has_no_effect(options)
        graph_rules.refuse_unsupported_scheduler(command, options)
        step = getattr(flow, step_name)
        if command[:1] != ["step"]:  # A task may lack a user's own scheduler.
            graph_rules.refuse_other_datastore(step, internals.command_state().flow_datastore.TYPE)
        prepare_command(command, step)
        (parent_name,) = graph[step_name].in_funcs
        parent_decorators = getattr(flow, parent_name).decorators
        if not internals.find_decorator(parent_decorators, ForeachBeforeGang.name):
            # First, because its task_finished must precede that of Step Functions.
            parent_decorators.insert(0, ForeachBeforeGang(statically_defined=True))
        gang_step = GangStep(step, graph[step_name].out_funcs[0], options)
        if command[:2] == ["step", step_name]:
            if role.active is None:
                raise GangError("a gang's task was started on its own. Use `run`, or Step Functions")
            role.active.take_over(flow, step)
        elif command[:2] == ["step", graph[step_name].out_funcs[0]]:
            internals.keep_inputs_in_order(internals.command_state().flow_datastore)
        elif command[:1] == ["resume"]:
            internals.clone_whole_gangs_only(
                internals.command_state().flow_datastore, step_name, gang_step.resumes
            )
    internals.heed_uv_project(internals.command_state().environment)
    if _launches_gangs(command) or command[:1] == ["package"]:
        _send_files(flow, graph, command)
    return gang_step


def _send_files(flow: Any, graph: Any, command: list[str]) -> None:
    """Acts for the last of the flow's gangs, when the options of all are known."""
    steps = [getattr(flow, node.name) for node in graph if graph_rules.is_gang(graph, node.name)]
    gangs = [options for step in steps if (options := gang_options(step))]
    if len(gangs) < len(steps):
        return
    is_run = command[0] in ("run", "resume")  # A deployment adds its @batch later.
    # An instance type shows that a local run is a trial for a cluster.
    is_trial = any(each.instance_type for each in gangs)
    is_for_cluster = not is_run or is_trial or any(map(_runs_package, steps))
    with blaming(", ".join(step.__name__ for step in steps)):
        cargo = Cargo(gangs)
        for warning in cargo.review(is_for_cluster) if _launches_gangs(command) else ():
            internals.warn(warning)
    # Under @pypi and @conda a step here has no editable install either, and imports from the package.
    is_isolated = internals.command_state().environment.TYPE in ("pypi", "conda")
    if not is_run or is_isolated or any(map(_runs_package, flow)):
        cargo.pack()


def _runs_package(step: Any) -> bool:
    return scheduler_class(scheduler_name(step)).runs_package


def _launches_gangs(command: list[str]) -> bool:
    return command[:1] in (["run"], ["resume"]) or (command[:1] == ["step-functions"] and "create" in command)


@functools.cache
def _warn_of_untested_metaflow() -> None:
    if warning := internals.version_warning():
        internals.warn(warning)
