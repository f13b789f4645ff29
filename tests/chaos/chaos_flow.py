"""DDP training in which one rank meets the fault that CHAOS describes."""

import ctypes
import itertools
import json
import os
import signal
import sys
import threading
import time

from metaflow import FlowSpec, current, multinode, step

PLAN = json.loads(os.environ["CHAOS"])
IS_VICTIM = os.environ.get("RANK") == str(PLAN["rank"])
STEPS = 20


class EarlyReturn(Exception):
    pass


def fail():
    raise ValueError("chaos")


def leave():
    raise EarlyReturn


FAULTS = {
    "raise": fail,
    "sys.exit(0)": lambda: sys.exit(0),
    "os._exit(0)": lambda: os._exit(0),
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGSEGV": lambda: ctypes.string_at(0),
    "SIGSTOP": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "early return": leave,
}


def strike():
    os.write(1, f"FAULT {time.time()}\n".encode())
    FAULTS.get(PLAN["fault"], lambda: None)()


def reach(moment, step_number=PLAN["step"]):
    if IS_VICTIM and (moment, step_number) == (PLAN["moment"], PLAN["step"]):
        if moment == "any instant":
            threading.Timer(PLAN["delay"], strike).start()
        else:
            strike()


class Artifact:
    def __reduce__(self):
        reach("storing")
        return str, ()


def train(gang):
    import torch

    folder = gang.folder()
    reach("before the group")
    model = gang.ddp(torch.nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for step_number in itertools.count() if PLAN["moment"] == "any instant" else range(STEPS + 1):
        with (folder / f"{gang.rank}-{step_number}").open("w", buffering=1) as file:
            file.writelines(["first half\n", "second half\n"])
        os.write(1, f"WROTE {gang.rank}-{step_number}\n".encode())
        reach("before backward", step_number)
        reach("any instant", step_number)
        model(torch.ones(8, 256)).mean().backward()
        optimizer.step()
    reach("after training")


if "RANK" in os.environ:
    os.write(1, f"PID {os.getpid()}\n".encode())
    reach("loading")


class ChaosFlow(FlowSpec):
    @step
    def start(self):
        self.items = list(range(PLAN["nodes"]))
        self.next(self.train, foreach="items")

    @multinode(procs_per_node=PLAN["ranks"], hang_timeout=6 if PLAN["fault"] == "SIGSTOP" else None)
    @step
    def train(self):
        try:
            train(current.multinode)
        except EarlyReturn:
            print("returning early")
        setattr(self, f"of_rank_{current.multinode.rank}", Artifact())
        self.next(self.join)

    @step
    def join(self, inputs):
        print("JOINED")
        self.next(self.end)

    @step
    def end(self):
        pass


if __name__ == "__main__":
    ChaosFlow()
