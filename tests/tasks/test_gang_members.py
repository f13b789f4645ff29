"""What `current.multinode` adds to the helpers that it calls. No process is started."""

import itertools
import pickle
from unittest.mock import Mock

import pytest
import torch
from training.ranks import alone, make_model

from metaflow_extensions.multinode.api import partly
from metaflow_extensions.multinode.frameworks.torch.pytorch import Torch
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.tasks.gang import Gang
from metaflow_extensions.multinode.training import parallel
from metaflow_extensions.multinode.training.checkpoint import Checkpoints, DirectoryStore


@pytest.fixture
def gang(tmp_path):
    unused = dict.fromkeys(["figures", "folders", "preparations", "link", "began", "fence", "items"], Mock())
    gang = Gang(alone(), Torch(), Mock(), [str(tmp_path / "1/train/gang")], saves=Mock(), **unused)
    gang._checkpoints = Checkpoints(alone(), DirectoryStore(tmp_path))
    return gang


@pytest.mark.parametrize("source", [None, " "])
def test_restart_keeps_the_trained_head_when_the_source_is_left_out(gang, source):
    gang._checkpoints.save(model=(trained := make_model(0)))
    gang.restore(source, model=partly(model := make_model(1), "4"))
    torch.testing.assert_close(model.state_dict(), trained.state_dict())


def test_restore_is_true_once_it_has_loaded_an_object(gang):
    assert not gang.restore(model=make_model(0))
    gang._checkpoints.save(model=make_model(0))
    state = gang.restore(model=make_model(1))
    assert state and state == {} and b"multinode" not in pickle.dumps(state)


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(["mesh", "loader"])))
def test_ranks_of_one_layer_do_not_train_on_different_rows(gang, monkeypatch, first, second):
    monkeypatch.setattr(parallel, "mesh", lambda _, tp: Mock(mesh_dim_names=["tp"], shape=[tp]))
    calls = {"mesh": lambda: gang.mesh(tp=2), "loader": lambda: gang.loader(range(4))}
    calls[first]()
    gang.mesh(tp=1)
    gang.loader(range(4), train=False)
    with pytest.raises(GangError, match="a loader without mesh="):
        calls[second]()


def test_evaluation_is_not_saved_inside_a_pass_that_would_begin_again(gang):
    batches = gang.loader(range(4), train=False)
    for _ in batches:
        with pytest.raises(GangError, match="always starts at its first row"):
            gang._checkpoints.save(batches=batches)
        break
    gang._checkpoints.save(batches=batches)
