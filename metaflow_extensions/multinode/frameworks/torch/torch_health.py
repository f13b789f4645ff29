"""Says why torch, or a library on top of it, cannot work in this rank."""

import ctypes
import re
import traceback
import warnings
from collections.abc import Sequence
from types import FrameType
from typing import Any

from ...gang.errors import GangError
from ...gang.topology import Topology

# Libraries that a body imports on top of torch, and the extra that brings each.
EXTRAS = {
    "lightning": "lightning",
    "transformers": "huggingface",
    "accelerate": "huggingface",
    "peft": "huggingface",
    "deepspeed": "deepspeed",
}
LIGHTNING = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


def check_device(topology: Topology) -> None:
    """Initialises CUDA, so it runs in the rank, which forks no other rank."""
    if topology.device == "cpu":
        return
    import torch

    name, cuda = f"torch {torch.__version__}", torch.version.cuda
    if not cuda and not torch.version.hip:
        raise GangError(
            f"{name} is a CPU-only build, and this node has GPUs. Install a CUDA build of torch, "
            "or ask for no GPUs"
        )
    # torch tells why CUDA did not start only in a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        driver = driver_cuda_version()
        # A driver runs any build of its own major version.
        if cuda and driver and driver[0] < int(cuda.partition(".")[0]):
            raise GangError(
                f"the NVIDIA driver is too old for {name}: it supports CUDA {driver[0]}.{driver[1]}, and the "
                f"build needs {cuda}. Install a CUDA {driver[0]} build of torch, or update the driver"
            )
        said = "".join(f" {' '.join(str(each.message).split()).rstrip('.')}." for each in caught[:1])
        raise GangError(f"{name} cannot use this node's GPUs.{said} Check the driver with nvidia-smi")
    capability, built_for = torch.cuda.get_device_capability(topology.device), torch.cuda.get_arch_list()
    if not has_kernels_for(capability, built_for):
        fix = "a CUDA 12.6 build of torch up to 2.14" if capability == (7, 0) else "a build for this GPU"
        raise GangError(
            f"{name} has no kernels for the {torch.cuda.get_device_name(topology.device)} "
            f"(sm_{capability[0]}{capability[1]}), only for {', '.join(built_for)}. Install {fix}"
        )


def has_kernels_for(capability: tuple[int, int], built_for: Sequence[str]) -> bool:
    """Binaries run on later GPUs of their generation, PTX on all later ones, and "a" code on one only."""
    for architecture in built_for:
        if not (found := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)):
            return True  # Not a name that we can judge.
        built, suffix = (int(found[2]), int(found[3])), found[4]
        reaches = built[0] == capability[0] or (found[1] == "compute" and not suffix)
        if built == capability or (built < capability and reaches and suffix != "a"):
            return True
    return not built_for


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports. This call needs no initialised CUDA."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def explain(error: Exception, topology: Topology) -> Exception:
    if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
        return GangError(
            f"{error.name} is not installed where the step runs. Install the extra "
            f"metaflow-multinode[{EXTRAS[error.name]}], or add {error.name} to the step's image or @pypi."
        )
    # Lightning says little when its shape is not the gang's.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or not _is_lightnings(frames[-1]):
        return error
    shapes = (_shape(frame.f_locals.get("self")) for frame in frames if _is_lightnings(frame))
    nodes, devices = next(filter(None, shapes), (topology.num_nodes, topology.local_world_size))
    # Where the product is right and each local rank has a device, Lightning works.
    if nodes * devices == topology.world_size and devices >= topology.local_world_size:
        return error
    return GangError(
        f"Lightning has num_nodes={nodes} and devices={devices}, but the gang is {topology.num_nodes} "
        f"node(s) x {topology.local_world_size} rank(s). "
        "Pass num_nodes=gang.num_nodes, devices=gang.local_world_size."
    )


def _is_lightnings(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(LIGHTNING))


def _shape(owner: Any) -> tuple[int, int] | None:
    """The nodes and devices of a parallel strategy, or of the Trainer or Fabric that holds one."""
    strategy = getattr(owner, "strategy", owner)
    nodes, devices = getattr(strategy, "num_nodes", None), getattr(strategy, "parallel_devices", None)
    return (nodes, len(devices)) if isinstance(nodes, int) and isinstance(devices, list) else None
