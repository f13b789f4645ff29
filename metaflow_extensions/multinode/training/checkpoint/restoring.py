"""Restore from one checkpoint in two steps, so that one that is damaged or refused changes nothing."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ...gang.errors import GangError
from ...gang.failure import name_some
from ...gang.machine import memory
from ...storage.checkpoints import layout
from . import matching, models, objects, optimizers, reading
from .packing import Reference, named_tensors, ranks_of_copy

_log = logging.getLogger(__name__)


def check_target(name: str, target: object) -> None:
    target = models.whole(target)
    if not objects.is_stateful(target):
        raise GangError(
            f"'{name}' ({type(target).__name__}) cannot be restored in place, as it has no "
            f"load_state_dict(). Plain values are returned: write restore(...).get('{name}', default). "
            "A tag or a source goes first, with no keyword."
        )
    if isinstance(target, nn.Module) and any(parameter.is_meta for parameter in target.parameters()):
        raise GangError(f"'{name}' is on the meta device, which holds no data. Call its to_empty() first.")


def rehearse(targets: Mapping[str, Any], namer: matching.Namer) -> None:
    """With nothing to restore yet: refuse now an optimizer that would be refused after a restart."""
    # After state_dict(), FSDP's parameters are those that the optimizer has.
    if [each.state_dict() for each in targets.values() if isinstance(each, nn.Module)]:
        namer.meet(targets)
        for optimizer in (each for each in targets.values() if isinstance(each, Optimizer)):
            present = [each | {"sample": None} for each in namer.describe(optimizer)]
            matching.match(present, present, len(optimizer.param_groups))


class Restoration:
    """`prepare` reads and checks everything, and `apply` changes the objects."""

    Reader: type[reading.Reader] = reading.Reader

    def __init__(self, reader: reading.Reader) -> None:
        self._reader, self.manifest, self._device = reader, reader.manifest, "cpu"
        self._states: dict[str, tuple[object, Any]] = {}
        # A model is loaded in place. Its checked bytes are held till then, or without room read twice.
        self._in_place: list[reading.Slab] = []
        self._held: list[memoryview] = []
        # By stored key: tensors to load into, shards to imitate, and the parameter that a state belongs to.
        self._live: dict[str, torch.Tensor] = {}
        self._sharded: dict[str, torch.Tensor] = {}
        self._parameters: dict[str, torch.Tensor] = {}
        # By the storage of each tensor that stands in for a stored one: that one's key, and the stand-in.
        self._stand_ins: dict[int, tuple[str, torch.Tensor]] = {}
        self.plain: dict[str, Any] = {}
        self.objects = [name for name in self.manifest["objects"] if name.isidentifier()]
        self.names = sorted(self.objects + self.manifest["plain"])

    def prepare(
        self,
        targets: Mapping[str, Any],
        namer: matching.Namer,
        randomness: object = None,
        ranks_here: int = 1,
        device: str = "cpu",
    ) -> None:
        """`ranks_here` share this machine's memory."""
        reader, given, self._device = self._reader, targets, device
        targets = {name: models.whole(target) for name, target in given.items()}
        packs = self._plain_packs()
        plain = [name for names in packs for name in names]
        for name, target in targets.items():
            self._require_whole(name)
            if isinstance(target, nn.Module):
                self._look_into(name, target, in_place=name not in plain)
        namer.meet(targets)
        described = {name: self._described(name) for name in targets}
        matches = {name: self._match(name, targets[name], described[name], namer) for name in targets}
        for names in packs:
            self.plain.update(zip(names, self._load(names, targets), strict=True))
        for name, target in targets.items():
            if isinstance(given[name], models.Partly):
                self._states[name] = given[name], self._fitting_part(name, given[name], targets)
                continue
            state = self.plain.pop(name) if name in plain else self._load([name], targets)[0]
            with _fitting(name):
                state = self._rearrange(name, target, state, described[name], matches[name])
            self._states[name] = target, state
        reader.check_ends()
        spans = [slab.span for slab in self._in_place]
        if sum(span.length for span in spans) <= memory.to_spare(ranks_here):
            self._held = reader.fetch(spans)
        else:
            reader.check(spans)
        if randomness and reader.same_size:
            self._states[layout.RANDOMNESS] = randomness, self._load([layout.RANDOMNESS])[0]

    def apply(self) -> None:
        while self._held:
            reading.copy(self._in_place.pop(), self._held.pop())
        self._reader.load(self._in_place)
        is_model = nn.Module | models.Partly
        # Models first, because loading a lazy layer creates the parameters that an optimizer needs.
        for name in sorted(self._states, key=lambda name: not isinstance(self._states[name][0], is_model)):
            with _fitting(name, " Some of the objects may be partly loaded."):
                objects.set_state(*self._states.pop(name))

    def read(self, names: Sequence[str], lazily: bool = False) -> dict[str, Any]:
        """Values with nothing to load them into. `lazily`, their tensors are stand-ins for `fetch`."""
        wanted = (lambda _: False) if lazily else None
        found: dict[str, Any] = {}
        for pack in self._plain_packs():
            if not set(pack).isdisjoint(names):
                found.update(zip(pack, self._load(pack, wanted=wanted), strict=True))
        for name in set(names) - found.keys():
            self._require_whole(name)
            [found[name]] = self._load([name], {name: nn.Module()}, wanted)
            if (saved := self._described(name)) and saved["divided"]:
                for position in range(len(saved["parameters"])):
                    [part] = self._load([objects.state_part(name, position)], wanted=wanted)
                    found[name]["state"] |= {} if part is None else {position: part}
        return {name: found[name] for name in names}

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        """The data of a stand-in, or of a view of one."""
        key, stand_in = self._stand_ins[tensor.untyped_storage()._cdata]
        whole = torch.empty_strided(stand_in.shape, stand_in.stride(), dtype=stand_in.dtype)
        self._reader.load(self._reader.slabs({key: whole}))
        view = whole.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        data: torch.Tensor = torch.empty(0, dtype=tensor.dtype).set_(*view)
        return data.conj() if tensor.is_conj() else data

    def files_of(self, name: str) -> dict[str, str]:
        part = objects.files_part(name)
        return self._load([part])[0] if self._reader.has(part) else {}

    def _plain_packs(self) -> list[list[str]]:
        """The names of the plain values, by the packer that they share."""
        return self._load([layout.PLAIN_NAMES])

    def _require_whole(self, name: str) -> None:
        if not self._reader.same_size and (where := self.manifest["differing"].get(name)):
            raise self._not_whole(name, where)

    def _fitting_part(self, name: str, target: models.Partly, targets: Mapping[str, object]) -> Any:
        is_plain = name in self.plain
        state = self.plain.pop(name) if is_plain else self._load([name], wanted=lambda _: False)[0]
        taken, kept = target.fitting(state if isinstance(state, Mapping) else {})
        if not taken:
            raise GangError(
                f"Nothing of '{name}' in checkpoint {self._reader.folder} has a name and a shape that this "
                f"model has, such as '{next(iter(kept), '')}'. read_checkpoint() shows what was saved."
            )
        unused = [key for key in state if key not in taken]
        if not is_plain:
            left_out = {f"{name}/{key}" for key in unused}
            [state] = self._load([name], targets, lambda key: key not in left_out)
        for key in unused:
            del state[key]
        if self._reader.rank == 0:
            print(
                f"'{name}' takes {len(taken)} tensors from the checkpoint. Not loaded: {name_some(kept, 6)}. "
                f"Saved and not used: {name_some(unused, 6)}.",
                flush=True,
            )
        return state

    def _look_into(self, name: str, target: object, in_place: bool = False) -> None:
        state = objects.get_state(target)
        self._sharded |= {key: each for key, each in named_tensors(name, state) if isinstance(each, DTensor)}
        taken = set()
        for key, tensor in models.copied_tensors(state).items() if in_place else ():
            # Tied weights may have been saved untied, and threads would mix the two.
            if (address := models.address(tensor)) not in taken:
                self._live[f"{name}/{key}"] = tensor
                taken.add(address)

    def _described(self, name: str) -> Any:
        part = objects.parameters_part(name)
        return self._load([part])[0] if self._reader.has(part) else None

    def _match(self, name: str, target: object, saved: Any, namer: matching.Namer) -> matching.Match | None:
        optimizer = target if isinstance(target, Optimizer) else optimizers.steered_by(target)
        if optimizer is None:
            return None
        present, match = namer.describe(optimizer), None
        # A scheduler that is loaded by itself may well have another optimizer.
        with _fitting(name) if optimizer is target else suppress(ValueError):
            match = saved and matching.match(saved["parameters"], present, len(optimizer.param_groups))
        for index, parameter in enumerate(optimizers.parameters(optimizer) if optimizer is target else ()):
            self._parameters[objects.state_part(name, match.positions[index] if match else index)] = parameter
        return match

    def _rearrange(
        self, name: str, target: object, state: Any, saved: Any, match: matching.Match | None
    ) -> Any:
        if not isinstance(target, Optimizer):
            return optimizers.regroup_schedule(state, match, saved["groups"]) if match else state
        held = optimizers.held_here(target)
        if not match:
            return self._by_position(name, target, state)
        if saved["divided"]:
            for position in (match.positions[index] for index in held):
                if (part := self._load([objects.state_part(name, position)])[0]) is not None:
                    state["state"][position] = part
        return optimizers.regroup(target, state, match)

    def _by_position(self, name: str, optimizer: Optimizer, state: Any) -> Any:
        """As torch does, for a state_dict() that was saved in place of its optimizer."""
        shapes = [each.shape for each in optimizers.parameters(optimizer) if not nn.parameter.is_lazy(each)]
        if len(set(shapes)) < len(shapes) and self._reader.rank == 0:
            _log.warning(
                "'%s' is restored on trust that its order is the same: checkpoint %s does not name its "
                "parameters. Pass checkpoint() the optimizer itself, together with its model.",
                *(name, self._reader.folder),
            )
        return state

    def _load(
        self,
        names: Sequence[str],
        targets: Mapping[str, object] = {},
        wanted: Callable[[str], bool] | None = None,
    ) -> list[Any]:
        """The values of one packer. What is loaded in place still has its old content.

        A tensor whose key is not `wanted` is not read, and has a stand-in on the meta device.
        """
        outlines = self._reader.outlines(names)
        for name in targets.keys() & map(layout.name_of, outlines.references):
            # Only if it has tensors, which it may want in shards: a loader's state_dict() asks other ranks.
            if not isinstance(targets[name], nn.Module | Optimizer):
                self._look_into(name, targets[name])
        staged, live, unread = {}, {}, {}
        for key, reference in outlines.references.items():
            entry = self._reader.find(key)
            if wanted and not wanted(key):
                like = _like(entry)
                tensor = unread[key] = like.new_empty_strided(like.shape, reference.strides or like.stride())
                self._stand_ins[tensor.untyped_storage()._cdata] = key, tensor
            elif key in self._live and self._live[key].shape == tuple(entry.shape) and not reference.viewed:
                tensor = live[key] = self._live[key].detach()
            else:
                tensor = staged[key] = self._allocate(key, _like(entry), reference)
            name = layout.name_of(key) if key in self._reader.uneven_keys else ""
            if name and self._would_mix(key, tensor, targets.get(name)):
                raise self._not_whole(name, f"they had different '{key}'")
        self._reader.load(self._reader.slabs(staged))
        self._in_place += self._reader.slabs(live)
        return outlines.fill(staged | live | unread)

    def _allocate(self, key: str, like: torch.Tensor, reference: Reference) -> torch.Tensor:
        """A sharded object gets, and so reads, only its own shard. All else lies as it did when saved."""
        if key in self._sharded and self._sharded[key].shape == like.shape and not reference.viewed:
            return torch.empty_like(self._sharded[key].detach(), dtype=like.dtype)
        parameter: Any = None if reference.viewed else self._parameters.get("/".join(key.split("/")[:3]))
        follows = parameter is not None and (isinstance(parameter, DTensor) or reference.strides is None)
        if follows and (tensor := optimizers.destination(parameter, like, reference.sharded)) is not None:
            return tensor
        strides = like.stride() if reference.strides is None else reference.strides
        device = self._device if reference.on_gpu else "cpu"
        return torch.empty_strided(like.shape, strides, dtype=like.dtype, device=device)

    def _would_mix(self, key: str, tensor: torch.Tensor, target: object) -> bool:
        """The ranks had different copies of this tensor. Whether this would mix them, or take one for all."""
        if self._reader.same_size:
            return isinstance(tensor, DTensor) and not self._reader.had_one_copy(key, ranks_of_copy(tensor))
        if target is None or self._has_compared(layout.name_of(key)):
            return False  # A plain value is rank 0's.
        return not (objects.is_statistic(key) or models.is_buffer(target, key.partition("/")[2]))

    def _has_compared(self, name: str) -> bool:
        """Whether the manifest says if the ranks differed in it."""
        return name in self.manifest["objects"]

    def _not_whole(self, name: str, where: str) -> GangError:
        size = self.manifest["world_size"]
        return GangError(
            f"'{name}' differs between the {size} ranks that saved {self._reader.folder}: {where}. "
            f"No rank's part can stand for the whole. Leave '{name}' out, or restore it with {size} ranks, "
            "divided as when saved. To load it anywhere, average or gather it before checkpoint()."
        )


def _like(entry: layout.Chunk) -> torch.Tensor:
    return torch.empty(entry.shape, dtype=getattr(torch, entry.dtype), device="meta")


@contextmanager
def _fitting(name: str, warning: str = "") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise GangError(
            f"'{name}' does not fit the checkpoint: {error}\n"
            f"Build it as it was when saved, or start a new run instead of resuming. To load a model with "
            f"a new head, pass partly(model).{warning}"
        ) from error
