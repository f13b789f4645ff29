"""A model's state under the names that it has without DDP, torch.compile and other wrappers."""

import json
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ...gang.errors import GangError
from .packing import is_dense

# These wrappers take their own name out of state_dict(), and put it back in load_state_dict().
_HIDDEN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")


@dataclass(frozen=True)
class Partly:
    """A model that takes the saved tensors that fit it, except those of the modules in `skip`."""

    model: nn.Module
    skip: tuple[str, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise GangError(f"partly() takes a torch.nn.Module, not a {type(self.model).__name__}.")
        keys = get_state(self.model)
        for path in self.skip:
            if not isinstance(path, str) or not any(_is_within(key, path) for key in keys):
                parts = sorted({key.partition(".")[0] for key in keys})
                raise GangError(f"The model has no {path!r} to skip. Its parts are {parts}.")

    def fitting(self, saved: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """The keys that the model takes from `saved`, and those that it keeps as they are."""
        state = get_state(self.model)
        held = self.model.state_dict(keep_vars=True)
        # A skipped head may share its weight with the embedding, through which it is loaded after all.
        tied = {plain_name(self.model, key): id(value) for key, value in held.items()}
        taken = [
            key
            for key, value in state.items()
            if key in saved and not any(_is_within(key, path) for path in self.skip)
            if nn.parameter.is_lazy(value) or getattr(value, "shape", 0) == getattr(saved[key], "shape", 0)
        ]
        loaded = {tied[key] for key in taken}
        return taken, [key for key in state if tied[key] not in loaded]


def whole(target: object) -> object:
    return target.model if isinstance(target, Partly) else target


def unwrapped(model: Any) -> Any:
    while isinstance(model, nn.Module) and (inner := _wrapped_child(model)):
        model = getattr(model, inner)
    return model


def holds(saved: object, target: object) -> bool:
    """Whether `saved` is `target`, a model around it, or a state_dict() that may be its own."""
    if isinstance(saved, nn.Module):
        return any(each is target for each in saved.modules())
    if isinstance(saved, Mapping) and isinstance(target, nn.Module):
        return set(map(address, target.parameters())) <= set(map(address, copied_tensors(saved).values()))
    return target is not None and (saved is target or isinstance(saved, Mapping))


def address(tensor: torch.Tensor) -> int:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).data_ptr()


def weights(model: nn.Module) -> Iterator[tuple[str, bool]]:
    """Its parameters and BatchNorm's statistics, each with whether it is trained rather than frozen."""
    for path, parameter in model.named_parameters(remove_duplicate=False):
        yield plain_name(model, path), parameter.requires_grad
    for path, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            yield from ((plain_name(model, name), True) for name, _ in module.named_buffers(path))


def _is_within(key: str, path: str) -> bool:
    return f"{key}.".startswith(f"{path}.")


def pretrained_files(model: Any) -> dict[str, str]:
    """What from_pretrained() needs beside the weights, if this is a model of Hugging Face's transformers."""
    model = unwrapped(model)
    # Under adapters the weights have other names, and from_pretrained() would fill the model at random.
    if not hasattr(type(model), "config_class") or hasattr(model, "peft_config"):
        return {}
    try:
        config = json.loads(model.config.to_json_string())
        kind = "torch_dtype" if "torch_dtype" in config else "dtype"
        config[kind] = str(model.dtype).removeprefix("torch.")
        config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
        files = {"config.json": json.dumps(config, indent=2, sort_keys=True) + "\n"}
        if generation := getattr(model, "generation_config", None):
            files["generation_config.json"] = generation.to_json_string()
    except (AttributeError, TypeError, ValueError):
        return {}  # A config that is not JSON is no reason to lose a checkpoint.
    return files


def get_state(model: nn.Module) -> dict[str, Any]:
    with torch.no_grad():
        wrapped = model.state_dict()
    state = OrderedDict((plain_name(model, key), value) for key, value in wrapped.items())
    # Tells each module which version of it was saved. A wrapped module comes after its wrapper, and wins.
    versions = {plain_name(model, path): item for path, item in getattr(wrapped, "_metadata", {}).items()}
    vars(state)["_metadata"] = versions
    return state


def set_state(model: nn.Module, state: Mapping[str, Any], strict: bool = True) -> None:
    wrapped = OrderedDict((_wrapped_name(model, key), value) for key, value in state.items())
    versions = getattr(state, "_metadata", {})
    vars(wrapped)["_metadata"] = {
        # Version 1 has the paths of the wrapped model.
        path: versions.get(path) or versions.get(plain_name(model, path), {})
        for path, _ in model.named_modules(remove_duplicate=False)
    }
    model.load_state_dict(wrapped, **({} if strict else {"strict": False}))


def copied_tensors(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The entries that load_state_dict() copies into the model, rather than hands over."""
    return {
        key: value for key, value in state.items() if is_dense(value) and not key.endswith("_extra_state")
    }


def broadcast_buffers(model: nn.Module) -> Iterator[str]:
    """The buffers that DDP overwrites with rank 0's before each forward pass."""
    for path, module in model.named_modules():
        if isinstance(module, DistributedDataParallel) and module.broadcast_buffers:
            for name, _ in module.module.named_buffers(remove_duplicate=False):
                if name not in module.parameters_to_ignore:
                    yield plain_name(model, f"{path}.module.{name}".lstrip("."))


def is_buffer(model: object, key: str) -> bool:
    buffers = model.named_buffers(remove_duplicate=False) if isinstance(model, nn.Module) else ()
    return any(plain_name(cast(nn.Module, model), path) == key for path, _ in buffers)


def plain_name(model: nn.Module, path: str) -> str:
    """The path of a module, parameter or buffer as it would be without wrappers."""
    if "mod" not in path:  # Every wrapper's name has it, and a model may have 100,000 paths.
        return path
    first, dot, rest = path.partition(".")
    if inner := _wrapped_child(model):
        return plain_name(getattr(model, inner), rest if first == inner else path)
    if dot and (child := model._modules.get(first)) is not None:
        return f"{first}.{plain_name(child, rest)}".removesuffix(".")
    return path


def _wrapped_name(model: nn.Module, key: str) -> str:
    if inner := _wrapped_child(model):
        rest = _wrapped_name(getattr(model, inner), key)
        return rest if inner in _HIDDEN else f"{inner}.{rest}"
    first, dot, rest = key.partition(".")
    if dot and (child := model._modules.get(first)) is not None:
        return f"{first}.{_wrapped_name(child, rest)}"
    return key


def _wrapped_child(module: nn.Module) -> str | None:
    if isinstance(module, DistributedDataParallel):
        return "module"
    return next((name for name in ("_orig_mod", *_HIDDEN) if name in module._modules), None)
