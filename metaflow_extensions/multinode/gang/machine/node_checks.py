"""Whether a node has what its job asked for. Reads files only, so it is fast and never touches CUDA."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from ..errors import GangError
from ..spec import Hardware
from .placement import NodePlacement

DOCKER_SHARED_MEMORY_MIB = 64
PLUGIN = "libnccl-net"
LIBRARY_FOLDERS = ("usr/lib", "usr/lib64", "usr/lib/*-linux-gnu", "usr/local/lib")


def require_gpus(asked: Hardware, placement: NodePlacement, environ: Mapping[str, str]) -> None:
    notes = "".join(f" {note.rstrip('.')}." for note in placement.notes if "nvidia-smi" in note)
    # Whoever set this variable has chosen the GPUs. A driver that fails is nobody's choice.
    if placement.gpu_count >= asked.gpus or ("CUDA_VISIBLE_DEVICES" in environ and not notes):
        return
    raise GangError(
        f"the job asked for {asked.gpus} GPUs a node, and nvidia-smi shows {placement.gpu_count}.{notes} "
        "The nodes need NVIDIA's driver (on Batch, the image ECS_AL2023_NVIDIA), and 'utility' in a "
        "container's NVIDIA_DRIVER_CAPABILITIES. If only this node differs, run again"
    )


def count_efa_devices(root: Path = Path("/")) -> int:
    """Other RDMA devices have the same names, such as those that manage NVLink on p6."""
    verbs, devices = root / "sys/class/infiniband_verbs", root.glob("dev/infiniband/uverbs*")
    return sum((verbs / device.name / "device/driver").resolve().name == "efa" for device in devices)


def require_efa_devices(asked: Hardware, root: Path) -> None:
    if (found := count_efa_devices(root)) < asked.efa_devices:
        raise GangError(
            f"the job asked for {asked.efa_devices} EFA devices a node, and /dev/infiniband has {found}. "
            f"Attach the interfaces in the pool's launch template, or give the step efa={found}"
        )


def has_nccl_plugin(environ: Mapping[str, str], root: Path) -> bool:
    """Whether the dynamic loader would find a network plugin for NCCL, such as aws-ofi-nccl."""
    chosen = [name for name in environ.get("NCCL_NET_PLUGIN", "").split(",") if name]
    # NCCL tries each name as it is and then as a suffix. Without one, it tries a single file.
    files = [file for name in chosen for file in (name, f"{PLUGIN}-{name}.so")] or [f"{PLUGIN}.so"]
    return any(_is_loadable(file, environ, root) for file in files)


def _is_loadable(file: str, environ: Mapping[str, str], root: Path) -> bool:
    if file.startswith("/"):
        return (root / file.lstrip("/")).exists()
    named = [*environ.get("LD_LIBRARY_PATH", "").split(":"), f"{sys.prefix}/lib"]
    folders = [root / folder.lstrip("/") for folder in named if folder]
    folders += [folder for pattern in LIBRARY_FOLDERS for folder in root.glob(pattern)]
    if any((folder / file).is_file() for folder in folders):
        return True
    try:
        return f"/{file}\0".encode() in (root / "etc/ld.so.cache").read_bytes()
    except OSError:
        return False


def shared_memory_mib(root: Path) -> int | None:
    """None where there is no /dev/shm, or it has no limit."""
    try:
        stats = os.statvfs(root / "dev/shm")
    except OSError:
        return None
    return stats.f_blocks * stats.f_frsize >> 20 or None


def check_shared_memory(size_mib: int | None, asked: Hardware | None, placement: NodePlacement) -> list[str]:
    """Raises if the node is left with Docker's default though it asked for more. Returns warnings."""
    if size_mib is None or size_mib > DOCKER_SHARED_MEMORY_MIB:
        return []
    if asked and asked.shared_memory_mib > size_mib:
        raise GangError(
            f"the job asked for {asked.shared_memory_mib} MiB of /dev/shm, and the node has {size_mib} MiB. "
            "Remove any volume or tmpfs that is mounted over /dev/shm"
        )
    if not asked and not placement.gpu_count:
        return []
    fix = "Raise the step's shared_memory" if asked else "Start this container with a larger --shm-size"
    return [f"/dev/shm has only {size_mib} MiB, which NCCL and data loader workers soon fill. {fix}."]
