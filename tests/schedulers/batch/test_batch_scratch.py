"""Where a node keeps its folders and downloads. A rehearsal has no host disk to show this on."""

from types import SimpleNamespace

import pytest
from schedulers.preflight.pools import container

from metaflow_extensions.multinode.schedulers.batch.container import scratch_directory
from metaflow_extensions.multinode.schedulers.batch.definition import job_definition

SILENT = SimpleNamespace(say=pytest.fail)


@pytest.mark.parametrize(("size", "is_used"), [(8000, True), (500, True), (30, False)])
def test_the_hosts_disk_is_used_unless_it_is_smaller(tmp_path, monkeypatch, size, is_used):
    sizes = {str(tmp_path): size, "/": 500}
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(total=sizes[path]))
    assert scratch_directory(None, str(tmp_path), SILENT) == (str(tmp_path) if is_used else None)


def test_the_users_own_directory_wins(tmp_path, monkeypatch):
    assert scratch_directory("/of-the-profile", str(tmp_path), SILENT) == "/of-the-profile"
    monkeypatch.setenv("METAFLOW_MULTINODE_SCRATCH_DIRECTORY", "/of-the-step")
    assert scratch_directory("/of-the-profile", str(tmp_path), SILENT) == "/of-the-step"


def test_a_disk_that_cannot_be_written_draws_a_warning(tmp_path):
    said = []
    assert scratch_directory(None, str(tmp_path / "absent"), SimpleNamespace(say=said.append)) is None
    assert "stay on the container's own disk" in said[0]


@pytest.mark.parametrize("own", [{"efs_volumes": [("fs-1", "/scratch/")]}, {"tmpfs_mib": {"/scratch": 64}}])
def test_the_users_own_mount_at_scratch_wins(own):
    assert "sourcePath" not in str(job_definition(container(**own)))
