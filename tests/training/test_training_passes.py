"""Which rows each pass over a loader yields, whatever the loop around it does."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler
from training.ranks import alone, run_ranks

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.topology import Topology
from metaflow_extensions.multinode.training import passes
from metaflow_extensions.multinode.training.loader import loader
from metaflow_extensions.multinode.training.parallel import mesh

ROWS = range(24)
LOOKS = {
    "a batch": lambda batches: next(iter(batches)) is None,
    "two looks": lambda batches: [next(iter(batches)) for _ in range(2)],
    "a kept iterator": lambda batches: (kept := iter(batches), next(kept)),
    "some batches": lambda batches: list(itertools.islice(batches, 3)),
    "a whole pass": list,
    "two passes": lambda batches: [list(batches) for _ in range(2)],
    "the sampler": lambda batches: list(batches.sampler),
}


def trained(batches, steps=None, each_step=lambda: None):
    """The rows of a pass in which the ranks communicate, as they do in training."""
    seen = []
    for batch in itertools.islice(batches, steps):
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1))
        seen += batch.tolist()
        each_step()
    return seen


def read(batches):
    return [row for batch in batches for row in batch.tolist()]


def place(state):
    return state["epoch"], state["rows"]


def torchs_order(topology, epoch):
    sampler = DistributedSampler(ROWS, topology.world_size, topology.rank)
    sampler.set_epoch(epoch)
    return list(sampler)


def look_alone(topology):
    passes.PATIENCE_SECONDS = 0.05
    for (name, look), options in itertools.product(LOOKS.items(), ({}, {"num_workers": 1})):
        batches, kept = loader(topology, ROWS, 2, **options), []
        for epoch in range(2):
            kept.append(topology.is_main and look(batches))
            assert place(batches.state_dict()) == (epoch, 0), name
            kept.append(topology.is_main and look(batches))
            assert trained(batches) == torchs_order(topology, epoch), name
        batches = loader(topology, ROWS, 2, **options)
        kept.append(topology.is_main and look(batches))
        assert read(batches) == torchs_order(topology, 0), name


@pytest.mark.slow
def test_what_one_rank_does_with_its_loader_changes_no_epoch():
    run_ranks(look_alone)


def look_from_inside(topology):
    for options in {}, {"num_workers": 1, "persistent_workers": True}:
        batches, states = loader(topology, ROWS, 4, **options), []

        def each_step(batches=batches, states=states):
            if topology.is_main and states:
                next(iter(batches))
            states.append(place(batches.state_dict()))

        for epoch in range(2):
            assert trained(batches, each_step=each_step) == torchs_order(topology, epoch)
        assert states == [(epoch, rows) for epoch in range(2) for rows in (8, 16, 24)]


def test_a_look_from_inside_the_loop_moves_nothing():
    run_ranks(look_from_inside)


def passes_of_all_ranks(topology):
    order = [torchs_order(topology, epoch) for epoch in range(4)]
    batches = loader(topology, ROWS, 2)
    assert [read(batches), read(batches), trained(batches, 2), read(batches)] == [
        *order[:2],
        order[2][:4],
        order[3],
    ]
    batches = loader(topology, ROWS, 2)
    assert [trained([next(iter(batches))]) for _ in range(4)] == [order[e][:2] for e in (0, 0, 1, 2)]
    batches = loader(topology, ROWS, 2)
    first, second = zip(*zip(batches, batches, strict=True), strict=True)
    assert [read(first), read(second)] == order[:2]


def test_a_pass_that_all_ranks_make_is_an_epoch():
    run_ranks(passes_of_all_ranks)


def disagree(topology):
    with pytest.raises(GangError, match=r"seed=0, epoch=0 on rank 0 and seed=1, epoch=0 on rank 1"):
        loader(topology, ROWS, seed=topology.rank)
    batches = loader(topology, ROWS, 2)
    batches.set_epoch(topology.rank)
    try:
        running = iter(batches)
        trained(running, 1)
        next(running)
    except GangError as error:
        return str(error)


def test_ranks_that_shuffle_differently_are_told():
    (told,) = filter(None, run_ranks(disagree))
    assert "for epoch 0" in told and "for epoch 1" in told and "set_epoch" in told


def look_beside_a_tensor_parallel_peer(topology):
    passes.PATIENCE_SECONDS = 0.05
    batches = loader(topology, ROWS, 2, mesh=mesh(topology, dp=-1, tp=2))
    if topology.is_main:
        list(batches)
    return trained(batches)


def test_tensor_parallel_peers_keep_the_same_rows():
    first, second = run_ranks(look_beside_a_tensor_parallel_peer, nodes=1, procs=2)
    assert first == second


def test_shuffled_evaluation_is_whole_whatever_one_rank_did():
    ranks = [Topology(("a", "b"), 0, node, 0, 1) for node in range(2)]
    first, second = (loader(topology, ROWS, 2, train=False, shuffle=True) for topology in ranks)
    assert read(first) != read(first)
    assert sorted(read(first) + read(second)) == list(ROWS)


def loop(topology, state, stop, where, sets_epoch, steps_in_epoch=None):
    """Three epochs that end with a save at step `stop`. Returns the rows taken, and what was saved."""
    batches, seen = loader(topology, ROWS, 4), []
    if state:
        batches.load_state_dict(state["batches"])
        if topology.is_main and state["batches"]["rows"] < len(ROWS):
            next(iter(batches))
    for epoch in range(state.get("epoch", 0), 3):
        if sets_epoch:
            batches.set_epoch(epoch)
        for step, batch in enumerate(batches, 1):
            seen.append(trained([batch]))
            if len(seen) == stop and where == "inside":
                return seen, {"epoch": epoch, "batches": batches.state_dict()}
            if (len(seen) == stop and where == "after break") or step == steps_in_epoch:
                break
        if len(seen) == stop:
            return seen, {"epoch": epoch + (where == "for the next epoch"), "batches": batches.state_dict()}
    return seen, None


def save_everywhere(topology):
    cases = [
        *((stop, "inside", sets) for stop in range(1, 7) for sets in (True, False)),
        *((stop, "after break", True) for stop in range(1, 7)),
        *((stop, "after break", False) for stop in (1, 2, 4, 5, 6)),
        *((stop, "for the next epoch", sets) for stop in (3, 6) for sets in (True, False)),
        *((stop, "for the same epoch", True) for stop in (3, 6)),
        *((stop, "for the next epoch", sets, 3) for stop in (3, 6) for sets in (True, False)),
        (2, "for the next epoch", True, 2),
        (4, "for the next epoch", False, 2),
    ]
    for stop, *style in cases:
        before, state = loop(topology, {}, stop, *style)
        after, _ = loop(topology, state, None, *style)
        assert before + after == loop(topology, {}, None, *style)[0], (stop, style)


def test_a_saved_position_means_what_the_loop_meant():
    run_ranks(save_everywhere)


def test_a_break_that_may_have_ended_the_epoch_is_said_to_be_a_guess(caplog):
    stopped, resumed = (loader(alone(), ROWS, 4) for _ in range(2))
    before = trained(stopped, 2)
    resumed.load_state_dict(stopped.state_dict())
    assert sorted(before + read(resumed)) == list(ROWS)
    assert "after a break in epoch 0" in caplog.text and "set_epoch" in caplog.text


def test_a_break_on_the_last_batch_of_a_first_epoch_is_said_to_be_a_guess(caplog):
    stopped, resumed = (loader(alone(), ROWS, 4) for _ in range(2))
    trained(stopped, 6)
    resumed.load_state_dict(stopped.state_dict())
    assert len(read(resumed)) == len(ROWS) and "at the end of epoch 0, and goes on" in caplog.text


def measuring_loop(topology, saved, stop, steps, sets_epoch):
    """Two epochs. At step `stop` it measures on the training loader, and saves."""
    batches, seen = loader(topology, ROWS, 4), []

    def measure():
        with torch.no_grad():
            trained(batches, steps)

    if saved:
        batches.load_state_dict(saved["batches"])
        measure()
    elif stop == 0:
        measure()
        return seen, {"epoch": 0, "batches": batches.state_dict()}
    for epoch in range(saved.get("epoch", 0), 2):
        if sets_epoch:
            batches.set_epoch(epoch)
        for step, batch in enumerate(batches, 1):
            seen.append(trained([batch]))
            if len(seen) == stop and step < len(batches):
                measure()
                return seen, {"epoch": epoch, "batches": batches.state_dict()}
        if len(seen) == stop:
            measure()
            return seen, {"epoch": epoch + 1, "batches": batches.state_dict()}
    return seen, None


def measure_everywhere(topology):
    for stop, steps, sets_epoch in itertools.product(range(6), (2, None), (True, False)):
        if stop or sets_epoch:  # Before any training, a pass without gradients is an epoch like any other.
            before, saved = measuring_loop(topology, {}, stop, steps, sets_epoch)
            after, _ = measuring_loop(topology, saved, None, steps, sets_epoch)
            whole, _ = measuring_loop(topology, {}, None, steps, sets_epoch)
            assert before + after == whole, (stop, steps, sets_epoch)


@pytest.mark.parametrize("nodes", [1, 2])
def test_measuring_on_the_training_loader_moves_no_position(nodes):
    run_ranks(measure_everywhere, nodes=nodes)


@torch.no_grad()
def encoded(batches):
    yield from batches


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_loop_without_gradients_that_saves_keeps_its_position(has_trained):
    stopped, resumed = (loader(alone(), ROWS, 4) for _ in range(2))
    trained(stopped, 6 * has_trained)
    trained(running := encoded(stopped), 2)
    resumed.load_state_dict(stopped.state_dict())
    rest = read(encoded(resumed))
    assert rest == read(running) and len(rest) == 16


def test_a_begun_epoch_ends_with_the_seed_that_it_began_with():
    stopped, resumed = (loader(alone(), ROWS, 4, seed=seed) for seed in (1, 7))
    trained(running := iter(stopped), 2)
    resumed.load_state_dict(stopped.state_dict())
    assert read(resumed) == read(running)
    assert read(resumed) == read(loader(alone(), ROWS, 4, seed=7, epoch=1))


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        (range(28), {}, "had 24 rows and now has 28"),
        (ROWS, {"shuffle": "off"}, "shuffle has been switched"),
        (ROWS, {"num_workers": 2, "in_order": False}, "in_order=False"),
    ],
)
def test_a_position_in_another_order_draws_a_warning(caplog, rows, options, words):
    trained(running := iter(stopped := loader(alone(), ROWS, 4)), 2)
    loader(alone(), ROWS, 4).load_state_dict(stopped.state_dict())
    assert not caplog.text
    loader(alone(), rows, 4, **options).load_state_dict(stopped.state_dict())
    assert words in caplog.text and len(read(running)) == 16


def test_flags_may_be_text():
    assert read(loader(alone(), range(5), 2, train="false", drop_last="no")) == [0, 1, 2, 3, 4]
    with pytest.raises(GangError, match=r"shuffle.*True or False"):
        loader(alone(), ROWS, shuffle="sometimes")


def carry_on(topology, state):
    batches = loader(topology, range(23), 2)
    if state:
        batches.load_state_dict(state)
    running = iter(batches)
    return trained(running, None if state else 2), batches.state_dict()


def test_another_world_size_takes_exactly_the_rows_that_are_left():
    before = run_ranks(carry_on, None, nodes=2)
    after = run_ranks(carry_on, before[0][1], nodes=3)
    assert sorted(row for seen, _ in before + after for row in seen) == list(range(23))


def loader_of_a_gang(topology):
    return loader(topology, ROWS, 4)


def test_a_loader_stored_as_an_artifact_works_without_its_gang():
    first, second = run_ranks(loader_of_a_gang)
    for _ in range(2):
        assert sorted(read(first) + read(second)) == list(ROWS)


class Noise:
    def __len__(self):
        return 24

    def __getitem__(self, row):
        return torch.randint(1 << 40, ())


def randomness(topology):
    seeded = {"generator": torch.Generator().manual_seed(0)}
    noise = [read(loader(topology, Noise(), 4, num_workers=1, **how)) for how in ({"split": "node"}, seeded)]
    shard = loader(topology, ROWS, 4, split="node")
    order = read(shard)
    shard.load_state_dict({"epoch": 0, "rows": 8})  # as the first release stored it
    return noise, order, read(shard)


def test_nodes_shuffle_and_augment_each_in_its_own_way():
    (noise, order, rest), (other_noise, other_order, other_rest) = run_ranks(randomness)
    assert all(not set(one) & set(other) for one, other in zip(noise, other_noise, strict=True))
    assert order != other_order
    assert rest == other_rest == order[8:]
