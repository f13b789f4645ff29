"""The stored layouts stay readable, and damage to them is never loaded."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from training.ranks import adam, alone, assert_same, make_model, run_ranks, train, trained_alone

from metaflow_extensions.multinode.gang.errors import GangError, PeerError
from metaflow_extensions.multinode.storage.checkpoints import layout
from metaflow_extensions.multinode.training.checkpoint import (
    Checkpoints,
    DirectoryStore,
    load_checkpoint,
    reading,
)
from metaflow_extensions.multinode.training.parallel import full_state_dict, shard

# Two FSDP2 ranks wrote each: `make_model()` with `adam`, after step 0 of `train`.
STORED = {version: Path(__file__).parent / f"checkpoint_v{version}" for version in (1, 2)}


def flip(path, position, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)


@pytest.mark.parametrize("version", STORED)
def test_each_version_stays_readable(version):
    model = make_model(seed=99)
    optimizer = adam(model)
    assert load_checkpoint(DirectoryStore(STORED[version]), model=model, optimizer=optimizer) == {"step": 1}
    train(model, optimizer, [1])
    assert_same(dict(model.state_dict()), trained_alone(2), 1e-9)


def carry_on(topology, path):
    model = shard(topology, make_model(seed=99))
    objects = {"model": model, "optimizer": adam(model)}
    checkpoints = Checkpoints(topology, DirectoryStore(path), [DirectoryStore(STORED[1])])
    for step in 1, 2:
        assert checkpoints.restore(**objects) == {"step": step}
        train(*objects.values(), [step], topology.rank, 2)
        checkpoints.save(**objects, step=step + 1)
    assert_same(full_state_dict(topology, model), trained_alone(3), 1e-9)


def test_a_gang_carries_on_from_version_1(tmp_path):
    run_ranks(carry_on, tmp_path)


def shorten(path):
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize("version", STORED)
@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("manifest.json", lambda path: path.write_text('{"version": 3}'), "layout version 3.*Upgrade"),
        ("manifest.json", lambda path: path.write_text('{"version": 1}'), "damaged.*manifest"),
        ("manifest.json", lambda path: path.write_text("[]"), "damaged.*manifest"),
        ("manifest.json", lambda path: path.write_text(""), "damaged.*manifest"),
        ("manifest.json", shorten, "damaged.*manifest"),
        ("rank-00001.data", Path.unlink, "damaged.*rank-00001.data is missing"),
        ("rank-00001.data", lambda path: path.write_bytes(b"x"), "damaged.*too short"),
        ("rank-00000.data", shorten, "damaged.*too short"),
        ("rank-00001.data", shorten, "damaged.*too short"),
    ],
)
def test_an_unreadable_checkpoint_is_an_error_and_changes_nothing(tmp_path, version, name, damage, message):
    shutil.copytree(STORED[version], tmp_path, dirs_exist_ok=True)
    damage(next(tmp_path.iterdir()) / name)
    model = make_model()
    with pytest.raises(GangError, match=message):
        Checkpoints(alone(), DirectoryStore(tmp_path)).restore(model=model)
    assert_same(dict(model.state_dict()), trained_alone(0))


def test_a_flipped_bit_in_any_stored_tensor_changes_no_object(tmp_path):
    model = make_model(width=2)[:1]
    optimizer = adam(model)
    model(torch.ones(5).double()).sum().backward()
    optimizer.step()
    checkpoints = Checkpoints(alone(), DirectoryStore(tmp_path))
    checkpoints.save(model=model, optimizer=optimizer, step=1, seen=torch.arange(3))
    [folder] = tmp_path.iterdir()
    table = json.loads((folder / "manifest.json").read_text())["tables"]["0"]
    starts = [entry["chunks"][0]["start"] for entry in table.values()]
    fresh = make_model(seed=1, width=2)[:1]
    objects, before = {"model": fresh, "optimizer": adam(fresh)}, copy.deepcopy(fresh.state_dict())
    generator = torch.get_rng_state()
    for position in {*starts, *(start - 1 for start in starts)}:
        flip(folder / "rank-00000.data", position)
        with pytest.raises(GangError, match=r"is damaged.*does not match its checksum"):
            checkpoints.restore(**objects)
        flip(folder / "rank-00000.data", position)
    assert_same((fresh.state_dict(), torch.get_rng_state()), (before, generator))
    assert not objects["optimizer"].state
    assert checkpoints.restore(**objects)["step"] == 1


def test_any_flipped_bit_in_a_manifest_is_damage(tmp_path):
    store = DirectoryStore(tmp_path)
    Checkpoints(alone(), store).save(step=1)
    [manifest] = tmp_path.glob("*/manifest.json")
    for position in range(manifest.stat().st_size):
        for bit in range(8) if position < 40 else [position % 8]:
            flip(manifest, position, bit)
            with pytest.raises(GangError, match="is damaged"):
                load_checkpoint(store)
            flip(manifest, position, bit)


def test_reads_that_begin_and_end_inside_checked_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_SLAB_BYTES", 700_000)
    saved, loaded = nn.Linear(1001, 701, bias=False), nn.Linear(1001, 701, bias=False)
    store = DirectoryStore(tmp_path)
    Checkpoints(alone(), store).save(model=saved)
    load_checkpoint(store, model=loaded)
    assert_same(loaded.weight, saved.weight)
    [data] = tmp_path.glob("*/*.data")
    for position in layout.CHECKED_BYTES - 1, layout.CHECKED_BYTES, saved.weight.nbytes - 1:
        flip(data, position)
        with pytest.raises(GangError, match=r"'model/weight' in .* does not match"):
            load_checkpoint(store, model=loaded)
        flip(data, position)


def test_a_damaged_older_checkpoint_stops_neither_saves_nor_restores_of_objects(tmp_path, caplog):
    store = DirectoryStore(tmp_path)
    Checkpoints(alone(), store).save(step=1)
    next(tmp_path.glob("*/manifest.json")).write_text("{")
    checkpoints = Checkpoints(alone(), store)
    checkpoints.save(model=make_model(), step=2)
    assert checkpoints.restore(model=make_model()) == {"step": 2}
    assert "is damaged" in caplog.text


def restore_damaged_shard(topology, path):
    model = shard(topology, make_model(seed=99))
    with pytest.raises(GangError, match=r"failed on rank 1: .* is damaged") as raised:
        Checkpoints(topology, DirectoryStore(path)).restore(model=model)
    assert_same(full_state_dict(topology, model), dict(make_model(seed=99).state_dict()))
    return isinstance(raised.value, PeerError)


def test_damage_that_one_rank_finds_stops_all(tmp_path):
    shutil.copytree(STORED[2], tmp_path, dirs_exist_ok=True)
    flip(next(tmp_path.glob("*/rank-00001.data")), 3)
    assert run_ranks(restore_damaged_shard, tmp_path) == [True, False]
