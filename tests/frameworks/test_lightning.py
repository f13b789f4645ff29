import pytest
from gang_flow import gang_flow
from harness import EXAMPLES

pytestmark = pytest.mark.slow

FIT = """
    import lightning, torch
    from lightning_ddp import classifier
    model = classifier()()
    rows = torch.utils.data.TensorDataset(torch.eye(64)[:8], torch.arange(8))
    trainer = lightning.Trainer({}max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, torch.utils.data.DataLoader(rows))
"""


def fitting_flow(workspace, settings, then="", **options):
    workspace.add(EXAMPLES / "lightning_ddp.py")
    return gang_flow(workspace, FIT.format(settings) + then, framework="torch", **options)


def test_the_trainer_launches_nothing_for_a_nodes_second_device(here):
    settings = "strategy='ddp', devices=gang.local_world_size, "
    then = """
    import psutil
    children = [child.cmdline() for child in psutil.Process().children()]
    print("\\nRESULT", json.dumps([trainer.global_rank, children, model.layers[3].weight.tolist()]))
    """
    flow = fitting_flow(here.workspace, settings, then, nodes=1, procs_per_node=2)
    run = here.workspace.run(flow, "run", env={"METAFLOW_MULTINODE_TRAINER_CALLBACKS": "0"})
    first, second = sorted(run.reports())
    assert "GangCallback" not in run.output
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
    assert run.output.count("never had a process group") == 1 and "framework='none'" in run.output
