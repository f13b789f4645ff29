import itertools
from collections import Counter

import pytest

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.machine.devices import Gpu, Machine
from metaflow_extensions.multinode.gang.machine.placement import (
    GpuMemory,
    NodePlacement,
    Placement,
    parse_gpu_memory,
    place_node,
)


def machine(gpus=0, cores=16, **fields):
    return Machine(
        tuple(Gpu(str(n), f"GPU-{n}", 40 << 30) for n in range(gpus)), tuple(range(cores)), **fields
    )


def place(on, procs=None, slot=0, slots=1, gpu_memory=None, pin_cores=False):
    return place_node(
        on, procs_per_node=procs, slot=slot, slots=slots, gpu_memory=gpu_memory, pin_cores=pin_cores
    )


def test_cpu_node():
    rank = Placement("cpu", "gloo", {"OMP_NUM_THREADS": "8"}, None, None)
    assert place(machine(), slots=2) == NodePlacement((rank,), 0, ())


def test_a_whole_machine_runs_one_rank_a_gpu():
    env = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "OMP_NUM_THREADS": "2"}
    ranks = tuple(Placement(f"cuda:{n}", "nccl", env, None, None) for n in range(8))
    assert place(machine(8)) == NodePlacement(ranks, 8, ())


def test_local_nodes_divide_the_gpus():
    node = place(machine(8), slot=2, slots=3)
    seen = [(rank.device, rank.env["CUDA_VISIBLE_DEVICES"]) for rank in node.ranks]
    assert seen == [("cuda:0", "4,5"), ("cuda:1", "4,5")]
    assert node.notes == ("Only 6 of this machine's 8 GPUs have a rank.",)


def test_nodes_agree_and_load_is_even_for_every_shape():
    for gpus, slots, procs in itertools.product(range(1, 9), range(1, 7), [None, 1, 2, 3, 5]):
        nodes = [place(machine(gpus), procs, slot, slots) for slot in range(slots)]
        assert {len(node.ranks) for node in nodes} == {procs or max(1, gpus // slots)}
        load = Counter(dict.fromkeys(map(str, range(gpus)), 0))
        for node in nodes:
            [visible] = {rank.env.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7") for rank in node.ranks}
            load.update(visible.split(",")[int(rank.device[5:])] for rank in node.ranks)
        assert len(load) == gpus
        assert max(load.values()) - min(load.values()) <= 1
        shared = max(load.values()) > 1
        assert {rank.backend for node in nodes for rank in node.ranks} == {"gloo" if shared else "nccl"}
        assert all(("NCCL refuses" in " ".join(node.notes)) == shared for node in nodes)


def test_the_users_settings_win():
    environ = {"CUDA_VISIBLE_DEVICES": "5,3", "OMP_NUM_THREADS": "7"}
    on = Machine((Gpu("5", "GPU-5"), Gpu("3", "GPU-3")), environ=environ)
    assert place(on).ranks[0].env == {}
    assert place(on, slot=1, slots=2).ranks[0].env == {"CUDA_VISIBLE_DEVICES": "3"}


def test_ignored_gpus_are_hidden():
    assert place(machine(gpus_ignored=True)).ranks[0].env["CUDA_VISIBLE_DEVICES"] == ""


def test_each_rank_sees_one_mig_slice():
    on = Machine((Gpu("MIG-a", "MIG-a", 20 << 30, True), Gpu("MIG-b", "MIG-b", 5 << 30, True)))
    node = place(on, gpu_memory="5GiB")
    assert [
        (r.device, r.backend, r.env["CUDA_VISIBLE_DEVICES"], r.gpu_memory_fraction) for r in node.ranks
    ] == [
        ("cuda:0", "gloo", "MIG-a", 0.25),
        ("cuda:0", "gloo", "MIG-b", 1.0),
    ]
    assert "MIG" in node.notes[0]


def test_mps_clients_name_gpus_by_uuid():
    node = place(machine(2, mps_directory="/run/mps"), procs=4)
    assert node.ranks[3].env == {
        "CUDA_VISIBLE_DEVICES": "GPU-0,GPU-1",
        "CUDA_MPS_PIPE_DIRECTORY": "/run/mps",
        "OMP_NUM_THREADS": "4",
    }
    assert "MPS daemon at /run/mps" in node.notes[0]


def test_gpu_memory():
    fits = place(machine(1), procs=4, gpu_memory="10GiB")
    assert [rank.gpu_memory_fraction for rank in fits.ranks] == [0.25] * 4
    assert "add up" not in " ".join(fits.notes)
    assert "add up" in place(machine(1), procs=4, gpu_memory=0.3).notes[-1]
    assert "no effect" in place(machine(), gpu_memory=0.3).notes[0]


@pytest.mark.parametrize(
    ("value", "parsed"),
    [
        (None, None),
        (1, GpuMemory(fraction=1.0)),
        ("0.25", GpuMemory(fraction=0.25)),
        ("1.5 gb", GpuMemory(size_bytes=1_500_000_000)),
        ("512MiB", GpuMemory(size_bytes=512 << 20)),
    ],
)
def test_parse_gpu_memory(value, parsed):
    assert parse_gpu_memory(value) == parsed


@pytest.mark.parametrize("value", [0, -0.5, 1.5, 10, True, float("nan"), "", "lots", "0GiB", "10GiBs", [0.5]])
def test_bad_gpu_memory(value):
    with pytest.raises(GangError, match="such as '10GiB'"):
        parse_gpu_memory(value)


def test_pinned_cores_are_disjoint_and_within_the_allowance():
    on = Machine(cores=(2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15), cpu_quota=9.5)
    ranks = [rank for slot in (0, 1) for rank in place(on, 2, slot, 2, pin_cores=True).ranks]
    assert [rank.cores for rank in ranks] == [(2, 10), (3, 11), (4, 12), (5, 13)]
    assert {rank.env["OMP_NUM_THREADS"] for rank in ranks} == {"2"}


@pytest.mark.parametrize(
    ("on", "options", "message"),
    [
        (machine(cpu_quota=3), {"procs": 2, "slots": 2, "pin_cores": True}, "4 ranks .* only 3"),
        (machine(1), {"gpu_memory": "41GiB"}, "has 40.0 GiB"),
        (Machine((Gpu("0", "GPU-0"),)), {"gpu_memory": "1GiB"}, "as a fraction"),
        (machine(), {"procs": 0}, "1 or more"),
        (machine(), {"slot": 1}, "no slot 1"),
    ],
)
def test_impossible_plans(on, options, message):
    with pytest.raises(GangError, match=message):
        place(on, **options)
