"""Two ranks train until they are ended from outside, with BENCH_MB of state to keep. peers.py has the peers.

A step is a small DDP step and a sleep, which stands for the wait for a GPU. Its rows follow from its number
and the rank, so a step that is lost, repeated or made with half the rows changes the result.
"""

import os
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any

import work

GPU_SECONDS = 0.02
WIDTH, TENSOR = 64, 2_500_000
RANKS = 2


class Training:
    def __init__(self) -> None:
        import torch

        torch.manual_seed(0)
        layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, 1)]
        self.model = torch.nn.Sequential(*layers)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001)
        bulk = (torch.full([TENSOR], float(index)) for index in range(int(os.environ["BENCH_MB"]) // 10))
        self.bulk = torch.nn.ParameterList(bulk)
        self.state = torch.nn.ModuleList([self.model, self.bulk])
        self.done = 0

    def loss(self, model: Any, rank: int) -> Any:
        import torch

        seeded = torch.Generator().manual_seed(self.done * RANKS + rank)
        rows = torch.randn(work.BATCH, WIDTH, generator=seeded)
        return (model(rows) - rows[:, :1]).square().mean()

    def compute(self, model: Any, rank: int) -> None:
        self.optimizer.zero_grad()
        self.loss(model, rank).backward()
        time.sleep(GPU_SECONDS)

    def advance(self) -> None:
        self.optimizer.step()
        self.done += 1
        for tensor in self.bulk:  # No part of it is frozen.
            tensor.detach().numpy()[self.done * 104_729 % TENSOR] += self.done

    def note_step(self, rank: int | None) -> None:
        if rank == RANKS - 1:
            with open(work.beside_events("steps"), "a") as steps:
                steps.write(f"{time.time()} {self.done} {os.getpid()}\n")
        if rank is not None and os.path.exists(work.beside_events("verify")):
            work.note(f"result_{rank}_{self.done}", self.digest())

    def digest(self) -> int:
        digest = 0
        for tensor in self.state.parameters():
            digest = zlib.crc32(tensor.detach().numpy(), digest)
        return digest

    def go_on(self, model: Any, rank: int, save: Callable[[], None]) -> None:
        while True:
            self.compute(model, rank)
            self.advance()
            self.note_step(rank)
            if self.done >= int(os.environ["BENCH_CALM"]):
                began = time.perf_counter()
                save()
                if rank == 0:
                    work.note("held", time.perf_counter() - began)


def in_a_gang(gang: Any) -> None:
    def save_if_due() -> None:
        if gang.checkpoint_due():
            gang.checkpoint(state=training.state, done=training.done, background=True)

    work.note(f"began_{os.getpid()}")
    training = Training()
    model = gang.ddp(training.model)
    work.note(f"built_{os.getpid()}")
    training.done = gang.restore(state=training.state).get("done", 0)
    work.note(f"restored_{os.getpid()}")
    training.go_on(model, gang.rank, save_if_due)


def alone(steps: int) -> None:
    """What the result should be. Halving is exact, so it is the same to the bit."""
    training = Training()
    for _ in range(steps):
        training.optimizer.zero_grad()
        for rank in range(RANKS):
            (training.loss(training.model, rank) / RANKS).backward()
        training.advance()
    work.note("expected", training.digest())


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
    alone(int(sys.argv[1]))
