"""Refuses a flow that misuses `@multinode`, before anything starts."""

import functools
from typing import Any

from .. import internals
from ..gang.errors import GangError
from ..gang.options import Options
from ..internals import find_decorator
from ..schedulers.interface import scheduler_class, scheduler_name
from ..schedulers.steps import blaming

UNSUPPORTED_SCHEDULERS = {"argo-workflows": "Argo Workflows", "airflow": "Airflow"}


def is_gang(graph: Any, step_name: str) -> bool:
    """Whether the step is a gang. `--with multinode` reaches every step, and skips those that cannot be."""
    decorator = find_decorator(graph[step_name].decorators, "multinode")
    if decorator is None:
        return False
    misplacement = _misplacement(graph, graph[step_name])
    if misplacement and not decorator.statically_defined:
        return False
    with blaming(step_name):
        for other in graph[step_name].decorators:
            if getattr(other, "IS_PARALLEL", False):
                raise GangError(
                    f"@multinode cannot be used together with @{other.name}, whose job it does. Remove that"
                )
        if misplacement:
            raise GangError(misplacement)
    return True


def refuse_other_datastore(step: Any, datastore_type: str) -> None:
    if datastore_type != "s3" and (kind := scheduler_class(scheduler_name(step))).needs_s3:
        raise GangError(
            f"a gang on {kind.name} keeps its records and checkpoints in S3, and the "
            f"datastore is {datastore_type}. Use --datastore s3, with METAFLOW_S3_ENDPOINT_URL for another "
            "store like it"
        )


def refuse_unsupported_scheduler(command: list[str], options: Options) -> None:
    if options.scheduler and command[:1] == ["step-functions"] and "create" in command:
        raise GangError(
            f"a deployed gang runs on Batch, and this one has scheduler={options.scheduler!r}. Remove that, "
            "or put it in the setting METAFLOW_MULTINODE_SCHEDULER, which a deployment ignores"
        )
    if command and command[0] in UNSUPPORTED_SCHEDULERS and "create" in command:
        raise GangError(
            f"a gang cannot be deployed to {UNSUPPORTED_SCHEDULERS[command[0]]}. "
            "Deploy with `step-functions create`, or use `run --with batch` or `run --with kubernetes`"
        )


@functools.cache
def install_hooks() -> None:
    internals.merge_with_options("multinode")
    # Ahead of Metaflow's linter, whose advice for `num_parallel` is to add @parallel.
    internals.lint_first(_lint)
    internals.refuse_under_spin("multinode")


def _lint(graph: Any) -> None:
    for node in graph:
        # A broken transition is Metaflow's to explain.
        is_sound = node.type is not None and all(name in graph for name in node.out_funcs)
        if is_sound and (node.in_funcs or node.name == "start"):
            is_gang(graph, node.name)


def _misplacement(graph: Any, node: Any) -> str | None:
    parents = [graph[name] for name in sorted(node.in_funcs)]
    foreach = f"`self.nodes = list(range(4))` and `self.next(self.{node.name}, foreach='nodes')`"
    if any(parent.parallel_foreach for parent in parents):
        return (
            "@multinode takes its nodes from a foreach, not from num_parallel. "
            f"End step *{parents[0].name}* with {foreach}"
        )
    if len(parents) != 1 or parents[0].type != "foreach":
        before = f"End step *{parents[0].name}*" if parents else "Add a step before it that ends"
        return f"@multinode belongs on the step right after a foreach. {before} with {foreach}"
    # By its arguments: Metaflow types a join that also splits as a split, and explains that itself.
    if node.type != "linear" or graph[node.out_funcs[0]].num_args < 2:
        return (
            "a @multinode step must be followed directly by a join. "
            "End it with `self.next(self.join)`, where the join is `def join(self, inputs)`"
        )
    return None
