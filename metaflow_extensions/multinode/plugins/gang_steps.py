"""A flow's gang steps, as `run --with batch` would find them."""

from typing import Any

import metaflow

from ..gang.options import Options, parse_options
from .graph_rules import MultinodeError, find_decorator, is_gang


def gang_steps(state: Any) -> list[tuple[Any, Options]]:
    steps = [getattr(state.flow, name) for name in state.graph.sorted_nodes if is_gang(state.graph, name)]
    if not steps:
        raise MultinodeError(f"*{state.flow.name}* has no @multinode step.")
    return [(step, parse_options(find_decorator(step.decorators, "multinode").attributes)) for step in steps]


def put_on_batch(state: Any, step: Any) -> None:
    if find_decorator(step.decorators, "batch"):
        return
    metaflow.batch(step)
    batch = find_decorator(step.decorators, "batch")
    batch.external_init()
    context = (state.environment, state.flow_datastore, state.logger)
    batch.step_init(state.flow, state.graph, step.__name__, step.decorators, *context)
