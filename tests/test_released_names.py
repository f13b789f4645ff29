"""What stored artifacts name."""

import pickle

import pytest

PACKAGE = "metaflow_extensions.multinode"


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
