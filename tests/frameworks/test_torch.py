"""The examples that need only torch, each against one process or a known answer."""

import os
import re

import pytest
import torch
from frameworks.support import artifacts, digits, train_alone
from harness import EXAMPLES
from torch import nn
from training.ranks import alone

from metaflow_extensions.multinode.gang.machine.devices import discover_machine
from metaflow_extensions.multinode.training.loader import loader

ALONE = "never had a process group"
UP_TO_TWO = min(2, len(discover_machine({}, ignore_gpus=True).usable_cores))


@pytest.mark.slow
def test_a_split_layer_trains_and_predicts_as_in_one_process(local):
    local.run(EXAMPLES / "tensor_parallel.py", "run", "--width", 64, "--steps", 3, "--offload")
    (end,) = artifacts(local, "TensorParallelFlow", "end", "parameters_held", "weights", "logits")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10, bias=False))
    x, y = digits()
    train_alone(model, x[:1280], y[:1280], [0.2] * 3)
    assert end["parameters_held"] == [sum(p.numel() for p in model.parameters()) // 4] * 4
    torch.testing.assert_close(end["weights"], dict(model.state_dict()))
    torch.testing.assert_close(torch.tensor(end["logits"]), model(x[1280:]))


@pytest.mark.slow
def test_uneven_shards_train_and_every_row_is_scored_once_in_order(local):
    # Two ranks a node: one shard does not divide, and the other has fewer rows than ranks.
    local.run(EXAMPLES / "batch_inference.py", "run", "--sizes", "131,1", "--epochs", 8)
    (end,) = artifacts(local, "BatchInferenceFlow", "end", "weights", "scores", "accuracy")

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    model.load_state_dict(end["weights"])
    torch.testing.assert_close(torch.tensor(end["scores"]), model(digits(132)[0]).softmax(dim=1))
    assert end["accuracy"] > 0.7


@pytest.mark.slow
def test_elastic_example_loses_a_node_and_ends_with_the_weights_of_one_process(local):
    last = "                    gang.checkpoint(**state, steps=steps)\n"
    pause = "                    gang.restart_count or (print('SAVED'), signal.pause())\n"
    source = "import signal\n" + (EXAMPLES / "elastic.py").read_text().replace(last, last + pause)
    run = local.start(local.write("flow.py", source), "run")
    run.wait_for("SAVED", 4)
    scoring = "run", "--source", f"ElasticFlow/{run.run_id}/train", "--patience", 0
    assert re.search(
        r"step 20: .* 0\.[5-9]", local.run(EXAMPLES / "evaluate_checkpoints.py", *scoring).output
    )
    local.titled("node 3").kill()
    assert re.search(r"accuracy: 0\.[89]\d+, on 3 nodes", run.finish().output)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    batches = loader(alone(), torch.utils.data.TensorDataset(*digits(1500)), 128)
    for x, y in (batch for _ in range(6) for batch in batches):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    (end,) = artifacts(local, "ElasticFlow", "end", "model")
    torch.testing.assert_close(end["model"].state_dict(), model.state_dict())


@pytest.mark.slow
def test_a_torchrun_script_runs_unchanged_with_its_arguments(local):
    local.add(EXAMPLES / "fit_line.py")
    run = local.run(EXAMPLES / "torchrun_script.py", "run", "--slope", 3)
    assert "y = 3.000 x + 1.000" in run.output
    assert ALONE not in run.output


@pytest.mark.slow
def test_each_gang_of_a_sweep_equals_one_process(here):
    run = here.run(EXAMPLES / "sweep_of_gangs.py", "--rates", "0.01,1.0")
    (end,) = artifacts(here.workspace, "SweepFlow", "end", "losses")

    assert end["losses"].keys() == {0.01, 1.0}
    for rate, loss in end["losses"].items():
        torch.manual_seed(0)
        assert loss == pytest.approx(train_alone(nn.Linear(64, 10), *digits(1600), [rate] * 30), rel=1e-4)
    assert "best learning rate: 1.0" in run.output


@pytest.mark.slow
def test_pinned_workers_have_cores_of_their_own(local):
    allowed = os.sched_getaffinity(0)
    workers = UP_TO_TWO
    run = local.run(EXAMPLES / "pinned_cores.py", "run", "--workers", workers, "--limit", 10_000)
    (end,) = artifacts(local, "PinnedCoresFlow", "end", "cores", "primes")

    assert end["primes"] == 1229
    cores = [core for own in end["cores"] for core in own]
    assert len(end["cores"]) == workers and all(end["cores"])
    assert len(set(cores)) == len(cores) and set(cores) <= allowed
    assert ALONE not in run.output
