import pytest
import torch
from frameworks.support import artifacts, digits, train_alone
from gang_flow import gang_flow
from harness import EXAMPLES

pytestmark = pytest.mark.slow

FIT = """
    import lightning, torch
    from lightning_ddp import make_model
    model = make_model()
    rows = torch.utils.data.TensorDataset(torch.eye(64)[:8], torch.arange(8))
    trainer = lightning.Trainer({}max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, torch.utils.data.DataLoader(rows))
"""


def fitting_flow(workspace, settings, then="", **options):
    workspace.add(EXAMPLES / "lightning_ddp.py")
    return gang_flow(workspace, FIT.format(settings) + then, framework="torch", **options)


def test_every_node_ends_with_the_weights_of_one_process(on_batch):
    run = on_batch.run(EXAMPLES / "lightning_ddp.py", "--epochs", 2)
    nodes = artifacts(on_batch.workspace, "LightningFlow", "train", "weights")

    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(64, 10)})
    train_alone(model["layer"], *digits(1600), [0.5] * 2, batch_size=160)
    assert len(nodes) == 2
    for node in nodes:
        torch.testing.assert_close(node["weights"], dict(model.state_dict()))
    assert "never had a process group" not in run.output


def test_the_trainer_launches_nothing_for_a_nodes_second_device(here):
    settings = "strategy='ddp', devices=gang.local_world_size, "
    then = """
    import psutil
    children = [child.cmdline() for child in psutil.Process().children()]
    print("\\nRESULT", json.dumps([trainer.global_rank, children, model.layer.weight.tolist()]))
    """
    flow = fitting_flow(here.workspace, settings, then, nodes=1, procs_per_node=2)
    first, second = sorted(here.run(flow).reports())
    assert (first[:2], second[:2]) == ([0, []], [1, []])
    assert first[2] == second[2]


@pytest.mark.parametrize(
    ("settings", "nodes", "procs", "given"),
    [
        ("devices=1, ", 2, 1, "num_nodes=1 and devices=1"),
        # The product is right, which is all that Lightning checks.
        ("num_nodes=2, devices=1, ", 1, 2, "num_nodes=2 and devices=1"),
    ],
)
def test_a_shape_that_is_not_the_gangs_is_named(here, settings, nodes, procs, given):
    flow = fitting_flow(here.workspace, f"strategy='ddp', {settings}", nodes=nodes, procs_per_node=procs)
    headline = here.run(flow, ok=False).root_cause.splitlines()[0]
    assert f"{given}, but the gang is {nodes} node(s) x {procs} rank(s)" in headline
    assert "num_nodes=gang.num_nodes, devices=gang.local_world_size" in headline


def test_a_bare_trainer_is_warned_that_it_trained_alone(here):
    run = here.run(fitting_flow(here.workspace, ""))
    assert run.output.count("never had a process group") == 1
