import pytest
import torch
import torch.distributed as dist
from training.ranks import alone, on_nccl, run_ranks

from metaflow_extensions.multinode.frameworks.torch.pytorch import Torch
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.topology import Topology
from metaflow_extensions.multinode.training.group import barrier, broadcast, ensure_process_group, gather


def exchange(topology):
    gathered = gather(topology, {"rank": topology.rank, "tensor": torch.ones(topology.rank)})
    unpicklable = (n for n in [1])
    sent = broadcast(topology, "from two" if topology.rank == 2 else unpicklable, src=2)
    return [(item["rank"], item["tensor"].sum().item()) for item in gathered], sent


def test_values_reach_every_rank_in_rank_order():
    assert run_ranks(exchange, procs=2) == [([(0, 0), (1, 1), (2, 2), (3, 3)], "from two")] * 4


def enter_barrier(topology):
    ensure_process_group(topology)
    if topology.is_main:
        barrier(topology)
        return True
    # Only a real collective on rank 0 can complete this one.
    dist.barrier()
    return True


def test_barrier_is_torchs_barrier():
    assert run_ranks(enter_barrier) == [True, True]


def use_own_group(topology):
    dist.init_process_group("gloo")
    mine = dist.group.WORLD
    return gather(topology, topology.rank), dist.group.WORLD is mine


def test_the_users_group_is_kept():
    assert run_ranks(use_own_group) == [([0, 1], True)] * 2


def destroy_between_calls(topology):
    results = []
    for _ in range(4):
        results.append(gather(topology, topology.rank))
        dist.destroy_process_group()
    return results


def test_helpers_work_again_after_the_group_is_destroyed():
    assert run_ranks(destroy_between_calls) == [[[0, 1]] * 4] * 2


def shut_down_after_collectives(topology):
    for count in range(50):
        assert gather(topology, count) == [count] * 2
        Torch().shut_down()
    return dist.is_initialized()


def test_shutting_down_right_after_a_collective_never_hangs():
    assert run_ranks(shut_down_after_collectives) == [False, False]


def use_group_of_one(topology):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.raises(GangError, match=r"rank 0 of 1, but it is rank \d of 2"):
        barrier(topology)


def test_a_group_that_is_not_the_gang_is_refused():
    run_ranks(use_group_of_one)


@pytest.mark.parametrize("src", [-1, 1, "0"])
def test_broadcast_from_no_rank(src):
    with pytest.raises(GangError, match="Give a rank, 0 to 0"):
        broadcast(alone(), 1, src)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use CUDA")
def test_a_gpu_that_torch_cannot_use():
    with pytest.raises(GangError, match="Install a CUDA build"):
        ensure_process_group(Topology(("127.0.0.1",), 0, 0, 0, 1, device="cuda:0", backend="nccl"))


def exchange_cuda(topology):
    for _ in range(2):
        barrier(topology)
        values = gather(topology, torch.tensor(topology.rank + 1, device=topology.device))
        total = sum(values)
        dist.all_reduce(total)
        assert {str(value.device) for value in values} == {topology.device}
        assert total.item() == sum(range(topology.world_size + 1)) * topology.world_size
        Torch().shut_down()


@on_nccl(1, 2)
def test_cuda_tensors_arrive_on_the_receivers_gpu_also_in_a_second_group(gang):
    # The last GPU first, so that no rank can get by on a guess from its number.
    run_ranks(exchange_cuda, **gang | {"devices": gang["devices"][::-1]})
