"""What stored artifacts name and hold.

Each file in stored_gangs/ is the artifact of `self.gang = current.multinode`, as rank 1 stored it
at that commit. training/loader_positions/ has loaders.
"""

import pickle
from pathlib import Path

import pytest
import torch

from metaflow_extensions.multinode.api import Gang, Torch

PACKAGE = "metaflow_extensions.multinode"


@pytest.mark.parametrize("release", ["3c54542", "73e6e70"])
def test_gang_that_a_release_stored_opens(release):
    gang = pickle.loads((Path(__file__).with_name("stored_gangs") / f"{release}.pickle").read_bytes())
    assert isinstance(gang, Gang) and repr(gang) == "<Gang: rank 1 of 2, on node 1 of 2>"
    assert (gang.node_ips, gang.backend, gang.device) == (["127.0.0.1"] * 2, "gloo", torch.device("cpu"))
    assert (gang.is_main, gang.local_rank, gang.restart_count) == (False, 0, 0)


def test_stored_gang_holds_no_variable_of_its_environment(monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret")
    assert b"s3cret" not in pickle.dumps(Torch())


@pytest.mark.parametrize(
    "name",
    [
        "gang.figures.Curve",
        "gang.framework.Framework",
        "gang.errors.GangError",
        "frameworks.ray.Ray",
        "training.own_order.OwnOrder",
    ],
)
def test_class_that_only_other_stored_artifacts_name_is_found(name):
    module, _, class_name = name.rpartition(".")
    assert pickle.loads(f"c{PACKAGE}.{module}\n{class_name}\n.".encode()).__name__ == class_name
