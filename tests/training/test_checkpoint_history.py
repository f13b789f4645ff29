"""Which checkpoint a restore takes and which are kept, with other names and NaN in between."""

import io
import itertools
import math
import re

import pytest
import torch
from torch import nn
from training.ranks import adam, alone, assert_same, make_model, run_ranks, train

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.training.checkpoint import Checkpoints, DirectoryStore, load_checkpoint
from metaflow_extensions.multinode.training.checkpoint.checkpoints import Elsewhere
from metaflow_extensions.multinode.training.checkpoint.models import Partly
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


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize("tag", [None, "best"])
@pytest.mark.parametrize("names", [["model"], []])
def test_a_checkpoint_that_lacks_an_earlier_ones_value_is_refused(store, tmp_path, names, tag, is_resumed):
    before, model = DirectoryStore(tmp_path / "before"), make_model(2)
    start(before if is_resumed else store).save(tag, model=make_model(0), epoch=3, step=15)
    for step in 16, 17, 18:
        start(store, before).save(tag, model=make_model(1), step=step)
    objects = dict.fromkeys(names, model)
    with pytest.raises(GangError, match=r"lacks \['epoch'\], which the earlier 00000001") as refusal:
        start(store, before).restore(None, tag, **objects)
    assert_same(model.state_dict(), make_model(2).state_dict())

    newest = re.search(r"restore\('FLOW/RUN/STEP', '(.*?)'", str(refusal.value))[1]
    source = Elsewhere(lambda: [str(tmp_path / "own"), str(tmp_path / "before")], DirectoryStore)
    assert start(DirectoryStore(tmp_path / "new")).restore(source, newest, **objects) == {"step": 18}


def test_a_source_that_lacks_a_value_serves_for_fine_tuning_and_not_to_continue(store, tmp_path):
    before, model = DirectoryStore(tmp_path / "before"), make_model()
    source, optimizer = Elsewhere(lambda: [str(tmp_path / "before")], DirectoryStore), adam(model)
    start(before).save(model=model, optimizer=optimizer, epoch=3)
    start(before).save(model=model, optimizer=optimizer)
    with pytest.raises(GangError, match=r"lacks \['epoch'\]"):
        start(store).restore(source, model=model, optimizer=optimizer)
    assert start(store).restore(source, model=Partly(model, ())) == load_checkpoint(before, model=model) == {}
    start(before).save(model=model)
    assert start(store).restore(source, model=model) == {}


def test_a_checkpoint_gives_way_to_those_that_have_all_its_names(store):
    checkpoints = start(store, keep=1)
    checkpoints.save(step=1)
    checkpoints.save(step=2, loss=0.5)
    checkpoints.save(step=3)
    assert numbers(store) == [2, 3]
    assert load_checkpoint(store) == {"step": 3}


def test_a_damaged_checkpoint_behind_one_of_other_names_is_not_passed_over(store):
    start(store).save(epoch=3)
    start(store).save(best=make_model())
    store.path_of(store.list()[0]).write_text("{")
    with pytest.raises(GangError, match=r"00000001.* is damaged"):
        start(store).restore()


@pytest.mark.parametrize("tag", [None, "best"])
@pytest.mark.parametrize("calls_allowed", [0, 1])
def test_a_machine_that_was_given_up_commits_and_prunes_nothing(store, tag, calls_allowed):
    start(store).save(tag, step=1)
    # The new main node's save is under way.
    store.put(f"{'tags/best/' if tag else ''}00000002-0123abcd/started", io.BytesIO())
    before, calls = store.list(), itertools.count()

    def fence():
        if next(calls) >= calls_allowed:
            raise GangError("given up")

    with pytest.raises(GangError, match="given up"):
        Checkpoints(alone(), store, keep=1, fence=fence).save(tag, step=2)
    assert calls_allowed or store.list() == before
    assert start(store).restore(None, tag) == {"step": 1}


def test_other_names_do_not_hide_the_run_before(store, tmp_path):
    before, model = DirectoryStore(tmp_path / "before"), make_model()
    start(before).save(model=model, step=1)
    start(store, before).save(best=model)
    assert start(store, before).restore(model=model) == start(store, before).restore() == {"step": 1}
    assert load_checkpoint(store, before, model=model) == {"step": 1}


def test_a_gang_that_dies_before_its_first_full_checkpoint_starts_afresh(store):
    model, first = make_model(), start(store)
    objects = {"model": model, "optimizer": adam(model)}
    assert first.restore(**objects) == {}
    first.save(best=model, loss=0.5)
    assert start(store).restore(**objects) == {}
    with pytest.raises(GangError, match="has no 'model'"):
        load_checkpoint(store, model=model)


@pytest.mark.parametrize("form", [lambda each: each, lambda each: each.state_dict()])
def test_training_that_was_saved_under_other_names_is_not_begun_again(store, form):
    model, first = make_model(), start(store)
    objects = {"model": model, "optimizer": adam(model)}
    first.restore(**objects)
    first.save(net=form(model), opt=form(objects["optimizer"]), epoch=9)
    with pytest.raises(GangError, match=r"has no 'model', only \['epoch', 'net', 'opt'\]"):
        start(store).restore(**objects)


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
def test_nan_in_a_weight_fails_and_leaves_the_last_sound_checkpoint(store, background, key, dtype, find):
    model, optimizer = trained(dtype)
    checkpoints = start(store, keep=1)
    checkpoints.save(model=model, optimizer=optimizer, step=1)
    find(model, optimizer).data.view(-1)[-1] = math.nan
    with pytest.raises(GangError, match=f"'{key}' has turned to NaN"):
        checkpoints.save(background=background, model=model, optimizer=optimizer, step=2)
        checkpoints.wait()
    assert checkpoints.restore(model=model, optimizer=optimizer) == {"step": 1}
    checkpoints.save(model=model, optimizer=optimizer, step=4)
    assert checkpoints.restore() == {"step": 4}


@pytest.mark.parametrize("tag", [None, "best"])
@pytest.mark.parametrize("form", [torch.compile, nn.Module.state_dict, lambda model: [*model.parameters()]])
def test_nan_in_a_trained_weight_fails_the_first_save_too(store, form, tag):
    model = make_model()
    model[0].weight.data.fill_(math.nan)
    with pytest.raises(GangError, match=r"'weights/0(\.weight)?' has turned to NaN"):
        start(store).save(tag, weights=form(model))
    assert not store.list()


def test_a_frozen_weight_may_hold_nan_and_may_not_turn_to_it(store, tmp_path):
    before, average = DirectoryStore(tmp_path / "before"), make_model().requires_grad_(False)
    average[0].bias.fill_(math.nan)
    start(before).save(average=average, step=1)
    start(store, before).save(average=average, step=2)
    average[0].weight.fill_(math.nan)
    with pytest.raises(GangError, match=r"'average/0\.weight' has turned to NaN"):
        start(store, before).save(average=average, step=3)
    assert start(store, before).restore() == {"step": 2}


def test_nan_in_a_metric_is_only_a_value(store):
    model, checkpoints = make_model(), start(store)
    names = "mask", "accuracy", "weight", "running_mean"
    for name in names:
        model.register_buffer(name, torch.zeros(2))
    checkpoints.save(model=model, loss=torch.tensor(1.0), step=1)
    for name in names:
        model.get_buffer(name).copy_(torch.tensor([-math.inf, math.nan]))
    checkpoints.save(model=model, loss=torch.tensor(math.nan), step=2)
    model.accuracy.zero_()
    assert checkpoints.restore(model=model)["step"] == 2
    assert model.accuracy.isnan().tolist() == [False, True]


def diverge_in_one_shard(topology, path):
    model = shard(topology, make_model())
    checkpoints = Checkpoints(topology, DirectoryStore(path), keep=1)
    checkpoints.save(model=model, step=1)
    if topology.rank == 1:
        model[0].weight.detach().to_local()[0, 0] = math.nan
    with pytest.raises(GangError, match=r"'model/0\.weight' has turned to NaN"):
        checkpoints.save(model=model, step=2)
    return checkpoints.restore(model=model)


def test_nan_in_one_ranks_shard(tmp_path):
    assert run_ranks(diverge_in_one_shard, tmp_path) == [{"step": 1}] * 2
