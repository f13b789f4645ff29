"""Tells whether a rank waits in a collective, from torch's flight recorder and the rank's stack.

A stack alone cannot tell: DDP waits inside `backward()`. The recorder alone cannot either: it does not
count the making of a group, nor NCCL's first collective, which connects before it is enqueued.
The recorder is private, so a torch without it only loses part of the hang report.
"""

import os
import pickle
import sys
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ...gang.control.collectives import Trail
from ...gang.control.stalls import JOINING, Activity
from . import torch_build, torch_trails

RECORDERS = ("_dump_fr_trace", "_dump_nccl_trace")
# Counters cost microseconds to read and entries tens of milliseconds, so entries wait for a stall.
LOOK_CLOSER_AFTER = 0.9
C10D = "torch.distributed.distributed_c10d"
# A call that stays in one of these waits for other ranks. The second has DDP's first exchanges.
WAITING_MODULES = (C10D, "torch.distributed.utils")


@dataclass
class StoreCalls:
    """The calls of this rank in which all ranks meet through the store, unseen by the recorder."""

    entered: int = 0
    waits_in: str | None = None  # the one in which the main thread waits for some rank to arrive


store_calls = StoreCalls()


def recorder_environment() -> dict[str, str]:
    """Turns the recorder on, as newer torch does by itself. Since 2.8, the old name draws a warning."""
    old, new = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
    if old in os.environ or new in os.environ:
        return {}
    return {old if torch_build.is_older_than(2, 8) else new: "2000"}


class CollectiveWatch:
    def __init__(self) -> None:
        self._counters: list[Any] = []
        self._changed_at = 0.0
        self._pending: list[torch_trails.Entry] | None = None
        self._world_size = int(os.environ.get("WORLD_SIZE", 0))
        self._members: dict[str, list[int]] = {}  # of each group, which may be destroyed by the time we ask
        self._groups: dict[str, Any] = {}
        self._has_joined = False
        self._call: FrameType | None = None

    def activity(self, frame: FrameType | None) -> Activity:
        counters = [
            (recorder, group, status)
            for recorder, dump in enumerate(_dump(entries=False))
            for group, status in dump.get("pg_status", {}).items()
        ]
        if counters != self._counters:
            self._counters, self._changed_at, self._pending = counters, time.monotonic(), None
        self._note_groups()
        self._has_joined = self._has_joined or bool(counters or self._members)
        behind = [
            status
            for *_, status in counters
            if status["last_enqueued_collective"] != status["last_completed_collective"]
        ]
        waits_in, awaits_gang = self._wait(frame, bool(behind))
        call, is_running = store_calls.waits_in, any(map(_is_running, behind))
        return Activity(
            call or waits_in,
            awaits_gang,
            str(counters),
            self._has_joined,
            is_running,
            store_calls.entered,
            bool(call),
        )

    def trails(self) -> list[Trail]:
        self._note_groups()
        entries = _entries()
        # The names of groups, and the ranks in them, mean something else in a world of another size.
        is_gangs_world = len(self._members.get(torch_trails.DEFAULT_GROUP, ())) == self._world_size
        return torch_trails.from_entries(entries, self._members) if is_gangs_world else []

    def _note_groups(self) -> None:
        # The main thread may be half-way through importing torch, or through making a group.
        if world := getattr(sys.modules.get(C10D), "_world", None):
            names, ranks = world.pg_names.copy(), world.pg_group_ranks.copy()
            if (groups := {names[group]: ranks[group] for group in names if group in ranks}) != self._groups:
                self._groups = groups
                self._members |= {name: sorted(members) for name, members in groups.items()}

    def _wait(self, frame: FrameType | None, is_behind: bool) -> tuple[str | None, bool]:
        # A frame keeps its tensors alive, so it is held only during a stall, and from one look to the next.
        last_call, self._call = self._call, None
        stack = [each for each, _ in traceback.walk_stack(frame)] if frame else []
        calls = [each for each in stack if each.f_globals.get("__name__") in WAITING_MODULES]
        if joining := next((each for each in calls if each.f_code.co_name == JOINING), None):
            return JOINING, _size_of_world(joining.f_locals) == self._world_size
        if time.monotonic() - self._changed_at <= LOOK_CLOSER_AFTER:
            return None, False
        if is_behind and (entry := self._pending_entry()):
            return entry["profiling_name"].rpartition(":")[2], False
        if calls and calls[0] is frame:
            self._call = frame
            if frame is last_call:
                return calls[-1].f_code.co_name, False
        return None, False

    def _pending_entry(self) -> torch_trails.Entry | None:
        # Collectives can end out of order, which leaves the counters apart with nothing pending.
        if self._pending is None:
            self._pending = [call for call in torch_trails.whole_calls(_entries()) if not call["retired"]]
        # A receive may be posted long before it is needed, so collectives come first.
        return min(self._pending, key=lambda entry: bool(entry["is_p2p"]), default=None)


def _is_running(status: Mapping[str, int]) -> bool:
    """Whether an enqueued collective has begun. gloo, and NCCL without timing, do not count beginnings.

    On NCCL nearly always one is enqueued: the CPU runs ahead of the GPU, and ends are noted up to 0.1 s late.
    """
    started = status["last_started_collective"]
    return started < 0 or started > status["last_completed_collective"]


def _entries() -> list[torch_trails.Entry]:
    return [entry for dump in _dump(entries=True) for entry in dump.get("entries", [])]


def _dump(*, entries: bool) -> list[dict[str, Any]]:
    c10d = sys.modules.get("torch._C._distributed_c10d")
    recorders = filter(None, (getattr(c10d, name, None) for name in RECORDERS))
    # Without the entries' stacks, which would take seconds.
    return [pickle.loads(recorder(entries, False, False)) for recorder in recorders]


def _size_of_world(arguments: Mapping[str, Any]) -> int | None:
    """Of a call to init_process_group. Some of a gang's ranks may form a world of their own."""
    if (size := arguments.get("world_size") or -1) > 0:
        return int(size)
    from_environment = os.environ.get("WORLD_SIZE", "")
    return int(from_environment) if arguments.get("init_method") == "env://" and from_environment else None
