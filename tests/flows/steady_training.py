"""DDP training with dropout and a shuffle, whose weights show any row or step that is lost or doubled."""

import itertools
import json
import threading
import time

STEPS = 12


def learner(gang):
    import torch

    torch.manual_seed(0)
    model = gang.ddp(torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    batches = gang.loader(torch.arange(32 * 4.0).reshape(32, 4).sin(), batch_size=2)
    return model, optimizer, batches


def learn(model, optimizer, batch):
    optimizer.zero_grad()
    (model(batch) - 1).square().mean().backward()
    optimizer.step()


def weights(model):
    return [parameter.tolist() for parameter in model.parameters()]


def undisturbed(gang):
    model, optimizer, batches = learner(gang)
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(batches)), STEPS):
        learn(model, optimizer, batch)
    return weights(model)


def train(gang, pause_at=None, until_stopped_at=None):
    """Its weights, and those of an undisturbed training.

    In its first start it waits at one of these steps: for ever, or until it is asked to stop.
    """
    print("UP in round", gang.restart_count)
    model, optimizer, batches = learner(gang)
    state = {"model": model, "optimizer": optimizer, "batches": batches}
    step = first = gang.restore(**state).get("step", 0)
    print("START", json.dumps(step))
    while step < STEPS:
        for batch in batches:
            learn(model, optimizer, batch)
            gang.log(step := step + 1)
            if step == pause_at and not first:
                print("PAUSED")
                threading.Event().wait()
            while step == until_stopped_at:
                if gang.should_stop():
                    gang.checkpoint(step=step, **state)
                    return None
                print("ASKING")
                time.sleep(0.1)
            if step % 5 == 0:
                gang.checkpoint(step=step, **state)
            if step == STEPS:
                break
    return weights(model), undisturbed(gang)
