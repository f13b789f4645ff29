"""A value comes back as torch.save and torch.load give it back."""

import collections
import dataclasses
import enum
import io

import numpy
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing._internal.two_tensor import TwoTensor
from training.ranks import alone, assert_same, run_ranks

from metaflow_extensions.multinode.training.checkpoint import Checkpoints, DirectoryStore, load_checkpoint
from metaflow_extensions.multinode.training.parallel import ddp, full_state_dict, shard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

Pair = collections.namedtuple("Pair", "left right")
Color = enum.Enum("Color", "RED GREEN")


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Box:
    content: object

    def state_dict(self):
        return self.content

    def load_state_dict(self, state):
        self.content = state


class Extra(nn.Module):
    def __init__(self, content):
        super().__init__()
        self.content = content

    def get_extra_state(self):
        return self.content

    def set_extra_state(self, state):
        self.content = state


def grid():
    return torch.arange(120.0).view(2, 3, 4, 5).clone()


def noted(tensor):
    tensor.note = {"scale": torch.tensor(2.0)}
    return tensor


def views(view_first):
    base = grid()
    parts = [base, base, base.detach(), base[1], base.view(-1), base.mT, base[:, ::2], nn.Parameter(base)]
    return parts[::-1] if view_first else parts


def cycle():
    items = [grid()]
    items.append({"all": items, "first": items[0]})
    return items


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    return model


def every_dtype():
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    tensors = []
    for dtype in sorted((each for each in dtypes if not str(each).startswith("torch.q")), key=str):
        tensor = (torch.arange(48) % 2).to(torch.uint8).view(dtype).detach()
        try:
            torch.save(tensor, io.BytesIO())
        except KeyError:
            continue
        tensors += [tensor, tensor.untyped_storage().clone()]
    return tensors


VALUES = {
    "requires_grad": lambda: [grid().requires_grad_(), grid().requires_grad_() * 2],
    "parameters": lambda: [nn.Parameter(grid()), nn.Parameter(grid(), False), nn.UninitializedParameter()],
    "attributes": lambda: [noted(grid()), noted(nn.Parameter(grid())), nn.Buffer(grid(), persistent=False)],
    "subclasses": lambda: [noted(grid().as_subclass(Tagged)), TwoTensor(grid(), -grid())],
    "strides": lambda: [grid().to(memory_format=torch.channels_last), grid().mT, torch.ones(1).expand(4, 2)],
    "slices": lambda: [
        grid()[1, 1:, ::2],
        grid()[0, 0, 0, 3],
        grid()[:0],
        torch.empty(0, 3),
        torch.tensor(1),
    ],
    "bits": lambda: [torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j]).conj().imag, grid()._neg_view()],
    "sparse": lambda: [
        torch.eye(4).to_sparse(),
        torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,)),
        torch.eye(4).to_sparse_csr(),
        torch.eye(4).to_sparse_bsc((2, 2)),
    ],
    "quantized": lambda: [
        torch.quantize_per_tensor(grid(), 0.5, 3, torch.quint8),
        torch.quantize_per_tensor(grid(), 0.5, 3, torch.qint32)[1],
        torch.quantize_per_channel(grid(), torch.tensor([0.5, 2]), torch.tensor([0, 1]), 0, torch.qint8),
    ],
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.zeros(3)]),
    "meta": lambda: grid().to("meta").mT,
    "dtypes": every_dtype,
    "base_then_views": lambda: views(False),
    "views_then_base": lambda: views(True),
    "cycle": cycle,
    "containers": lambda: [
        Pair(grid(), (1, {2}, frozenset([3]))),
        collections.defaultdict(list, a=[grid()]),
        collections.deque([grid()], maxlen=3),
        collections.Counter("aab"),
        grid().max(0),
        [torch.Size([2]), torch.bfloat16, torch.device("cpu"), range(3), b"x", bytearray(b"y"), 1j],
    ],
    "keys": lambda: {1: grid(), "1": -grid(), (1, 2): grid(), None: grid(), Color.RED: grid(), grid(): 5},
    "state_dict": lambda: tied().state_dict(),
    "modules": lambda: [tied().eval()],
    "numpy": lambda: [
        numpy.arange(6.0).reshape(2, 3).T,
        numpy.float32(2),
        numpy.array([("a", 1)], dtype="U1,>i4"),
        numpy.broadcast_to(numpy.ones(2), (2, 2)),
        torch.from_numpy(numpy.arange(6)[1::2]),
    ],
}


def properties(value, seen):
    """All that can be observed of a value, down to which of its parts are the same object or memory."""

    def of(*parts):
        return [properties(part, seen) for part in parts]

    if isinstance(value, str | bytes | int | float | complex | None | type | enum.Enum | torch.dtype):
        return type(value), value
    if id(value) in seen:
        return "seen as", seen[id(value)][0]
    seen[id(value)] = (len(seen), value)
    found = [type(value), of(*vars(value).items()) if hasattr(value, "__dict__") else None]
    if isinstance(value, torch.TypedStorage):
        return [type(value), value.dtype, value.untyped().tolist()]
    if nn.parameter.is_lazy(value) or isinstance(value, TwoTensor | nn.Module):
        return found
    if isinstance(value, torch.Tensor):
        found += [value.dtype, value.layout, value.device, value.requires_grad, value.is_leaf]
        if value.is_nested:
            return [*found, [part.tolist() for part in value.unbind()]]
        found += [value.shape, value.is_conj(), value.is_neg()]
        if value.layout != torch.strided:
            return [*found, value.is_sparse and value.is_coalesced(), value._nnz(), value.to_dense().tolist()]
        found += [value.stride(), value.storage_offset(), value.is_quantized and value.dequantize().tolist()]
        storage = value.untyped_storage()
        number, _ = seen.setdefault(("storage", storage._cdata), (len(seen), storage))
        return found if value.is_meta else [*found, number, storage.tolist()]
    if isinstance(value, numpy.ndarray):
        return [*found, value.dtype, value.strides, value.flags.writeable, value.tolist()]
    if isinstance(value, dict):
        return [*found, getattr(value, "default_factory", None), of(*value.items())]
    if isinstance(value, list | tuple | collections.deque):
        return [*found, getattr(value, "maxlen", None), of(*value)]
    return [*found, repr(value)]


def through_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(alone(), DirectoryStore(tmp_path))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("kind", VALUES)
def test_a_value_comes_back_as_from_torch_load(checkpoints, kind, background):
    value = VALUES[kind]()
    expected = properties(through_torch(value), {})
    checkpoints.save(background=background, plain=value, box=Box(value), model=Extra(value))
    box, model = Box(None), Extra(grid())
    plain = checkpoints.restore(box=box, model=model)["plain"]
    for loaded in plain, box.content, model.content:
        assert properties(loaded, {}) == expected


def test_plain_values_share_what_they_shared(checkpoints):
    base, history = grid(), [1]
    values = {"a": base[1], "b": base, "c": base, "d": history, "e": {"history": history}}
    checkpoints.save(**values)
    assert properties(checkpoints.restore(), {}) == properties(through_torch(values), {})


def test_a_quantized_model_and_one_whose_weights_lie_in_one_buffer(checkpoints):
    def build():
        flat, floats = torch.randn(100), nn.Linear(3, 3)
        floats.weight.data, floats.bias.data = flat[1:10].view(3, 3).T, flat[20:23]
        quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 3)))
        return nn.Sequential(floats, quantized)

    saved, loaded = build(), build()
    checkpoints.save(model=saved)
    checkpoints.restore(model=loaded)
    assert_same(loaded(torch.ones(1, 3)), saved(torch.ones(1, 3)))


def test_untied_weights_load_into_tied_ones_as_in_torch(checkpoints):
    saved, expected, loaded = tied(), tied(), tied()
    saved[2].weight = nn.Parameter(torch.ones(2, 2))
    expected.load_state_dict(saved.state_dict())
    checkpoints.save(model=saved)
    checkpoints.restore(model=loaded)
    assert_same(loaded.state_dict(), expected.state_dict())


class Versioned(nn.Linear):
    """Takes a state of no known version for one from before it stored its weight doubled."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") != 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def change_wrappers(topology, path):
    def build(seed, wrap_all=lambda model: model, wrap_part=lambda part: part):
        torch.manual_seed(seed)
        twice = Versioned(2, 2)
        return wrap_all(nn.Sequential(wrap_part(Versioned(2, 2)), twice, twice, Extra(None)))

    def compiled(model):
        return torch.compile(model, backend="eager")

    ways = [
        {},
        {"wrap_all": lambda model: ddp(topology, model), "wrap_part": checkpoint_wrapper},
        {"wrap_all": lambda model: compiled(ddp(topology, model))},
        {"wrap_all": lambda model: ddp(topology, compiled(model)), "wrap_part": compiled},
    ]
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    for saved in ways:
        checkpoints.save(model=build(0, **saved))
        for way in ways:
            checkpoints.restore(model=(model := build(1, **way)))
            assert_same(list(model.parameters()), list(build(0).parameters()))


@pytest.mark.slow
def test_modules_get_their_state_and_version_however_they_are_wrapped(tmp_path):
    run_ranks(change_wrappers, tmp_path, nodes=1)


def tied_state_into_shards(topology, path):
    torch.manual_seed(0)
    state, model = tied().state_dict(), shard(topology, tied())
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    checkpoints.save(model=state)
    checkpoints.restore(model=model)
    assert_same(full_state_dict(topology, model), dict(state))
    checkpoints.save(weight=model[0].weight)


def test_a_state_dict_loads_into_shards_and_a_sharded_parameter_comes_back_whole(tmp_path):
    run_ranks(tied_state_into_shards, tmp_path)
    torch.manual_seed(0)
    assert properties(load_checkpoint(DirectoryStore(tmp_path))["weight"], {}) == properties(
        tied()[0].weight, {}
    )
