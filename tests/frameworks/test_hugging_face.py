import runpy

import pytest
import torch
from frameworks.support import QUIET, artifacts
from harness import EXAMPLES

pytestmark = pytest.mark.slow

EXAMPLE = EXAMPLES / "hugging_face.py"
EPOCHS = 2


@pytest.fixture(scope="module")
def alone():
    """The tuned weights before and after plain SGD on all the texts in this process."""
    example = runpy.run_path(str(EXAMPLE))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        model, rows = example["load"]()
    tuned = {name: weights for name, weights in model.named_parameters() if weights.requires_grad}
    before = {name: weights.detach().clone() for name, weights in tuned.items()}
    optimizer = torch.optim.SGD(tuned.values(), lr=example["RATE"])
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        model(**torch.utils.data.default_collate(rows)).loss.backward()
        optimizer.step()
    return before, tuned


@pytest.mark.parametrize("loop", ["trainer", "accelerate"])
def test_ranks_on_the_cpu_tune_one_model_as_one_process_would(here, alone, loop):
    run = here.run(EXAMPLE, "--loop", loop, "--epochs", EPOCHS)
    first, second = artifacts(here.workspace, "HuggingFaceFlow", "train", "tuned")

    before, after = alone
    assert first["tuned"].keys() == after.keys()
    for name, weights in first["tuned"].items():
        assert (weights == second["tuned"][name]).all()
        # Measured against the change, which is tiny beside the weights.
        assert (torch.tensor(weights) - after[name]).norm() < 0.01 * (after[name] - before[name]).norm()
    assert "never had a process group" not in run.output
