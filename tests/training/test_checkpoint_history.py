"""Which checkpoint a restore takes and which are kept, with other names and NaN in between."""

import math

import pytest
import torch
from torch import nn
from training.ranks import adam, alone, assert_same, make_model, run_ranks, train

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.training.checkpoint import Checkpoints, DirectoryStore, load_checkpoint
from metaflow_extensions.multinode.training.parallel import shard


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path / "own")


def start(store, *fallbacks, keep=2):
    """A handle that remembers nothing, as after a restart."""
    return Checkpoints(alone(), store, fallbacks, keep)


def numbers(store):
    return [int(key[:8]) for key in store.list() if key.endswith("manifest.json")]


def test_other_names_neither_hide_nor_prune_a_checkpoint(store):
    model = make_model()
    objects = {"model": model, "optimizer": adam(model)}
    for step in range(3):
        start(store).save(**objects, step=step)
    for seed in range(3):
        start(store).save(best=make_model(seed))
        start(store).save(model=make_model(seed), score=seed)
    assert numbers(store) == [2, 3, 6, 7, 8, 9]
    assert start(store).restore(**objects) == load_checkpoint(store, **objects) == {"step": 2}
    assert start(store).restore() == load_checkpoint(store) == {"step": 2, "score": 2}
    assert load_checkpoint(store, best=model) == {}
    assert_same(model.state_dict(), make_model(2).state_dict())


def test_a_newer_save_of_the_same_objects_is_taken_with_a_word_on_what_it_lacks(store, caplog):
    start(store).save(model=make_model(), epoch=3)
    start(store).save(model=make_model())
    assert start(store).restore(model=make_model()) == {}
    assert "lacks ['epoch'], which an older one has" in caplog.text


def test_a_checkpoint_gives_way_to_those_that_have_all_its_names(store):
    checkpoints = start(store, keep=1)
    checkpoints.save(step=1)
    checkpoints.save(step=2, loss=0.5)
    checkpoints.save(step=3)
    assert numbers(store) == [2, 3]
    assert checkpoints.restore() == {"step": 3}


def test_other_names_do_not_hide_the_run_before(store, tmp_path):
    before, model = DirectoryStore(tmp_path / "before"), make_model()
    start(before).save(model=model, step=1)
    start(store, before).save(best=model)
    assert start(store, before).restore(model=model) == start(store, before).restore() == {"step": 1}
    assert load_checkpoint(store, before, model=model) == {"step": 1}


def test_a_gang_that_has_saved_only_other_names_starts_afresh_and_says_so(store, caplog):
    model, first = make_model(), start(store)
    assert first.restore(model=model) == {}
    first.save(best=model)
    assert start(store).restore(model=model) == {}
    assert "has no 'model', only ['best']" in caplog.text and "afresh" in caplog.text
    with pytest.raises(GangError, match="has no 'model'"):
        load_checkpoint(store, model=model)


def test_names_that_were_never_saved_together_are_an_error(store):
    model, first = make_model(), start(store)
    objects = {"model": model, "optimizer": adam(model)}
    first.restore(**objects)
    for name, value in objects.items():
        first.save(**{name: value})
        with pytest.raises(GangError, match=r"No checkpoint has all of .* one call of checkpoint"):
            start(store).restore(**objects)


def trained(dtype=torch.float64):
    model = nn.Sequential(make_model(), nn.BatchNorm1d(3).double())
    optimizer = adam(model)
    train(model, optimizer, [0])
    return model.to(dtype), optimizer


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("key", "dtype", "find"),
    [
        ("model/0.2.weight", torch.float64, lambda model, _: model[0][2].weight),
        ("model/0.2.bias", torch.bfloat16, lambda model, _: model[0][2].bias),
        ("model/0.2.bias", torch.float8_e4m3fn, lambda model, _: model[0][2].bias),
        ("model/1.running_var", torch.float16, lambda model, _: model[1].running_var),
        (
            "optimizer/state/0/exp_avg",
            torch.float32,
            lambda _, each: next(iter(each.state.values()))["exp_avg"],
        ),
    ],
)
def test_nan_does_not_push_out_the_last_sound_checkpoint(store, caplog, background, key, dtype, find):
    model, optimizer = trained(dtype)
    checkpoints = start(store, keep=1)
    checkpoints.save(model=model, optimizer=optimizer, step=1)
    find(model, optimizer).data.view(-1)[-1] = math.nan
    for step in 2, 3:
        checkpoints.save(background, model=model, optimizer=optimizer, step=step)
    assert checkpoints.restore(model=model, optimizer=optimizer) == {"step": 1}
    assert caplog.text.count(f"stored nothing, because '{key}' has turned to NaN") == 2
    checkpoints.save(model=model, optimizer=optimizer, step=4)
    assert checkpoints.restore() == {"step": 4}


@pytest.mark.parametrize("form", [nn.Module.state_dict, lambda model: list(model.parameters())])
def test_nan_in_weights_saved_as_plain_values_after_a_resume(store, tmp_path, form):
    before, model = DirectoryStore(tmp_path / "before"), make_model()
    start(before).save(weights=form(model), step=1)
    model[0].weight.data.fill_(math.nan)
    start(store, before).save(weights=form(model), step=2)
    assert start(store, before).restore()["step"] == 1


def test_masks_placeholders_and_metrics_are_no_divergence(store, caplog):
    model, checkpoints = make_model(), start(store)
    model.register_buffer("mask", torch.zeros(2))
    model.register_buffer("unset", torch.tensor(math.nan))
    checkpoints.save(model=model, loss=torch.tensor(1.0), step=1)
    assert "'model/unset' holds NaN" in caplog.text
    model.mask.copy_(torch.tensor([math.inf, -math.inf]))
    checkpoints.save(model=model, loss=torch.tensor(math.nan), step=2)
    assert "stored nothing" not in caplog.text
    model[0].bias.data.fill_(math.nan)
    checkpoints.save(model=model, loss=torch.tensor(math.nan), step=3)
    assert checkpoints.restore(model=model)["step"] == 2


def diverge_in_one_shard(topology, path):
    model = shard(topology, make_model())
    checkpoints = Checkpoints(topology, DirectoryStore(path), keep=1)
    checkpoints.save(model=model, step=1)
    if topology.rank == 1:
        model[0].weight.detach().to_local()[0, 0] = math.nan
    checkpoints.save(model=model, step=2)
    return checkpoints.restore(model=model)


def test_nan_in_one_ranks_shard(tmp_path):
    assert run_ranks(diverge_in_one_shard, tmp_path) == [{"step": 1}] * 2
