"""Start-up, steady training and faults, against stock @parallel and torchrun."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence

import psutil

from .trial import OURS, PARALLEL, TORCHRUN, Sample, Stuck, trial

FAULT_PATIENCE = 45
STARTERS, SHAPES = (OURS, PARALLEL, TORCHRUN), ("2x1", "8x1", "2x4")


def start(
    repeats: int, contenders: Sequence[str] = STARTERS, shapes: Sequence[str] = SHAPES
) -> Iterator[Sample]:
    for shape, contender in [(s, c) for s in shapes for c in contenders if c in STARTERS] * repeats:
        (nodes, ranks), seconds, peak = map(int, shape.split("x")), None, None
        try:
            with trial(work="start", nodes=nodes, ranks=ranks) as run:
                run.launch(contender)
                seconds = max(run.wait_for("first_step", nodes * ranks, 120)) - run.events("parent_end")[0]
                # Reading PSS costs CPU, so it starts here. Until now, memory has only grown.
                at_first_step = run.pss_mb()
                (run.folder / "measured").touch()
                peak = max(at_first_step, run.peak_pss_mb(until=lambda: not run.is_running))
        except Stuck as error:
            print(f"{contender} failed:\n{error}", file=sys.stderr)
        yield f"start: Seconds, {shape}", contender, seconds
        yield f"start: MB, {shape}", contender, peak


def steady(repeats: int) -> Iterator[Sample]:
    for turn in range(2 * repeats):
        for contender in (OURS, TORCHRUN)[:: -1 if turn % 2 else 1]:
            with trial(work="steady", nodes=2, ranks=1) as run:
                run.launch(contender)
                run.wait_for("steady", 2)
                before, began = (
                    {process: _cpu_seconds(process) for process in run.processes()},
                    time.monotonic(),
                )
                run.wait_until(lambda: run.events("samples_a_second"), pause=0.5)
                used = sorted(_cpu_seconds(process) - seconds for process, seconds in before.items())
                yield "samples a second, 2x1", contender, run.events("samples_a_second")[0]
                # The two busiest are the ranks.
                share = 100 / (time.monotonic() - began)
                yield "busiest process but the ranks (% of a core)", contender, used[-3] * share
                yield "all processes but the ranks (% of a core)", contender, sum(used[:-2]) * share


def fault(repeats: int) -> Iterator[Sample]:
    contenders = [
        (OURS, OURS, {"restarts": 1}),
        (f"{OURS} with @retry", OURS, {"retries": 1}),
        (f"{PARALLEL} with @retry", PARALLEL, {"retries": 1}),
        (TORCHRUN, TORCHRUN, {}),
    ]
    for name, contender, settings in contenders * repeats:
        with trial(work="fault", nodes=2, ranks=2, **settings) as run:
            elastic = [
                "--rdzv-backend=c10d",
                f"--rdzv-endpoint=127.0.0.1:{run.port}",
                "--local-addr=127.0.0.1",
            ]
            run.launch(contender, "--max-restarts=3", *elastic)
            (struck,), stopped, recovered = run.wait_for("fault"), None, None
            with contextlib.suppress(Stuck):
                pids = [int(pid) for pid in run.events("pid")]
                run.wait_until(lambda pids=pids: not any(map(_is_alive, pids)), FAULT_PATIENCE)
                stopped = time.time() - struck
                recovered = min(run.wait_for("recovered", patience=FAULT_PATIENCE)) - struck
            yield "fault to all ranks stopped, 2x2 (s)", name, stopped
            yield "fault to the next step, 2x2 (s)", name, recovered


def _cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False
