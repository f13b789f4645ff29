import re

import pytest
import torch
from frameworks.support import artifacts, digits, train_alone
from gang_flow import gang_flow
from harness import EXAMPLES

pytestmark = pytest.mark.slow


def test_ranks_equal_one_process_in_an_image_without_torch(on_batch):
    on_batch.aws.define_image("no-torch", without=["torch"])
    on_batch.run(EXAMPLES / "jax_data_parallel.py", "--steps", 5, image="no-torch")
    nodes = artifacts(on_batch.workspace, "JaxFlow", "train", "weights", "loss")

    model = torch.nn.Linear(64, 10)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    loss = train_alone(model, *digits(1600), [1.0] * 5)
    assert len(nodes) == 2
    for node in nodes:
        weights = {name: torch.tensor(values) for name, values in node["weights"].items()}
        torch.testing.assert_close(weights, {"kernel": model.weight.T, "bias": model.bias})
        assert node["loss"] == pytest.approx(loss, rel=1e-4)


def test_the_rank_that_failed_is_named_and_the_gang_forms_again(local):
    body = """
        import jax
        from jax.experimental.multihost_utils import process_allgather

        assert gang.device.process_index == gang.rank
        ranks = process_allgather(gang.rank).tolist()
        # Rank 0 holds JAX's coordination service, whose end aborts the other ranks.
        if (gang.restart_count, gang.rank) == (0, 0):
            os._exit(7)
        if (gang.restart_count, gang.rank) == (1, 1):
            jax.distributed.initialize("127.0.0.1:1", 2, 1, cluster_detection_method="deactivate")
        report([ranks, process_allgather(gang.restart_count).tolist()])
    """
    run = local.run(gang_flow(local, body, framework="jax", max_restarts=2), "run")
    died, raised = re.findall(r"Failure: (.*)", run.output)
    assert "rank 0" in died and "exited with status 7" in died
    assert "rank 1" in raised and "calls jax.distributed.initialize() before the step" in raised
    assert not re.search(r"Rank \d also", run.output)
    assert run.reports() == [[[0, 1], [2, 2]]] * 2


def test_an_array_made_on_import_is_named(local):
    # Only in the gang's processes, which spares the others the import.
    top = "if 'fork_server' in str(sys.orig_argv): import jax; KEY = jax.numpy.zeros(1)"
    flow = gang_flow(local, nodes=1, framework="jax", top=top)
    assert "JAX was used while the flow file was imported" in local.run(flow, "run", ok=False).root_cause
