"""Calls that would quietly store or load something else than the user meant."""

import pytest
import torch
from training.ranks import adam, alone, make_model, run_ranks, train

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.storage.store import DirectoryStore
from metaflow_extensions.multinode.training.checkpoint import Checkpoints, layout
from metaflow_extensions.multinode.training.checkpoint.checkpoints import Elsewhere
from metaflow_extensions.multinode.training.checkpoint.models import Partly
from metaflow_extensions.multinode.training.parallel import shard


def save_a_step_apart(topology, folder):
    model, checkpoints = shard(topology, make_model()), Checkpoints(topology, DirectoryStore(folder))
    optimizer = adam(model)
    for step in range(2):
        train(model, optimizer, [step], topology.rank, 2)
        if step == topology.rank:
            checkpoints.save(model=model, background=True)
    with pytest.raises(GangError, match="ranks 0 and 1 called it at different steps"):
        checkpoints.wait()


def test_shards_of_different_steps_are_refused(tmp_path):
    run_ranks(save_a_step_apart, tmp_path)
    assert not layout.folders(DirectoryStore(tmp_path))


def test_a_tag_given_by_name_draws_one_warning(tmp_path, caplog):
    checkpoints = Checkpoints(alone(), DirectoryStore(tmp_path))
    for _ in range(2):
        checkpoints.save(tag="best")
    assert caplog.text.count("checkpoint('best', ...)") == 1
    assert checkpoints.restore() == {"tag": "best"}


@pytest.fixture
def pretrained(tmp_path):
    folder = tmp_path / "7" / "train" / "gang"
    Checkpoints(alone(), DirectoryStore(folder)).save(model=make_model())
    return Elsewhere(lambda: [str(folder)], DirectoryStore)


@pytest.mark.parametrize("is_the_student", [True, False])
def test_a_teacher_under_the_students_name_draws_a_warning(tmp_path, pretrained, caplog, is_the_student):
    checkpoints, loaded = Checkpoints(alone(), DirectoryStore(tmp_path / "own")), make_model()
    checkpoints.restore(pretrained, model=loaded)
    checkpoints.save(model=torch.nn.Sequential(loaded) if is_the_student else make_model())
    assert ("teacher" in caplog.text) != is_the_student


def test_fine_tuning_keeps_its_own_seed(tmp_path, pretrained):
    model = make_model()
    expected = torch.manual_seed(5).get_state()
    Checkpoints(alone(), DirectoryStore(tmp_path / "own")).restore(pretrained, model=Partly(model, ()))
    assert torch.equal(torch.get_rng_state(), expected)
