"""Finds a flow's gang steps, describes each as plain data, and names it in errors."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from metaflow.exception import MetaflowException

from .. import internals, settings
from ..gang.errors import GangError
from ..gang.options import Options
from ..gang.spec import CARD_TYPE, GangSpec, StepSpec
from ..internals import find_decorator

# Stand-ins for what only a run has.
ASSUMED_NODES = 2
STAND_IN_PACKAGE = internals.CodePackage(
    url="s3://DATASTORE/CODE_PACKAGE",
    sha="CODE_SHA",
    metadata=json.dumps({"version": 0, "archive_format": "tgz", "mfcontent_version": 1}),
)


class MultinodeError(MetaflowException):
    headline = "@multinode error"


@contextmanager
def blaming(step_name: str) -> Iterator[None]:
    """Show a GangError in Metaflow's style, with the step's name."""
    try:
        yield
    except GangError as error:
        raise MultinodeError(f"Step *{step_name}*: {str(error).rstrip('.')}.") from None


def gang_options(step: Any) -> Options | None:
    """None for a step that is no gang."""
    decorator = find_decorator(step.decorators, "multinode")
    return decorator.options if decorator else None


def gang_steps() -> list[tuple[Any, Options]]:
    state = internals.command_state()
    steps = (getattr(state.flow, name) for name in state.graph.sorted_nodes)
    if not (gangs := [(step, options) for step in steps if (options := gang_options(step))]):
        raise MultinodeError(f"*{state.flow.name}* has no @multinode step.")
    return gangs


def describe_step(
    step: Any,
    next_step: str,
    options: Options,
    *,
    script: str,
    top_level_options: Mapping[str, Any],
    tags: Iterable[str],
    namespace: str | None,
    on_terminal: bool = False,
    terminal: str | None = None,
) -> StepSpec:
    state = internals.command_state()
    timeout, catch = (find_decorator(step.decorators, name) for name in ("timeout", "catch"))
    return StepSpec(
        flow_name=state.flow.name,
        name=step.__name__,
        next_step=next_step,
        flow_command=[script, *internals.render_options(top_level_options)],
        step_arguments=internals.render_options({"tag": sorted(tags), "namespace": namespace}),
        datastore_type=state.flow_datastore.TYPE,
        datastore_root=state.flow_datastore.datastore_root,
        metadata_type=state.metadata.TYPE,
        options=options,
        tuning=settings.tuning(on_terminal),
        timeout=internals.timeout_seconds(timeout) if timeout else None,
        retries=max(decorator.step_task_retry_count()[0] or 0 for decorator in step.decorators),
        catch=dict(catch.attributes) if catch else None,
        has_card=any(internals.is_card(each, CARD_TYPE) for each in step.decorators),
        terminal=terminal,
    )


def stand_in_spec(step: Any, options: Options, nodes: int) -> GangSpec:
    next_step, script = (
        internals.command_state().graph[step.__name__].out_funcs[0],
        os.path.basename(sys.argv[0]),
    )
    described = describe_step(
        step, next_step, options, script=script, top_level_options={}, tags=(), namespace=""
    )
    return GangSpec(described, "RUN_ID", "TASK_ID", input_path="", num_nodes=nodes)


def retry_delay(step: Any, spec: GangSpec) -> float:
    retry = find_decorator(step.decorators, "retry")
    return float(retry.attributes["minutes_between_retries"]) * 60 if retry and spec.attempt else 0
