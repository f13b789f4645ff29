"""Which values of two ranks count as one, and what stands for those that do not."""

import copy
import pickle
import pprint
from collections import OrderedDict, defaultdict
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

from metaflow_extensions.multinode.frameworks.torch import torch_artifacts, torch_contents
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.storage.contents import digest_of
from metaflow_extensions.multinode.tasks.rank_values import RankValues


def digest(value):
    found = digest_of(value, torch_contents.Essence())
    assert found
    return found


def cycle(item):
    (items := [item]).append(items)
    return items


def net(rank=0, *, wrapped=None, **differing):
    """A model after its rank's last batch. `wrapped` has DDP's arguments."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("seen", torch.zeros(()))
    if wrapped is not None:
        torch_contents.note_replica(model, wrapped)
    model(torch.arange(8.0).view(4, 2) + rank)
    for name, value in differing.items():
        setattr(model, name, value)
    return model


@pytest.fixture(autouse=True)
def no_replicas_yet(monkeypatch):
    monkeypatch.setattr(torch_contents, "_layouts", {})


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (["word"] * 2, ["word", "".join(["wo", "rd"])]),
        ({7, 15}, {15, 7}),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (float("nan"), float("nan")),
        (cycle(1), cycle(1)),
        (numpy.arange(6).reshape(2, 3), numpy.asfortranarray(numpy.arange(6).reshape(2, 3))),
        (torch.arange(4)[:2], torch.arange(2)),
        (torch.ones(0), torch.ones(0)),
        (torch.eye(2).to_sparse(), torch.eye(2).to_sparse()),
        (SimpleNamespace(x=torch.ones(2).bfloat16()), SimpleNamespace(x=torch.ones(2).bfloat16())),
        (torch.device("cuda:0"), torch.device("cuda:1")),
    ],
)
def test_equal_contents_are_one_value(one, other):
    assert digest(one) == digest(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1, 2),
        ([1, 2], [2, 1]),
        ([[1], [2]], [[1, 2], []]),
        ({"a": 1, "b": 2}, {"a": 2, "b": 1}),
        (defaultdict(list, a=[1]), defaultdict(list, a=[2])),
        (OrderedDict(a=1), OrderedDict(a=2)),
        (cycle(1), cycle(2)),
        (numpy.float32(1), numpy.float32(2)),
        (numpy.eye(2, k=1), numpy.eye(2, k=1).T),
        (torch.arange(4)[:2], torch.arange(4)[2:]),
        (torch.zeros(2, 3), torch.zeros(3, 2)),
        (torch.eye(2).to_sparse(), (2 * torch.eye(2)).to_sparse()),
        ({"running_mean": torch.zeros(1)}, {"running_mean": torch.ones(1)}),
    ],
)
def test_different_contents_are_not(one, other):
    assert digest(one) != digest(other)


def test_data_frames_count_by_their_cells():
    pandas = pytest.importorskip("pandas", reason="`make test-all` installs pandas")
    one, same, other = (digest(pandas.DataFrame({"a": [1], "b": [cell]})) for cell in "xxy")
    assert one == same != other


FORMS = {
    "itself": lambda model: model,
    "copy": copy.deepcopy,
    "state dict": lambda model: {"best": [model.state_dict(prefix="module.")]},
    "arrays": lambda model: {name: value.numpy() for name, value in model.state_dict().items()},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("wrapped", "differing", "is_same"),
    [
        (None, {}, True),
        (None, {"training": False}, True),
        (None, {"seen": torch.ones(())}, False),
        ({}, {"seen": torch.ones(())}, True),
        ({"broadcast_buffers": False}, {"seen": torch.ones(())}, False),
        ({"broadcast_buffers": None, "forward_sync_buffers": False}, {"seen": torch.ones(())}, False),
        ({}, {"0": nn.Linear(2, 2)}, False),
    ],
)
def test_replicas_differ_only_in_what_ddp_would_not_overwrite(form, wrapped, differing, is_same):
    one, other = net(0, wrapped=wrapped), net(1, wrapped=wrapped, **differing)
    assert (digest(FORMS[form](one)) == digest(FORMS[form](other))) == is_same


def test_data_beside_a_replica_still_counts():
    assert digest(net(wrapped={}, predictions=[1])) != digest(net(wrapped={}, predictions=[2]))
    assert digest({"seen": torch.zeros(())}) != digest({"seen": torch.ones(())})


def test_equal_tensors_are_stored_as_equal_bytes():
    models = net(), net()
    with torch_artifacts.portably():
        one, other = map(pickle.dumps, models)
    assert one == other
    torch.testing.assert_close(pickle.loads(one).state_dict(), models[0].state_dict())


@pytest.mark.parametrize(
    "use",
    [
        *("list(x)", "len(x)", "x[0]", "1 in x", "x + 1", "sum([x])", "float(x)", "not x", "x == 1", "{x}"),
        *("max(x, 1)", "f'{x:.3f}'", "x()", "x.item()", "getattr(x, 'shape', None)", "numpy.mean([x, x])"),
    ],
)
def test_any_use_of_an_ambiguous_artifact_names_the_cure(use):
    with pytest.raises(GangError, match=r"self\.loss different contents.*api\.rank_values\(input, 'loss'\)"):
        eval(use, {"x": RankValues(1, "loss", []), "numpy": numpy})


@pytest.mark.parametrize("show", [repr, str, format, pprint.pformat, lambda x: repr(copy.deepcopy([x]))])
def test_showing_it_is_no_use(show):
    assert "api.rank_values(input, 'loss')" in show(RankValues(1, "loss", []))
