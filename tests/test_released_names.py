"""What users import, deployed state machines run and stored artifacts name, as first released."""

import pickle

import pytest

PACKAGE = "metaflow_extensions.multinode"


def test_sandbox_keeps_its_old_name(local):
    code = f"""
        import metaflow_multinode_sandbox as new
        from {PACKAGE}.sandbox import Call, Execution, Faults, Job, Node, Sandbox, SandboxError, account
        from {PACKAGE}.sandbox.account import GPU_QUEUES
        answer = [Sandbox is new.Sandbox, GPU_QUEUES is new.account.GPU_QUEUES]
    """
    assert local.ask(code) == [True, True]
    assert "--metadata-service" in local.spawn("-m", f"{PACKAGE}.sandbox", "--help").finish().output


@pytest.mark.parametrize(
    ("module", "first_variable"),
    [("backends.step_functions", "AWS_BATCH_JOB_ATTEMPT"), ("backends.batch.container", "MULTINODE_ORDER")],
)
def test_entry_point_of_a_deployed_flow_still_starts(local, module, first_variable):
    output = local.spawn("-m", f"{PACKAGE}.{module}").finish(ok=False).output
    assert output.splitlines()[-1].startswith("KeyError") and first_variable in output.splitlines()[-1]


@pytest.mark.parametrize(
    "name",
    [
        *("plugins.gang.Gang", "gang.figures.Figures", "gang.figures.Curve", "gang.topology.Topology"),
        *("gang.spec.GangSpec", "gang.options.Options", "gang.framework.Framework", "gang.errors.GangError"),
        *("frameworks.pytorch.Torch", "frameworks.torch_activity.CollectiveWatch", "frameworks.ray.Ray"),
        *("training.loader.GangLoader", "training.loader.GangSampler", "training.own_order.OwnOrder"),
    ],
)
def test_class_that_a_stored_artifact_names_is_found(name):
    module, _, class_name = name.rpartition(".")
    assert pickle.loads(f"c{PACKAGE}.{module}\n{class_name}\n.".encode()).__name__ == class_name
