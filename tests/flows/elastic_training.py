"""Training whose weights show whether each step had the rows that it has in one process."""

import threading
import time

import torch

ROWS, BATCH, EPOCHS = torch.arange(23 * 4.0).double().reshape(23, 4).sin(), 7, 3


def learner():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1).double()
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def loss(model, rows):
    return (model(rows) - rows[:, :1].exp()).square().mean()


def train(gang, losses, grows_to=0):
    """Whether it ends as one process does. Its first rounds wait to lose a node, a step past a checkpoint."""
    model, optimizer = learner()
    model, batches = gang.ddp(model), gang.loader(ROWS, global_batch_size=BATCH, shuffle=False)
    state = {"model": model, "optimizer": optimizer, "batches": batches}
    step = first = gang.restore(**state).get("step", 0)
    if gang.is_main:
        print(f"START [{gang.num_nodes}, {step}]")
    for _ in batches.epochs(EPOCHS):
        for rows in batches:
            optimizer.zero_grad()
            (loss(model, rows) * batches.weight).backward()
            optimizer.step()
            if (step := step + 1) == first + 4 and gang.restart_count < losses:
                print("PAUSED with", gang.num_nodes)
                threading.Event().wait()
            if step == first + 3 and gang.restart_count < losses:
                gang.checkpoint(step=step, **state)
            while gang.restart_count >= losses and gang.num_nodes < grows_to:
                print("SMALL at step", step)
                gang.checkpoint(step=step, background=True, **state)
                time.sleep(1)
    return torch.allclose(model.module.weight, alone().weight, rtol=0, atol=1e-12)


def alone():
    model, optimizer = learner()
    for rows in ROWS.split(BATCH) * EPOCHS:
        optimizer.zero_grad()
        loss(model, rows).backward()
        optimizer.step()
    return model
