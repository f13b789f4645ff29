from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training.ranks import (
    adam,
    alone,
    assert_same,
    make_model,
    needs_gpus,
    on_nccl,
    run_ranks,
    train,
    trained_alone,
)

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.topology import Topology
from metaflow_extensions.multinode.training.group import ensure_process_group
from metaflow_extensions.multinode.training.parallel import ddp, full_state_dict, mesh, mesh_shape, shard

SHARDS_ON_GLOO = pytest.mark.skipif(torch.__version__ < (2, 8), reason="needs torch 2.8")


def train_wrapped(topology, kind):
    model = make_model(seed=topology.rank)  # only rank 0 has the weights of the reference
    if kind == "ddp":
        model = ddp(topology, model)
    elif kind == "hybrid":
        model = shard(topology, model, mesh=mesh(topology, replicate=-1, shard=min(2, topology.world_size)))
    else:
        model = shard(topology, model, cpu_offload=kind == "offload")
    train(model, adam(model), range(3), topology.rank, topology.world_size)
    held = sum((p if kind == "ddp" else p.to_local()).numel() for p in model.parameters())
    return full_state_dict(topology, model), held, full_state_dict(topology, model, main_only=True)


@pytest.mark.parametrize(("kind", "copies"), [("ddp", 4), ("fsdp", 1), ("offload", 1), ("hybrid", 2)])
@pytest.mark.slow
def test_training_equals_one_process(kind, copies):
    results = run_ranks(train_wrapped, kind, procs=2)
    expected = trained_alone(3)
    for weights, _, _ in results:
        assert_same(weights, expected, 1e-9)
    size = sum(tensor.numel() for tensor in expected.values())
    assert sum(held for _, held, _ in results) == copies * size
    assert max(held for _, held, _ in results) < 1.25 * copies * size / 4
    assert [len(on_main) for _, _, on_main in results] == [len(expected), 0, 0, 0]


def train_in_two_dimensions(topology):
    grid = mesh(topology, tp=2, dp=-1)
    model = make_model(seed=topology.rank)
    parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    shard(topology, model, mesh=grid)
    train(model, adam(model), range(3), grid["dp"].get_local_rank(), grid["dp"].size())
    return grid["tp"].mesh.tolist(), model[0].weight.to_local().numel(), full_state_dict(topology, model)


def test_tensor_parallel_inside_a_node_and_fsdp_across():
    results = run_ranks(train_in_two_dimensions, procs=2)
    assert [peers for peers, _, _ in results] == [[0, 1], [0, 1], [2, 3], [2, 3]]
    for _, held, weights in results:
        assert held == 8 * 5 / 4
        assert_same(weights, trained_alone(3), 1e-9)


def shard_beside_a_gpu(topology):
    """The meshes that ranks on a shared GPU get. Float32, for which FSDP leaves the mean to the backend."""
    ensure_process_group(topology)
    with mock.patch("torch.cuda.is_available", lambda: True):
        grids = [mesh(topology, **sizes) for sizes in ({}, {"dp": -1, "tp": 1}, {"copy": 2, "shard": 2})]
    for grid in grids:
        for dim, group in enumerate(grid.get_all_groups()):
            assert (dist.get_backend(group), group.rank()) == ("gloo", grid.get_coordinate()[dim])
        assert_gradients_are_averaged(topology, grid)
    return [dist.get_process_group_ranks(group) for group in grid.get_all_groups()]


def assert_gradients_are_averaged(topology, grid=None):
    model = shard(topology, nn.Linear(1, 32), mesh=grid)
    (model(torch.ones(1, device=topology.device)).sum() * (topology.rank + 1)).backward()
    assert set(model.bias.grad.to_local().tolist()) == {(topology.world_size + 1) / 2}


def test_meshes_keep_gloo_where_there_is_a_gpu_and_gradients_are_averaged():
    groups = run_ranks(shard_beside_a_gpu, procs=2)
    assert groups == [[[0, 2], [0, 1]], [[1, 3], [0, 1]], [[0, 2], [2, 3]], [[1, 3], [2, 3]]]


def compress_gradients(topology, compress):
    def gradients(**options):
        # Tiny buckets, because several at once are what crashes PowerSGD on gloo.
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))).to(topology.device)
        wrapped = ddp(topology, model, bucket_cap_mb=0.01, **options)
        torch.manual_seed(topology.rank)
        steps = []
        for _ in range(12):
            model.zero_grad()
            wrapped(torch.randn(32, 64).to(topology.device)).square().sum().backward()
            steps.append(model[3].weight.grad.cpu().clone())
        return torch.stack(steps)

    return gradients(), gradients(compress=compress, powersgd_start=2)


@pytest.mark.parametrize(("compress", "error"), [("fp16", 0.001), ("bf16", 0.01), ("powersgd", 0.3)])
def test_compressed_gradients_agree_and_stay_close(compress, error):
    (exact, first), (_, second) = run_ranks(compress_gradients, compress)
    assert_same(first, second)
    assert error / 20 < (first - exact).sum(0).norm() / exact.sum(0).norm() < error
    if compress == "powersgd":
        assert torch.linalg.matrix_rank(first[-1]) == 4


def sharded_modules(topology):
    def build():
        model = nn.Module()
        model.tied = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        model.tied[1].weight = model.tied[0].weight
        model.nested = nn.ModuleList([nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))])])
        model.head = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))
        return model

    models = shard(topology, build()), shard(topology, build(), blocks=nn.LayerNorm)
    with pytest.raises(GangError, match="sharded already"):
        shard(topology, models[0])
    with pytest.raises(GangError, match="Add dp=-1"):
        shard(topology, build(), mesh=mesh(topology, tp=1))
    with pytest.raises(GangError, match="DDP wraps already"):
        ddp(topology, ddp(topology, build()))
    return [[name for name, m in model.named_modules() if isinstance(m, FSDPModule)] for model in models]


def test_which_modules_become_blocks():
    assert run_ranks(sharded_modules, nodes=1) == [[["", "nested.0.0", "head.2"], ["", "nested.0.0.1"]]]


def test_full_state_dict_is_a_copy():
    model = make_model()
    weights = full_state_dict(alone(), model)
    train(model, adam(model), range(1))
    assert_same(weights, trained_alone(0))


TWO_BY_FOUR = Topology(("a", "b"), 0, 0, 0, 4)


def test_mesh_shape_keeps_the_order_but_for_tp():
    shape = mesh_shape(TWO_BY_FOUR, {"tp": 2, "pp": 2, "dp": -1})
    assert list(shape.items()) == [("pp", 2), ("dp", 2), ("tp", 2)]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"dp": -1, "tp": 3}, "does not fit the gang's 8 ranks"),
        ({"tp": 2}, "dp=-1 takes"),
        ({"dp": -1, "tp": 16}, "does not fit"),
        ({"dp": -1, "tp": 8}, "tp must divide its 4 rank"),
        ({"dp": -1, "tp": -1}, "at most one"),
        ({"dp": 0}, "at least 1"),
        ({"dp": 8.0}, "whole numbers"),
    ],
)
def test_bad_mesh(sizes, message):
    with pytest.raises(GangError, match=message):
        mesh(TWO_BY_FOUR, **sizes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ddp(alone(), nn.Linear), "instance of torch.nn.Module"),
        (lambda: ddp(alone(), make_model(), compress="zip"), "Use 'fp16'"),
        (lambda: ddp(alone(), make_model(), compress="powersgd", powersgd_start=1), "at least 2"),
        (lambda: shard(alone(), make_model(), blocks=nn.Conv1d), "no submodule"),
        (lambda: full_state_dict(alone(), {}), "not dict"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(GangError, match=message):
        call()


@on_nccl(1, 2)
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "offload"])
def test_training_over_nccl_equals_one_process(kind, gang):
    for weights, _, _ in run_ranks(train_wrapped, kind, **gang):
        assert_same(weights, trained_alone(3), 1e-9)


@on_nccl(1, 2, 4)
def test_training_on_a_mesh_of_two_dimensions_equals_one_process(gang):
    for weights, _, _ in run_ranks(train_wrapped, "hybrid", **gang):
        assert_same(weights, trained_alone(3), 1e-9)


@on_nccl(2, 4)
def test_tensor_parallel_training_equals_one_process(gang):
    in_pairs = gang | {"nodes": gang["nodes"] // 2, "procs": 2}
    for _, _, weights in run_ranks(train_in_two_dimensions, **in_pairs):
        assert_same(weights, trained_alone(3), 1e-9)


@needs_gpus(1)
@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp", marks=SHARDS_ON_GLOO)])
def test_training_of_two_ranks_on_one_gpu_equals_one_process(kind):
    for weights, _, _ in run_ranks(train_wrapped, kind, devices=["cuda:0", "cuda:0"]):
        assert_same(weights, trained_alone(3), 1e-9)


@needs_gpus(1)
@SHARDS_ON_GLOO
def test_float32_gradients_are_averaged_on_a_shared_gpu():
    run_ranks(assert_gradients_are_averaged, devices=["cuda:0", "cuda:0"])


@on_nccl(2)
@pytest.mark.parametrize("compress", ["fp16", "bf16", "powersgd"])
def test_compressed_gradients_agree_over_nccl(compress, gang):
    results = run_ranks(compress_gradients, compress, **gang)
    assert_same(results[0][1], results[1][1])
    assert not torch.equal(*results[0])
