"""`plan` and `doctor` for a scheduler that brings none of its own."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from ..gang.errors import GangError
from ..gang.options import Options
from ..gang.plain import Json
from ..tasks.logs.console import Console
from .findings import Finding, failure
from .interface import previewed_on
from .interrupts import StopRequest
from .steps import stand_in_spec


def plan_step(step: Any, options: Options, nodes: int, warn: Callable[[str], None]) -> list[Json]:
    kind, spec = previewed_on(step), stand_in_spec(step, options, nodes)
    scheduler = kind(spec, kind.preview(step, spec, warn), Console(), StopRequest())
    return [{"machines": request.machines, "request": request.body} for request in scheduler.requests()]


def render(entry: Json) -> Iterator[str]:
    for choice in entry["choices"]:
        text = choice["request"].get("script") or json.dumps(choice["request"], indent=2)
        yield f"Step {entry['step']}: {choice['machines']}.\n{text}"


def examine(steps: list[tuple[Any, Options]], nodes: int | None) -> Iterator[Finding]:
    for step, options in steps:
        try:
            yield from previewed_on(step).examine(step, options, nodes)
        except GangError as error:
            yield failure(str(error), f"step {step.__name__}")
