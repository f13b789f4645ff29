"""Training that is killed twice, beside the same training undisturbed."""

import json
import os
import signal

from metaflow import FlowSpec, current, step

from metaflow_extensions.multinode.api import load_checkpoint

STEPS = 12
KILLED_AT = (5, 9)


def build():
    import torch

    torch.manual_seed(0)
    layers = (torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    return torch.nn.Sequential(*layers).double()


def weights(model):
    return [value for weight in model.parameters() for value in weight.flatten().tolist()]


def train(gang, life=None):
    import torch

    model = gang.ddp(build())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    first = 0 if life is None else gang.restore(model=model, optimizer=optimizer).get("step", 0)
    if life is not None:
        print("START", first)
    for step_number in range(first, STEPS):
        if life in (0, 1) and step_number == KILLED_AT[life] and gang.rank == (life + 1) % gang.world_size:
            os.kill(os.getpid(), signal.SIGKILL)
        rows = torch.Generator().manual_seed(step_number * 100 + gang.rank)
        x = torch.randn(6, 4, dtype=torch.float64, generator=rows)
        optimizer.zero_grad()
        (model(x) - x.sum(dim=1, keepdim=True)).square().mean().backward()
        optimizer.step()
        if life is not None and step_number % 2:
            gang.checkpoint(model=model, optimizer=optimizer, step=step_number + 1)
    return first, weights(model)


class KilledFlow(FlowSpec):
    @step
    def start(self):
        self.items = [0, 1]
        self.next(self.train, foreach="items")

    @step
    def train(self):
        gang = current.multinode
        life = gang.restart_count + int(os.environ.get("EARLIER_LIVES", 0))
        if life < 2:
            self.from_failed_round = True
        self.first_step, self.weights = train(gang, life)
        self.undisturbed = train(gang)[1]
        self.next(self.join)

    @step
    def join(self, inputs):
        assert "BREAK_JOIN" not in os.environ
        self.merge_artifacts(inputs)
        model = build()
        result = {
            "first_step": self.first_step,
            "distance": max(abs(a - b) for a, b in zip(self.weights, self.undisturbed, strict=True)),
            "stale": hasattr(self, "from_failed_round"),
            "loaded": [load_checkpoint(inputs[0], model=model), weights(model) == self.weights],
        }
        print("RESULT", json.dumps(result))
        self.next(self.end)

    @step
    def end(self):
        pass


if __name__ == "__main__":
    KilledFlow()
