"""What is saved of models, optimizers, other objects with a state, and plain values."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ...storage.checkpoints import layout
from ...storage.contents import digest_of
from ..base_loader import BaseLoader
from . import models, optimizers
from .matching import Namer
from .packing import Packer, named_tensors, outline_key

# Each rank gathers these from its own batches, and by custom rank 0's stand for all.
_STATISTIC = re.compile(r"[./](running_mean|running_var|num_batches_tracked)$")
_WEIGHT = re.compile(r"[./](weight|bias)$")


@dataclass
class Contents:
    """One rank's checkpoint, as views of the live tensors."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    packs: dict[str, str] = field(default_factory=dict)  # by key, the part of a value that it came with
    weights: dict[str, bool] = field(default_factory=dict)  # by key, whether it is trained or frozen
    may_differ: set[str] = field(default_factory=set)  # the keys in which ranks need not agree
    forms: dict[str, str] = field(default_factory=dict)  # for each object, a digest of all but tensors' data

    def add(self, packer: Packer, name: str, state: Any, holder: object = None) -> None:
        packer.pack(
            name, state, models.copied_tensors(state).values() if isinstance(holder, nn.Module) else ()
        )
        self.tensors |= packer.tensors
        self.packs |= {key: name for key in packer.tensors if key not in self.packs}
        self.packs[outline_key(name)] = outline_key(name)  # whose length may differ between ranks
        self.may_differ.add(outline_key(name))
        if isinstance(holder, nn.Module):
            self.weights |= {f"{name}/{key}": is_trained for key, is_trained in models.weights(holder)}
            return
        for path, tensor in named_tensors(name, state):
            is_weight = isinstance(holder, Optimizer) or _WEIGHT.search(path)
            if (is_weight or (tensor.requires_grad and tensor.is_leaf)) and (key := packer.key_of(tensor)):
                self.weights[key] = True


def is_stateful(value: object) -> bool:
    has_state_dict = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return isinstance(value, torch.Generator) or (has_state_dict and not isinstance(value, type))


def is_statistic(key: str) -> bool:
    return _STATISTIC.search(key) is not None


def parameters_part(name: str) -> str:
    """The name under which the parameters of an optimizer, or of a scheduler's optimizer, are described."""
    return f"{name}.parameters"


def files_part(name: str) -> str:
    """The name under which the configuration files of a model are stored."""
    return f"{name}.files"


def state_part(name: str, position: int) -> str:
    """The name under which a divided optimizer's state for one parameter is stored."""
    return f"{name}/state/{position}"


def get_state(value: Any) -> Any:
    if isinstance(value, nn.Module):
        return models.get_state(value)
    return value.get_state() if isinstance(value, torch.Generator) else value.state_dict()


def set_state(target: Any, state: Any) -> None:
    if isinstance(target, nn.Module):
        models.set_state(target, state)
    elif isinstance(target, models.Partly):
        models.set_state(target.model, state, strict=False)
    elif isinstance(target, Optimizer):
        optimizers.set_state(target, state)
    elif isinstance(target, torch.Generator):
        target.set_state(state)
    else:
        target.load_state_dict(state)


def collect(values: Mapping[str, Any], namer: Namer) -> Contents:
    contents = Contents()
    for name, value in values.items():
        if isinstance(value, nn.Module):
            _add_object(contents, name, value)
    namer.meet(values)
    if any(isinstance(value, Optimizer) for value in values.values()):
        for loader in (value for value in values.values() if isinstance(value, BaseLoader)):
            loader.expect_steps()
    for name, value in values.items():
        if is_stateful(value) and not isinstance(value, nn.Module):
            _add_object(contents, name, value)
            if optimizer := value if isinstance(value, Optimizer) else optimizers.steered_by(value):
                described = {
                    "parameters": namer.describe(optimizer),
                    "groups": len(optimizer.param_groups),
                    "divided": optimizers.is_divided(value),
                }
                contents.add(Packer(), parameters_part(name), described)
    plain, packer = [name for name, value in values.items() if not is_stateful(value)], Packer()
    for name in plain:
        contents.add(packer, name, values[name])
    contents.add(Packer(), layout.PLAIN_NAMES, plain)
    contents.may_differ.update(filter(is_statistic, contents.tensors))
    return contents


def _add_object(contents: Contents, name: str, value: object) -> None:
    state, own = optimizers.get_state(value) if isinstance(value, Optimizer) else (get_state(value), {})
    contents.add(Packer(), name, state, value)
    form = state
    if isinstance(value, nn.Module):  # The same in effect, and ten times as fast.
        others = {key: each for key, each in state.items() if not isinstance(each, torch.Tensor)}
        form = list(state), others, repr(vars(state))
    contents.forms[name] = form_of(form) or os.urandom(8).hex()  # or else like no other
    for position, part in own.items():
        contents.add(Packer(), state_part(name, position), part, value)
    if isinstance(value, nn.Module):
        contents.may_differ.update(f"{name}/{buffer}" for buffer in models.broadcast_buffers(value))
        if files := models.pretrained_files(value):
            contents.add(Packer(), files_part(name), files)


def form_of(state: object) -> str | None:
    """A digest of all but tensors' data."""
    return digest_of(state, _without_data)


def _without_data(value: object) -> object:
    is_data = isinstance(value, torch.Tensor | torch.TypedStorage | torch.UntypedStorage)
    return type(value).__name__ if is_data else value
