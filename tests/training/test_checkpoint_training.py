"""Checkpoints of real gangs: exact resumption, resharding, kills and storage errors."""

import os
import random
import signal
import threading

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training.ranks import (
    KILLED,
    adam,
    assert_same,
    make_model,
    needs_gpus,
    on_nccl,
    run_ranks,
    train,
    trained_alone,
)

from metaflow_extensions.multinode.gang.errors import GangError, PeerError
from metaflow_extensions.multinode.storage.checkpoints import layout
from metaflow_extensions.multinode.training.checkpoint import (
    Checkpoints,
    DirectoryStore,
    exchange,
    load_checkpoint,
    sharing,
)
from metaflow_extensions.multinode.training.loader import loader
from metaflow_extensions.multinode.training.parallel import ddp, full_state_dict, mesh, shard


class Sabotaged(DirectoryStore):
    """Calls `fault` in the middle of putting a key that ends in `ending`, once that is set."""

    ending = fault = None

    def put(self, key, source):
        if self.ending and key.endswith(self.ending):
            blocks = iter([lambda: source.read(10), self.fault])
            super().put(key, type("Source", (), {"read": lambda *_: next(blocks)()})())
        else:
            super().put(key, source)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def disk_full():
    raise OSError("No space left on device")


def train_realistically(topology, path, kind, kill=None):
    """Dropout, batch norm, a scheduler, a scaler, a shuffling loader and noise from every generator."""
    torch.manual_seed(topology.rank)
    random.seed(topology.rank)
    numpy.random.seed(topology.rank)
    data = torch.randn(22, 5, generator=torch.Generator().manual_seed(1))
    model = nn.Sequential(nn.Linear(5, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.Linear(9, 5))
    model = (ddp if kind == "ddp" else shard)(topology, model)
    optimizer = adam(model)
    objects = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 8]),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=4, enabled=kind == "ddp"),
        "batches": loader(topology, data, 3),
        "noise": torch.Generator().manual_seed(topology.rank),
    }
    store = Sabotaged(path)
    checkpoints = Checkpoints(topology, store)
    state = checkpoints.restore(**objects)
    first = step = state.get("step", 0)
    total = state.get("total", 0.0)
    for epoch in range(state.get("epoch", 0), 3):
        for batch in objects["batches"]:
            noise = random.random() + numpy.random.rand() + torch.rand((), generator=objects["noise"])
            loss = (model(batch + noise) - batch).square().mean()
            optimizer.zero_grad()
            objects["scaler"].scale(loss).backward()
            objects["scaler"].step(optimizer)
            objects["scaler"].update()
            objects["scheduler"].step()
            step, total = step + 1, total + loss.item()
            if kill and (topology.rank, step) == kill[:2]:
                checkpoints.wait()
                store.ending, store.fault = kill[2], die
            checkpoints.save(background=step % 2 == 0, step=step, epoch=epoch, total=total, **objects)
    checkpoints.wait()
    return first, total, objects["scaler"].get_scale(), full_state_dict(topology, model)


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_training_killed_twice_in_mid_write_ends_bit_for_bit(tmp_path, kind):
    expected = run_ranks(train_realistically, tmp_path / "calm", kind)
    path = tmp_path / "killed"
    for kill in (1, 4, ".data"), (0, 9, "manifest.json"):
        assert run_ranks(train_realistically, path, kind, kill, may_die=True) == [KILLED] * 2
        assert list(path.glob("*/*.partial"))
        assert load_checkpoint(DirectoryStore(path))["step"] == kill[1] - 1
    for (first, *resumed), (_, *calm) in zip(
        run_ranks(train_realistically, path, kind), expected, strict=True
    ):
        assert first == 8
        assert_same(resumed, calm)
    assert [(folder / "manifest.json").exists() for folder in path.iterdir()] == [True, True]


def wrap(topology, kind, seed):
    """The model, and which of how many parts of each batch this rank takes."""
    model = make_model(seed)
    if kind in ("tp", "tp+fsdp"):
        grid = mesh(topology, dp=-1, tp=2)
        parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if kind == "tp":
            return model, 0, 1
        return shard(topology, model, mesh=grid), grid["dp"].get_local_rank(), grid["dp"].size()
    if kind == "hybrid":
        model = shard(topology, model, mesh=mesh(topology, replicate=-1, shard=2))
    else:
        model = (ddp if kind == "ddp" else shard)(topology, model)
    return model, topology.rank, topology.world_size


def take_one_step(topology, path, kind, step):
    model, part, parts = wrap(topology, kind, seed=step)  # past step 0, only the checkpoint is right
    optimizer = adam(model)
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    assert checkpoints.restore(model=model, optimizer=optimizer) == ({"step": step} if step else {})
    train(model, optimizer, [step], part, parts)
    checkpoints.save(model=model, optimizer=optimizer, step=step + 1, background=step % 2 == 0)
    checkpoints.wait()


@pytest.mark.slow
def test_each_step_at_another_world_size_and_parallelism(tmp_path):
    shapes = [
        ("fsdp", 2, 2),
        ("fsdp", 3, 1),
        ("tp+fsdp", 2, 2),
        ("ddp", 3, 1),
        ("tp", 2, 2),
        ("hybrid", 2, 2),
    ]
    for step, (kind, nodes, procs) in enumerate(shapes):
        run_ranks(take_one_step, tmp_path, kind, step, nodes=nodes, procs=procs)
    model = make_model(seed=99)
    optimizer = adam(model)
    assert load_checkpoint(DirectoryStore(tmp_path), model=model, optimizer=optimizer) == {"step": 6}
    assert not dist.is_initialized()
    train(model, optimizer, [6])
    assert_same(dict(model.state_dict()), trained_alone(7), 1e-9)


def resume_custom_state(topology, path):
    class Average:
        def __init__(self, weight):
            self.state = {"weight": weight.detach().clone()}

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    model, other = shard(topology, make_model()), shard(topology, make_model(1))
    weight = model[0].weight.detach()
    optimizer, fresh, average = adam(model), adam(other), Average(other[0].weight)
    optimizer.state[model[0].weight] = {
        "step": torch.tensor(1.0),
        "rows": weight.sum(1),
        "own": torch.ones(2),
    }
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    checkpoints.save(optimizer=optimizer, average=Average(weight), bare=weight)
    values = checkpoints.restore(optimizer=fresh, average=average)
    state = fresh.state[other[0].weight]
    assert_same(state["rows"].full_tensor(), weight.sum(1).full_tensor())
    assert type(state["own"]) is torch.Tensor
    assert_same(average.state["weight"].to_local(), weight.to_local())
    assert_same(values["bare"], weight.full_tensor())


def test_sharded_tensors_outside_the_model(tmp_path):
    run_ranks(resume_custom_state, tmp_path)


def save_without_a_group(topology, path):
    own = make_model(seed=topology.rank)
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    checkpoints.save(own=own, cursor=topology.rank * 10, table=torch.arange(100_000))
    other = make_model(seed=99)
    values = checkpoints.restore(own=other)
    assert_same(other.state_dict(), own.state_dict())
    assert_same(values["table"], torch.arange(100_000))
    return values["cursor"], dist.is_initialized()


def restore_cursor(topology, path):
    return Checkpoints(topology, DirectoryStore(path)).restore()["cursor"]


def test_ranks_get_their_own_values_back_and_equal_ones_are_stored_once(tmp_path):
    assert run_ranks(save_without_a_group, tmp_path, nodes=3) == [(0, False), (10, False), (20, False)]
    assert 800_000 < sum(file.stat().st_size for file in tmp_path.glob("*/*.data")) < 900_000
    assert run_ranks(restore_cursor, tmp_path, nodes=2) == [0, 0]


def save_ddp(topology, path):
    sharing._BYTES_PER_WRITER = 1 << 20
    model = ddp(topology, nn.Sequential(*(nn.Linear(200, 200, bias=False) for _ in range(4))))
    optimizer = adam(model)
    model(torch.ones(200)).sum().backward()
    optimizer.step()
    Checkpoints(topology, DirectoryStore(path)).save(model=model, optimizer=optimizer)


def test_ddp_ranks_share_the_writing(tmp_path):
    run_ranks(save_ddp, tmp_path)
    sizes = [file.stat().st_size for file in tmp_path.glob("*/team-*.data")]
    assert sizes == pytest.approx([3 * 4 * 200 * 200 * 4 / 2] * 2, rel=0.05)


def train_during_a_save(topology, path):
    release = threading.Event()

    class Held(DirectoryStore):
        def put(self, key, source):
            release.wait()
            super().put(key, source)

    model = ddp(topology, make_model())
    optimizer, history = adam(model), [0]
    train(model, optimizer, range(1), topology.rank, 2)
    checkpoints = Checkpoints(topology, Held(path))
    checkpoints.save(model=model, history=history, background=True)
    train(model, optimizer, range(1, 3), topology.rank, 2)
    history.append(1)
    dist.destroy_process_group()
    release.set()
    checkpoints.wait()


def test_a_background_save_keeps_its_moment_and_outlives_the_process_group(tmp_path):
    run_ranks(train_during_a_save, tmp_path)
    model = make_model(seed=99)
    assert load_checkpoint(DirectoryStore(tmp_path), model=model) == {"history": [0]}
    assert_same(dict(model.state_dict()), trained_alone(1), 1e-9)


def fail_in_storage(topology, path, background):
    store = Sabotaged(path)
    checkpoints = Checkpoints(topology, store)
    checkpoints.save(step=1, own=topology.rank)
    for culprit, ending in (1, ".data"), (0, "manifest.json"):
        store.ending, store.fault = (ending, disk_full) if topology.rank == culprit else (None, None)
        with pytest.raises(GangError, match=f"failed on rank {culprit}: OSError: No space left") as raised:
            checkpoints.save(step=2, own=topology.rank, background=background)
            checkpoints.wait()
        assert isinstance(raised.value, PeerError) == (topology.rank != culprit)
        assert checkpoints.restore()["step"] == 1
    store.ending = None
    checkpoints.save(step=3, own=0)
    return checkpoints.restore()


@pytest.mark.parametrize("background", [False, True])
def test_a_storage_error_on_one_rank_reaches_all_and_leaves_the_previous(tmp_path, background):
    assert run_ranks(fail_in_storage, tmp_path, background) == [{"step": 3, "own": 0}] * 2
    assert len(list(tmp_path.iterdir())) == 2


def disagree(topology, path):
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    with pytest.raises(GangError, match=r"Rank 0 called checkpoint\(a\) while rank 1 called checkpoint\(b\)"):
        checkpoints.save(**{"ab"[topology.rank]: 1})
    model = shard(topology, make_model())
    with pytest.raises(GangError, match="do not make up one tensor"):
        checkpoints.save(model=make_model() if topology.is_main else model)
    with pytest.raises(GangError, match=r"only a term of 'total'.*full_tensor"):
        checkpoints.save(total=model[0].weight.detach().sum())
    if topology.is_main:
        exchange._ARRIVAL_TIMEOUT_S = 0.05
        with pytest.raises(GangError, match=r"among them \[1\]. Every rank must call it"):
            checkpoints.save(step=1)


def test_ranks_that_disagree_are_told_so(tmp_path):
    run_ranks(disagree, tmp_path)
    assert not layout.complete(DirectoryStore(tmp_path))


def memory_mb(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


def measure_memory(topology, path):
    """How far a 128 MB shard of a 512 MB model raises the memory, seen from inside the store's calls."""
    peak = [0.0]

    class Watched(DirectoryStore):
        def put(self, key, source):
            def read(_, size):
                peak[0] = max(peak[0], memory_mb("VmRSS"))
                return source.read(size)

            super().put(key, type("Source", (), {"read": read})())

        def get(self, *arguments):
            super().get(*arguments)
            peak[0] = max(peak[0], memory_mb("VmRSS"))

    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4096, 8192, bias=False) for _ in range(4)))
    shard(topology, model).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().fill_(1)
    checkpoints = Checkpoints(topology, Watched(path), keep=1)
    growth = []
    for call in (
        lambda: checkpoints.save(model=model),
        lambda: checkpoints.save(model=model, background=True),
        lambda: checkpoints.restore(model=model),
    ):
        for parameter in model.parameters():
            parameter.detach().add_(1)  # Unchanged weights would not be written again.
        before = peak[0] = memory_mb("VmRSS")
        call()
        checkpoints.wait()
        growth.append(peak[0] - before)
    return growth


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads memory use from /proc")
def test_memory_stays_near_the_ranks_shard(tmp_path):
    for foreground, background, restore in run_ranks(measure_memory, tmp_path, procs=2):
        assert foreground < 32
        assert 100 < background < 128 + 32
        assert restore < 160


def save_twice_in_the_background(topology, path):
    checkpoints, seen = Checkpoints(topology, DirectoryStore(path)), []
    for value in 1.0, 2.0:
        tensors = [torch.full([4 << 20], value * index) for index in range(4)]
        checkpoints.save(tensors=tensors, background=True)
        checkpoints.wait()
        with open("/proc/self/smaps_rollup") as rollup:
            lazy_mb = next(int(line.split()[1]) for line in rollup if line.startswith("LazyFree")) / 1024
        seen.append((lazy_mb, [each.unique().item() for each in checkpoints.restore()["tensors"]]))
    return seen


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps_rollup"), reason="reads memory use from /proc")
def test_background_saves_share_memory_that_the_kernel_may_take(tmp_path):
    [[first, second]] = run_ranks(save_twice_in_the_background, tmp_path, nodes=1)
    assert (first[1], second[1]) == ([0, 1, 2, 3], [0, 2, 4, 6])
    assert [first[0], second[0]] == pytest.approx([64, 64], abs=16)


@on_nccl(1, 2)
@pytest.mark.parametrize("kinds", [("ddp", "fsdp"), ("fsdp", "ddp")], ids=" then ".join)
def test_checkpoints_of_gpu_ranks_load_on_the_cpu(tmp_path, kinds, gang):
    for step, kind in enumerate(kinds):
        run_ranks(take_one_step, tmp_path, kind, step, **gang)
    model = make_model(seed=99)
    load_checkpoint(DirectoryStore(tmp_path), model=model)
    assert_same(dict(model.state_dict()), trained_alone(2), 1e-9)


def repeat_cuda_randomness(topology, path):
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    model = make_model().to(topology.device)
    checkpoints.save(model=model, tensor=torch.ones(2, device=topology.device))
    expected = torch.rand(4, device=topology.device)
    assert checkpoints.restore(model=model)["tensor"].is_cuda
    assert_same(torch.rand(4, device=topology.device), expected)


@needs_gpus(1)
def test_the_cuda_generator_is_restored(tmp_path):
    run_ranks(repeat_cuda_randomness, tmp_path, nodes=1, devices=["cuda:0"])
