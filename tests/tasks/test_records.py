"""Records of layout 1, as a gang stored them, still open, and a generation fences a machine."""

import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.options import Options
from metaflow_extensions.multinode.gang.spec import GangSpec, StepSpec, Tuning
from metaflow_extensions.multinode.schedulers.conclusion import find_root_cause
from metaflow_extensions.multinode.tasks.node_folders import NodeFolders
from metaflow_extensions.multinode.tasks.records import Fence, Records


def test_version_1_opens(tmp_path):
    shutil.copytree(Path(__file__).with_name("records_v1"), tmp_path / "Flow" / "1" / "train" / "2")
    step = StepSpec("Flow", "train", "join", [], [], "local", str(tmp_path), "local", Options(), Tuning())
    records = Records(GangSpec(step, "1", "2", "1/start/1", num_nodes=3), "18f5a156")
    cause = records.root_cause()
    assert (cause.rank, cause.exception_type) == (0, "builtins.RuntimeError")
    assert "Root cause: node 0, rank 0, host vm: raised RuntimeError" in cause.report()
    assert find_root_cause(records, records.end, None, None) == cause


def test_a_main_node_that_was_replaced_commits_and_prunes_no_snapshot(tmp_path):
    options = Options(spare_nodes=1)
    step = StepSpec("Flow", "train", "join", [], [], "local", str(tmp_path), "local", options, Tuning())
    spec, urls = GangSpec(step, "1", "2", "1/start/1", num_nodes=2), [f"{tmp_path}/checkpoints/1/train/gang"]

    def history(machine):
        fence = pickle.loads(pickle.dumps(Fence(spec, "job", machine, 0)))
        return NodeFolders(spec, 0, urls, pytest.fail, fence).history("output", True, None)

    old, records = history(machine=0), Records(spec, "job")
    assert records.propose(replace(records.generation(), number=1, machines=(2, 1)))
    history(machine=2).commit([None, None], 1.0)
    stored = sorted(tmp_path.rglob("*"))
    for work in lambda: old.commit([None, None], 2.0), lambda: history(machine=0):
        with pytest.raises(GangError, match="no longer node 0"):
            work()
    assert sorted(tmp_path.rglob("*")) == stored
