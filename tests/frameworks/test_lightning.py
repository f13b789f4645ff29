import re

import pytest
from frameworks.support import QUIET
from gang_flow import gang_flow
from harness import EXAMPLES

pytestmark = pytest.mark.slow

FIT = """
    import lightning, psutil, torch
    from lightning_ddp import classifier
    model = classifier()()
    rows = torch.utils.data.TensorDataset(torch.eye(64)[:8], torch.arange(8))
    settings = [{}, {}][gang.restart_count]
    trainer = lightning.Trainer(**settings, max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, torch.utils.data.DataLoader(rows))
    children = [child.cmdline() for child in psutil.Process().children()]
    print("\\nRESULT", json.dumps([trainer.global_rank, children, model.layers[3].weight.tolist()]))
"""


def fit_twice(workspace, wrong, then, env=None, **shape):
    """The first round has the wrong settings, and the second the others."""
    workspace.add("preloading.py")
    workspace.add(EXAMPLES / "lightning_ddp.py")
    body = FIT.format({"strategy": "ddp"} | wrong, then)
    flow = gang_flow(workspace, body, framework="preloading:Lightning", max_restarts=1, **shape)
    return workspace.run(flow, "run", env=QUIET | (env or {}))


@pytest.fixture(scope="module")
def one_node(shared_local):
    # The product is right, which is all that Lightning checks.
    wrong, right = {"num_nodes": 2, "devices": 1}, {"strategy": "ddp", "devices": 2}
    no_callbacks = {"METAFLOW_MULTINODE_TRAINER_CALLBACKS": "0"}
    return fit_twice(shared_local, wrong, right, no_callbacks, nodes=1, procs_per_node=2)


@pytest.fixture(scope="module")
def two_nodes(shared_local):
    return fit_twice(shared_local, {"devices": 1}, {}, nodes=2, procs_per_node=1)


def test_the_trainer_launches_nothing_for_a_nodes_second_device(one_node):
    first, second = sorted(one_node.reports())
    assert "GangCallback" not in one_node.output
    assert (first[:2], second[:2]) == ([0, []], [1, []])
    assert first[2] == second[2]


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ("two_nodes", "num_nodes=1 and devices=1, but the gang is 2 node(s) x 1 rank(s)"),
        ("one_node", "num_nodes=2 and devices=1, but the gang is 1 node(s) x 2 rank(s)"),
    ],
    ids=["too few", "another shape"],
)
def test_a_shape_that_is_not_the_gangs_is_named(request, run, words):
    (headline,) = re.findall(r"Failure: (.*)", request.getfixturevalue(run).output)
    assert words in headline and "num_nodes=gang.num_nodes, devices=gang.local_world_size" in headline


def test_a_bare_trainer_is_warned_that_it_trained_alone(two_nodes):
    assert two_nodes.output.count("never had a process group") == 1 and "framework='none'" in two_nodes.output
