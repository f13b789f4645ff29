"""Weights that have not changed are written once, and live as long as a checkpoint needs them."""

import copy
import random
import shutil

import pytest
import torch
from torch import nn
from training.ranks import alone, assert_same, run_ranks

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.storage.checkpoints import layout
from metaflow_extensions.multinode.storage.checkpoints.history import History
from metaflow_extensions.multinode.training.checkpoint import Checkpoints, DirectoryStore, catalog
from metaflow_extensions.multinode.training.parallel import full_state_dict, shard


def large_model(seed=0):
    """Four layers of 1 MiB, and a small head."""
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)), nn.Linear(512, 2))


def change(module):
    for parameter in module.parameters():
        parameter.detach().add_(1)


def data_sizes(path):
    return {file: file.stat().st_size for file in path.glob("**/*.data")}


def loaded(path, which=None):
    model = large_model(seed=99)
    catalog.load(History([DirectoryStore(path)], which), {"model": model})
    return dict(model.state_dict())


def tune_the_head(topology, path, is_sharded):
    model = shard(topology, large_model()) if is_sharded else large_model()
    checkpoints, written, seen = Checkpoints(topology, DirectoryStore(path)), [], {}
    for step in range(5):
        change(model[-1])
        checkpoints.save(model=model, background=step % 2 == 1)
        checkpoints.wait()
        if topology.is_main:
            written.append(sum(size for file, size in data_sizes(path).items() if file not in seen))
            seen = data_sizes(path)
    return written, full_state_dict(topology, model) if is_sharded else dict(model.state_dict())


@pytest.mark.parametrize("is_sharded", [False, True])
def test_later_saves_write_what_changed_and_outlive_the_first(tmp_path, is_sharded):
    (written, weights), _ = run_ranks(tune_the_head, tmp_path, is_sharded)
    assert all(0 < size < written[0] / 20 for size in written[1:])
    assert [(each / layout.MANIFEST).exists() for each in sorted(tmp_path.iterdir())] == [False, True, True]
    assert_same(loaded(tmp_path), weights)


def test_every_kept_checkpoint_stays_whole_whatever_changes(tmp_path):
    chance, model, store, saved = random.Random(0), large_model(), DirectoryStore(tmp_path), {}
    checkpoints = Checkpoints(alone(), store)
    for _ in range(25):
        if chance.random() < 0.2:  # as after a restart
            checkpoints = Checkpoints(alone(), store)
        for layer in chance.sample(list(model), chance.choice([0, 1, 1, 2, 5])):
            change(layer)
        checkpoints.save(model=model)
        kept = layout.complete(store)
        saved[kept[0]] = copy.deepcopy(dict(model.state_dict()))
        for folder in kept:
            assert all(each.equal(saved[folder][key]) for key, each in loaded(tmp_path, folder).items())
        indexes = [layout.read_index(store, each, layout.read_manifest(store, each), 0) for each in kept]
        borrowed = {chunk.file[:17] for index in indexes for chunk in index.values() if "/" in chunk.file}
        assert {each.name for each in tmp_path.iterdir()} == {*kept, *borrowed}


def test_one_changed_element_is_saved(tmp_path):
    model, checkpoints = large_model(), Checkpoints(alone(), DirectoryStore(tmp_path))
    checkpoints.save(model=model)
    model[1].weight.data[300, 7] *= -1
    checkpoints.save(model=model)
    assert_same(loaded(tmp_path), dict(model.state_dict()))


@pytest.mark.parametrize("delete", [shutil.rmtree, lambda folder: (folder / "rank-00000.data").unlink()])
def test_a_deleted_file_is_reported_and_the_next_save_does_without_it(tmp_path, delete):
    model, checkpoints = large_model(), Checkpoints(alone(), DirectoryStore(tmp_path))
    checkpoints.save(model=model)
    [first] = tmp_path.iterdir()
    checkpoints.save(model=model)
    delete(first)
    with pytest.raises(GangError, match=f"damaged.*{first.name}/rank-00000.data is missing"):
        loaded(tmp_path)
    checkpoints.save(model=model)
    assert_same(loaded(tmp_path), dict(model.state_dict()))


def test_a_tag_and_a_resumed_run_have_files_of_their_own(tmp_path):
    model, first, second = large_model(), tmp_path / "first", tmp_path / "second"
    checkpoints = Checkpoints(alone(), DirectoryStore(first))
    checkpoints.save(model=model)
    checkpoints.save("best", model=model)
    resumed = Checkpoints(alone(), DirectoryStore(second), [DirectoryStore(first)])
    resumed.restore(model=model)
    resumed.save(model=model)
    shutil.rmtree(next(first.glob("0*")))
    assert_same(loaded(first, "best"), dict(model.state_dict()))
    shutil.rmtree(first)
    assert_same(loaded(second), dict(model.state_dict()))
