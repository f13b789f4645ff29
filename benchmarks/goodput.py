"""What a long training loses: to faults and saves together, and to calls in each step."""

import itertools
import math
import statistics
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import psutil

from .contenders import CONTENDERS
from .trial import OURS, Sample, Stuck, Trial, trial

WINDOW_S, MEGABYTES = 120, 200
# The steps from WARM to CALM have no fault and no save, and give a contender's own pace.
WARM, CALM, STRETCH = 100, 500, 50
PATIENCE = 90
GOODPUT = "contender: Goodput, %"
PHASES = {
    "began": "Until the step's body runs",
    "built": "Building the model and the group",
    "restored": "The restore",
}


class Step(NamedTuple):
    """As the last rank notes it."""

    at: float
    done: int
    pid: int


class Fault(NamedTuple):
    at: float
    pid: int
    whole_node: bool


def goodput(
    repeats: int, contenders: Sequence[str] = tuple(CONTENDERS), seconds: int = WINDOW_S
) -> Iterator[Sample]:
    # The times are no multiples of each other's, so that no two faults share a restart.
    plan = dict.fromkeys(range(5, seconds, 20), False) | dict.fromkeys(range(35, seconds, 60), True)
    shape = {"work": "in_a_gang", "nodes": 2, "ranks": 1, "restarts": 100, "spares": sum(plan.values())}
    for name in [name for name in contenders if name in CONTENDERS] * repeats:
        try:
            with trial(mb=MEGABYTES, calm=CALM, **shape) as run:
                figures = list(_measure(run, name, plan, seconds))
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
            figures = [(GOODPUT, name, None)]
        yield from figures


def step_calls(repeats: int) -> Iterator[Sample]:
    for _ in range(repeats):
        with trial(work="time_calls", nodes=2, ranks=1) as run:
            run.launch(OURS)
            yield from run.samples()


def _measure(run: Trial, name: str, plan: dict[int, bool], seconds: int) -> Iterator[Sample]:
    run.isolate()
    contender, faults = CONTENDERS[name](run, len(plan)), list[Fault]()
    run.wait_until(lambda: any(step.done >= CALM for step in _steps(run)), 2 * PATIENCE, pause=0.5)
    began = next(step.at for step in _steps(run) if step.done >= CALM)
    for second, whole_node in sorted(plan.items()):
        time.sleep(max(began + second - time.time(), 0))
        # A contender that is still restarting gets its fault once it trains again.
        run.wait_until(lambda: not faults or _steps(run)[-1].pid != faults[-1].pid, PATIENCE, pause=0.1)
        if time.time() < began + seconds:
            rank = psutil.Process(_steps(run)[-1].pid)
            faults.append(Fault(contender.strike(rank, whole_node), rank.pid, whole_node))
    time.sleep(max(began + seconds - time.time(), 0))
    held = sum(run.events("held"))
    steps = _verify(run)
    yield from ((measure, name, value) for measure, value in account(steps, faults, held, seconds))
    for fault in faults if name == OURS else ():
        first, since = _first_after(steps, fault), fault.at
        ends = {label: run.events(f"{phase}_{first.pid}")[0] for phase, label in PHASES.items()}
        for label, end in (ends | {"The first step": first.at}).items():
            yield f"a gang's recovery: {_kind(fault)}, s", label, end - since
            since = end


def account(steps: list[Step], faults: list[Fault], held: float, seconds: int) -> Iterator[tuple[str, float]]:
    """The window's time, in shares that add up to 100%."""
    warm, calm = (next(step for step in steps if step.done >= done) for done in (WARM, CALM))
    end = calm.at + seconds
    made = [step for step in steps if calm.at < step.at <= end]
    # A contender gets faster as its reserves are used up, since they poll on the same cores.
    stretches = [(last.at - first.at) / STRETCH for first, last in itertools.pairwise(made[::STRETCH])]
    pace = min((calm.at - warm.at) / (calm.done - warm.done), statistics.median(stretches or [math.inf]))
    # Steps that a fault has taken back do not count, even if the window ends before they are made again.
    kept = min(step.done - 1 for step in steps if step.at > end) - calm.done
    recoveries = [(fault, _first_after(steps, fault).at) for fault in faults]
    shares = {
        GOODPUT: kept * pace,
        "contender: Lost to recovery": sum(min(at, end) - fault.at for fault, at in recoveries),
        "contender: To steps made twice": max(len(made) - kept, 0) * pace,
        "contender: To waits for saves": held,
    }
    shares["contender: To slower steps"] = seconds - sum(shares.values())
    yield from ((measure, round(100 * share / seconds, 1)) for measure, share in shares.items())
    yield "contender: Steps kept", kept
    yield "contender: Own pace, ms", 1000 * pace
    yield "contender: Faults", len(faults)
    yield from ((f"fault to the next step: {_kind(fault)}, s", at - fault.at) for fault, at in recoveries)


def _verify(run: Trial) -> list[Step]:
    """Both ranks must hold, to the bit, what one process gets from as many steps. This ends the contender."""

    def results() -> tuple[int, set[float]] | None:
        noted = {event: float(value) for event, value in run.lines("events") if event.startswith("result_")}
        for done in (int(event.rpartition("_")[2]) for event in noted):
            if all(f"result_{rank}_{done}" in noted for rank in (0, 1)):
                return done, {noted[f"result_{rank}_{done}"] for rank in (0, 1)}
        return None

    (run.folder / "verify").touch()
    run.wait_until(results, PATIENCE, pause=0.2)
    done, digests = results() or (0, set())
    run.end()
    run.start(sys.executable, "long_training.py", done)
    if digests != set(run.wait_for("expected", patience=PATIENCE)):
        raise Stuck(f"Its result after {done} steps is wrong.")
    return _steps(run)


def _steps(run: Trial) -> list[Step]:
    return [Step(float(at), int(done), int(pid)) for at, done, pid in run.lines("steps")]


def _first_after(steps: list[Step], fault: Fault) -> Step:
    return next(step for step in steps if step.at > fault.at and step.pid != fault.pid)


def _kind(fault: Fault) -> str:
    return "A lost node" if fault.whole_node else "A killed rank"
