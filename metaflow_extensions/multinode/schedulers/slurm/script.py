"""What a step asks of Slurm, and its batch script. Only `given_options` reads anything."""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from ... import settings
from ...gang import values
from ...gang.errors import GangError
from ...gang.options import Options
from ..hosts.scheduler import BOOTSTRAP
from .commands import Partition, parse_minutes

# By long name. True is a flag.
Sbatch = dict[str, str | bool]

# Beyond @timeout, for the nodes to start and to store their tasks.
MARGIN_MINUTES = 2
# The exit status of a task whose failure has been reported.
REPORTED = 3
COMMENT = re.compile(r"multinode lap (\d+) machine (\S+) on (\S+) exited with (\d+): ?(.*)")
FROM_SHELL = ("account", "partition", "qos", "reservation", "constraint")
RESERVED = {
    "nodes ntasks ntasks-per-node ntasks-per-gpu array": "The gang has a node for each item of its foreach",
    "requeue no-requeue no-kill signal": "The gang decides when it saves and when it is queued again",
    "wait wrap parsable test-only quiet clusters help usage version": "The launcher could not follow the job",
}
# An option takes the place of the others of its family that come from a weaker source.
MEMORY, CPUS = ("mem", "mem-per-cpu", "mem-per-gpu"), ("cpus-per-task", "cpus-per-gpu")
GPUS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")

SCRIPT = """\
#!/bin/bash
{directives}

IFS= read -r -d '' bootstrap <<'END'
{bootstrap}END
# A machine that cannot reach the datastore says why in the job's comment.
report() {{
    local who="lap ${{SLURM_RESTART_COUNT:-0}} machine $1 on $(uname -n)" && shift
    trap : TERM
    said=$(exec "$@" 2>&1)
    local status=$?
    printf '%s\\n' "$said"
    case $status in 0 | {reported}) return $status ;; esac
    said=$(printf '%s\\n' "$said" | tail -n 3 | tr -c '[:print:]' ' ' | tail -c 800)
    scontrol update JobId="$SLURM_JOB_ID" Comment="multinode $who exited with $status: $said"
    return {reported}
}}
times=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format='%S %e')
peers=$(sinfo --noheader --all --Node --nodes="$SLURM_JOB_NODELIST" --format=%o | uniq | head -n 2)
task="$(declare -f report)"'; report "$SLURM_PROCID" "$@"'
report all srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --no-kill --kill-on-bad-exit=0 \\
    --wait=0 --export=ALL --mpi=none --cpu-bind=none --input=none /bin/bash -c "$task" task \\
    {python} -c "$bootstrap" {order} "$times" $peers
"""


def given_options(options: Options) -> list[Sbatch]:
    """Those of the shell and the profile, and those of the step."""
    shell = [f"{name}={value}" for name in FROM_SHELL if (value := os.environ.get(f"SBATCH_{name.upper()}"))]
    profile = (*values.long_options("SBATCH_*", shell), *settings.setting("SBATCH", (), values.long_options))
    return [parse(profile), parse(options.sbatch)]


def parse(texts: Sequence[str]) -> Sbatch:
    given: Sbatch = {name: value if sign else True for name, sign, value in (t.partition("=") for t in texts)}
    for name in given:
        for reserved, why in RESERVED.items():
            if any(each.startswith(name) for each in reserved.split()):  # sbatch takes abbreviations
                raise GangError(f"sbatch's --{name} cannot be given. {why}")
    if "=" in str(given.get("export")):
        raise GangError("sbatch's --export takes only names here. Give values with @environment")
    return given


def choose(
    profile: Sbatch,
    own: Sbatch,
    resources: Mapping[str, Any],
    options: Options,
    timeout: float | None,
    partitions: Sequence[Partition],
) -> Sbatch:
    """The profile's options, under what `@resources` was given, under the step's own."""
    asked: Sbatch = {}
    if resources.get("cpu"):
        asked["cpus-per-task"] = str(math.ceil(values.number("@resources(cpu)", resources["cpu"])))
    for name, option in (("memory", "mem"), ("disk", "tmp")):
        if resources.get(name):
            asked[option] = f"{values.mebibytes(f'@resources({name})', resources[name])}M"
    least: Sbatch = {"cpus-per-task": str(options.procs_per_node or "")}
    chosen = reduce(_over, (least, profile, asked, own))
    kind = chosen.pop("gpu-type", None)
    gpus = values.whole_number("@resources(gpu)", resources.get("gpu") or 0, least=0)
    if gpus and not names_gpus(own):
        name, count = _share(options, partitions) if gpus == 1 else ("gpu", gpus)
        others = [each for each in str(chosen.get("gres") or "").split(",") if not names_gpus({"gres": each})]
        chosen = {option: value for option, value in chosen.items() if option not in GPUS}
        chosen["gres"] = ",".join(
            filter(None, [*others, ":".join(map(str, filter(None, (name, kind, count))))])
        )
    elif own.get("gpu-type"):
        raise GangError("gpu_type needs @resources(gpu=...), and no other way of asking for GPUs")
    chosen["time"] = _minutes(chosen.get("time"), timeout, partitions)
    return {name: value for name, value in chosen.items() if value}


def names_gpus(sbatch: Sbatch) -> bool:
    is_in_gres = re.search(r"\b(gpu|shard|mps)\b", f"{sbatch.get('gres')} {sbatch.get('tres-per-task')}")
    return bool(is_in_gres) or any(map(sbatch.get, GPUS))


def _over(weak: Sbatch, strong: Sbatch) -> Sbatch:
    replaced = {name for family in (MEMORY, CPUS) if strong.keys() & family for name in family}
    return {name: value for name, value in weak.items() if name not in replaced} | strong


def _share(options: Options, partitions: Sequence[Partition]) -> tuple[str, int]:
    """A node whose ranks are held to a part of its one GPU asks for that part, where Slurm offers parts."""
    if isinstance(options.gpu_memory, float) and partitions:
        for name in ("shard", "mps"):
            if all(name in each.shares for each in partitions):
                parts = max(each.shares[name] for each in partitions)
                count = math.ceil(round(options.gpu_memory * (options.procs_per_node or 1) * parts, 6))
                if count < parts:
                    return name, count
    return "gpu", 1


def _minutes(given: str | bool | None, timeout: float | None, partitions: Sequence[Partition]) -> str:
    limits = [math.ceil(timeout / 60) + MARGIN_MINUTES] if timeout else []
    if given and values.word(given) not in ("0", "infinite", "unlimited"):
        limits.append(parse_minutes(str(given)) or math.ceil(values.seconds("sbatch's --time", given) / 60))
    if not (limits or given):
        return ""
    return str(min([*limits, *(each.minutes for each in partitions if each.minutes)], default="UNLIMITED"))


def render(sbatch: Sbatch, name: str, nodes: str, python: str, order: str, variables: Sequence[str]) -> str:
    """`variables` reach the nodes whatever `--export` says."""
    export = str(sbatch.get("export", "ALL")).split(",")
    export = ["ALL"] if "ALL" in map(str.upper, export) else [*export, *variables]
    options = (
        {"output": os.devnull, "open-mode": "append"}
        | sbatch
        | {
            "job-name": name,
            "nodes": nodes,
            "export": ",".join(each for each in export if each.upper() not in ("NONE", "NIL")),
            "requeue": True,
            "no-kill": True,
        }
    )
    return SCRIPT.format(
        directives="\n".join(f"#SBATCH --{option}{_quote(value)}" for option, value in options.items()),
        bootstrap=BOOTSTRAP,
        reported=REPORTED,
        python=shlex.quote(os.path.expanduser(python)),
        order=shlex.quote(order),
    )


def _quote(value: object) -> str:
    """sbatch reads quotes and backslashes much as a shell does, and expands nothing."""
    if value is True:
        return ""
    escaped = re.sub(r'["\\]', r"\\\g<0>", str(value))
    return f"={value}" if re.fullmatch(r"[\w.,:/%@+-]+", str(value)) else f'="{escaped}"'
