"""An optimizer's state follows its parameters, however they are grouped, wrapped or divided."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from training.ranks import adam, alone, assert_same, make_model, run_ranks, train, trained_alone

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.storage.checkpoints.history import History
from metaflow_extensions.multinode.training.checkpoint import (
    Checkpoints,
    DirectoryStore,
    catalog,
    load_checkpoint,
)
from metaflow_extensions.multinode.training.parallel import ddp, full_state_dict, shard


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path)


def save(store, **values):
    Checkpoints(alone(), store).save(**values)


def layers(seed):
    """Parameters that their shapes do not tell apart."""
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(3)))


def grouped(model, groups, rates=(0.1, 0.1, 0.3)):
    """Adam over the layers with these indices. A group has the rate of its first."""
    return torch.optim.Adam(
        [
            {"params": [model[i].weight for i in group], "lr": rates[group[0]] if group else 1}
            for group in groups
        ]
    )


def step(model, *steppers):
    model.zero_grad()
    model(torch.ones(3)).square().sum().backward()
    for each in steppers:
        each.step()


def states(model, optimizer):
    return [optimizer.state[parameter] for parameter in model.parameters()]


@pytest.mark.parametrize("groups", [[[2], [0, 1]], [[1, 0], [2]], [[1], [2], [0]], [[], [2], [1, 0]]])
def test_state_and_settings_follow_their_parameters(store, groups, caplog):
    model, other = layers(0), layers(1)
    optimizer, regrouped = grouped(model, [[0, 1], [2]]), grouped(other, groups, rates=(9, 9, 9))
    step(model, optimizer)
    save(store, model=torch.compile(model, backend="eager"), optimizer=optimizer)
    load_checkpoint(store, optimizer=regrouped, model=other)
    step(model, optimizer)
    step(other, regrouped)
    assert_same(
        [other.state_dict(), states(other, regrouped)], [model.state_dict(), states(model, optimizer)]
    )
    assert not caplog.text


SCHEDULERS = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(
        optimizer, 0.01, [group["lr"] for group in optimizer.param_groups], 3
    ),
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(
        optimizer, [group["lr"] for group in optimizer.param_groups], 9
    ),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)], [2]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_follows_the_groups(store, kind):
    def build(seed, groups):
        optimizer = grouped(model := layers(seed), groups)
        return {"model": model, "optimizer": optimizer, "scheduler": SCHEDULERS[kind](optimizer)}

    first, second = build(0, [[0, 1], [2]]), build(1, [[2], [1], [0]])
    step(*first.values())
    save(store, **first)
    load_checkpoint(store, **second)
    for objects in [first, second] * 3:
        step(*objects.values())
    assert_same(second["model"].state_dict(), first["model"].state_dict())


def test_several_models_and_optimizers_and_tied_weights(store):
    def build(seed, order):
        left, right = layers(seed), layers(seed + 1)
        right[0].weight = left[2].weight = left[0].weight
        shared = [left[0].weight, left[1].weight, right[1].weight][::order]
        optimizers = {"a": torch.optim.Adam(shared), "b": torch.optim.Adam(right[2].parameters())}
        return nn.Sequential(left, right), {"left": left, "right": right}, optimizers

    (model, parts, optimizers), (other, other_parts, others) = build(0, 1), build(5, -1)
    step(model, *optimizers.values())
    save(store, **parts, **optimizers)
    load_checkpoint(store, **other_parts, **others)
    step(model, *optimizers.values())
    step(other, *others.values())
    assert_same(other.state_dict(), model.state_dict())


def test_without_its_model_in_the_call_a_parameter_is_known_by_value_label_or_shape(store, caplog):
    model, other = layers(0), layers(1)
    step(model, optimizer := grouped(model, [[0], [1], [2]]))
    save(store, optimizer=optimizer)
    twin = copy.deepcopy(model)
    load_checkpoint(store, optimizer=(by_value := grouped(twin, [[2], [1], [0]])))
    assert_same(states(twin, by_value), states(model, optimizer))

    step(model, optimizer := torch.optim.Adam(model.named_parameters()))
    save(store, optimizer=optimizer)
    load_checkpoint(store, optimizer=(by_label := torch.optim.Adam([*other.named_parameters()][::-1])))
    assert_same(states(other, by_label), states(model, optimizer))
    assert by_label.param_groups[0]["param_names"] == ["2.weight", "1.weight", "0.weight"]

    model, other = make_model(0), make_model(1)
    train(model, optimizer := adam(model), [0])
    save(store, optimizer=optimizer)
    load_checkpoint(store, optimizer=(by_shape := torch.optim.AdamW([*other.parameters()][::-1])))
    assert_same(states(other, by_shape), states(model, optimizer))
    assert not caplog.text


def test_parameters_that_only_their_position_speaks_for_are_refused(store):
    model, other = layers(0), layers(1)
    step(model, optimizer := adam(model))
    save(store, optimizer=optimizer)
    with pytest.raises(GangError, match=r"only by their position.*read_checkpoint"):
        load_checkpoint(store, optimizer=(restored := adam(other)))
    restored.load_state_dict(catalog.read(History([store]), ["optimizer"])["optimizer"])
    assert_same(states(other, restored), states(model, optimizer))


def test_they_are_refused_before_the_first_step_unless_they_have_names(store):
    checkpoints, model = Checkpoints(alone(), store), layers(0)
    with pytest.raises(GangError, match=r"2 parameters of an optimizer.*\(name, parameter\) pairs"):
        checkpoints.restore(model=model, optimizer=with_loose(model, True))
    loose = [(name, nn.Parameter(torch.zeros(2))) for name in "ab"]
    assert (
        checkpoints.restore(model=model, optimizer=torch.optim.Adam([*model.named_parameters(), *loose]))
        == {}
    )


def test_a_state_dict_that_was_saved_for_its_optimizer_goes_by_position(store, caplog):
    model, other = layers(0), layers(1)
    step(model, optimizer := adam(model))
    save(store, optimizer=optimizer.state_dict())
    load_checkpoint(store, optimizer=(restored := adam(other)))
    assert_same(states(other, restored), states(model, optimizer))
    assert "'optimizer' is restored on trust that its order is the same" in caplog.text


def with_loose(model, first):
    loose = [nn.Parameter(torch.randn(2)) for _ in range(2)]
    return torch.optim.Adam([*loose, *model.parameters()] if first else [*model.parameters(), *loose])


def tied(model):
    model[1].weight = model[0].weight
    return adam(model)


@pytest.mark.parametrize(
    ("saved", "restored", "message"),
    [
        (
            lambda m: grouped(m, [[0], [2]]),
            lambda m: grouped(m, [[0, 2]]),
            r"groups \[0, 1\], whose settings",
        ),
        (lambda m: adam(m[0]), lambda m: adam(m[1]), r"trains 'model/1.weight'.*'model/0.weight' instead"),
        (lambda m: adam(m[:2]), adam, "only one of it and the saved optimizer trains 'model/2.weight'"),
        (tied, adam, "'model/1.weight' was tied"),
        (adam, tied, "differ in number"),
        (lambda m: with_loose(m, True), lambda m: with_loose(m, False), "only by their position"),
        (
            lambda m: torch.optim.LBFGS(m.parameters()),
            lambda m: torch.optim.LBFGS([*m.parameters()][::-1]),
            "goes by position",
        ),
    ],
)
def test_what_cannot_be_known_is_refused_and_changes_nothing(store, saved, restored, message):
    model, other = layers(0), layers(1)
    save(store, optimizer=saved(model), model=model)
    optimizer = restored(other)
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(GangError, match=f"(?s)'optimizer' does not fit.*{message}.*Build it as it was"):
        load_checkpoint(store, model=other, optimizer=optimizer)
    assert_same(other.state_dict(), before)


def test_an_optimizer_of_lazy_layers(store):
    model, lazy = nn.Linear(3, 3), nn.LazyLinear(3)
    step(model, optimizer := adam(model))
    save(store, model=model, optimizer=optimizer)
    load_checkpoint(store, optimizer=(restored := adam(lazy)), model=lazy)
    assert_same(states(lazy, restored), states(model, optimizer))


def regroup_shards(topology, path):
    model, other = shard(topology, layers(0)), shard(topology, layers(1))
    optimizer, regrouped = grouped(model, [[0, 1], [2]]), grouped(other, [[2], [1, 0]])
    step(model, optimizer)
    Checkpoints(topology, DirectoryStore(path)).save(model=model, optimizer=optimizer)
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    checkpoints.restore(model=other)
    checkpoints.restore(optimizer=regrouped)
    step(model, optimizer)
    step(other, regrouped)
    assert_same(full_state_dict(topology, other), full_state_dict(topology, model))


def test_sharded_state_follows_its_parameters_also_in_a_later_call(tmp_path):
    run_ranks(regroup_shards, tmp_path)


def take_zero_steps(topology, path, first, last, order=1, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = ddp(topology, make_model(seed=first))  # past step 0, only the checkpoint is right
    members = [*model.parameters()][::order]
    optimizer = ZeroRedundancyOptimizer(members, torch.optim.AdamW, lr=0.01 + first, **options)
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    if not first:
        checkpoints.save(model=model, optimizer=optimizer, step=0)
    for number in range(first, last):
        train(model, optimizer, [99], topology.rank, topology.world_size)  # undone by the restore
        assert checkpoints.restore(model=model, optimizer=optimizer) == {"step": number}
        train(model, optimizer, [number], topology.rank, topology.world_size)
        checkpoints.save(background=number % 2 == 0, model=model, optimizer=optimizer, step=number + 1)
        checkpoints.wait()
    return len(optimizer.optim.state)


def take_zero_steps_otherwise(topology, path, first, last):
    return take_zero_steps(topology, path, first, last, order=-1, parameters_as_bucket_view=True)


def test_zero_at_any_world_size_and_to_and_from_a_plain_optimizer(store, tmp_path):
    assert sum(run_ranks(take_zero_steps, tmp_path, 0, 2)) == 6
    assert sum(run_ranks(take_zero_steps_otherwise, tmp_path, 2, 3, nodes=3)) == 6
    model = make_model(seed=99)
    optimizer = adam(model)
    assert load_checkpoint(store, model=model, optimizer=optimizer) == {"step": 3}
    train(model, optimizer, [3])
    save(store, model=model, optimizer=optimizer, step=4)
    assert sum(run_ranks(take_zero_steps, tmp_path, 4, 5)) == 6
    load_checkpoint(store, model=model)
    assert_same(dict(model.state_dict()), trained_alone(5), 1e-9)


def resume_local_sgd(topology, path):
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hook
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    def build(seed, order):
        model = ddp(topology, make_model(seed))
        own, _ = torch.distributed.new_subgroups(1)
        model.register_comm_hook(hook.PostLocalSGDState(None, own, 0), hook.post_localSGD_hook)
        inner = torch.optim.Adam([*model.parameters()][::order])
        return {"model": model, "optimizer": PostLocalSGDOptimizer(inner, PeriodicModelAverager(3))}

    first, second = build(0, 1), build(1, -1)
    train(*first.values(), range(2), topology.rank, 2)
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    checkpoints.save(**first)
    checkpoints.restore(**second)
    for objects in first, second:
        objects["optimizer"].param_groups[0]["lr"] = 0.05
        train(*objects.values(), range(2, 5), topology.rank, 2)
    assert_same(second["model"].state_dict(), first["model"].state_dict())


def test_post_local_sgd_carries_on_exactly(tmp_path):
    run_ranks(resume_local_sgd, tmp_path)
