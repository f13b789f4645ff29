"""Ranks that differ, whether or not they should, and calls that fail on one of them."""

import copy
import logging
import logging.handlers
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from training.ranks import adam, assert_same, make_model, run_ranks, train

from metaflow_extensions.multinode.gang.errors import GangError, PeerError
from metaflow_extensions.multinode.training.checkpoint import Checkpoints, DirectoryStore, load_checkpoint
from metaflow_extensions.multinode.training.parallel import ddp, mesh, shard

VERSION_1 = DirectoryStore(Path(__file__).parent / "checkpoint_v1_uneven")


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def listen():
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("metaflow_extensions").addHandler(handler)
    return handler.buffer


def drift_under_ddp(topology, path):
    warnings, model = listen(), ddp(topology, make_model())
    optimizer = adam(model)
    with model.no_sync():
        train(model, optimizer, range(2), topology.rank // 2, 2)
    objects = {"model": model, "optimizer": optimizer, "place": Holder({"file": topology.rank})}
    expected = copy.deepcopy([each.state_dict() for each in (model, optimizer)])
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    for background in False, True:
        checkpoints.save(
            background=background, **objects, weights=model.module.state_dict(), step=topology.rank
        )
        train(model, optimizer, [2])
        assert checkpoints.restore(**objects)["step"] == objects["place"].state["file"] == topology.rank
        assert_same([each.state_dict() for each in (model, optimizer)], expected)
    with pytest.raises(GangError, match="'model' differs between the 4 ranks"):
        checkpoints.restore(model=shard(topology, make_model()))
    return [record.getMessage() for record in warnings]


def refuse_parts(load):
    model = make_model()
    targets = {"model": model, "optimizer": adam(model), "place": Holder(), "weights": model}
    for name, target in targets.items():
        with pytest.raises(GangError, match=f"'{name}' differs between the 4 ranks.*restore it with 4 ranks"):
            load(**{name: target})
    assert_same(model.state_dict(), make_model().state_dict())
    assert load()["step"] == 0


def refuse_parts_in_a_gang(topology, path):
    refuse_parts(Checkpoints(topology, DirectoryStore(path)).restore)


def test_ranks_that_differ_get_their_own_back_and_nobody_gets_a_part_for_the_whole(tmp_path):
    [warning], *others = run_ranks(drift_under_ddp, tmp_path, procs=2)
    assert "'model' is not the same on all ranks: rank 2 has another 'model/0.weight'" in warning
    assert others == [[]] * 3
    run_ranks(refuse_parts_in_a_gang, tmp_path)
    refuse_parts(lambda **objects: load_checkpoint(DirectoryStore(tmp_path), **objects))


def drift_between_replicas(topology, path):
    def build():
        return shard(topology, make_model(), mesh=mesh(topology, replicate=2, shard=2))

    model, other = build(), build()
    if topology.rank == 3:
        model[0].weight.detach().to_local()[0, 0] += 1
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    checkpoints.save(model=model)
    checkpoints.restore(model=other)
    assert_same(*([each.detach().to_local() for each in m.parameters()] for m in (other, model)))
    with pytest.raises(GangError, match=r"different 'model/0\.weight'"):
        checkpoints.restore(model=shard(topology, make_model()))


def test_replicas_of_a_shard_are_compared_too(tmp_path):
    run_ranks(drift_between_replicas, tmp_path, procs=2)
    with pytest.raises(GangError, match=r"has another 'model/0\.weight'"):
        load_checkpoint(DirectoryStore(tmp_path), model=make_model())


def with_buffers():
    model = nn.Sequential(make_model(), nn.BatchNorm1d(3).double())
    model.register_buffer("seen", torch.zeros(1))
    return model


def save_harmless_differences(topology, path):
    warnings, model, norm = listen(), ddp(topology, with_buffers()), with_buffers()
    train(model, adam(model), range(2), topology.rank, 2)
    model.module.seen += topology.rank
    norm[1].running_mean += topology.rank
    # Equal on all ranks, but pickled differently.
    text, numbers = "some text", [0, 8][:: 1 - 2 * topology.rank]
    settings = Holder([text, " ".join(text.split()) if topology.rank else text, set(numbers)])
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    average = with_buffers() if topology.is_main else None
    checkpoints.save(
        model=model, norm=norm, app=Holder(norm.state_dict()), settings=settings, average=average
    )
    checkpoints.restore(model=(own := with_buffers()))
    assert_same(own.state_dict(), model.module.state_dict())
    assert not warnings
    return own.state_dict()


def test_buffers_and_equal_values_are_no_disagreement(tmp_path):
    main, _ = run_ranks(save_harmless_differences, tmp_path)
    models = {name: with_buffers() for name in ("model", "norm", "average")}
    load_checkpoint(DirectoryStore(tmp_path), **models, app=Holder(), settings=Holder())
    assert_same(models["model"].state_dict(), main)


def restore_version_1(topology, path):
    own = nn.Linear(2, 2)
    Checkpoints(topology, DirectoryStore(path), [VERSION_1]).restore(own=own)
    return own.bias.tolist()


def test_ranks_that_differ_in_version_1(tmp_path):
    """Two ranks wrote `with_buffers()` under DDP, and a layer, with the rank in `seen` and in its bias."""
    assert run_ranks(restore_version_1, tmp_path) == [[0, 0], [1, 1]]
    load_checkpoint(VERSION_1, model=(model := with_buffers()))
    assert_same(model.state_dict(), with_buffers().state_dict())
    with pytest.raises(GangError, match="'own' differs between the 2 ranks"):
        load_checkpoint(VERSION_1, own=nn.Linear(2, 2))


def save_parts(topology, path):
    stages = nn.ModuleDict({f"stage{topology.rank}": make_model()})
    bank = with_buffers()
    bank.seen += topology.rank
    # These two have one CRC-32.
    word = ["plumless", "buckeroo"][topology.rank]
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    checkpoints.save(stages=stages, bank=bank, word=word)
    assert checkpoints.restore(stages=stages, bank=bank) == {"word": word}


def test_pipeline_stages_and_a_ranks_own_buffers_are_parts(tmp_path):
    run_ranks(save_parts, tmp_path)
    for name, target in ("stages", nn.ModuleDict({"stage0": make_model()})), ("bank", with_buffers()):
        with pytest.raises(GangError, match=f"'{name}' differs between the 2 ranks"):
            load_checkpoint(DirectoryStore(tmp_path), **{name: target})


class Unloadable(Holder):
    def load_state_dict(self, state):
        raise OSError("gone")


def fail_on_one_rank(topology, path):
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    checkpoints.save(model=make_model(), holder=Holder())
    calls = {
        "cannot go into a checkpoint": lambda odd: checkpoints.save(value=threading.Lock() if odd else 1),
        "cannot go into": lambda odd: checkpoints.save(background=True, value=threading.Lock() if odd else 1),
        r"called checkpoint\(b\)": lambda odd: checkpoints.save(**{"ab"[odd]: 1}),
        "cannot be restored in place": lambda odd: checkpoints.restore(model=0 if odd else make_model()),
        "size mismatch": lambda odd: checkpoints.restore(model=make_model(width=8 + odd)),
        "OSError: gone": lambda odd: checkpoints.restore(holder=Unloadable() if odd else Holder()),
    }
    for culprit in 0, 2:
        for message, call in calls.items():
            with pytest.raises(GangError, match=f"(?s)rank {culprit}.*{message}") as raised:
                call(topology.rank == culprit)
                checkpoints.wait()
            assert isinstance(raised.value, PeerError) == (topology.rank != culprit), message
    checkpoints.save(step=1)
    return checkpoints.restore()


def test_only_the_rank_that_failed_raises_an_error_of_its_own(tmp_path):
    assert run_ranks(fail_on_one_rank, tmp_path, nodes=3) == [{"step": 1}] * 3
