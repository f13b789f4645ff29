import os

import pytest

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.machine import devices
from metaflow_extensions.multinode.gang.machine.devices import Gpu, cpu_quota, discover_machine, visible_gpus

# In nvidia-smi's format, with made-up UUIDs.
A = "GPU-1a6f0c52-7d1e-93b4-55c0-0e2d8b7a41f3"
B = "GPU-1b90e7d4-2c38-a6f1-0b7d-93c45e1f8a26"
C = "GPU-c47d21e9-b05a-4e83-d912-6f3a70b8c5de"
BIG = "MIG-5e0b8a37-41c6-5d92-8f1e-a7c2094d63b8"
SMALL = "MIG-92d4f6a1-0e7b-5c38-b546-1d8e3f70ca29"
LISTING = "".join(f"GPU {n}: NVIDIA A100-SXM4-40GB (UUID: {uuid})\n" for n, uuid in enumerate([A, B, C]))
MIG_LISTING = f"""\
GPU 0: NVIDIA A100-SXM4-40GB (UUID: {A})
  MIG 1c.3g.20gb  Device  0: (UUID: {BIG})
  MIG 1g.5gb+me   Device  1: (UUID: {SMALL})
GPU 1: NVIDIA A100-SXM4-40GB (UUID: {B})
"""
MEMORY = f"{A}, 40960\n{B}, 40960\n{C}, [N/A]\n"


@pytest.mark.parametrize(
    ("visible", "uuids"),
    [
        (None, [A, B, C]),
        ("2,0", [C, A]),
        ("1, 2", [B, C]),
        (f"{C},{A}", [C, A]),
        ("GPU-1b9", [B]),
        ("GPU-1", []),
        ("0,-1,1", [A]),
        ("0,7,1", [A]),
        ("0,1,0", []),
        ("NoDevFiles", []),
        ("", []),
    ],
)
def test_forms_of_cuda_visible_devices(visible, uuids):
    assert [gpu.uuid for gpu in visible_gpus(LISTING, MEMORY, visible)] == uuids


def test_the_users_spelling_is_kept():
    assert visible_gpus(LISTING, MEMORY, "GPU-1b9,2") == (Gpu("GPU-1b9", B, 40 << 30), Gpu("2", C, None))


def test_mig_slices_stand_for_their_gpu():
    big, small = Gpu(BIG, BIG, 20 << 30, True), Gpu(SMALL, SMALL, 5 << 30, True)
    assert visible_gpus(MIG_LISTING, MEMORY, None) == (big, small, Gpu("1", B, 40 << 30))
    assert visible_gpus(MIG_LISTING, MEMORY, "0") == (big, small)
    assert visible_gpus(MIG_LISTING, MEMORY, SMALL) == (small,)
    old = f"MIG-{A}/1/0"
    assert visible_gpus(MIG_LISTING, MEMORY, old) == (Gpu(old, old, None, True),)


@pytest.fixture
def with_smi(tmp_path):
    """An environment whose nvidia-smi is the given shell script."""

    def build(script=f'if [ "$1" = -L ]; then printf "{LISTING}"; else printf "{MEMORY}"; fi', **extra):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        return {"PATH": f"{tmp_path}:{os.defpath}", "CUDA_MPS_PIPE_DIRECTORY": str(tmp_path), **extra}

    return build


def test_discovery(with_smi, tmp_path):
    environ = with_smi(CUDA_VISIBLE_DEVICES="1", SECRET="x")
    machine = discover_machine(environ)
    assert machine.gpus == (Gpu("1", B, 40 << 30),)
    assert machine.environ == {"CUDA_VISIBLE_DEVICES": "1"}
    assert machine.mps_directory is None
    (tmp_path / "control").touch()
    assert discover_machine(environ).mps_directory == str(tmp_path)
    assert discover_machine(environ, ignore_gpus=True).gpus == ()


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_cores_follow_the_affinity(tmp_path):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(before)})
    try:
        machine = discover_machine({"PATH": str(tmp_path)})
    finally:
        os.sched_setaffinity(0, before)
    assert (machine.cores, machine.gpus, machine.notes) == ((max(before),), (), ())


def test_falling_back_to_the_cpu_is_explained(with_smi):
    machine = discover_machine(with_smi("echo No devices were found; exit 6"))
    assert machine.gpus == ()
    assert "No devices were found" in machine.notes[0]
    assert "CUDA_VISIBLE_DEVICES=9" in discover_machine(with_smi(CUDA_VISIBLE_DEVICES="9")).notes[0]


def test_a_stuck_driver_is_an_error_whose_fix_works(with_smi, monkeypatch):
    monkeypatch.setattr(devices, "_SMI_TIMEOUT_S", 0.05)
    with pytest.raises(GangError, match="did not answer"):
        discover_machine(with_smi("exec sleep 60"))
    assert discover_machine(with_smi("exec sleep 60", CUDA_VISIBLE_DEVICES="")).gpus == ()


@pytest.mark.parametrize(
    ("cgroup", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        (
            "5:memory:/ecs/x\n4:cpu,cpuacct:/ecs/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_cpu_quota(tmp_path, cgroup, files, quota):
    tree = {"proc/self/cgroup": cgroup} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == quota
