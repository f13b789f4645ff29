"""Training that goes on until it is ended from outside, with BENCH_MB of state to save.

A step is a small DDP step and a sleep, which stands for the wait for a GPU.
"""

import itertools
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import work

GPU_SECONDS = 0.02
MEGABYTES = int(os.environ.get("BENCH_MB", 0))


def make_state() -> Any:
    import torch

    return torch.nn.ParameterList(torch.ones(2_500_000) for _ in range(MEGABYTES // 10))


def train(step: Callable[[], Any], state: Any, first: int, after_step: Callable[[int], None]) -> None:
    rank = int(os.environ["RANK"])
    work.note(f"pid_{rank}", os.getpid())
    for done in itertools.count(first + 1):
        step()
        time.sleep(GPU_SECONDS)
        for tensor in state:
            tensor.data[0] = done  # No tensor is frozen.
        if rank == 0:
            if done == first + 1:
                work.note("round")
            work.note("steps", done)
        if MEGABYTES:
            began = time.perf_counter()
            after_step(done)
            if rank == 0:
                work.note("held", time.perf_counter() - began)


def in_a_gang(gang: Any) -> None:
    def save_if_due(done: int) -> None:
        if gang.checkpoint_due():
            gang.checkpoint(state=state, done=done, background=True)

    step, state = work.stepper(64), make_state()
    train(step, state, gang.restore(state=state).get("done", 0), save_if_due)


def under_torchrun() -> None:
    import torch.distributed.checkpoint as dcp

    def save_at_intervals(done: int) -> None:
        if done % int(os.environ["BENCH_INTERVAL"]) == 0:
            dcp.save(state.state_dict(), checkpoint_id=f"saved/{done}")
            for old in complete()[:-2] if os.environ["RANK"] == "0" else ():
                shutil.rmtree(f"saved/{old}")

    def complete() -> list[int]:
        return sorted(int(path.parent.name) for path in Path().glob("saved/*/.metadata"))

    step, state, first = work.stepper(64), make_state(), max(complete(), default=0)
    if first:
        dcp.load(state.state_dict(), checkpoint_id=f"saved/{first}")
    train(step, state, first, save_at_intervals)


def time_calls(gang: Any) -> None:
    """Steps of 10 ms, each of which appends to a log in a folder of 1,000 files."""
    import psutil

    for index in range(1000):
        (gang.folder() / f"{gang.rank}-{index}").write_text("a small file")
    gang.save_folder()
    calls = {"log": lambda: gang.log(loss=0.5), "should_stop": gang.should_stop}
    spent, title = dict.fromkeys(calls, 0.0), f"multinode node {gang.node_rank}"
    [supervisor] = (
        each for each in psutil.Process().parents()[1].children(True) if work.title(each) == title
    )
    supervisor.cpu_percent()
    with (gang.folder() / f"{gang.rank}.log").open("a", buffering=1) as log:
        for _ in range(1000):
            time.sleep(0.01)
            log.write("a line\n")
            for name, call in calls.items():
                began = time.perf_counter()
                call()
                spent[name] += time.perf_counter() - began
    for name, seconds in spent.items():
        work.report("share of a 10 ms step (%)", f"gang.{name}", seconds * 10)
    work.report("a supervisor that watches the folder (% of a core)", "multinode", supervisor.cpu_percent())
    gang.barrier()
    work.note("end")


if __name__ == "__main__":
    under_torchrun()
