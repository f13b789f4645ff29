"""Two ranks save and restore a model, in turn with each peer, in the flow's datastore."""

import os
import time
from collections.abc import Callable
from typing import Any

import work
from metaflow import FlowSpec, current, multinode, step

REPEATS = int(os.environ["BENCH_REPEATS"])
RANKS = int(os.environ.get("BENCH_RANKS", 1))
KINDS = os.environ.get("BENCH_KINDS", "ddp sharded small").split()


def layers(count: int, width: int) -> Any:
    import torch

    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(count)))


def timed(measure: str, contender: str, act: Callable[[], object], counts: bool) -> None:
    gang = current.multinode
    if "1 GB" in measure:
        work.warm_memory(700)
    gang.barrier()
    began = time.perf_counter()
    act()
    gang.barrier()
    if gang.is_main and counts:
        work.report(measure, contender, time.perf_counter() - began)


def change(parameters: Any) -> None:
    for parameter in parameters:
        parameter.detach().add_(1)


def race(kind: str, model: Any, place: Any) -> None:
    """The first turn warms up. Every save also deletes the one before it."""
    import savers

    for turn in range(REPEATS + 1):
        for saver in savers.all_for(kind, model, place):
            change(model.parameters())
            timed(f"save {kind}, {place} (s)", saver.name, lambda: saver.save(turn), turn > 0)  # noqa: B023
            change(model.parameters())
            timed(f"restore {kind}, {place} (s)", saver.name, lambda: saver.load(turn), turn > 0)  # noqa: B023


def stall(model: Any, place: Any) -> None:
    gang = current.multinode
    for _ in range(REPEATS):
        change(model.parameters())
        save = lambda: gang.checkpoint("stall", model=model, background=True)  # noqa: E731
        timed(f"stall of a background save of 1 GB, {place} (s)", "multinode", save, True)
        gang.wait_for_checkpoint()


def pause(model: Any) -> None:
    """In CPU time, since the ranks may outnumber the cores. The first two saves take new memory."""
    import psutil

    gang, name = current.multinode, f"{RANKS} on a node"
    for turn in range(REPEATS + 2):
        change(model.parameters())
        gang.barrier()
        began, before = time.process_time(), psutil.Process().memory_full_info().pss
        gang.checkpoint(model=model, background=True)
        paused = time.process_time() - began
        gang.wait_for_checkpoint()
        taken = psutil.Process().memory_full_info().pss - before
        figures = gang.gather((paused, time.process_time() - began, taken / 1e6))
        paused, whole, taken = (sum(each) / len(each) for each in zip(*figures, strict=True))
        if gang.is_main and turn == 0:
            work.report("a rank's memory for a background save of 200 MB (MB)", name, taken)
        if gang.is_main and turn >= 2:
            work.report("its pause (CPU s a rank)", name, paused)
            work.report("all of it (CPU s a rank)", name, whole)


def save_frozen(model: Any, place: Any) -> None:
    gang, sizes = current.multinode, []
    for _ in range(2):
        change(model[-1].parameters())
        before = place.files("frozen")
        gang.checkpoint("frozen", model=model)
        sizes.append(sum(size for name, size in place.files("frozen").items() if name not in before))
        gang.barrier()
    for name, size in zip(("second save", "first save"), sizes[::-1], strict=True):
        if gang.is_main:
            work.report(f"written of a model that is 99% frozen, {place} (MB)", name, size / 1e6)


class CheckpointFlow(FlowSpec):
    @step
    def start(self) -> None:
        self.nodes = [0] if KINDS == ["pause"] else [0, 1]
        self.next(self.train, foreach="nodes")

    @multinode(procs_per_node=RANKS, max_restarts=1)
    @step
    def train(self) -> None:
        import savers
        import torch

        gang, place = current.multinode, savers.S3() if "AWS_ENDPOINT_URL" in os.environ else savers.Disk()
        if "pause" in KINDS:
            pause(gang.ddp(layers(20, 1581)))
        if "ddp" in KINDS:
            race("1 GB DDP", model := gang.ddp(layers(100, 1581)), place)
            stall(model, place)
            save_frozen(model.module, place)
            del model
        if "sharded" in KINDS:
            race("1 GB sharded", gang.shard(layers(100, 1581)), place)
        for count in (5_000, 10_000) if "small" in KINDS else ():
            # In blocks, since load_state_dict takes quadratic time over one module's children.
            blocks = torch.nn.Sequential(*(layers(50, 16) for _ in range(count // 100)))
            race(f"{count:,} small tensors", gang.ddp(blocks), place)
        self.next(self.join)

    @step
    def join(self, inputs: object) -> None:
        self.next(self.end)

    @step
    def end(self) -> None:
        work.note("end")


if __name__ == "__main__":
    CheckpointFlow()
