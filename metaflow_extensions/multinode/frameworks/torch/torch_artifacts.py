"""How a rank pickles torch's objects, so that they open with no GPU and no process group."""

import copyreg
import io
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...gang.errors import GangError

# Their hooks on a module move shards about.
SHARDING = ("torch.distributed.fsdp", "torch.distributed._composable", "torch.distributed.tensor")
_wholes: dict[int, tuple[Any, Any]] = {}  # by the id of a sharded tensor: it, and all of it


class NotStoredError(GangError, AttributeError):
    pass


class ShardedModel:
    """Earlier releases stored this in place of a sharded model."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"self.{self._name} was not stored, because it held one rank's part of a sharded model."

    def __reduce__(self) -> Any:
        return ShardedModel, (self._name,)

    def __getattr__(self, _: str) -> Any:
        raise NotStoredError(repr(self))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotStoredError(repr(self))

    __getitem__ = __call__


@contextmanager
def portably() -> Iterator[None]:
    """Metaflow does the pickling, so `copyreg` is the one way to have a say."""
    import torch

    before = dict(copyreg.dispatch_table)
    # Every tensor, however deeply it is held, is rebuilt on the device of its storage.
    for storage_type in (torch.TypedStorage, torch.UntypedStorage):
        _reduce_with(storage_type, _reduce_storage)
    _reduce_with(torch.nn.parallel.DistributedDataParallel, lambda ddp: _reduce_to(ddp.module))
    try:
        yield
    finally:
        for kind in copyreg.dispatch_table.keys() - before.keys():
            del copyreg.dispatch_table[kind]
        _wholes.clear()


def allow_pickling(value: Any) -> None:
    """Within `portably`, for each module and each DTensor."""
    if hasattr(value, "placements") and not hasattr(value, "_modules"):
        _reduce_with(type(value), _reduce_dtensor)
    elif any(map(_is_for_sharding, _all_hooks(value))) or any(map(_is_sharding_state, vars(value))):
        _reduce_with(type(value), _reduce_module)


def store_as(shard: Any, whole: Any) -> None:
    _wholes[id(shard)] = shard, whole


def undistributed(module: Any) -> tuple[type, Any]:
    """The class and the state that it would have, had it not been sharded."""
    # FSDP derives a class from its own and the module's.
    kind = next(each for each in type(module).__mro__ if not each.__module__.startswith(SHARDING))
    if not isinstance(state := module.__getstate__(), dict):
        return kind, state
    state = {name: item for name, item in state.items() if not _is_sharding_state(name)}
    ids = {key for hooks in _hooks(state).values() for key, hook in hooks.items() if _is_for_sharding(hook)}
    for name, hooks in _hooks(state).items():
        state[name] = type(hooks)((key, hook) for key, hook in hooks.items() if key not in ids)
    return kind, state


def _hooks(state: dict[str, Any]) -> dict[str, dict[int, Any]]:
    return {name: item for name, item in state.items() if "_hooks" in name and isinstance(item, dict)}


def _all_hooks(module: Any) -> list[Any]:
    return [hook for hooks in _hooks(vars(module)).values() for hook in hooks.values()]


def _is_for_sharding(hook: Any) -> bool:
    return str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith(SHARDING)


def _is_sharding_state(name: str) -> bool:
    return name.startswith(("__composable_api", "_is_fsdp_managed", "_fsdp_use_orig"))


def _reduce_with(kind: type, reduce: Callable[[Any], Any]) -> None:
    def in_this_thread(value: Any) -> Any:
        # The step's threads may still be saving shards of their own.
        is_ours = threading.current_thread() is threading.main_thread()
        return reduce(value) if is_ours else value.__reduce_ex__(2)

    copyreg.pickle(kind, in_this_thread)


def _reduce_module(module: Any) -> Any:
    kind, state = undistributed(module)
    return vars(copyreg)["_reconstructor"], (kind, object, None), state


def _reduce_dtensor(tensor: Any) -> Any:
    import torch

    _, whole = _wholes.get(id(tensor)) or (tensor, tensor.to_local())
    if whole.shape != tensor.shape:
        raise GangError("it makes a new sharded tensor each time that it is pickled. Store its state dict.")
    whole = whole.detach().requires_grad_(tensor.requires_grad)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return _reduce_to(torch.nn.Parameter(whole, whole.requires_grad) if is_parameter else whole)


def _reduce_storage(storage: Any) -> Any:
    """torch's own pickle holds the storage's address, so `merge_artifacts` would find no two equal."""
    import torch

    torch.save(storage.cpu(), file := io.BytesIO())
    return torch.storage._load_from_bytes, (file.getvalue(),)


def _reduce_to(value: object) -> Any:
    return operator.getitem, ([value], 0)
