"""What a node checks before user code. A folder stands for the root of its file system."""

import json
import runpy
import shutil
import sys
from importlib.metadata import distribution
from types import SimpleNamespace

import pytest
from schedulers.preflight.asking import start, start_on_batch

from metaflow_extensions.multinode.frameworks.torch import torch_health
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.machine import node_checks
from metaflow_extensions.multinode.gang.machine.devices import Gpu, Machine
from metaflow_extensions.multinode.gang.machine.placement import place_node
from metaflow_extensions.multinode.gang.options import Options
from metaflow_extensions.multinode.gang.spec import Hardware, Tuning
from metaflow_extensions.multinode.tasks.inspection import inspect_node

P4D = Hardware(gpus=8, efa_devices=4, shared_memory_mib=8192)
PLUGIN = "usr/lib/x86_64-linux-gnu/libnccl-net.so"


def touch(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "NCCL_NET_PLUGIN", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    touch(tmp_path, PLUGIN)
    for number, driver in enumerate(["efa", "mlx5_core", "efa", "efa", "efa"]):
        touch(tmp_path, f"dev/infiniband/uverbs{number}", f"sys/bus/pci/drivers/{driver}/bind")
        (device := tmp_path / f"sys/class/infiniband_verbs/uverbs{number}/device").mkdir(parents=True)
        (device / "driver").symlink_to(f"../../../../bus/pci/drivers/{driver}")
    return tmp_path


def inspect(root, asked=P4D, gpus=8):
    machine = Machine(gpus=tuple(Gpu(str(i), f"GPU-{i}") for i in range(gpus)))
    plan = place_node(machine, procs_per_node=None, slot=0, slots=1, gpu_memory=None, pin_cores=False)
    step = SimpleNamespace(options=Options(), tuning=Tuning())
    return inspect_node(SimpleNamespace(step=step, hardware=asked, num_nodes=2), plan, root)


def test_a_healthy_node_is_silent_and_never_imports_torch(root, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    facts = inspect(root)
    assert "torch" not in sys.modules
    assert capsys.readouterr().err == ""
    assert facts["number of GPUs"] == "8" and facts["NCCL network plugin"] == "present"
    assert facts["torch version"][0].isdigit() and facts["Python version"].startswith("3.")


def test_fewer_gpus_than_asked_for(root, monkeypatch):
    with pytest.raises(GangError, match="asked for 8 GPUs a node, and nvidia-smi shows 7"):
        inspect(root, gpus=7)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert inspect(root, gpus=2)["number of GPUs"] == "2"


def test_fewer_efa_devices_than_asked_for_beside_another_rdma_device(root):
    (root / "dev/infiniband/uverbs3").unlink()
    with pytest.raises(GangError, match=r"asked for 4 EFA devices a node, and /dev/infiniband has 3"):
        inspect(root)


def test_efa_without_the_plugin_is_a_loud_warning(root, capsys):
    (root / PLUGIN).unlink()
    assert inspect(root)["NCCL network plugin"] == "missing"
    assert "NCCL will use plain sockets" in capsys.readouterr().err


def test_the_plugin_counts_only_where_the_loader_looks(tmp_path):
    touch(tmp_path, "opt/ofi/lib/libnccl-net-ofi.so", "etc/ld.so.cache")
    on_path = {"LD_LIBRARY_PATH": "/a:/opt/ofi/lib"}
    assert not node_checks.has_nccl_plugin({}, tmp_path)
    assert not node_checks.has_nccl_plugin(on_path, tmp_path)
    for names, is_found in {"ofi": True, "a,libnccl-net-ofi.so": True, "typo": False}.items():
        assert node_checks.has_nccl_plugin(on_path | {"NCCL_NET_PLUGIN": names}, tmp_path) == is_found
    assert node_checks.has_nccl_plugin({"NCCL_NET_PLUGIN": "/opt/ofi/lib/libnccl-net-ofi.so"}, tmp_path)
    assert not node_checks.has_nccl_plugin(on_path | {"NCCL_NET_PLUGIN": "none"}, tmp_path)
    (tmp_path / "etc/ld.so.cache").write_bytes(b"\0/opt/amazon/ofi-nccl/lib/libnccl-net.so\0")
    assert node_checks.has_nccl_plugin({}, tmp_path)


def test_a_local_run_or_a_rehearsal_needs_no_gpu_or_efa(tmp_path, capsys):
    assert inspect(tmp_path, asked=None, gpus=0)["number of GPUs"] == "0"
    assert capsys.readouterr().err == ""


def test_dockers_small_shared_memory(root, capsys, monkeypatch):
    (root / "dev/shm").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr("os.statvfs", lambda path: SimpleNamespace(f_blocks=16384, f_frsize=4096))
        with pytest.raises(GangError, match="asked for 8192 MiB of /dev/shm, and the node has 64 MiB"):
            inspect(root)
        inspect(root, asked=None)
    assert "/dev/shm has only 64 MiB" in capsys.readouterr().err


def test_the_odd_node_is_named_once_and_no_rank_runs(local):
    run = start(local, "run", env={"NODES": "3", "ODD_PYTHON": "1"}).finish(ok=False)
    assert "the nodes differ in Python version: 3.0.1 on node 1, 3." in run.root_cause
    assert run.output.count("the nodes differ") == 1
    assert run.reports() == []


def check_torch(monkeypatch, *, cuda="13.0", driver=(13, 0), works=True, capability=(8, 0)):
    gpu = SimpleNamespace(
        is_available=lambda: works,
        get_device_capability=lambda device: capability,
        get_device_name=lambda device: "Tesla V100",
        get_arch_list=lambda: ["sm_75", "sm_80", "sm_90"],
    )
    torch = SimpleNamespace(__version__="2.13", version=SimpleNamespace(cuda=cuda, hip=None), cuda=gpu)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(torch_health, "driver_cuda_version", lambda: driver)
    torch_health.check_device(SimpleNamespace(device="cuda:0"))


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ({"cuda": None, "works": False}, "is a CPU-only build"),
        (
            {"driver": (12, 4), "works": False},
            "driver is too old.*supports CUDA 12.4.*Install a CUDA 12 build",
        ),
        ({"driver": None, "works": False}, "cannot use this node's GPUs"),
        ({"capability": (7, 0)}, r"no kernels for the Tesla V100 \(sm_70\).*CUDA 12.6 build"),
    ],
)
def test_a_torch_that_cannot_use_the_gpu(monkeypatch, broken, message):
    check_torch(monkeypatch)
    with pytest.raises(GangError, match=message):
        check_torch(monkeypatch, **broken)


@pytest.mark.parametrize(
    ("capability", "built_for", "runs"),
    [
        ((8, 9), "sm_86", True),
        ((8, 0), "sm_86", False),
        ((9, 0), "sm_86", False),
        ((12, 0), "compute_90", True),
        ((9, 0), "sm_90a", True),
        ((10, 3), "sm_100a", False),
        ((10, 3), "sm_100f", True),
        ((9, 4), "gfx942", True),
    ],
)
def test_which_kernels_run_on_which_gpu(capability, built_for, runs):
    assert torch_health.has_kernels_for(capability, [built_for]) == runs


def list_gpus(workspace, count):
    """Returns the folder of an nvidia-smi that does."""
    lines = "".join(f"echo 'GPU {n}: Tesla V100 (UUID: GPU-{n})'\n" for n in range(count))
    smi = workspace.write("nvidia-smi", "#!/bin/sh\n" + lines)
    (workspace.folder / smi).chmod(0o755)
    return workspace.folder


@pytest.mark.slow
def test_a_cpu_only_torch_is_one_message_for_the_gang(cloud):
    profile = cloud.write("profile.sh", f"PATH={list_gpus(cloud, 2)}:$PATH; unset CUDA_VISIBLE_DEVICES")
    on_nodes = {
        "BASH_ENV": str(cloud.folder / profile),
        "METAFLOW_MULTINODE_REHEARSAL": "0",
        "CPU_ONLY_TORCH": "1",
    }
    env = {"NODES": "1", "NODE_VARIABLES": json.dumps(on_nodes)}
    run = start_on_batch(cloud, "batch(gpu=2, queue='sandbox-p4d')", env, framework="torch").finish(ok=False)
    assert "is a CPU-only build" in run.root_cause
    assert run.output.count("CPU-only") == 1
    assert run.reports() == []


@pytest.mark.slow
def test_a_local_run_leaves_the_gpus_to_a_torch_that_can_use_them(local):
    env = {"PATH": f"{list_gpus(local, 1)}:{local.env['PATH']}", "CUDA_VISIBLE_DEVICES": None}
    build = runpy.run_path(distribution("torch").locate_file("torch/version.py"))
    is_cpu_only = not (build["cuda"] or build["hip"])
    # With another build, the outcome depends on whether this machine really has a GPU.
    run = start(local, "run", env=env, framework="torch").finish(ok=is_cpu_only or None)
    assert run.output.count("Running on the CPU, because this torch is a CPU-only build") == is_cpu_only


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
def test_the_real_drivers_version_is_read():
    assert (11, 0) <= torch_health.driver_cuda_version() < (30, 0)
