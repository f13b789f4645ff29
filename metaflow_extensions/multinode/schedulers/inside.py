"""`multinode status`, `stacks` and `stop`. They reach a gang through the datastore, whoever started it."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .. import settings
from ..gang.control.reporter import PROGRESS, QUESTION, STACKS
from ..gang.errors import GangError
from ..gang.failure import describe_duration
from ..gang.metrics import ledger
from ..gang.metrics.journal import describe_pace
from ..gang.plain import Json
from ..tasks.checkpoint_places import training_id
from ..tasks.records import DATASTORE_THREADS, TaskRecords
from .listing import REFRESH_SECONDS, Entry, read_entries

MOST_GANGS = 200  # that are read when no run is named
UNWATCHED_SECONDS = 3 * REFRESH_SECONDS
STALE_SECONDS = 120.0
ANSWER_SECONDS = 12.0
ENDED = ("succeeded", "stopped", "failed")


def is_heard_from(records: TaskRecords) -> bool:
    return bool(time.time() - (records.get(PROGRESS) or {}).get("now", 0) < STALE_SECONDS)


class ListedGang:
    def __init__(self, datastore: Any, entry: Entry) -> None:
        self.entry, self.name = entry, f"{entry.run_id}/{entry.step}/{entry.task_id}"
        self.records = TaskRecords(datastore, entry.run_id, entry.step, entry.task_id, entry.attempt)
        self.is_watched = entry.state not in ENDED and time.time() - entry.updated_at < UNWATCHED_SECONDS
        is_told = self.is_watched or entry.state in ENDED
        self.state, self.reason = (entry.state, entry.reason) if is_told else self._without_launcher()

    def _without_launcher(self) -> tuple[str, str]:
        entry = self.entry
        resume = f"`resume --origin-run-id {entry.run_id}`"
        is_new = not entry.updated_at or time.time() - entry.updated_at < STALE_SECONDS
        if self.records.root_cause():  # It is between two attempts.
            return entry.state if is_new else "unknown", entry.reason
        if self.records.has_succeeded():
            return "succeeded", f"Nobody was watching it. {resume} takes its result"
        if self.records.has_ended():
            return "failed", f"Nobody was watching it. Its log says why, and {resume} carries on"
        if (self.records.get(PROGRESS) or {}).get("phase") == "queued":
            return "waiting", f"Its job was queued again, and nobody is watching it. {resume} joins it"
        if is_heard_from(self.records):
            return "running", f"Nobody is watching it. {resume} joins it"
        state = entry.state if is_new and not self.records.get(PROGRESS) else "unknown"
        return state, f"Nobody is watching it, and it sends no news. {resume} joins it, or carries on"

    def status(self) -> Json:
        entry, now = self.entry, time.time()
        # A retry trains on from what an earlier attempt saved.
        *earlier, progress = (
            self.records.get(PROGRESS, attempt) or {} for attempt in range(entry.attempt + 1)
        )

        def age(field: str) -> float | None:
            latest = max(each.get(field) or 0 for each in (*earlier, progress))
            return max(now - latest, 0) if latest else None

        return {
            "run_id": entry.run_id,
            "step_name": entry.step,
            "task_id": entry.task_id,
            "attempt": entry.attempt,
            "id": training_id(places) if (places := self.records.places()) else None,
            "state": self.state,
            "reason": self.reason,
            "cause": self.reason if self.state in ("failed", "stopped") else None,
            "is_watched": self.is_watched,
            "since": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(entry.since)),
            "seconds_in_state": max(now - entry.since, 0),
            "phase": progress.get("phase") if self.state == "running" else None,
            "nodes": progress.get("nodes", entry.nodes),
            "spare_nodes": entry.spare_nodes,
            "step": progress.get("step"),
            "steps_per_second": 1 / seconds if (seconds := progress.get("step_seconds")) else None,
            "restarts": progress.get("restarts", 0),
            "replacements": progress.get("replacements", []),
            "checkpoint_age_seconds": age("checkpoint_at"),
            "folder_snapshot_age_seconds": age("snapshot_at"),
            **ledger.account([*earlier, progress], self.state in ("running", "succeeded"), settings.price()),
        }


def find_gangs(datastore: Any, given: str | None, past_too: bool = False) -> list[ListedGang]:
    """Those of a run. With none named, those that have not ended, or else those of the latest run.

    They come oldest first, and with `past_too` newest first.
    """
    place = f"{datastore.flow_name} in the {datastore.TYPE} datastore at {datastore.datastore_root}"
    if given is None:
        entries = read_entries(datastore, None, None if past_too else MOST_GANGS)
    else:
        run_id = given.strip().strip("/").removeprefix(f"{datastore.flow_name}/")
        if not (entries := read_entries(datastore, {run_id, f"sfn-{run_id}"})):
            raise GangError(
                f"No gang has been started by run {run_id!r} of {place}. Check the id, use the run's profile "
                "and --datastore, or wait until it reaches its gang."
            )
    with ThreadPoolExecutor(DATASTORE_THREADS) as pool:
        gangs = list(pool.map(lambda entry: ListedGang(datastore, entry), reversed(entries)))
    if past_too or given is not None:
        return gangs[::-1] if past_too else gangs
    live = [gang for gang in gangs if gang.state in ("waiting", "running")]
    return live or [gang for gang in gangs if gang.entry.run_id == entries[0].run_id]


def statuses(gangs: list[ListedGang]) -> list[Json]:
    with ThreadPoolExecutor(DATASTORE_THREADS) as pool:
        return list(pool.map(ListedGang.status, gangs))


def unwatched_gangs(datastore: Any, run_id: str, step: str) -> list[ListedGang]:
    """Those that may still hold or get machines."""
    gangs = (ListedGang(datastore, each) for each in read_entries(datastore, {run_id}) if each.step == step)
    return [gang for gang in gangs if not gang.is_watched and gang.state not in ENDED]


def render(status: Json) -> str:
    state = ", ".join(filter(None, (status["state"], status["phase"])))
    rate, spares = status["steps_per_second"], status["spare_nodes"]
    pace = f", {describe_pace(1 / rate)}" if rate else ""
    checkpoint, snapshot = status["checkpoint_age_seconds"], status["folder_snapshot_age_seconds"]
    cost, goodput = status["estimated_cost_usd"], status["goodput"]
    rows = [
        ("State", f"{state}, since {status['since']} ({describe_duration(status['seconds_in_state'])})"),
        ("Reason", status["reason"]),
        ("Nodes", f"{status['nodes']}" + (f", and {spares} spare" if spares else "")),
        ("Step", "" if status["step"] is None else f"{status['step']}{pace}"),
        ("Restarts", str(status["restarts"])),
        *(("Change", text) for text in status["replacements"]),
        ("Checkpoint", "none yet" if checkpoint is None else f"{describe_duration(checkpoint)} ago"),
        ("Folder", "" if snapshot is None else f"stored {describe_duration(snapshot)} ago"),
        ("Node-hours", f"{status['node_hours']:.3f}"),
        ("Cost", "" if cost is None else f"{ledger.dollars(cost)}, an estimate"),
        ("Goodput", "" if goodput is None else f"{goodput:.1%}"),
        ("The rest", "" if goodput is None else ledger.describe_rest(status)),
    ]
    title = "Gang {run_id}/{step_name}/{task_id}, attempt {attempt}:".format(**status)
    return "\n".join([title, *(f"  {label:<11} {text}" for label, text in rows if text)])


def render_table(found: list[Json]) -> str:
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        "State": ("state", str),
        "Since": ("since", str),
        "Nodes": ("nodes", str),
        "Retries": ("attempt", str),
        "Restarts": ("restarts", str),
        "Node-hours": ("node_hours", "{:.3f}".format),
        "Goodput": ("goodput", "{:.1%}".format),
        "Estimated cost": ("estimated_cost_usd", ledger.dollars),
        "Cause": ("cause", lambda text: " ".join(text.split())),
    }
    rows = [["Gang", *columns]]
    for status in found:
        cells = ("-" if status[key] is None else show(status[key]) for key, show in columns.values())
        rows.append(["{run_id}/{step_name}/{task_id}".format(**status), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def stacks(gangs: list[ListedGang]) -> Iterator[str]:
    live = _not_ended(gangs)
    if not (running := [gang for gang in live if gang.state == "running"]):
        raise GangError(f"Gang {live[0].name} is still waiting for its nodes, so it has no stacks yet.")
    # Any new answer is fresh, also that to someone else's question.
    before = {gang: gang.records.get(STACKS) for gang in running}
    for gang in running:
        gang.records.put(QUESTION, os.urandom(8).hex())
    deadline = time.monotonic() + ANSWER_SECONDS
    while before and time.monotonic() < deadline:
        time.sleep(0.3)
        for gang in list(before):
            if (answer := gang.records.get(STACKS)) not in (None, before[gang]):
                del before[gang]
                yield f"Gang {gang.name}:\n{answer['text']}"
    if before:
        raise GangError(
            f"The main node of gang {next(iter(before)).name} did not answer within {ANSWER_SECONDS:g} s. It "
            "may still be starting, or have ended: see `multinode status`."
        )


def stop(gangs: list[ListedGang], user: str) -> Iterator[str]:
    for gang in _not_ended(gangs):
        gang.records.request_stop(f"{user} asked the gang to stop, with `multinode stop`")
        yield f"Asked gang {gang.name} to stop. Code that handles SIGTERM or calls should_stop() saves first."


def _not_ended(gangs: list[ListedGang]) -> list[ListedGang]:
    if not (live := [gang for gang in gangs if gang.state not in ENDED]):
        endings = ", ".join(f"{gang.name} has {gang.state}" for gang in gangs[-3:])
        raise GangError(f"No gang of this run is running: it has finished ({endings}).")
    return live
