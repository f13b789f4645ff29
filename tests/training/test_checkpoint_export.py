"""What can be done with a checkpoint besides resuming: tags, other runs, new heads, reading, exporting."""

import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from training.ranks import adam, alone, assert_same, make_model, run_ranks, train

from metaflow_extensions.multinode.api import partly
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.storage.checkpoints.history import History
from metaflow_extensions.multinode.training.checkpoint import Checkpoints, DirectoryStore, catalog
from metaflow_extensions.multinode.training.checkpoint.checkpoints import Elsewhere
from metaflow_extensions.multinode.training.checkpoint.export import export
from metaflow_extensions.multinode.training.checkpoint.restoring import Restoration
from metaflow_extensions.multinode.training.parallel import ddp, full_state_dict, shard


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path / "41/train/gang")


def weights(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def test_a_tagged_checkpoint_outlives_newer_ones_and_is_read_only_on_request(store, tmp_path):
    checkpoints = Checkpoints(alone(), store)
    assert checkpoints.restore(None, "best") == {}
    for step in range(5):
        checkpoints.save(model=make_model(step), step=step)
        if step < 2:
            checkpoints.save("best", model=make_model(step), step=step, background=True)
    checkpoints.save("best-2", model=make_model(9), step=9)
    listed = catalog.list_checkpoints(store, "41")
    assert [(each.id[7], each.tag) for each in listed] == [
        *(("5", None), ("4", None), ("2", "best"), ("1", "best-2"))
    ]
    assert listed[0].names == ("model", "step") and listed[0].size_bytes > 8 * 135
    resumed, model = Checkpoints(alone(), DirectoryStore(tmp_path / "42"), [store]), make_model(7)
    for which, step in (None, 4), ("best", 1), (listed[1].id, 3), (listed[3].id, 9):
        assert resumed.restore(None, which, model=model) == {"step": step}
        assert_same(weights(model), weights(make_model(step)))
    with pytest.raises(GangError, match=r"tag or id 'Best'.*\['best', 'best-2'\]"):
        resumed.restore(None, "Best", model=model)
    for tag in "../best", "", "best ", 5:
        with pytest.raises(GangError, match="cannot be a checkpoint's tag"):
            checkpoints.save(tag, step=1)


def fine_tune(topology, source, own, wrap):
    def start(url, seed):
        model = make_model(seed)
        model[4] = nn.Linear(7, 2).double()
        head = weights(model[4])
        model, checkpoints = wrap(topology, model), Checkpoints(topology, DirectoryStore(own))
        state = checkpoints.restore(Elsewhere(lambda: [url], DirectoryStore), model=partly(model, "0"))
        return checkpoints, model, head, state

    with pytest.raises(GangError, match="no complete checkpoint"):
        start(f"{source}-9", 1)
    checkpoints, model, head, state = start(source, 1)
    expected = weights(make_model(0)) | {f"4.{key}": value for key, value in head.items()}
    expected |= {key: value for key, value in weights(make_model(1)).items() if key.startswith("0.")}
    assert state == {"step": 10}
    assert_same(full_state_dict(topology, model), expected)
    checkpoints.save(model=model, step=1)
    _, restarted, _, state = start("not/looked/at", 2)
    assert state == {"step": 1}
    assert_same(full_state_dict(topology, restarted), expected)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [ddp, shard])
def test_a_gang_takes_the_body_of_another_runs_model_until_it_has_a_checkpoint(store, tmp_path, wrap):
    Checkpoints(alone(), store).save(model=make_model(0), step=10)
    run_ranks(fine_tune, str(store), tmp_path / "own", wrap)


def test_a_new_head_is_asked_for_and_reported(store, capsys):
    Checkpoints(alone(), store).save(model=make_model(0))
    model = nn.Sequential(*make_model(1)[:4], nn.Linear(7, 2).double())
    with pytest.raises(GangError, match=r"partly\(model\)"):
        catalog.load_checkpoint(store, model=model)
    catalog.load_checkpoint(store, model=partly(model))
    assert "takes 4 tensors from the checkpoint. Not loaded: 4.weight, 4.bias." in capsys.readouterr().out
    with pytest.raises(GangError, match="Nothing of 'model'"):
        catalog.load_checkpoint(store, model=partly(nn.Linear(2, 2)))
    with pytest.raises(GangError, match="no 'head' to skip"):
        partly(model, "head")


def train_sharded(topology, path):
    model = shard(topology, make_model())
    train(model, optimizer := adam(model), range(2), topology.rank, 2)
    Checkpoints(topology, DirectoryStore(path)).save(model=model, optimizer=optimizer, step=2)
    return full_state_dict(topology, model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_shards_are_read_and_exported_whole(store, tmp_path):
    saved, _ = run_ranks(train_sharded, str(store))
    history, model = History([store]), make_model()
    train(model, optimizer := adam(model), range(2))
    values = catalog.read(history, ())
    assert sorted(values) == ["model", "optimizer", "step"]
    assert_same(dict(values["model"]), saved)
    assert_same(values["optimizer"]["state"], optimizer.state_dict()["state"], 1e-12)
    assert_same(load_file(export(history, tmp_path, "model", "SafeTensors") / "model.safetensors"), saved)
    for name, target in ("model", weights(model)), ("optimizer", optimizer.state_dict()):
        dcp.load(target, checkpoint_id=export(history, tmp_path / name, name, "dcp"))
        assert_same(target.get("state", target), values[name].get("state", dict(values[name])))


@pytest.mark.parametrize("format", ["safetensors", "dcp"])
def test_an_export_holds_one_tensor_at_a_time(store, tmp_path, monkeypatch, format):
    Checkpoints(alone(), store).save(model=make_model())
    fetch, fetched, held = Restoration.fetch, [], []

    def watched(self, stand_in):
        assert stand_in.is_meta
        held.append(sum(each() is not None for each in fetched))
        fetched.append(weakref.ref(tensor := fetch(self, stand_in)))
        return tensor

    monkeypatch.setattr(Restoration, "fetch", watched)
    export(History([store]), tmp_path / "out", "model", format)
    assert len(held) == 6 and max(held) <= 1


def test_a_saved_state_dict_of_any_types_and_strides_is_exported(store, tmp_path):
    flat = torch.arange(24.0)
    state = {
        "transposed": flat.view(4, 6).T,
        "slice": flat[5:11:2],
        "tied": flat,
        "odd": torch.tensor([True, False, True]),
        "half": torch.ones(3, dtype=torch.bfloat16),
        "count": torch.tensor(7),
        "empty": torch.ones(0, 2),
        "parameter": nn.Parameter(torch.ones(2)),
    }
    Checkpoints(alone(), store).save(model={f"module._orig_mod.{key}": each for key, each in state.items()})
    folder = export(History([store]), f"{tmp_path}/a b/", "model", "safetensors")
    assert_same(load_file(folder / "model.safetensors"), state)


def test_an_export_that_fails_says_why_and_leaves_the_earlier_one(store, tmp_path):
    model, folder = make_model(), tmp_path / "out"
    Checkpoints(alone(), store).save(model=model, optimizer=adam(model), step=1)
    file = export(History([store]), folder, "model", "safetensors") / "model.safetensors"
    [data] = tmp_path.rglob("*.data")
    data.write_bytes(data.read_bytes().replace(model[4].bias.detach().numpy().tobytes(), bytes(24)))
    for to, name, format, message in [
        (folder, "model", "safetensors", "damaged"),
        (folder, "model", "onnx", "Use 'safetensors' or 'dcp'"),
        (folder, "net", "dcp", r"only \['model', 'optimizer', 'step'\]"),
        (folder, "step", "dcp", "read_checkpoint"),
        (folder, "optimizer", "safetensors", "Use format='dcp'"),
        ("s3://bucket/model", "model", "dcp", "a folder on this machine"),
        (file, "model", "dcp", "a folder on this machine"),
    ]:
        with pytest.raises(GangError, match=message):
            export(History([store]), to, name, format)
    assert list(folder.iterdir()) == [file]
    assert_same(load_file(file), weights(model))


def test_extra_state_is_not_left_out_of_safetensors(tmp_path):
    class Scaled(torch.nn.Linear):
        scale = None

        def get_extra_state(self):
            return self.scale

    model, store = Scaled(1, 1), DirectoryStore(tmp_path / "store")
    Checkpoints(alone(), store).save(model=model)
    assert (export(History([store]), tmp_path / "out", "model", "safetensors") / "model.safetensors").exists()
    model.scale = 2.0
    Checkpoints(alone(), store).save(model=model)
    with pytest.raises(GangError, match=r"has '_extra_state'\. Use format='dcp'"):
        export(History([store]), tmp_path / "out", "model", "safetensors")
