"""Describes a gang step as plain data."""

from collections.abc import Iterable, Mapping
from typing import Any

from .. import internals, settings
from ..gang.options import Options
from ..gang.spec import StepSpec
from ..plugins.graph_rules import find_decorator
from ..tasks.live_card import is_gang_card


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
        timeout=timeout.secs if timeout else None,
        retries=max(decorator.step_task_retry_count()[0] or 0 for decorator in step.decorators),
        catch=dict(catch.attributes) if catch else None,
        has_card=any(map(is_gang_card, step.decorators)),
    )
