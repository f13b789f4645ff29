"""The stored layouts stay readable, and damage to them is never loaded."""

import copy
import hashlib
import itertools
import random
import shutil
import struct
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
    checksums,
    load_checkpoint,
    reading,
)
from metaflow_extensions.multinode.training.parallel import full_state_dict, shard

# Two FSDP2 ranks wrote each: `make_model()` with `adam`, after step 0 of `train`.
STORED = {version: Path(__file__).parent / f"checkpoint_v{version}" for version in (1, 2, 3)}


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
    for version in 2, 3:
        assert Checkpoints(topology, DirectoryStore(STORED[version])).restore(**objects) == {"step": 1}
        assert_same(full_state_dict(topology, model), trained_alone(1), 1e-9)
        train(*objects.values(), [5], topology.rank, 2)
    checkpoints = Checkpoints(topology, DirectoryStore(path), [DirectoryStore(STORED[1])])
    for step in 1, 2:
        assert checkpoints.restore(**objects) == {"step": step}
        train(*objects.values(), [step], topology.rank, 2)
        checkpoints.save(**objects, step=step + 1)
    assert_same(full_state_dict(topology, model), trained_alone(3), 1e-9)


def test_a_gang_carries_on_from_each_version(tmp_path):
    run_ranks(carry_on, tmp_path)


def shorten(path):
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize("version", STORED)
@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("manifest.json", lambda path: path.write_text('{"version": 4}'), "layout version 4.*Upgrade"),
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
    store = DirectoryStore(tmp_path)
    index = layout.read_index(store, folder.name, layout.read_manifest(store, folder.name), 0)
    starts = [chunk.start for chunk in index.values()]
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


@pytest.mark.parametrize("name", ["manifest.json", "rank-00000.index"])
def test_any_flipped_bit_in_a_manifest_or_an_index_is_damage(tmp_path, name):
    store = DirectoryStore(tmp_path)
    Checkpoints(alone(), store).save(step=1)
    [manifest] = tmp_path.glob(f"*/{name}")
    for position in range(manifest.stat().st_size):
        for bit in range(8) if position < 40 else [position % 8]:
            flip(manifest, position, bit)
            with pytest.raises(GangError, match="is damaged"):
                load_checkpoint(store)
            flip(manifest, position, bit)


@pytest.mark.parametrize("other", ["rank-00000.index", None])
def test_an_index_that_is_missing_or_another_ranks_is_damage(tmp_path, other):
    folder = next(shutil.copytree(STORED[3], tmp_path / "copy").iterdir())
    (folder / "rank-00001.index").unlink()
    if other:
        shutil.copy(folder / other, folder / "rank-00001.index")
    with pytest.raises(GangError, match=r"damaged.*rank-00001\.index"):
        load_checkpoint(DirectoryStore(folder.parent), model=make_model())


def reference_checksum(block):
    """As docs/formats.md has it."""
    noise = hashlib.shake_128(b"metaflow-multinode").digest(32768)
    rows, sums = len(block) // 16384 if len(block) >= 131072 else 0, b""
    for row in (block[at * 16384 : (at + 1) * 16384] for at in range(rows)):
        for words, factors in (row, noise[:16384]), (row[-4:] + row[:-4], noise[16384:]):
            pairs = zip(struct.unpack("<2048Q", words), struct.unpack("<2048Q", factors), strict=True)
            sums += (sum(word * factor for word, factor in pairs) % 2**64).to_bytes(8, "little")
    return hashlib.sha256(sums + block[rows * 16384 :]).hexdigest()[:16]


@pytest.mark.parametrize("size", [1, 131071, 131072, 200_001, 1 << 20, (2 << 20) + 5])
@pytest.mark.parametrize("start", [0, 3])
def test_checksums_are_those_of_the_format(size, start):
    data = random.Random(size).randbytes(start + size)
    expected = "".join(
        reference_checksum(data[at : at + (1 << 20)]) for at in range(start, len(data), 1 << 20)
    )
    assert checksums.of_memory(memoryview(bytearray(data))[start:]) == expected
    assert checksums.of_tensor(torch.frombuffer(bytearray(data), dtype=torch.uint8)[start:]) == expected


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_changes_that_cancel_in_a_plain_sum_change_the_checksum(dtype):
    base = torch.arange(1 << 16).remainder(97).add(1).to(dtype)
    others = [base, -base, base.flip(0), base.roll(1 << 13), base * 2]
    for first, second in itertools.combinations(range(12), 2):
        for factors in [-1, -1], [2, 0.5]:
            others.append(base.clone())
            others[-1][[first, second]] *= torch.tensor(factors, dtype=dtype)
    assert len(set(map(checksums.of_tensor, others))) == len(others)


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
    shutil.copytree(STORED[3], tmp_path, dirs_exist_ok=True)
    flip(next(tmp_path.glob("*/rank-00001.data")), 3)
    assert run_ranks(restore_damaged_shard, tmp_path) == [True, False]
