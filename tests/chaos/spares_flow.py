"""DDP training that outlives a node. One rank waits at CHAOS's moment until its node is lost."""

import json
import os
import signal
import threading
import time
from pathlib import Path

from metaflow import FlowSpec, current, multinode, step

from metaflow_extensions.multinode.api import download_folder, load_checkpoint

PLAN = json.loads(os.environ["CHAOS"])
IS_VICTIM = os.environ.get("RANK") == str(PLAN["rank"])
STRUCK = Path("struck")
STEPS = 20
SHRINKS = PLAN["fault"] == "shrink"
MEANS = {"min_nodes": 1} if SHRINKS else {"spare_nodes": len(PLAN["victims"])}
IS_OUTAGE = PLAN["fault"] == "outage"
IN_MEMORY, HAS_FOLDER = bool(PLAN["memory"]), PLAN["memory"] != "alone"
SAVE_EVERY = 2 if IN_MEMORY else 5


def strike():
    STRUCK.touch()
    os.write(1, b"FAULT\n")


def await_fault():
    while not (IS_OUTAGE and Path("down").exists()):
        time.sleep(0.02)


def reach(moment):
    if IS_VICTIM and moment == PLAN["moment"] and not STRUCK.exists():
        strike()
        await_fault()


class Stored:
    def __init__(self, moment):
        self.moment = moment

    def __reduce__(self):
        reach(self.moment)
        return str, ()


def train(gang, has_faults):
    import torch

    from metaflow_extensions.multinode.training.checkpoint.pacing import Pacing

    Pacing.is_time_to_store = lambda _: False  # Storing so little is so quick that every save would be.
    torch.manual_seed(0)
    # One parameter: DDP reorders several after its first step, which changes how a restarted step rounds.
    model = gang.ddp(torch.nn.Linear(16, 16, bias=False).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    first = gang.restore(model=model, optimizer=optimizer).get("step", 0) if has_faults else 0
    if has_faults:
        print("TRAINING", time.time())
    for number in range(first, STEPS):
        is_moment = has_faults and IS_VICTIM and number == PLAN["step"] and gang.restart_count == 0
        if is_moment and PLAN["moment"] == "any instant":
            threading.Timer(PLAN["delay"], strike).start()
        if is_moment and PLAN["moment"] == "restart":
            if IN_MEMORY:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("chaos")
        optimizer.zero_grad()
        rows = torch.arange(number, number + 12 * 16).double().reshape(12, 16).sin()
        model(rows[gang.rank :: gang.world_size]).square().mean().backward()
        optimizer.step()
        if has_faults and HAS_FOLDER:
            with (gang.folder() / f"steps-{gang.rank}").open("a") as steps:
                print(number, file=steps)
        if has_faults and (number + 1) % SAVE_EVERY == 0:
            while IN_MEMORY and not gang.checkpoint_due():
                time.sleep(0.02)
            extra = Stored("checkpoint" if number >= PLAN["step"] else None)
            state = {"model": model, "optimizer": optimizer, "step": number + 1, "extra": extra}
            gang.checkpoint(**state, background=IS_OUTAGE or IN_MEMORY)
    return model.module.weight


if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "1":
    reach("restart")


class SparesFlow(FlowSpec):
    @step
    def start(self):
        self.items = list(range(PLAN["nodes"]))
        self.next(self.train, foreach="items")

    @multinode(procs_per_node=PLAN["ranks"], max_restarts=3, **MEANS)
    @step
    def train(self):
        gang = current.multinode
        difference = (train(gang, has_faults=True) - train(gang, has_faults=False)).abs().max().item()
        self.is_right = difference <= 1e-12 * SHRINKS
        if PLAN["moment"] == "any instant" and gang.restart_count == 0:
            await_fault()
        setattr(self, f"of_rank_{gang.rank}", Stored("storing"))
        self.next(self.join)

    @step
    def join(self, inputs):
        nodes = [each for each in inputs if hasattr(each, "is_right")]
        has_all = [each.input for each in inputs] == list(range(PLAN["nodes"]))
        has_all &= load_checkpoint(inputs[0])["step"] == STEPS
        if HAS_FOLDER:
            folder = download_folder(inputs[0])
            files = [folder / f"steps-{rank}" for rank in range(len(nodes) * PLAN["ranks"])]
            has_all &= {len(set(path.read_text().split())) for path in files} == {STEPS}
        are_right = [has_all and each.is_right for each in nodes]
        print("RESULT", json.dumps(are_right))
        self.next(self.end)

    @step
    def end(self):
        pass


if __name__ == "__main__":
    SparesFlow()
