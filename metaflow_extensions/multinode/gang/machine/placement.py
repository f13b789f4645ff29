"""Which GPU and cores each rank of a node gets. Pure: `devices` does the looking.

Each node decides alone, yet all must agree on the number of ranks and on the backend. Both therefore depend
on the machine and on `slots`, never on `slot`.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import GangError
from .devices import Gpu, Machine

_UNITS = {"mb": 10**6, "gb": 10**9, "mib": 2**20, "gib": 2**30}


@dataclass(frozen=True)
class Placement:
    """One rank's share. `env` is added to its environment; `device` is valid under that environment."""

    device: str
    backend: str
    env: dict[str, str]
    cores: tuple[int, ...] | None
    gpu_memory_fraction: float | None


@dataclass(frozen=True)
class NodePlacement:
    """A node's ranks in local order, the number of GPUs it has, and what the user should be told."""

    ranks: tuple[Placement, ...]
    gpu_count: int
    notes: tuple[str, ...]


@dataclass(frozen=True)
class GpuMemory:
    """A cap on one rank's GPU memory: either a fraction of its device or a size."""

    fraction: float | None = None
    size_bytes: int | None = None


def parse_gpu_memory(value: object) -> GpuMemory | None:
    """Read the `gpu_memory` option: None, a fraction in (0, 1], or a size such as "10GiB"."""
    if value is None:
        return None
    # Numbers go through text too, since that is how `--with` delivers them.
    if found := re.fullmatch(r"(\d+\.?\d*|\.\d+) *([mg]i?b)?", str(value).strip().lower()):
        number, unit = float(found[1]), found[2]
        if unit and number > 0:
            return GpuMemory(size_bytes=int(number * _UNITS[unit]))
        if 0 < number <= 1:
            return GpuMemory(fraction=number)
    raise GangError(
        f"gpu_memory={value!r} is neither a fraction nor a size. Give a fraction above 0 and up to 1, "
        "such as 0.25, or a size in MB, MiB, GB or GiB, such as '10GiB'."
    )


def place_node(
    machine: Machine,
    *,
    procs_per_node: int | None,
    slot: int,
    slots: int,
    gpu_memory: float | str | None,
    pin_cores: bool,
) -> NodePlacement:
    """Place the ranks of node `slot`, one of the `slots` nodes that share `machine`."""
    if not 0 <= slot < slots:
        raise GangError(f"There is no slot {slot} among {slots}. Count a machine's nodes from 0.")
    if procs_per_node is not None and procs_per_node < 1:
        raise GangError(f"procs_per_node={procs_per_node} leaves a node without ranks. Give 1 or more.")
    cap = parse_gpu_memory(gpu_memory)
    procs = procs_per_node or max(1, len(machine.gpus) // slots)
    total = procs * slots
    share, gpus = _divide_gpus(machine.gpus, procs, slot, slots)
    backend, backend_notes = _choose_backend(machine, total)
    ranks = []
    for local_rank, gpu in enumerate(gpus):
        visible = [gpu] if gpu and _has_mig(machine) else share
        cores = _own_cores(machine, slot * procs + local_rank, total) if pin_cores else None
        ranks.append(
            Placement(
                device=f"cuda:{visible.index(gpu)}" if gpu else "cpu",
                backend=backend,
                env=_gpu_env(machine, visible) | _thread_env(machine, total),
                cores=cores,
                gpu_memory_fraction=_fraction(cap, gpu) if cap and gpu else None,
            )
        )
    notes = (*machine.notes, *backend_notes, *_usage_notes(machine, cap, total))
    return NodePlacement(tuple(ranks), len(share), notes)


def _divide_gpus(
    gpus: Sequence[Gpu], procs: int, slot: int, slots: int
) -> tuple[Sequence[Gpu], Sequence[Gpu | None]]:
    """The node's GPUs, and the one that each of its ranks computes on."""
    if not gpus:
        return [], [None] * procs
    per_node = len(gpus) // slots
    if procs <= per_node:
        share = gpus[slot * per_node : (slot + 1) * per_node]
        return share, share[:procs]
    own = _spread(gpus, procs * slots)[slot * procs : (slot + 1) * procs]
    return list(dict.fromkeys(own)), own


def _spread(gpus: Sequence[Gpu], total: int) -> list[Gpu]:
    """A GPU for each of the machine's ranks, with loads that differ by at most one."""
    return [gpus[rank * len(gpus) // total] for rank in range(total)]


def _has_mig(machine: Machine) -> bool:
    return any(gpu.is_mig for gpu in machine.gpus)


def _choose_backend(machine: Machine, total: int) -> tuple[str, list[str]]:
    if not machine.gpus:
        return "gloo", []
    if total > len(machine.gpus):
        sharing = f"{total} ranks share {len(machine.gpus)} GPU(s)"
        if machine.mps_directory:
            sharing += f" through the MPS daemon at {machine.mps_directory}"
        return "gloo", [f"{sharing}. The backend is gloo, because NCCL refuses two ranks on one GPU."]
    if _has_mig(machine):
        return "gloo", ["The backend is gloo, because NCCL does not support MIG slices."]
    return "nccl", []


def _usage_notes(machine: Machine, cap: GpuMemory | None, total: int) -> list[str]:
    if not machine.gpus:
        return ["gpu_memory has no effect, because the ranks run on the CPU."] if cap else []
    if total < len(machine.gpus):
        return [f"Only {total} of this machine's {len(machine.gpus)} GPUs have a rank."]
    load = Counter(_spread(machine.gpus, total))
    if cap and any(ranks * _fraction(cap, gpu) > 1 + 1e-9 for gpu, ranks in load.items()):
        return ["The gpu_memory caps on one GPU add up to more than it has, so ranks can still run out."]
    return []


def _gpu_env(machine: Machine, visible: Sequence[Gpu]) -> dict[str, str]:
    if not visible:
        # Libraries that look for GPUs themselves must not find the ignored ones.
        return {"CUDA_VISIBLE_DEVICES": ""} if machine.gpus_ignored else {}
    if machine.mps_directory:
        # The daemon renumbers devices, so its clients must name them by UUID.
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in visible),
            "CUDA_MPS_PIPE_DIRECTORY": machine.mps_directory,
        }
    env = {}
    if len(visible) < len(machine.gpus) or _has_mig(machine):
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.selector for gpu in visible)
    if not {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"} & machine.environ.keys():
        # Our indices are nvidia-smi's, while CUDA by default counts the fastest GPU first.
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return env


def _thread_env(machine: Machine, total: int) -> dict[str, str]:
    if machine.environ.get("OMP_NUM_THREADS"):
        return {}
    return {"OMP_NUM_THREADS": str(max(1, len(machine.usable_cores) // total))}


def _own_cores(machine: Machine, position: int, total: int) -> tuple[int, ...]:
    cores = machine.usable_cores
    each = len(cores) // total
    if not each:
        raise GangError(
            f"pin_cores needs a core for each of the {total} ranks on this machine, but only {len(cores)} "
            "may be used here. Run fewer ranks, ask for more CPUs, or turn pin_cores off."
        )
    return cores[position * each : (position + 1) * each]


def _fraction(cap: GpuMemory, gpu: Gpu) -> float:
    if cap.size_bytes is None:
        return cap.fraction or 1.0
    if gpu.memory_bytes is None:
        raise GangError(f"nvidia-smi does not tell the memory of {gpu.uuid}. Give gpu_memory as a fraction.")
    if cap.size_bytes > gpu.memory_bytes:
        raise GangError(
            f"gpu_memory asks for {cap.size_bytes / 2**30:.1f} GiB, but GPU {gpu.selector} has "
            f"{gpu.memory_bytes / 2**30:.1f} GiB. Lower gpu_memory or use a larger GPU."
        )
    return cap.size_bytes / gpu.memory_bytes
