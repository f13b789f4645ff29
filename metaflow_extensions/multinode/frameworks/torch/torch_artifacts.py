"""What becomes of torch's objects when a rank stores them as artifacts."""

import contextlib
import copyreg
import operator
import pickle
import sys
from types import SimpleNamespace
from typing import Any

from ...gang.errors import GangError

FIX = "Call weights = gang.full_state_dict(model) on all ranks, and store that on the main one."


class NotStoredError(GangError, AttributeError):
    pass


class ShardedModel:
    """Stands in for an artifact that held a sharded model, or later steps would see its value from before."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"self.{self._name} was not stored, because it held one rank's part of a sharded model. {FIX}"

    def __reduce__(self) -> Any:
        return ShardedModel, (self._name,)

    def __getattr__(self, _: str) -> Any:
        raise NotStoredError(repr(self))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotStoredError(repr(self))

    __getitem__ = __call__


class _ShardFinder(pickle.Pickler):
    """Goes wherever pickle will, but into no tensor."""

    has_model = has_tensor = False

    def reducer_override(self, value: object) -> Any:
        import torch

        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp and isinstance(value, fsdp.FSDPModule | fsdp.FullyShardedDataParallel):
            self.has_model = True
        elif not isinstance(value, torch.Tensor):
            return NotImplemented
        elif _is_partial(value):
            self.has_tensor = True
            self.has_model |= isinstance(value, torch.nn.Parameter)
        return tuple, ()


def portable(name: str, value: Any) -> Any:
    """What to store for the artifact, so that it opens whole in any later step."""
    import torch

    # Every tensor, however deeply it is held, is rebuilt on the device of its storage.
    for storage_type in (torch.TypedStorage, torch.UntypedStorage):
        copyreg.pickle(storage_type, _reduce_on_cpu)
    copyreg.pickle(torch.nn.parallel.DistributedDataParallel, lambda ddp: _reduce_to(ddp.module))
    if not (tensors := sys.modules.get("torch.distributed.tensor")):
        return value
    copyreg.pickle(tensors.DTensor, _reduce_whole_dtensor)
    finder = _ShardFinder(SimpleNamespace(write=lambda _: None), protocol=5)
    # Metaflow meets any other fault again, and explains it.
    with contextlib.suppress(Exception):
        finder.dump(value)
    if finder.has_model:
        # It is on `self` to be trained, and the step's other results must not be lost over it.
        print(f"Warning: {ShardedModel(name)}", file=sys.stderr)
        return ShardedModel(name)
    if finder.has_tensor:
        raise GangError(f"self.{name} holds only this rank's shard of a tensor, and cannot be stored. {FIX}")
    return value


def _is_partial(tensor: Any) -> bool:
    if type(tensor).__name__ == "ShardedTensor":
        return True
    placements = enumerate(getattr(tensor, "placements", ()))
    return any(not placed.is_replicate() and tensor.device_mesh.size(dim) > 1 for dim, placed in placements)


def _reduce_whole_dtensor(tensor: Any) -> Any:
    import torch

    local = tensor.to_local().detach().requires_grad_(tensor.requires_grad)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return _reduce_to(torch.nn.Parameter(local, local.requires_grad) if is_parameter else local)


def _reduce_on_cpu(storage: Any) -> Any:
    return storage.cpu().__reduce__()


def _reduce_to(value: object) -> Any:
    return operator.getitem, ([value], 0)
