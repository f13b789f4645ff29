"""Take any value apart into named tensors and a small pickle of the rest, and put it together again.

As in torch.save, tensors pickle themselves and their storages are taken out. But a plain tensor that fills
its storage is taken out whole, so that it can be loaded in shards.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ...gang.errors import GangError

_PROTOCOL = 4


class Reference(NamedTuple):
    """What an outline knows of a stored tensor."""

    on_gpu: bool
    sharded: bool
    strides: tuple[int, ...] | None = None
    viewed: bool = False  # other tensors lie in its storage


def named_tensors(
    name: str, state: object, inside: tuple[int, ...] = ()
) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested dicts, lists and tuples, under keys such as "optimizer/state/0/exp_avg"."""
    if isinstance(state, torch.Tensor):
        yield name, state
    elif isinstance(state, Mapping | list | tuple) and id(state) not in inside:
        for index, item in enumerate(state.items() if isinstance(state, Mapping) else enumerate(state)):
            key, value = item
            if isinstance(value, torch.Tensor | Mapping | list | tuple):
                path = f"{name}/{key if isinstance(key, str | int) else index}"
                yield from named_tensors(path, value, (*inside, id(state)))


def outline_key(name: str) -> str:
    return f"{name}.outline"


def ranks_of_copy(tensor: DTensor) -> list[int]:
    """The ranks whose shards, this rank's among them, make up the tensor once."""
    mesh = tensor.device_mesh
    places = zip(mesh.get_coordinate() or (), tensor.placements, strict=False)
    ranks = mesh.mesh[tuple(at if placement.is_replicate() else slice(None) for at, placement in places)]
    return list(ranks.flatten().tolist())


def is_dense(value: object) -> bool:
    """Whether this is a tensor with no more to it than its elements and how they lie."""
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, nn.Parameter, DTensor):
        return False
    return not (value.is_quantized or value.is_meta or value.is_nested or value.layout != torch.strided)


class Packer(pickle.Pickler):
    """Fills `tensors`, without copying. What the values of one packer share, they share when loaded."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, _PROTOCOL)
        self.tensors: dict[str, torch.Tensor] = {}
        self._references: dict[str, Reference] = {}
        self._keys: dict[object, str] = {}
        # Holding the tensors keeps their ids from being used again.
        self._serials: dict[int, tuple[int, torch.Tensor]] = {}

    def pack(self, name: str, state: object, apart: Iterable[torch.Tensor] = ()) -> None:
        """Add the tensors in `state`, and its outline. Of those `apart`, only the elements count."""
        self._name, self._used = name, dict[str, None]()
        self._apart = {id(tensor) for tensor in apart}
        self._file.seek(0)
        self._file.truncate()
        try:
            self._paths = {self._source(t): path for path, t in reversed([*named_tensors(name, state)])}
            self.dump(state)
        except Exception as error:
            raise GangError(
                f"'{name}' cannot go into a checkpoint: {error}. Pass a value that torch.save takes, "
                "or an object with state_dict() and load_state_dict()."
            ) from error
        references = {key: tuple(self._references[key]) for key in self._used}
        outline = bytearray(pickle.dumps(references, _PROTOCOL))
        outline += self._file.getvalue()
        self.tensors[outline_key(name)] = torch.frombuffer(outline, dtype=torch.uint8)

    def key_of(self, tensor: torch.Tensor) -> str | None:
        """Where the data of a tensor of the last value went."""
        return self._keys.get(self._source(tensor))

    def persistent_id(self, value: object) -> tuple[object, ...] | None:
        if isinstance(value, torch.Tensor):
            return self._take_tensor(value)
        if isinstance(value, torch.TypedStorage):
            return self._take_storage(value._untyped_storage, value.dtype)
        if isinstance(value, torch.UntypedStorage):
            return self._take_storage(value, torch.uint8)
        return None

    def _take_tensor(self, tensor: torch.Tensor) -> tuple[object, ...] | None:
        source = self._source(tensor)
        if isinstance(tensor, DTensor) or id(tensor) in self._apart:
            key = self._use(source, tensor, strides=None)
        elif _fills_storage(tensor):
            key = self._use(source, tensor, tensor.stride())
            if _geometry(self.tensors[key]) != _geometry(tensor):
                return None
        else:
            return None
        serial, _ = self._serials.setdefault(id(tensor), (len(self._serials), tensor))
        return "tensor", key, serial, tensor.requires_grad, isinstance(tensor, nn.Parameter)

    def _take_storage(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> tuple[object, ...]:
        # Floats stay floats, so that NaN can be seen.
        stored_as = (
            dtype if dtype.is_floating_point and not storage.nbytes() % dtype.itemsize else torch.uint8
        )
        flat = torch.empty(0, dtype=stored_as, device=storage.device).set_(storage)
        key = self._use(("storage", storage._cdata), flat, strides=(1,))
        self._references[key] = self._references[key]._replace(viewed=True)
        return "storage", key, dtype

    def _use(self, source: object, tensor: torch.Tensor, strides: tuple[int, ...] | None) -> str:
        if source not in self._keys:
            key = self._paths.get(source)
            # A tensor inside a custom object has no path, and two paths can read alike.
            if key is None or key in self.tensors:
                key = f"{self._name}#{len(self._used)}"
            self._keys[source], self.tensors[key] = key, tensor
            self._references[key] = Reference(tensor.is_cuda, isinstance(tensor, DTensor), strides)
        self._used[self._keys[source]] = None
        return self._keys[source]

    def _source(self, tensor: torch.Tensor) -> object:
        """The same for tensors that are stored as one."""
        if isinstance(tensor, DTensor) or id(tensor) in self._apart or not is_dense(tensor):
            return id(tensor)
        return "storage", tensor.untyped_storage()._cdata


class Outlines:
    """The values of one packer without their tensors. Those are loaded first: unpickling may look at them."""

    def __init__(self, outlines: Sequence[bytes]) -> None:
        self.references: dict[str, Reference] = {}
        self._bodies = []
        for outline in outlines:
            file = io.BytesIO(outline)
            self.references |= {key: self._reference(key, each) for key, each in pickle.load(file).items()}
            self._bodies.append(file.read())

    def fill(self, tensors: Mapping[str, torch.Tensor]) -> list[Any]:
        unpacker = _Unpacker(b"".join(self._bodies), cache(lambda pointer: self._load(pointer, tensors)))
        values = [unpacker.load() for _ in self._bodies]
        # torch holds on to every sparse tensor that it unpickles until this is called.
        torch._utils._validate_loaded_sparse_tensors()
        return values

    def _reference(self, key: str, fields: Any) -> Reference:
        return Reference(*fields)

    def _load(self, pointer: Any, tensors: Mapping[str, torch.Tensor]) -> object:
        kind, key, *details = pointer
        make: Any = _as_tensor if kind == "tensor" else _as_storage
        return make(tensors[key], *details)


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, load: Callable[[Any], object]) -> None:
        super().__init__(io.BytesIO(data))
        self._load = load

    def persistent_load(self, pointer: Any) -> object:
        return self._load(pointer)


def _as_tensor(stored: torch.Tensor, _serial: int, requires_grad: bool, is_parameter: bool) -> torch.Tensor:
    if is_parameter:
        return nn.Parameter(stored, requires_grad)
    return stored.detach().requires_grad_(requires_grad)


def _as_storage(stored: torch.Tensor, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=stored.untyped_storage(), dtype=dtype, _internal=True)


def _fills_storage(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or not is_dense(tensor) or vars(tensor):
        return False
    if tensor.is_conj() or tensor.is_neg() or tensor.storage_offset():
        return False
    in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.nbytes == tensor.untyped_storage().nbytes() and in_memory_order.is_contiguous()


def _geometry(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride()
