"""Slurm's commands, and what they print."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from ...gang.errors import GangError
from ..interface import Unavailable

# These are options to the commands, or describe a job in which `run` was typed.
OPTIONS = re.compile(r"(SBATCH|SALLOC|SRUN|SQUEUE|SINFO|SCANCEL|SCONTROL|SLURMD|SLURM(?!_CONF|_JWT)|PMIX?)_")
PASSING = re.compile(r"timed out|Unable to contact|temporarily un|Zero Bytes|Connection re|try again", re.I)
FIELDS = "JobID State RestartCnt PreemptTime SubmitTime EndTime Partition Reason Comment"
SEPARATOR = "\x1f"
ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "TIMEOUT"),
)


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    restarts: int = 0
    is_preempted: bool = False
    submitted_at: int | None = None  # It is set anew when the job is queued again.
    ends_at: int | None = None
    partition: str = ""
    reason: str = ""
    comment: str = ""


@dataclass(frozen=True)
class Partition:
    name: str
    minutes: int | None  # the longest job
    nodes: int  # of the largest job
    shares: Mapping[str, int]  # into how many parts a GPU is cut, by `shard` or `mps`


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not OPTIONS.match(name)}


def call(*command: str, given: str = "", env: Mapping[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            input=given,
            env=env or environment() | {"SLURM_TIME_FORMAT": "%s"},
            capture_output=True,
            errors="replace",
            timeout=120,
            start_new_session=True,  # Ctrl-C must not leave it open whether a job was submitted.
        )
    except FileNotFoundError:
        raise GangError(f"there is no `{command[0]}` on the PATH. Run this on a Slurm login node") from None
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{command[0]} did not answer within 120 s") from None
    if done.returncode:
        said = " ".join(done.stderr.replace(f"{command[0]}: error: ", "").split())
        raise (Unavailable if PASSING.search(said) else GangError)(f"{command[0]} says: {said}")
    return done.stdout


def jobs(*names: str) -> list[Job]:
    """By name, since squeue fails for an id that it has forgotten."""
    layout = ",".join(f"{field}:0{SEPARATOR}" for field in FIELDS.split())
    options = ["--noheader", "--all", "--me", "--states=all", f"--name={','.join(names)}"]
    return parse_jobs(call("squeue", *options, f"--Format={layout}"))


def parse_jobs(text: str) -> list[Job]:
    def moment(field: str) -> int | None:
        return int(field) if field.isdigit() else None

    found = []
    for row in (line.split(SEPARATOR) for line in text.split("\n") if SEPARATOR in line):
        id, state, restarts, preempted_at, submitted_at, ends_at, partition, reason, comment, *_ = row
        times = moment(submitted_at), moment(ends_at)
        found.append(
            Job(id, state, int(restarts), preempted_at.isdigit(), *times, partition, reason, comment)
        )
    return sorted(found, key=lambda job: int(job.id))


def partitions(chosen: str | None) -> list[Partition]:
    """Those of `--partition`, or else the default one."""
    return parse_partitions(call("sinfo", "--noheader", "--all", "--format=%P|%l|%s|%D|%G"), chosen)


def parse_partitions(text: str, chosen: str | None) -> list[Partition]:
    """A partition has a line for each kind of node."""
    found: dict[str, Partition] = {}
    for name, limit, sizes, count, resources in (line.split("|") for line in text.splitlines()):
        if name.rstrip("*") in chosen.split(",") if chosen else name.endswith("*"):
            earlier = found.get(name) or Partition(name, None, 0, {})
            nodes, most = earlier.nodes + int(count), sizes.rpartition("-")[2]
            totals = dict.fromkeys(("gpu", "shard", "mps"), 0)
            for kind, number in re.findall(r"\b(gpu|shard|mps)(?::[^:,]+)?:(\d+)(?=[(,]|$)", resources):
                totals[kind] += int(number)
            gpus, shares = totals.pop("gpu"), dict(earlier.shares)
            shares |= {k: max(n // gpus, shares.get(k, 0)) for k, n in totals.items() if n and gpus}
            nodes = min(nodes, int(most)) if most.isdigit() else nodes
            found[name] = Partition(name.rstrip("*"), parse_minutes(limit), nodes, shares)
    return list(found.values())


def parse_minutes(text: str) -> int | None:
    """Slurm's own forms of a time limit. None for no limit, or for other text."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        return None
    parts = [*map(int, found[2].split(":"))]
    hours, minutes, seconds = (*parts, 0, 0)[:3] if found[1] or len(parts) == 3 else (0, *parts, 0)[:3]
    return (int(found[1] or 0) * 24 + hours) * 60 + minutes - seconds // -60 or None
