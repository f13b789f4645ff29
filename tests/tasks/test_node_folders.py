import pytest
from gang.played import gang_spec

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.spec import Tuning
from metaflow_extensions.multinode.storage.lineage import unfenced
from metaflow_extensions.multinode.tasks.node_folders import NodeFolders


def test_two_resumed_runs_never_share_the_path_that_their_origin_has_stored(tmp_path):
    def node_of(run):
        urls = [f"{tmp_path}/checkpoints/{each}/train/gang" for each in (run, "origin")]
        return NodeFolders(gang_spec(tuning=Tuning(scratch_directory=tmp_path)), 0, urls, print, unfenced)

    first, second = node_of("first"), node_of("second")
    path = first.copy("output").path
    with pytest.raises(GangError, match="another node or run is using"):
        second.copy("output")
    first.close(has_failed=False)
    assert second.copy("output").path == path
    second.close(has_failed=False)
