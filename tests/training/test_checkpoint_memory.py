"""Checkpoints that the agents keep in memory. The test process is the agents, and each call a round."""

import copy
import dataclasses
import itertools
import os
import sys
from pathlib import Path

import pytest
import torch
from gang_flow import gang_flow
from torch import nn
from training.ranks import adam, alone, assert_same, gpu_marks, make_model, run_ranks, train, trained_alone

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.storage.checkpoints import keeper, layout
from metaflow_extensions.multinode.training.checkpoint import (
    Checkpoints,
    DirectoryStore,
    exchange,
    load_checkpoint,
    pacing,
)
from metaflow_extensions.multinode.training.checkpoint.holding import Shelter
from metaflow_extensions.multinode.training.parallel import ddp, full_state_dict, shard

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files in memory with no name")


class ManifestsOnly(DirectoryStore):
    def path_of(self, key):
        assert not key.endswith((".data", ".index")), key
        return super().path_of(key)


@pytest.fixture
def agent():
    keepers = []

    def start(limit=1 << 26):
        keepers.append(keeper.Keeper("127.0.0.1", limit))
        return keepers[-1].contact

    yield start
    for each in keepers:
        each.close()


@pytest.fixture(autouse=True)
def always_due(monkeypatch):
    """And storing is not."""
    monkeypatch.setattr(pacing.Pacing, "is_time_to_store", lambda _: False)
    monkeypatch.setattr(pacing.Pacing, "has_prompted", True)


def begin(store, contact, round=0, topology=None, alongside=lambda: lambda: None, **options):
    topology = dataclasses.replace(topology or alone(), restart_count=round)
    return Checkpoints(topology, store, shelter=Shelter(*contact, **options), alongside=alongside)


def save(checkpoints, *steps, **more):
    """Returns when they are in memory, which no public call waits for."""
    for step in steps:
        checkpoints.save(background=True, **{"model": make_model(step), "step": step} | more)
    checkpoints._background.wait()


def restored(checkpoints):
    step = checkpoints.restore(model=(model := make_model(99)))["step"]
    assert_same(model.state_dict(), make_model(step).state_dict())
    return step


def stored(path):
    return load_checkpoint(DirectoryStore(path))["step"]


def slots(contact):
    client = keeper.Client("127.0.0.1", *contact)
    return [Path(path) for path in client.open(client.saves()[0][0], None)[1:]]


def test_a_restart_reads_no_data_and_a_retry_needs_no_memory(tmp_path, agent, capsys):
    contact, snapshots = agent(), []
    save(begin(DirectoryStore(tmp_path), contact, alongside=lambda: lambda: snapshots.append(1)), 1)
    assert restored(begin(ManifestsOnly(tmp_path), contact, 1)) == 1
    assert "Restored checkpoint in memory, a copy of 00000001-" in capsys.readouterr().out
    second = begin(ManifestsOnly(tmp_path), contact, 2, alongside=lambda: lambda: snapshots.append(1))
    restored(second)
    save(second, 2, 3, 4)
    assert (len(snapshots), stored(tmp_path), restored(second)) == (1, 1, 4)
    assert restored(begin(ManifestsOnly(tmp_path), contact, 3)) == 4
    assert "Restored checkpoint in memory, newer than 00000001-" in capsys.readouterr().out
    assert restored(begin(DirectoryStore(tmp_path), agent(), 4)) == 1

    last = begin(DirectoryStore(tmp_path), contact, 5, alongside=lambda: lambda: snapshots.append(1))
    restored(last)
    last.wait()
    assert (len(snapshots), stored(tmp_path)) == (2, 4)


@pytest.mark.parametrize(
    ("then", "in_store", "after_restart"),
    [
        (lambda c: c.wait(), 2, 2),
        (lambda c: c.save(model=make_model(3), step=3), 3, 3),
        (lambda c: save(c, 3, loss=0.5), 3, 3),
        (lambda c: c.save(average=make_model(7)), 2, 2),
        (lambda c: (c.save(average=make_model(7)), save(c, 3)), 3, 3),
        (lambda c: [c.save("best", model=make_model(n), background=True) for n in range(3)], 1, 2),
        (lambda c: (c.save("best", model=make_model(7), background=True), c.wait()), 2, 2),
    ],
    ids=["wait", "foreground", "more names", "other names", "after others", "tags", "a tag and wait"],
)
def test_what_is_stored_when_another_call_follows(tmp_path, agent, then, in_store, after_restart):
    store, contact = DirectoryStore(tmp_path), agent()
    save(checkpoints := begin(store, contact), 1, 2)
    then(checkpoints)
    checkpoints._background.wait()
    assert restored(begin(store, agent(), 1)) == in_store
    assert restored(begin(store, contact, 1)) == after_restart


@pytest.mark.parametrize(
    "reason", ["not prompted", "time to store", "stopping", "no restarts", "no room", "no agent"]
)
def test_a_save_is_stored_at_once(tmp_path, agent, monkeypatch, caplog, reason):
    monkeypatch.setattr(pacing.Pacing, "has_prompted", reason != "not prompted")
    monkeypatch.setattr(pacing.Pacing, "is_time_to_store", lambda _: reason == "time to store")
    # The limit has room for one of the two slots.
    port, token = agent(20_000 if reason == "no room" else 1 << 20)
    contact = port, token[::-1] if reason == "no agent" else token
    options = {"may_restart": reason != "no restarts", "is_stopping": lambda: reason == "stopping"}
    save(begin(DirectoryStore(tmp_path), contact, **options), 1, 2, 3)
    assert stored(tmp_path) == restored(begin(DirectoryStore(tmp_path), contact, 1)) == 3
    assert caplog.text.count("No checkpoint is kept in memory") == (reason in ("no room", "no agent"))


@pytest.mark.parametrize(("uses_folders", "since", "step"), [(True, 0, 3), (True, 1, 1), (False, 1, 3)])
def test_memory_is_passed_over_if_a_folder_has_lost_writes(tmp_path, agent, uses_folders, since, step):
    store, contact = DirectoryStore(tmp_path), agent()
    save(begin(store, contact, uses_folders=lambda: uses_folders), 1, 2, 3)
    assert restored(begin(store, contact, 1, folders_whole_since=since)) == step
    assert restored(begin(store, contact, 2)) == step  # What a round has passed over does not come back.


def test_a_rank_that_waits_alone_and_too_late_is_not_told_that_all_is_stored(tmp_path, agent):
    save(checkpoints := begin(DirectoryStore(tmp_path), agent()), 1, 2)
    checkpoints._lingering[0].cast(False)  # as another rank's next save does
    with pytest.raises(GangError, match="on every rank"):
        checkpoints.wait()


def test_the_last_restart_stores_what_it_restores(tmp_path, agent):
    store, contact = DirectoryStore(tmp_path), agent()
    save(begin(store, contact), 1, 2)
    assert restored(begin(store, contact, 1, may_restart=False)) == stored(tmp_path) == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=gpu_marks(1))])
def test_odd_tensors_come_back_from_memory_and_from_the_store(tmp_path, agent, device):
    """Both check on the CPU the checksums that the device took."""
    store, contact = DirectoryStore(tmp_path), agent(1 << 27)
    topology = dataclasses.replace(alone(), device=device)
    noise = torch.randint(256, ((17 << 20) + 20_001,), dtype=torch.uint8, device=device)
    model = nn.Linear(700, 300).to(device, torch.bfloat16)
    odd = {"unaligned": noise[3:], "turned": noise[: 1 << 20].view(512, -1).T, "empty": noise[:0]}
    for name, tensor in (odd | {"scalar": noise[0], "flags": noise[:200_000] > 9}).items():
        model.register_buffer(name, tensor)
    save(begin(store, contact, topology=topology), 1, model=model)
    for source, memory in (ManifestsOnly(tmp_path), contact), (store, agent()):
        target = copy.deepcopy(model)
        target.load_state_dict({key: torch.zeros_like(each) for key, each in model.state_dict().items()})
        begin(source, memory, 1, topology).restore(model=target)
        assert all(map(torch.equal, target.state_dict().values(), model.state_dict().values()))


def test_damaged_memory_is_neither_restored_nor_stored(tmp_path, agent, caplog):
    store, contact = DirectoryStore(tmp_path), agent()
    save(begin(store, contact), 1, 2)
    for slot in slots(contact):
        with slot.open("r+b") as file:
            file.write(b"damage")
    checkpoints = begin(store, contact, 1)
    assert restored(checkpoints) == 1
    checkpoints.wait()
    assert stored(tmp_path) == 1 and "does not match its checksum" in caplog.text


def test_a_save_that_fails_leaves_the_one_in_memory(tmp_path, agent):
    store, contact, diverged = DirectoryStore(tmp_path), agent(), make_model()
    diverged[0].bias.data.fill_(torch.nan)
    save(checkpoints := begin(store, contact), 1, 2)
    for _ in range(2):
        with pytest.raises(GangError, match="has turned to NaN"):
            save(checkpoints, 3, model=diverged)
    assert restored(begin(store, contact, 1)) == 2


@pytest.mark.parametrize(
    ("age", "is_stored", "last_unstored"), [(838, False, 59), (10**7, False, 599), (10**7, True, 601)]
)
def test_storing_keeps_its_pace_over_restarts(monkeypatch, age, is_stored, last_unstored):
    monkeypatch.undo()
    clock = itertools.repeat(2)
    first, second = (pacing.Pacing(alone(), -age, lambda: next(clock)) for _ in range(2))
    assert first.is_time_to_store()
    first.note_stored(began=0)
    second.resume(first.export(), is_stored)
    clock = iter([last_unstored, last_unstored + 1])
    assert [second.is_time_to_store(), second.is_time_to_store()] == [False, True]


def one_round(topology, path, contacts, round, wrap, steps, reads_store=False):
    """Restores, and saves after each step. Returns the step that it began at."""
    pacing.Pacing.is_time_to_store, pacing.Pacing.has_prompted = lambda _: False, True
    model = wrap(topology, make_model(seed=round))
    objects, store = {"model": model, "optimizer": adam(model)}, DirectoryStore(path)
    store = store if reads_store or not round else ManifestsOnly(path)
    checkpoints = begin(store, contacts[topology.node_rank], round, topology, has_spares=True)
    state = checkpoints.restore(**objects) or {"step": 0, "own": topology.rank}
    assert state["own"] == topology.rank
    assert_same(full_state_dict(topology, model), trained_alone(state["step"]), 1e-9)
    for step in range(state["step"], state["step"] + steps):
        train(*objects.values(), [step], topology.rank, topology.world_size)
        checkpoints.save(background=True, **objects, step=step + 1, own=topology.rank)
    checkpoints._background.wait()
    return state["step"]


def test_a_spare_gets_its_shards_from_the_next_node_and_all_ranks_get_one_step(tmp_path, agent):
    contacts = [agent(), agent(), agent()]
    assert run_ranks(one_round, tmp_path, contacts, 0, shard, 3, nodes=3) == [0] * 3
    contacts[1] = agent()
    assert run_ranks(one_round, tmp_path, contacts, 1, shard, 1, nodes=3) == [3] * 3
    # Only the store can reshard, so it gets what was in memory.
    assert run_ranks(one_round, tmp_path, contacts, 2, ddp, 1, True, nodes=3) == [4] * 3
    assert stored(tmp_path) == 4
    # With a node and its neighbour gone, the others' memory is no use.
    contacts[:2] = agent(), agent()
    assert run_ranks(one_round, tmp_path, contacts, 3, ddp, 0, True, nodes=3) == [4] * 3


def save_replicas(topology, path, contact):
    pacing.Pacing.is_time_to_store, pacing.Pacing.has_prompted = lambda _: False, True
    exchange._VOTE_POLL_S = 0.01
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
    checkpoints = begin(DirectoryStore(path), contact, topology=topology)
    for step in 1, 2:
        model[0].weight.data[5, 5] = step * (topology.rank == 2)
        checkpoints.save(background=True, model=model, step=step)
    if topology.is_main:  # The others' own threads are elsewhere.
        checkpoints.wait()
        assert len(layout.complete(DirectoryStore(path))) == 2
    ddp(topology, make_model())
    model[0].weight.data.zero_()
    Checkpoints(topology, DirectoryStore(path)).restore(model=model)
    return model[0].weight[5, 5].item()


def test_a_node_has_one_copy_of_what_its_ranks_have_alike_and_any_rank_can_have_it_stored(tmp_path, agent):
    contact = agent()
    assert run_ranks(save_replicas, tmp_path, contact, nodes=1, procs=3) == [0, 0, 2]
    assert [slot.stat().st_blocks * 512 >> 20 for slot in slots(contact)] == [5, 5]


def test_an_agent_answers_only_its_gang_and_leaves_nothing(tmp_path):
    kept = keeper.Keeper("127.0.0.1", 1 << 20)
    save(begin(DirectoryStore(tmp_path), kept.contact), 1)
    [slot] = slots(kept.contact)
    assert os.readlink(slot).startswith("/memfd:") and slot.stat().st_nlink == 0
    with pytest.raises(OSError):
        keeper.Client("127.0.0.1", kept.contact[0], "0" * 32).saves()
    kept.close()
    assert not slot.exists()


def test_a_gang_restarts_from_memory_unless_its_folder_went_back(local):
    body = """
        import torch
        from metaflow_extensions.multinode.training.checkpoint import pacing
        pacing.Pacing.is_time_to_store = lambda _: False
        model, folder = torch.nn.Linear(1, 1), gang.folder()
        start = gang.restore(model=model).get("step", 0)
        report([gang.restart_count, start, (folder / f"{start}-{gang.rank}").exists()], "BEGAN")
        for step in range(start + 1, start + 4):
            while not gang.checkpoint_due():
                pass
            (folder / f"{step}-{gang.rank}").write_text("whole")
            gang.checkpoint(model=model, step=step, background=True)
        gang._checkpoints._background.wait()
        if gang.restart_count == 1:
            torn = open(folder / f"{step}-{gang.rank}", "w")
        gang.barrier()
        if gang.restart_count < 2 and gang.rank == 1:
            os.kill(os.getpid(), 9)
        gang.barrier()
    """
    join = """
        from metaflow_extensions.multinode.api import load_checkpoint
        report(load_checkpoint(inputs[0]))
    """
    run = local.run(gang_flow(local, body, framework="torch", max_restarts=3, join=join), "run")
    assert sorted(run.reports("BEGAN"))[::2] == [[0, 0, False], [1, 3, True], [2, 1, True]]
    assert run.result == {"step": 4}
