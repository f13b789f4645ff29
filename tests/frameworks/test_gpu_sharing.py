import os

import pytest
from frameworks.support import two_listed_gpus
from gang_flow import gang_flow
from harness import EXAMPLES
from training.ranks import needs_gpus

from metaflow_extensions.multinode.frameworks.share import only_own_gpu

WEIGHTS = "found the weights [1.0, 2.0, 3.0]"
WHY_GLOO = "NCCL refuses two ranks on one GPU"
FIRST_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


@pytest.mark.slow
def test_the_example_runs_without_a_gpu_and_says_that_the_cap_is_idle(local):
    run = local.run(EXAMPLES / "shared_gpu.py", "run")
    assert f"['cpu', 'cpu', 'cpu'] {WEIGHTS}" in run.output
    assert "gpu_memory has no effect" in run.output


def test_more_ranks_than_gpus_are_spread_evenly(local):
    body = "report([gang.rank, gang.device])"
    flow = gang_flow(local, body, nodes=1, procs_per_node=4)
    run = local.run(flow, "run", env=two_listed_gpus(local))
    assert sorted(run.reports()) == [[0, "cuda:0"], [1, "cuda:0"], [2, "cuda:1"], [3, "cuda:1"]]
    assert WHY_GLOO in run.output


@pytest.mark.parametrize(
    ("device", "visible", "expected"),
    [
        ("cuda:3", None, "3"),
        ("cuda:1", "4, 6", "6"),
        ("cuda:1", "GPU-aaaa,GPU-bbbb", "GPU-bbbb"),
        ("cuda:0", "MIG-cccc", "MIG-cccc"),
        ("cpu", "", None),
    ],
)
def test_a_library_that_takes_every_gpu_is_shown_one(device, visible, expected):
    environ = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    assert only_own_gpu(device, environ).get("CUDA_VISIBLE_DEVICES") == expected


@needs_gpus(1)
def test_three_ranks_train_on_one_gpu(local):
    run = local.run(EXAMPLES / "shared_gpu.py", "run", env=FIRST_GPU)
    assert f"['cuda:0', 'cuda:0', 'cuda:0'] {WEIGHTS}" in run.output
    assert WHY_GLOO in run.output


@needs_gpus(1)
def test_a_rank_cannot_take_more_than_its_cap(local):
    body = """
        import torch
        torch.empty(100 << 20, dtype=torch.uint8, device=gang.device)
        print("within the cap")
        torch.empty(600 << 20, dtype=torch.uint8, device=gang.device)
    """
    run = local.run(
        gang_flow(local, body, nodes=1, framework="torch", gpu_memory="512MiB"),
        "run",
        env=FIRST_GPU,
        ok=False,
    )
    assert "] within the cap" in run.output
    assert "OutOfMemoryError" in run.root_cause
