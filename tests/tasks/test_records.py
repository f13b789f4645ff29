"""Records of layout 1, as a gang stored them, still open."""

import shutil
from pathlib import Path

from metaflow_extensions.multinode.gang.options import Options
from metaflow_extensions.multinode.gang.spec import GangSpec, StepSpec, Tuning
from metaflow_extensions.multinode.schedulers.conclusion import find_root_cause
from metaflow_extensions.multinode.tasks.records import Records


def test_version_1_opens(tmp_path):
    shutil.copytree(Path(__file__).with_name("records_v1"), tmp_path / "Flow" / "1" / "train" / "2")
    step = StepSpec("Flow", "train", "join", [], [], "local", str(tmp_path), "local", Options(), Tuning())
    records = Records(GangSpec(step, "1", "2", "1/start/1", num_nodes=3), "18f5a156")
    cause = records.root_cause()
    assert (cause.rank, cause.exception_type) == (0, "builtins.RuntimeError")
    assert "Root cause: node 0, rank 0, host vm: raised RuntimeError" in cause.report()
    assert find_root_cause(records, records.end, None, None) == cause
