"""Checkpoints in a gang of one: what can be stored, the layout, pruning and errors."""

import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from training.ranks import adam, alone, assert_same, make_model, train, trained_alone

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.training.checkpoint import (
    Checkpoints,
    DirectoryStore,
    load_checkpoint,
    reading,
)


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path)


@pytest.fixture
def checkpoints(store):
    return Checkpoints(alone(), store)


def test_a_first_start_changes_nothing(checkpoints, store):
    model = make_model()
    optimizer = adam(model)
    assert checkpoints.restore(model=model, optimizer=optimizer) == {}
    assert not optimizer.state
    assert_same(dict(model.state_dict()), trained_alone(0))
    with pytest.raises(GangError, match="no complete checkpoint"):
        load_checkpoint(store, model=model)


@pytest.mark.parametrize("background", [False, True])
def test_tensors_of_every_kind(checkpoints, background, monkeypatch):
    monkeypatch.setattr(reading, "_SLAB_BYTES", 50)
    grid = torch.arange(60.0).view(3, 4, 5)
    tensors = {
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 3),
        "flags": torch.tensor([True, False, True]),
        "bfloat": grid.bfloat16(),
        "strided": grid.permute(2, 0, 1)[::2],
        "single": grid[:1, 0, 2],
        "expanded": torch.ones(1).expand(4),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "sparse": torch.eye(3).to_sparse(),
        "parameter": nn.Parameter(torch.ones(2)),
        "a/b": torch.tensor(1),
        "a": {"b": torch.tensor(2)},
    }
    checkpoints.save(tensors=tensors, bare=grid, boxed=SimpleNamespace(grid=grid), background=background)
    values = checkpoints.restore()
    assert_same([values["tensors"], values["bare"], values["boxed"].grid], [tensors, grid, grid])


def test_plain_values_keep_their_types(checkpoints):
    values = {"step": 5, "best": None, "seen": {1: (2, {3})}, "empty": {}, "kind": nn.Linear, "self": "x"}
    checkpoints.save(model=make_model(), **values)
    assert checkpoints.restore() == values


def test_an_optimizer_saved_before_its_first_step(checkpoints):
    model = make_model()
    optimizer = adam(model)
    checkpoints.save(model=model, optimizer=optimizer)
    assert not optimizer.state
    train(model, optimizer, range(2))
    checkpoints.restore(model=model, optimizer=optimizer)
    train(model, optimizer, range(2))
    assert_same(dict(model.state_dict()), trained_alone(2))


def test_wrappers_tied_weights_and_lazy_layers(checkpoints):
    def build(first):
        model = nn.Sequential(first, nn.Linear(3, 3), nn.Linear(3, 3))
        model[2].weight = model[1].weight
        return model

    saved, loaded = build(nn.Linear(2, 3)), build(nn.LazyLinear(3))
    checkpoints.save(model=torch.compile(saved, backend="eager"), loss=nn.MSELoss())
    checkpoints.restore(model=loaded, loss=nn.MSELoss())
    assert_same(loaded.state_dict(), saved.state_dict())
    assert loaded[2].weight is loaded[1].weight


def test_a_state_dict_loads_into_a_model_in_inference_mode(checkpoints, store):
    checkpoints.save(model=trained_alone(1), extra=torch.ones(2))
    with torch.inference_mode():
        model = make_model()
        assert_same(load_checkpoint(store, model=model), {"extra": torch.ones(2)})
    assert_same(dict(model.state_dict()), trained_alone(1))


def test_only_restoring_objects_rewinds_the_random_generators(checkpoints, store):
    model = make_model()
    checkpoints.save(model=model)
    first = torch.rand(3)
    checkpoints.restore()
    load_checkpoint(store, model=model)
    assert not torch.equal(torch.rand(3), first)
    checkpoints.restore(model=model)
    assert torch.equal(torch.rand(3), first)


def test_old_checkpoints_are_pruned_and_other_files_are_not(store, tmp_path):
    (tmp_path / "notes.txt").touch()
    checkpoints = Checkpoints(alone(), store, keep=3)
    for step in range(11):
        checkpoints.save(step=step)
    assert sorted(path.name[:8] for path in tmp_path.iterdir()) == [
        "00000009",
        "00000010",
        "00000011",
        "notes.tx",
    ]
    assert checkpoints.restore() == {"step": 10}


def test_a_failure_to_prune_is_a_warning(store, monkeypatch, caplog):
    def delete(key):
        if key.endswith("/"):
            raise PermissionError("denied")
        DirectoryStore.delete(store, key)

    monkeypatch.setattr(store, "delete", delete)
    checkpoints = Checkpoints(alone(), store, keep=1)
    checkpoints.save(step=1)
    checkpoints.save(step=2)
    assert "could not be deleted: denied" in caplog.text
    assert [key[:8] for key in store.list() if key.endswith("manifest.json")] == ["00000002"]


def test_fallbacks_are_read_in_order_and_never_written(tmp_path, capsys):
    own, empty, newer, older = (DirectoryStore(tmp_path / name) for name in "abcd")
    Checkpoints(alone(), newer).save(run="newer")
    for _ in range(2):
        Checkpoints(alone(), older).save(run="older")
    before = newer.list()
    checkpoints = Checkpoints(alone(), own, (empty, newer, older), keep=1, runs=["9", "8", "7", "6"])
    assert checkpoints.restore() == load_checkpoint(own, empty, newer, older) == {"run": "newer"}
    [line] = capsys.readouterr().out.splitlines()
    assert "checkpoint 00000001-" in line and "of run 7" in line and "afresh, use `run`" in line
    checkpoints.save(run="own")
    assert checkpoints.restore() == {"run": "own"}
    assert (newer.list(), empty.list()) == (before, [])


@pytest.mark.parametrize("then", [Checkpoints.wait, Checkpoints.restore, lambda c: c.save(step=2)])
def test_a_background_error_surfaces_once_at_the_next_call(tmp_path, then):
    (tmp_path / "file").touch()
    checkpoints = Checkpoints(alone(), DirectoryStore(tmp_path / "file"))
    checkpoints.save(step=1, background=True)
    with pytest.raises(GangError, match=r"checkpoint\(step\) failed on rank 0") as raised:
        then(checkpoints)
    assert isinstance(raised.value.__cause__, NotADirectoryError)
    checkpoints.wait()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.save(), "nothing to save"),
        (lambda c: c.save(make_model()), "by name"),
        (lambda c: c.save(**{"a/b": 1}), "identifier"),
        (lambda c: c.save(lock=threading.Lock(), background=True), "'lock' cannot go into a checkpoint"),
        (lambda c: c.restore(step=0), "Plain values are returned"),
        (lambda c: c.restore(net=make_model()), r"has no 'net', only \['model', 'optimizer'\]"),
        (lambda c: c.restore(model=make_model(width=9)), "(?s)'model' does not fit.*size mismatch"),
        (lambda c: c.restore(model=make_model()[:3]), "(?s)'model' does not fit.*4.weight"),
        (lambda c: c.restore(optimizer=adam(make_model(width=9))), "number, order or shape"),
        (lambda c: c.restore(model=make_model().to("meta")), "to_empty"),
        (lambda c: Checkpoints(alone(), None, keep=0), "1 or more"),
    ],
)
def test_bad_calls(checkpoints, call, message):
    model = make_model()
    checkpoints.save(model=model, optimizer=adam(model))
    with pytest.raises(GangError, match=message):
        call(checkpoints)
