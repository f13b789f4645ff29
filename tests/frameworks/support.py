"""What the workload tests share: the artifacts of a run, and one process to compare with."""

import pickle

import torch
from sklearn.datasets import load_digits

# No library may report home or look for a cloud. The gang itself sees to Ray.
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "1"}

NVIDIA_SMI = """#!/bin/sh
if [ "$1" = -L ]; then
    echo "GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aaaa)"
    echo "GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bbbb)"
else
    echo "GPU-aaaa, 40960"
    echo "GPU-bbbb, 40960"
fi
"""


def two_listed_gpus(workspace):
    """An environment in which nvidia-smi lists two GPUs, for steps that never compute on them."""
    program = workspace.folder / workspace.write("nvidia-smi", NVIDIA_SMI)
    program.chmod(0o755)
    return {"PATH": f"{workspace.folder}:{workspace.env['PATH']}", "CUDA_VISIBLE_DEVICES": None}


def artifacts(workspace, flow_name, step, *names):
    """The named artifacts of each task of a step of the newest run, in the foreach's order."""
    workspace.ask(f"""
        import pickle
        tasks = sorted(Flow({flow_name!r}).latest_run[{step!r}], key=lambda task: task.index or 0)
        pickle.loads = bytes  # To load a tensor, this process would have to import torch.
        with open("artifacts.pickle", "wb") as file:
            pickle.dump([{{name: task[name].data for name in {names!r}}} for task in tasks], file)
        answer = None
    """)
    tasks = pickle.loads((workspace.folder / "artifacts.pickle").read_bytes())
    return [{name: pickle.loads(stored) for name, stored in task.items()} for task in tasks]


def digits(rows=None):
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images[:rows], dtype=torch.float32) / 16, torch.tensor(labels[:rows])


def train_alone(model, x, y, rates, batch_size=None):
    """Plain SGD in this process, one epoch at each rate. Returns the last batch's loss."""
    for rate in rates:
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        for rows in torch.arange(len(x)).split(batch_size or len(x)):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x[rows]), y[rows])
            loss.backward()
            optimizer.step()
    return loss.item()
