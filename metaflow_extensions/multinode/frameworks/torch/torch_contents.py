"""What counts when the ranks' values of an artifact are compared.

A tensor is its numbers, on whichever device. Replicas of a model are one model, though each has seen its
own last batch: BatchNorm's statistics, and the buffers that DDP would overwrite next, are left out.
"""

import ctypes
import hashlib
import sys
import weakref
from collections.abc import Collection, Mapping
from typing import Any

from . import torch_artifacts, torch_shards

BATCH_NORM = ("running_mean", "running_var", "num_batches_tracked")
# Each module under a DDP wrapper, with the buffers of its own that DDP broadcasts.
_replicas: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()
# To know their copies and state dicts: the names of a module's parameters, and of such buffers in it.
_layouts: dict[frozenset[str], set[str]] = {}


def note_replica(model: Any, ddp_arguments: Mapping[str, Any]) -> None:
    """Call as DDP wraps it. The wrapper may be gone when the step returns."""
    flags = (ddp_arguments.get(name) for name in ("forward_sync_buffers", "broadcast_buffers"))
    broadcasts = next((flag for flag in flags if flag is not None), True)
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    synced = {id(buffer) for name, buffer in model.named_buffers() if broadcasts and name not in ignored}
    for module in model.modules():
        _replicas[module] = {name for name, buffer in module._buffers.items() if id(buffer) in synced}
        buffers = {name: id(buffer) in synced for name, buffer in module.named_buffers()}
        if buffers and (parameters := frozenset(name for name, _ in module.named_parameters())):
            names = {name for name, is_synced in buffers.items() if is_synced}
            _layouts[parameters] = _layouts.get(parameters, names) & names


class Essence:
    """For one value. Gives what counts of each object in it, from the outside in."""

    def __init__(self) -> None:
        self._left_out: set[int] = set()  # buffers of the modules further in

    def __call__(self, value: Any) -> Any:
        import torch

        if isinstance(value, torch.Tensor):
            return _of_tensor(value)
        if isinstance(value, torch.nn.Module):
            return self._of_module(value)
        if isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            storage: Any = value
            return _of_tensor(torch.empty(0, dtype=torch.uint8).set_(storage.untyped().cpu()))
        if isinstance(value, torch.device):
            return ("device", value.type)
        if isinstance(value, dict) and (left_out := _replicas_own(value)):
            return {key: None if key in left_out else item for key, item in value.items()}
        return value

    def _of_module(self, module: Any) -> Any:
        import torch

        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return self._of_module(module.module)
        if "_orig_mod" in module._modules:  # torch.compile's wrapper
            return ("compiled", module._orig_mod)
        torch_shards.reshard(module)
        kind, state = torch_artifacts.undistributed(module)
        if not isinstance(state, dict):
            return (kind, state)
        if module in _replicas:
            own = _replicas[module]
            # Caches and devices, mostly.
            kept = ("_parameters", "_modules")
            state = {name: item for name, item in state.items() if name in kept or not name.startswith("_")}
        else:
            tensors = dict((*module.named_parameters(), *module.named_buffers()))
            self._left_out |= {id(tensors[name]) for name in _replicas_own(tensors)}
            own = {name for name, buffer in module._buffers.items() if id(buffer) in self._left_out}
        buffers = {name: buffer for name, buffer in module._buffers.items() if name not in own}
        # Often only one rank has evaluated it.
        return (kind, state | {"_buffers": buffers, "training": None})


def _replicas_own(keys: Collection[Any]) -> set[str]:
    """Of the keys of what may be a state dict, those in which replicas may differ."""
    found: set[str] = set()
    if not isinstance(next(iter(keys), None), str):
        return found
    names = {key.replace("_orig_mod.", ""): key for key in keys if isinstance(key, str)}
    for parameters, buffers in ((BATCH_NORM, BATCH_NORM), *_layouts.items()):
        if buffers and len(parameters) <= len(names):
            wanted = [name.replace("_orig_mod.", "") for name in parameters]
            for prefix in [name.removesuffix(wanted[0]) for name in names if name.endswith(wanted[0])]:
                if all(prefix + name in names for name in wanted):
                    inside = (prefix + name.replace("_orig_mod.", "") for name in buffers)
                    found.update(names[name] for name in inside if name in names)
    return found


def _of_tensor(tensor: Any) -> Any:
    import torch

    if (dtensors := sys.modules.get("torch.distributed.tensor")) and isinstance(tensor, dtensors.DTensor):
        return (
            ("shard", torch_shards.layout(tensor)) if torch_shards.is_shard(tensor) else (tensor.to_local(),)
        )
    is_dense = tensor.layout == torch.strided and not (
        tensor.is_quantized or tensor.is_nested or tensor.is_meta
    )
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not is_dense:
        return tensor
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    memory = (ctypes.c_char * (dense.numel() * dense.element_size())).from_address(dense.data_ptr())
    return ("tensor", str(tensor.dtype), tuple(tensor.shape), hashlib.sha256(memory).digest())
