"""Makes the sharded tensors in artifacts whole, on the ranks that store them.

A tensor has the same *path* on every rank: its place in an artifact, or in a variable of the step. The
second lets one rank alone put the model on `self`. The pieces travel over a gloo group of their own, since
the step may have destroyed its group.
"""

import contextlib
import json
import math
import os
import pickle
import sys
from collections.abc import Collection, Iterator, Mapping
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from ...gang.errors import GangError
from ...gang.topology import Topology
from . import torch_artifacts, torch_store

FIX = "Call weights = gang.full_state_dict(model) on all ranks, and store that on the main one."
PATIENCE = timedelta(hours=1)


class Shards:
    """Those that this rank holds."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._by_path: dict[str, Any] = {}

    def note_variables(self, variables: Mapping[str, Any]) -> None:
        """Call as the step returns, while its models and optimizers are still there."""
        if "torch.distributed.tensor" in sys.modules:
            for name, value in variables.items():
                with contextlib.suppress(Exception):  # If it is needed after all, `make_whole` says so.
                    shards = {f"{name}.{path}": each for path, each in _tensors_of(value) if is_shard(each)}
                    self._by_path |= shards

    def make_whole(self, artifacts: Mapping[str, Any], stored_here: Collection[str]) -> None:
        """Every rank calls this, with all that it has set. Afterwards those in `stored_here` pickle whole."""
        paths: dict[object, list[str]] = {}
        for path, tensor in self._by_path.items():
            paths.setdefault(_memory(tensor), []).append(path)
        needed: dict[object, list[tuple[str, Any]]] = {}
        for name, value in artifacts.items():
            for index, tensor in enumerate(_shards_in(name, value)):
                self._by_path[path := f"self.{name}[{index}]"] = tensor
                paths.setdefault(_memory(tensor), []).append(path)
                if name in stored_here:
                    needed.setdefault(_memory(tensor), []).append((name, tensor))
        # Each request names the tensor's paths and the ranks that hold it.
        requests = {json.dumps([paths[key], layout(found[0][1])]): found for key, found in needed.items()}
        try:
            if self._topology.world_size > 1:
                self._exchange(requests)
        finally:
            self._by_path.clear()

    def _exchange(self, requests: Mapping[str, list[tuple[str, Any]]]) -> None:
        import torch.distributed as dist

        rank, store = self._topology.rank, torch_store.for_shards(self._topology)
        if self._by_path:
            store.append("holders", f"{rank} ")
        if requests:
            store.set(f"requests/{rank}", json.dumps(list(requests)))
            store.append("askers", f"{rank} ")
        if store.add("returned", 1) == self._topology.world_size:
            store.set("all", "")
        if not self._by_path:
            return
        torch_store.wait_for_ever(store, "all")
        if not store.check(["askers"]):
            return
        holders, askers = (sorted(map(int, store.get(key).split())) for key in ("holders", "askers"))
        asked: dict[str, list[int]] = {}
        for asker in askers:
            for request in json.loads(store.get(f"requests/{asker}")):
                asked.setdefault(request, []).append(asker)
        group: Any = dist.ProcessGroupGloo(store, holders.index(rank), len(holders), PATIENCE)
        errors = []
        for request, receivers in asked.items():
            paths, wanted = json.loads(request)
            senders = [holder for holder in holders if holder in wanted["ranks"]]
            piece = self._piece(paths, wanted) if rank in senders else None
            others = [holders.index(each) for each in receivers if each != rank and rank in senders]
            sending = _send(group, piece, others)
            if rank in receivers:
                pieces = [piece if each == rank else _receive(group, holders.index(each)) for each in senders]
                whole = _join(pieces, wanted["shape"])
                for name, tensor in requests[request]:
                    torch_artifacts.store_as(tensor, whole)
                    errors += [name] if whole is None else []
            for work in sending:
                work.wait()
        group.barrier().wait()  # A rank that left could take its last piece with it.
        if errors:
            raise GangError(
                f"self.{errors[0]} holds this rank's shard of a tensor, and the other shards are neither in "
                f"that artifact on their ranks nor in a model that is a variable of the step. Set "
                f"self.{errors[0]} on every rank."
            )

    def _piece(self, paths: list[str], wanted: Mapping[str, Any]) -> tuple[Any, Any] | None:
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as locate

        found = (self._by_path[path] for path in paths if path in self._by_path)
        if (tensor := next((each for each in found if layout(each) == wanted), None)) is None:
            return None
        _, offset = locate(tensor.shape, tensor.device_mesh, tensor.placements)
        return tuple(map(int, offset)), tensor.to_local().detach().cpu().clone()


def is_shard(tensor: Any) -> bool:
    placements = enumerate(getattr(tensor, "placements", ()))
    return any(not placed.is_replicate() and tensor.device_mesh.size(dim) > 1 for dim, placed in placements)


def layout(tensor: Any) -> dict[str, Any]:
    """Equal on the ranks that hold parts of one tensor."""
    mesh = tensor.device_mesh
    if hasattr(mesh, "_rank_map"):  # Its `mesh` then needs the default group.
        meshes = [each.flatten().tolist() for each in mesh._layout.remap_to_tensor(mesh._rank_map)]
        ranks: list[int] = next((each for each in meshes if int(os.environ.get("RANK", 0)) in each), [])
    else:
        ranks = mesh.mesh.flatten().tolist()
    return {"ranks": ranks, "shape": list(tensor.shape), "kind": f"{tensor.dtype} {tensor.placements}"}


def reshard(module: Any) -> None:
    """After a forward pass alone, FSDP's module holds a copy of its weights, perhaps in lower precision."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) and isinstance(module, fsdp.FSDPModule):
        module.reshard()


def _tensors_of(value: Any) -> Iterator[tuple[str, Any]]:
    import torch

    if issubclass(type(value), torch.nn.Module):
        for module in value.modules():
            reshard(module)
        yield from (*value.named_parameters(), *value.named_buffers())
    elif issubclass(type(value), torch.optim.Optimizer):
        for index, parameter in enumerate(each for group in value.param_groups for each in group["params"]):
            yield str(index), parameter
            yield from ((f"{index}.{key}", item) for key, item in value.state.get(parameter, {}).items())
    elif issubclass(type(value), dict):
        yield from ((str(key), item) for key, item in value.items() if isinstance(item, torch.Tensor))


def _memory(tensor: Any) -> object:
    """The same for a parameter and for its entry in a state dict, even where the shard is empty."""
    local = tensor.to_local()
    return local.untyped_storage()._cdata, local.storage_offset(), local.stride(), str(layout(tensor))


class _Finder(pickle.Pickler):
    """Goes wherever pickle will, but into no tensor."""

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(write=lambda _: None), protocol=5)
        self.shards: list[Any] = []
        self.has_other_kind = False

    def reducer_override(self, value: Any) -> Any:
        import torch

        if isinstance(value, torch.nn.Module):
            reshard(value)
            torch_artifacts.allow_pickling(value)
            self.has_other_kind |= type(value).__name__ == "FullyShardedDataParallel"
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if hasattr(value, "placements"):
            torch_artifacts.allow_pickling(value)
        if is_shard(value):
            self.shards.append(value)
            self.has_other_kind |= any(placed.is_partial() for placed in getattr(value, "placements", ()))
        # The first FSDP's, and DeepSpeed's under ZeRO-3.
        self.has_other_kind |= type(value).__name__ == "ShardedTensor" or hasattr(value, "_is_flat_param")
        self.has_other_kind |= getattr(value, "ds_numel", 0) > 0 == value.numel()
        return tuple, ()


def _shards_in(name: str, value: Any) -> list[Any]:
    if not sys.modules.keys() & {"torch.distributed.tensor", "deepspeed"}:
        return []
    finder = _Finder()
    # Metaflow meets any other fault again, and explains it.
    with contextlib.suppress(Exception):
        finder.dump(value)
    if finder.has_other_kind:
        raise GangError(f"self.{name} holds only this rank's shard of a tensor, and cannot be stored. {FIX}")
    return finder.shards


def _send(group: Any, piece: object, receivers: list[int]) -> list[Any]:
    import torch

    if not receivers:
        return []
    data = torch.frombuffer(bytearray(pickle.dumps(piece)), dtype=torch.uint8)
    messages = torch.tensor([len(data)]), data
    return [group.send([message], to, tag) for to in receivers for tag, message in enumerate(messages)]


def _receive(group: Any, sender: int) -> Any:
    import torch

    group.recv([size := torch.tensor([0])], sender, 0).wait()
    data = bytearray(int(size))
    group.recv([torch.frombuffer(data, dtype=torch.uint8)], sender, 1).wait()
    return pickle.loads(data)


def _join(pieces: list[Any], shape: list[int]) -> Any:
    """None if a part is missing. Replicas give the same part more than once."""
    parts = {offset: part for offset, part in filter(None, pieces) if part.numel()}
    if sum(part.numel() for part in parts.values()) != math.prod(shape):
        return None
    whole = next(filter(None, pieces))[1].new_empty(shape)
    for offset, part in parts.items():
        whole[tuple(slice(at, at + size) for at, size in zip(offset, part.shape, strict=True))] = part
    return whole
