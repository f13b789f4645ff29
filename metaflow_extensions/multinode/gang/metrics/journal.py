"""The main node's account of the gang, for the progress line and the card. Its size is bounded."""

import math
import time
from collections.abc import Sequence
from typing import Any, Protocol

from ..control.messages import Progress
from ..failure import describe_duration
from ..membership.generation import Generation
from ..spec import GangSpec
from .ledger import Ledger, Times
from .logbook import Archive

Row = dict[str, Any]

MAX_ROWS = 64
MAX_PHASES = 40
ROUNDS_OF_CURVES = 3
SLOWER = 1.25
# Ranks that sync keep one pace, so the slow one is the one that the others wait for. The share of time
# spent waiting is sampled, and takes this many samples and this wide a gap to be more than noise.
ENOUGH_SAMPLES = 20
WAITS_LESS = 0.4


class Membership(Protocol):
    generation: Generation

    def count_machines(self) -> int: ...


class Journal:
    def __init__(self, spec: GangSpec, membership: Membership) -> None:
        self._spec, self._membership, generation = spec, membership, membership.generation
        self._began = min(generation.began_at or math.inf, time.time())
        self._phases = [("queued", min(spec.submitted_at, self._began))] if spec.submitted_at else []
        self._phases.append(("starting", self._began))
        self._rows: dict[int, Row] = {}
        self._gpus: dict[int, int] = {}
        self._curves: dict[int, Any] = {}
        self.restarts = generation.restarts
        self.round = generation.restarts + generation.resizes
        self._last_told: tuple[int, int] | None = None
        self._checkpoint_at = self._snapshot_at = self._read_back_at = 0.0
        self._ledger, self._booked_at = Ledger(), time.time()
        self.archive = Archive()
        self.archive.begin_round(spec.attempt, self.round, spec.past.laps)

    def carry_on(self, summary: dict[str, Any]) -> None:
        """From the last word of the main node before this one. The time since then went into its loss."""
        self._ledger.end_round(summary["hours"])
        if self._membership.generation.began_at:  # Otherwise the job has been in the queue again.
            self._ledger.book(max(self._booked_at - summary["now"], 0), summary["machines"] - 1, 0)
        self._checkpoint_at, self._snapshot_at = summary["checkpoint_at"], summary["snapshot_at"]

    @property
    def phase(self) -> str:
        return self._phases[-1][0]

    def begin_training(self) -> None:
        self._enter("training")

    def begin_restart(self, restarts: int) -> None:
        self.restarts, self.round = restarts, self.round + 1
        self._rows.clear()
        self._curves.pop(self.round - ROUNDS_OF_CURVES, None)
        self._enter("restarting")
        self._ledger.end_round()
        self.archive.begin_round(self._spec.attempt, self.round, self._spec.past.laps)

    def note_snapshot(self) -> None:
        self._snapshot_at, self._ledger.has_snapshot = time.time(), True

    def take(self, node: int, progress: Progress) -> None:
        if progress.times:
            self._ledger.times = Times(**progress.times)
        self._gpus[node] = progress.gpus
        self._rows.update((row["rank"], row) for row in progress.ranks)
        saved_at = (row.get("checkpoint_at", 0) for row in progress.ranks)
        self._checkpoint_at = max([self._checkpoint_at, *saved_at])
        if progress.curves:
            self._curves[self.round] = progress.curves

    def progress_line(self) -> str | None:
        """From the lowest rank that logs, if it has moved on since the last line."""
        row = self._leading_row()
        if row is None or (self.round, row["step"]) == self._last_told:
            return None
        self._last_told = (self.round, row["step"])
        parts = [f"Step {row['step']}"]
        if seconds := row["step_seconds"]:
            parts.append(describe_pace(seconds))
        parts += [f"{name} {value}" for name, value in row["values"].items()]
        return " ".join(", ".join(parts).split())

    def describe_stored(self) -> str:
        """What the gang would go back to."""
        times = {"checkpoint": self._checkpoint_at, "snapshot": self._snapshot_at}
        return " ".join(
            f"The last stored {kind} is {describe_duration(max(time.time() - at, 0))} old."
            for kind, at in times.items()
            if at
        )

    def summary(self) -> dict[str, Any]:
        """For `multinode status`."""
        machines, row, generation = self._book(), self._leading_row() or {}, self._membership.generation
        hours = self._ledger.hours()
        for each in self._rows.values():
            self._read_back_at = max(self._read_back_at, each.get("read_back_at", 0))
        return {
            "now": self._booked_at,
            "phase": self.phase,
            "step": row.get("step"),
            "numbered_step": row["step"] if row.get("is_numbered") else None,
            "step_seconds": row.get("step_seconds"),
            "nodes": len(generation.machines),
            "machines": machines,
            "restarts": self.restarts,
            "replacements": generation.replacements[-MAX_PHASES:],
            "checkpoint_at": self._checkpoint_at,
            "snapshot_at": self._snapshot_at,
            "read_back_at": self._read_back_at,
            "node_hours": sum(hours.values()),
            "hours": hours,
            "price": self._spec.price or self._spec.step.tuning.price,
        }

    def for_card(self) -> dict[str, Any]:
        summary, rows = self.summary(), [row for _, row in sorted(self._rows.items())]
        slow = stragglers(rows)
        shown = sorted(rows, key=lambda row: row["rank"] not in slow)[:MAX_ROWS]
        return summary | {
            "spare_nodes": self._spec.num_machines - self._spec.num_nodes,
            "ranks": len(rows),
            "gpu_hours": summary["node_hours"] * sum(self._gpus.values()) / (len(self._gpus) or 1),
            "phases": list(self._phases),
            "rows": [
                row | {"straggler": row["rank"] in slow} for row in sorted(shown, key=lambda r: r["rank"])
            ],
            "curves": list(self._curves.items()),
        }

    def _leading_row(self) -> Row | None:
        logging = [rank for rank, row in self._rows.items() if row.get("step") is not None]
        return self._rows[min(logging)] if logging else None

    def _book(self) -> int:
        """Book the time since the last call, which is a few seconds, for the machines that are there now."""
        now, machines = time.time(), self._membership.count_machines()
        at_work = min(machines, len(self._membership.generation.machines)) if self.phase == "training" else 0
        self._ledger.book(max(now - self._booked_at, 0), machines, at_work)
        self._booked_at = now
        return machines

    def _enter(self, phase: str) -> None:
        self._book()
        self._phases.append((phase, time.time()))
        if len(self._phases) > MAX_PHASES:
            del self._phases[3:5]  # the earliest restart


def describe_pace(seconds: float) -> str:
    return f"{1 / seconds:,.1f} steps/s" if seconds < 1 else f"{seconds:.1f} s a step"


def stragglers(rows: Sequence[Row]) -> set[int]:
    timed = [row for row in rows if row.get("step_seconds")]
    sampled = [row for row in timed if row["samples"] >= ENOUGH_SAMPLES]
    times, waits = sorted(row["step_seconds"] for row in timed), sorted(row["waiting"] for row in sampled)
    # Medians that side with the healthy rank of two. A user's statistics.py may hide the standard one.
    usual_time = times[(len(times) - 1) // 2] if times else 0
    usual_wait = waits[len(waits) // 2] if waits else 0
    return {row["rank"] for row in timed if row["step_seconds"] > usual_time * SLOWER} | {
        row["rank"] for row in sampled if row["waiting"] < usual_wait - WAITS_LESS
    }
