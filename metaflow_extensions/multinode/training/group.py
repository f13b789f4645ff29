"""The default process group, and collectives on Python values."""

import functools
import io
import itertools
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from ..frameworks.torch import torch_store
from ..gang.errors import GangError
from ..gang.topology import Topology

T = TypeVar("T")

_generation = itertools.count()


def ensure_process_group(topology: Topology) -> None:
    """Select the rank's GPU, and create the default group unless there is one."""
    device = torch.device(topology.device)
    if device.type == "cuda":
        _select_gpu(device)
    if dist.is_initialized():
        if (dist.get_rank(), dist.get_world_size()) != (topology.rank, topology.world_size):
            raise GangError(
                f"The default process group makes this rank {dist.get_rank()} of {dist.get_world_size()}, "
                f"but it is rank {topology.rank} of {topology.world_size} in the gang. "
                "Call init_process_group() without rank and world_size."
            )
        return
    store, _, _ = next(rendezvous("env://", topology.rank, topology.world_size))
    # No device_id: with one, meshes split the group, which crashes or drops gloo in several releases.
    # A barrier then goes over gloo, so torch never has to guess the rank's GPU.
    dist.init_process_group(
        # Python values and offloaded parameters live on the CPU, where NCCL cannot reach them.
        "cpu:gloo,cuda:nccl" if topology.backend == "nccl" else topology.backend,
        # The store outlives a destroyed group, whose addresses must not be taken for the new one's.
        store=PrefixStore(f"multinode/{next(_generation)}", store),
        rank=topology.rank,
        world_size=topology.world_size,
    )


@functools.cache
def shared_store(topology: Topology, name: str) -> PrefixStore:
    """Keys that all ranks see, with no process group and no call on the other ranks."""
    return PrefixStore(f"multinode/{name}", torch_store.connect(topology))


def gather(topology: Topology, value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank. CUDA tensors arrive on the receiver's device."""
    ensure_process_group(topology)
    packed = [b""] * topology.world_size
    dist.all_gather_object(packed, _pack(value))
    return [_unpack(topology, item) for item in packed]


def broadcast(topology: Topology, value: T, src: int = 0) -> T:
    """The value of rank `src`, on every rank. The others' values are ignored."""
    if not isinstance(src, int) or not 0 <= src < topology.world_size:
        raise GangError(f"Cannot broadcast from src={src!r}. Give a rank, 0 to {topology.world_size - 1}.")
    ensure_process_group(topology)
    packed = [_pack(value) if topology.rank == src else b""]
    dist.broadcast_object_list(packed, src=src)
    return value if topology.rank == src else cast(T, _unpack(topology, packed[0]))


def barrier(topology: Topology) -> None:
    """Return once every rank has called this."""
    ensure_process_group(topology)
    dist.barrier()


def _select_gpu(device: torch.device) -> None:
    if not torch.cuda.is_available():
        raise GangError(
            f"This rank was given {device}, but torch {torch.__version__} cannot use CUDA here. Install a "
            "CUDA build that suits the driver, or set CUDA_VISIBLE_DEVICES='' to run on the CPU."
        )
    # A device mesh picks a GPU by LOCAL_RANK unless CUDA is initialised, which is wrong on shared GPUs.
    torch.cuda.set_device(device)
    torch.cuda.init()


def _pack(value: object) -> bytes:
    # Plain pickle would put a CUDA tensor back on the sender's device index, which may not exist here.
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_protocol=4)
    return buffer.getvalue()


def _unpack(topology: Topology, packed: bytes) -> Any:
    def relocate(storage: Any, location: str) -> Any:
        on_gpu = location.startswith("cuda") and topology.device != "cpu"
        return storage.to(device=torch.device(topology.device)) if on_gpu else storage

    return torch.load(io.BytesIO(packed), map_location=relocate, weights_only=False)
