"""What a rank has logged and how it spends its time, in a fixed amount of memory."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import GangError
from .read_back import ReadBack

MAX_NAMES = 32  # that are shown. The logbook gets all.
MAX_CURVES = 12
MAX_POINTS = 200
MAX_TEXT = 100
# Rates and shares are over this many status reports.
WINDOW = 60


class Curve:
    """Means over runs of equal length, which doubles whenever there are too many."""

    def __init__(self) -> None:
        self._closed: list[tuple[int, float]] = []
        self._run_length = 1
        self._step, self._total, self._count = 0, 0.0, 0

    def add(self, step: int, value: float) -> None:
        self._step, self._total, self._count = step, self._total + value, self._count + 1
        if self._count < self._run_length:
            return
        self._closed.append((step, self._total / self._count))
        self._total, self._count = 0.0, 0
        if len(self._closed) == MAX_POINTS:
            pairs = zip(self._closed[::2], self._closed[1::2], strict=True)
            self._closed = [(second[0], (first[1] + second[1]) / 2) for first, second in pairs]
            self._run_length *= 2

    def points(self) -> list[tuple[int, float]]:
        step, total, count = self._step, self._total, self._count
        points = [*self._closed, (step, total / count)] if count else [*self._closed]
        return [(step, float(f"{value:.5g}")) for step, value in points if math.isfinite(value)]


class Figures:
    """The step's thread calls `log`, and the status thread the rest."""

    def __init__(self, keeps_curves: bool, write: Callable[[object], None]) -> None:
        """`write` takes each call's numbers to the logbook."""
        self.write, self.calls = write, 0
        self._counts_steps = False
        self._latest: dict[str, float | str] = {}
        self._curves: dict[str, Curve] = {}
        self._curve_limit = MAX_CURVES if keeps_curves else 0
        self._last: tuple[int, float] | None = None  # a step, and when it was logged
        self._steps: deque[tuple[int, float]] = deque(maxlen=WINDOW)
        self._waits: deque[bool] = deque(maxlen=WINDOW)
        self._cpu = deque([(time.process_time(), time.monotonic())], maxlen=WINDOW)
        self.logged_at: float | None = None  # the step's last sign of life
        self._checkpoint_at = 0.0
        self._is_numbered = False  # whether the step has given a step of its own
        self.read_back: ReadBack | None = None

    def log(self, step: int | None, values: Mapping[str, Any]) -> None:
        # A monitor's thread would go on logging beside a step that is stuck.
        if threading.current_thread() is threading.main_thread():
            self.logged_at = time.monotonic()
        self._is_numbered |= step is not None
        previous = self._last[0] if self._last else 0
        self._counts_steps |= step is None
        step, numbers = previous + 1 if step is None else _whole(step), {}
        for name, given in values.items():
            if given is None:
                continue
            value = given[:MAX_TEXT] if isinstance(given, str) else _number(name, given)
            if name in self._latest or len(self._latest) < MAX_NAMES:
                self._latest[name] = value
            if isinstance(value, float):
                numbers[name] = value
            if isinstance(value, float) and math.isfinite(value):
                if name not in self._curves and len(self._curves) < self._curve_limit:
                    self._curves[name] = Curve()
                if name in self._curves:
                    self._curves[name].add(step, value)
        if self._last is None or step != self._last[0]:
            self._last = (step, time.monotonic())
        if not self._steps and self._last:
            self._steps.append(self._last)
        if numbers:
            self.write((step, numbers))
            self.calls += 1

    @property
    def counted(self) -> int | None:
        """The last step, if calls leave it to us."""
        return self._last[0] if self._last and self._counts_steps else None

    def count_on_from(self, step: int) -> None:
        self._last, self._counts_steps = (step, time.monotonic()), True
        self._steps.clear()

    def sample(self, is_in_collective: bool) -> None:
        self._cpu.append((time.process_time(), time.monotonic()))
        if self._last:
            self._waits.append(is_in_collective)

    def note_checkpoint(self) -> None:
        self._checkpoint_at = time.time()

    def summary(self) -> dict[str, Any]:
        last = self._last
        if last and (steps := self._steps.copy()) and last != steps[-1]:
            if last[0] <= steps[-1][0]:
                self._steps.clear()
            self._steps.append(last)
        (cpu_before, before), (cpu_now, now) = self._cpu[0], self._cpu[-1]
        return {
            "step": last and last[0],
            "is_numbered": self._is_numbered,
            "step_seconds": self._step_seconds(),
            "waiting": sum(self._waits) / len(self._waits) if self._waits else None,
            "checkpoint_at": self._checkpoint_at,
            "read_back_at": self.read_back.written_at if self.read_back else 0,
            "samples": len(self._waits),
            "cpu": (cpu_now - cpu_before) / (now - before) if now > before else None,
            "values": {name[:MAX_TEXT]: _shown(value) for name, value in self._latest.copy().items()},
        }

    def curves(self) -> dict[str, list[tuple[int, float]]]:
        return {name[:MAX_TEXT]: curve.points() for name, curve in self._curves.copy().items()}

    def _step_seconds(self) -> float | None:
        if len(steps := self._steps.copy()) < 2:
            return None
        (first, began), (last, ended) = steps[0], steps[-1]
        return (ended - began) / (last - first)


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise GangError(
            f"gang.log({name}=...) takes one number or text, not this {type(value).__name__}. "
            "Reduce it first, with .mean() for example."
        ) from None


def _whole(step: Any) -> int:
    try:
        return int(step)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise GangError(f"gang.log(step=...) takes a whole number, not {step!r}.") from None


def _shown(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.4g}"
