"""Calls that would quietly store or load something else than the user meant."""

import pytest
import torch
from training.ranks import adam, alone, assert_same, make_model, run_ranks, train

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.storage.checkpoints import layout
from metaflow_extensions.multinode.storage.store import DirectoryStore
from metaflow_extensions.multinode.training.checkpoint import Checkpoints
from metaflow_extensions.multinode.training.checkpoint.checkpoints import Elsewhere
from metaflow_extensions.multinode.training.checkpoint.models import Partly
from metaflow_extensions.multinode.training.parallel import ddp, shard


def save_a_step_apart(topology, folder):
    checkpoints = Checkpoints(topology, DirectoryStore(folder))
    for wrap in shard, ddp:
        model = wrap(topology, make_model())
        optimizer = adam(model)
        for step in range(2):
            train(model, optimizer, [step], topology.rank, 2)
            if step == topology.rank:
                checkpoints.save(model=model, background=True)
        with pytest.raises(GangError, match="ranks 0 and 1 called it at different steps"):
            checkpoints.wait()
    torch.distributed.destroy_process_group()
    checkpoints.save("last", model=model)


def test_shards_and_replicas_of_different_steps_are_refused(tmp_path):
    run_ranks(save_a_step_apart, tmp_path)
    assert not layout.complete(DirectoryStore(tmp_path))


@pytest.mark.parametrize("tag", ["best", None])
def test_a_tag_given_by_name_is_refused(tmp_path, tag):
    checkpoints = Checkpoints(alone(), store := DirectoryStore(tmp_path))
    with pytest.raises(GangError, match=r"Put the tag first, as in checkpoint\('best'"):
        checkpoints.save(tag=tag, model=make_model())
    assert not store.list()
    with pytest.raises(GangError, match="A tag or a source goes first"):
        checkpoints.restore(tag=tag, model=make_model())


@pytest.fixture
def pretrained(tmp_path):
    folder = tmp_path / "7" / "train" / "gang"
    Checkpoints(alone(), DirectoryStore(folder)).save(model=make_model())
    return Elsewhere(lambda: [str(folder)], DirectoryStore)


@pytest.fixture
def own(tmp_path):
    return DirectoryStore(tmp_path / "own")


@pytest.mark.parametrize(
    "student",
    [
        lambda _: make_model(1),
        lambda _: make_model(1).state_dict(),
        lambda teacher: torch.nn.Sequential(teacher[0], *make_model(1)[1:]),
    ],
    ids=["a model", "its state", "with a shared layer"],
)
def test_a_student_is_not_saved_under_its_teachers_name(own, pretrained, student):
    checkpoints, teacher = Checkpoints(alone(), own), make_model()
    checkpoints.restore(pretrained, model=teacher)
    with pytest.raises(GangError, match=r"teacher .* load_checkpoint"):
        checkpoints.save(model=student(teacher))
    assert not own.list()


def test_a_teacher_that_is_gone_or_comes_late_is_noticed_too(own, pretrained):
    checkpoints, student = Checkpoints(alone(), own), make_model(1)
    checkpoints.restore(pretrained, model=make_model())
    with pytest.raises(GangError, match="teacher"):
        checkpoints.save(model=student)
    checkpoints = Checkpoints(alone(), own)
    checkpoints.save(model=student)
    with pytest.raises(GangError, match="teacher"):
        checkpoints.restore(pretrained, model=make_model())


@pytest.mark.parametrize("form", [torch.compile, torch.nn.Sequential, torch.nn.Module.state_dict])
def test_a_model_from_a_source_may_be_saved_in_another_form(own, pretrained, form):
    checkpoints, model = Checkpoints(alone(), own), make_model()
    checkpoints.restore(pretrained, model=torch.compile(model))
    checkpoints.save(model=form(model), step=1)
    assert checkpoints.restore()["step"] == 1


def test_a_teacher_keeps_its_weights_beside_a_student_with_a_name_or_a_tag(own, pretrained):
    for _ in "start", "restart":
        checkpoints, teacher = Checkpoints(alone(), own), make_model(2)
        checkpoints.restore(pretrained, model=teacher)
        assert_same(teacher.state_dict(), make_model().state_dict())
        checkpoints.save(student=make_model(1))
        checkpoints.save("best", model=make_model(1))


def test_fine_tuning_keeps_its_own_seed(tmp_path, pretrained):
    model = make_model()
    expected = torch.manual_seed(5).get_state()
    Checkpoints(alone(), DirectoryStore(tmp_path / "own")).restore(pretrained, model=Partly(model, ()))
    assert torch.equal(torch.get_rng_state(), expected)
