"""Every number that `gang.log` is given, on its way from a rank to the datastore.

A rank writes each call to a pipe at once, so a kill loses none. Of each name only the lowest rank's values go
on, so the main node's work does not grow with the gang.
"""

import asyncio
import json
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..plain import Json, readable

VERSION = 1
SEGMENT_POINTS = 2000  # A segment is stored again and again until it has these.
Points = list[tuple[int, float]]


class Pen:
    """A rank's end of the pipe. A line is `[step, numbers]`, or an object with the rank's `Times`."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._pid = descriptor, os.getpid()

    def __call__(self, entry: object) -> None:
        if os.getpid() == self._pid:
            line = f"{json.dumps(entry)}\n".encode()
            with suppress(BrokenPipeError):
                while line:
                    line = line[os.write(self._descriptor, line) :]


class Tap:
    """The supervisor's end."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor: int | None = descriptor
        self._unread, self._loop = bytearray(), asyncio.get_running_loop()
        self.times: Json = {}
        os.set_blocking(descriptor, False)
        self._loop.add_reader(descriptor, self._read)

    def take(self) -> dict[str, Points]:
        """What the rank has written since the last call, by name."""
        self._read()
        *lines, self._unread = self._unread.split(b"\n")
        logged: dict[str, Points] = {}
        for line in lines:
            with suppress(ValueError):  # Very long lines of two threads may be mixed.
                if isinstance(entry := json.loads(line), dict):
                    self.times = entry
                    continue
                for name, value in entry[1].items():
                    logged.setdefault(name, []).append((entry[0], value))
        return logged

    def _read(self) -> None:
        if self._descriptor is None:
            return
        with suppress(BlockingIOError):
            self._unread += (heard := os.read(self._descriptor, 1 << 20))
            if not heard:
                self._loop.remove_reader(self._descriptor)
                os.close(self._descriptor)
                self._descriptor = None


class Speakers(dict[str, int]):
    """The lowest rank that is known to log each name in this round."""

    def admits(self, name: str, rank: int) -> bool:
        self[name] = min(rank, self.get(name, rank))
        return self[name] == rank

    def choose(self, by_rank: Iterable[tuple[int, Mapping[str, Points]]]) -> Json:
        """For `Progress.logged`. The points are one text, which is far quicker to pass on."""
        return {
            name: (rank, json.dumps(points))
            for rank, logged in by_rank
            for name, points in logged.items()
            if self.admits(name, rank)
        }


@dataclass
class _Segment:
    key: str
    curves: dict[tuple[str, int], Points] = field(default_factory=dict)  # by name and rank
    size: int = 0
    stored: int = 0


class Archive:
    """The main node's. Only `store` may be called from other threads."""

    def __init__(self) -> None:
        self._segments: list[_Segment] = []
        self._round, self._speakers, self._count = "", Speakers(), 0
        self._storing = threading.Lock()

    def begin_round(self, attempt: int, round_number: int, lap: int = 0) -> None:
        self._round, self._speakers = round_name(attempt, round_number, lap), Speakers()
        self._begin_segment()

    def take(self, logged: Json) -> dict[str, int]:
        """Returns the names that a lower rank logs too, each with that rank."""
        for name, (rank, text) in logged.items():
            if self._speakers.admits(name, rank):
                if self._segments[-1].size >= SEGMENT_POINTS:
                    self._begin_segment()
                segment, points = self._segments[-1], json.loads(text)
                segment.curves.setdefault((name, rank), []).extend(points)
                segment.size += len(points)
        return {
            name: lowest for name, (rank, _) in logged.items() if (lowest := self._speakers[name]) != rank
        }

    @property
    def has_news(self) -> bool:
        return any(segment.stored < segment.size for segment in self._segments.copy())

    def store(self, put: Callable[[str, bytes], None]) -> None:
        with self._storing:
            segments = self._segments.copy()
            for segment in segments:
                if segment.stored < (size := segment.size):
                    curves = [[*whose, points.copy()] for whose, points in segment.curves.copy().items()]
                    record = {"version": VERSION, "curves": curves}
                    put(segment.key, json.dumps(record, separators=(",", ":")).encode())
                    segment.stored = size
                if segment is not segments[-1]:
                    self._segments.pop(0)

    def _begin_segment(self) -> None:
        self._segments.append(_Segment(f"{self._round}-{self._count:08d}.json"))
        self._count += 1


def round_name(attempt: int, round_number: int, lap: int) -> str:
    """A later one sorts later."""
    return f"{attempt:04d}{f'.{lap:06d}' if lap else ''}-{round_number:06d}"


def combine(segments: Iterable[tuple[str, Any]]) -> dict[str, Points]:
    """From each segment's path and record, oldest first."""
    rounds: dict[tuple[str, str], dict[int, Points]] = {}
    for path, record in segments:
        for name, rank, points in readable(record, VERSION, "this gang's curves")["curves"]:
            rounds.setdefault((path.rpartition("-")[0], name), {}).setdefault(rank, []).extend(points)
    curves: dict[str, dict[int, float]] = {}
    for (_, name), by_rank in rounds.items():
        curves.setdefault(name, {}).update(by_rank[min(by_rank)])
    return {name: sorted(curve.items()) for name, curve in curves.items()}
