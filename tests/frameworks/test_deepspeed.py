import runpy

import pytest
import torch
from frameworks.support import artifacts, digits
from harness import EXAMPLES

pytestmark = pytest.mark.slow

EXAMPLE = EXAMPLES / "deepspeed_zero.py"


def test_sharded_ranks_end_with_the_weights_of_one_process(here):
    run = here.run(EXAMPLE, "--stage", 3, "--epochs", 1)
    nodes = artifacts(here.workspace, "DeepSpeedFlow", "train", "weights")

    model = runpy.run_path(str(EXAMPLE))["make_model"]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for x, y in zip(*(part.split(160) for part in digits(1600)), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert len(nodes) == 2
    for node in nodes:
        torch.testing.assert_close(node["weights"], dict(model.state_dict()), atol=1e-4, rtol=0)
    assert "never had a process group" not in run.output
