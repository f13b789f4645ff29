"""How often, and in how many requests, a restore reads the store."""

import gc
import os

import psutil
import pytest
import torch
from torch import nn
from training.ranks import alone, assert_same, run_ranks

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.machine import memory
from metaflow_extensions.multinode.training.checkpoint import Checkpoints, DirectoryStore


class Counting:
    """A store whose files, like those of S3, cannot be mapped into memory."""

    def __init__(self, path):
        self.store, self.lengths = DirectoryStore(path), []

    def __getattr__(self, name):
        return getattr(self.store, name)

    def get(self, key, target, start=0, length=None):
        if key.endswith(".data"):
            self.lengths.append(length)
        self.store.get(key, target, start, length)


def layers(seed, count, width):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


@pytest.mark.parametrize(("room", "readings"), [(1 << 30, 1), (1 << 20, 2)])
def test_a_model_is_read_twice_only_without_room_to_hold_it(tmp_path, monkeypatch, room, readings):
    monkeypatch.setattr(memory, "to_spare", lambda ranks: room)
    saved, model, store = layers(0, 3, 1024), layers(1, 3, 1024), Counting(tmp_path)
    checkpoints = Checkpoints(alone(), store)
    checkpoints.save(model=saved)
    checkpoints.restore(model=model)
    assert_same(model.state_dict(), saved.state_dict())
    [file] = tmp_path.glob("*/*.data")
    assert round(sum(store.lengths) / file.stat().st_size) == readings

    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(GangError, match="does not match its checksum"):
        checkpoints.restore(model=(untouched := layers(1, 3, 1024)))
    assert_same(untouched.state_dict(), layers(1, 3, 1024).state_dict())


def test_many_small_tensors_take_few_requests(tmp_path):
    saved, model, store = layers(0, 500, 3), layers(1, 500, 3), Counting(tmp_path)
    checkpoints = Checkpoints(alone(), store)
    checkpoints.save(model=saved)
    checkpoints.restore(model=model)
    assert_same(model.state_dict(), saved.state_dict())
    assert len(store.lengths) < 10


def test_a_restored_value_does_not_depend_on_its_file(tmp_path):
    saved, model, checkpoints = (
        layers(0, 1, 1024),
        layers(1, 1, 1024),
        Checkpoints(alone(), DirectoryStore(tmp_path)),
    )
    checkpoints.save("best", model=saved, plain=torch.ones(1 << 18))
    values = checkpoints.restore(None, "best", model=model)
    [file] = tmp_path.glob("tags/best/*/*.data")
    file.write_bytes(bytes(file.stat().st_size))
    assert_same((model.state_dict(), values["plain"]), (saved.state_dict(), torch.ones(1 << 18)))
    assert str(file) not in {each.path for each in psutil.Process().memory_maps()}


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was_also_after_an_error(tmp_path, is_enabled):
    checkpoints = Checkpoints(alone(), DirectoryStore(tmp_path))
    (gc.enable if is_enabled else gc.disable)()
    try:
        checkpoints.save(step=1)
        with pytest.raises(GangError, match="No checkpoint has all"):
            checkpoints.restore(model=layers(0, 1, 3))
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def save_an_object_that_forks(topology, path):
    class Forking(nn.Module):
        def get_extra_state(self):
            if not (child := os.fork()):
                os._exit(gc.isenabled())
            seen.append((gc.isenabled(), bool(os.waitpid(child, 0)[1])))

    seen = []
    Checkpoints(topology, DirectoryStore(path)).save(loader=Forking())
    return seen


def test_a_worker_that_starts_during_a_save_collects_garbage(tmp_path):
    assert run_ranks(save_an_object_that_forks, tmp_path, nodes=1) == [[(False, True)]]
