"""The options of `@multinode`, checked."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from . import values
from .errors import GangError

INSTANCE_TYPE = re.compile(r"[a-z][a-z0-9-]*\.[a-z0-9-]+")


@dataclass(frozen=True)
class Options:
    procs_per_node: int | None = None
    instance_type: tuple[str, ...] = ()
    framework: str = "torch"
    max_restarts: int = 0
    queue_timeout: float | None = None
    start_timeout: float = 1800
    hang_timeout: float | None = None
    gpu_memory: float | str | None = None
    pin_cores: bool = False
    spare_nodes: int = 0
    min_nodes: int | None = None
    files: tuple[str, ...] = ()
    scheduler: str | None = None
    sbatch: tuple[str, ...] = ()  # as `values.long_options` gives them
    hosts: tuple[str, ...] = ()


OPTION_NAMES = tuple(field.name for field in fields(Options))
LIMITS = ("queue_timeout", "hang_timeout", "gpu_memory")  # which are off unless given
SCHEDULER_OPTIONS = ("image", "queue", "cpu", "gpu", "memory", "shared_memory", "efa", "iam_role")
SBATCH_OPTIONS = ("partition", "account", "qos", "constraint", "gpu_type", "gres", "time", "slurm")
NODE_COUNT_OPTIONS = ("num_nodes", "nodes", "nnodes", "num_parallel", "world_size")


def parse_options(given: Mapping[str, Any]) -> Options:
    """Check what the user wrote. None and empty text stand for an option's default."""
    for name in given:
        if name not in OPTION_NAMES:
            raise GangError(f"there is no option {name!r}. {_fix_for_unknown(name)}")
    checked = {
        name: _CHECKS[name](name, value) for name, value in given.items() if not _is_unset(name, value)
    }
    options = Options(**checked)
    for name in ("spare_nodes", "min_nodes"):
        if getattr(options, name) and not options.max_restarts:
            raise GangError(
                f"{name} needs max_restarts, because all ranks restart when a node is lost. "
                "Add max_restarts=3, for example."
            )
    return options


def _fix_for_unknown(name: str) -> str:
    if name in SCHEDULER_OPTIONS:
        return f"Set it on the decorator that runs the step, as in @batch({name}=...)."
    if name in SBATCH_OPTIONS:
        return "Give Slurm's options together, as in sbatch={'partition': 'gpu', 'gpu_type': 'a100'}."
    if name in NODE_COUNT_OPTIONS:
        return "The gang has one node for each item of the foreach before it."
    if close := difflib.get_close_matches(name, OPTION_NAMES, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"The options are {', '.join(OPTION_NAMES)}."


def _is_unset(name: str, value: Any) -> bool:
    nothing = ("", "none", "no", "off", "false") if name in LIMITS else ("",)
    return value is None or (isinstance(value, str) and values.word(value) in nothing)


def _instance_types(name: str, value: Any) -> tuple[str, ...]:
    # A set has no order of preference.
    is_list = isinstance(value, Collection) and not isinstance(value, str | Set | Mapping)
    types = tuple(map(values.word, value if is_list else str(value).split(",")))
    if not types or not all(map(INSTANCE_TYPE.fullmatch, types)):
        raise values.refusal(name, value, "an EC2 instance type such as 'p4d.24xlarge', or a list of them")
    return types


def _files(name: str, value: Any) -> tuple[str, ...]:
    """Only text here: a node checks the options too, and has not the folders that they name."""
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    given = list(value) if is_list else [value]
    if not all(isinstance(each, str | os.PathLike) and str(each).strip() for each in given):
        raise values.refusal(name, value, "a path or a glob, such as 'configs/*.yaml', or a list of them")
    return tuple(os.fsdecode(each).strip() for each in given)


def _gpu_memory(name: str, value: Any) -> float | str:
    from .machine.placement import parse_gpu_memory

    cap = parse_gpu_memory(value)
    return cap.fraction if cap and cap.fraction else str(value).strip()


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "procs_per_node": values.whole_number,
    "instance_type": _instance_types,
    "framework": values.name_or_class,
    "max_restarts": partial(values.whole_number, least=0),
    "spare_nodes": partial(values.whole_number, least=0),
    "min_nodes": values.whole_number,
    "queue_timeout": values.seconds,
    "start_timeout": values.seconds,
    "hang_timeout": values.seconds,
    "gpu_memory": _gpu_memory,
    "pin_cores": values.flag,
    "files": _files,
    "scheduler": values.name_or_class,
    "sbatch": values.long_options,
    "hosts": values.hosts,
}
