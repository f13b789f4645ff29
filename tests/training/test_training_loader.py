import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader
from training.ranks import adam, alone, make_model, run_ranks

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.topology import Topology
from metaflow_extensions.multinode.training.loader import loader
from metaflow_extensions.multinode.training.parallel import ddp, full_state_dict, mesh


def rows(batches):
    return [row for batch in batches for row in batch.tolist()]


def gang_of(nodes, procs):
    return [Topology(("a",) * nodes, 0, *divmod(rank, procs), procs) for rank in range(nodes * procs)]


@pytest.mark.parametrize("count", [0, 1, 5, 6, 7, 23])
def test_evaluation_yields_every_row_once_and_in_order(count):
    loaders = [loader(topology, range(count), 2, train=False) for topology in gang_of(3, 2)]
    parts = [rows(each) for each in loaders]
    assert [row for part in parts for row in part] == list(range(count))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
    assert [len(each) for each in loaders] == [(len(part) + 1) // 2 for part in parts]


@pytest.mark.parametrize("count", [0, 2, 23])
def test_shuffled_evaluation_still_yields_every_row_once(count):
    seen = [row for t in gang_of(3, 2) for row in rows(loader(t, range(count), 2, train=False, shuffle=True))]
    assert sorted(seen) == list(range(count))
    assert count < 23 or seen != sorted(seen)


def test_evaluation_of_a_nodes_own_shard():
    shards = [range(5), range(5, 6)]
    parts = [rows(loader(t, shards[t.node_rank], 2, train=False, split="node")) for t in gang_of(2, 2)]
    assert parts == [[0, 1, 2], [3, 4], [5], []]


def training_epochs(topology):
    batches = loader(topology, range(21), 2)
    return rows(batches), rows(batches), rows(loader(topology, range(1), 2))


def test_training_pads_and_reshuffles():
    first, second, tiny = zip(*run_ranks(training_epochs, procs=2), strict=True)
    for epoch in first, second:
        assert [len(part) for part in epoch] == [6] * 4
        assert set().union(*epoch) == set(range(21))
    assert first != second
    assert tiny == ([0],) * 4


def train_on_uneven_shards(topology):
    shard = [range(11), range(100, 103)][topology.node_rank]
    model = ddp(topology, make_model())
    optimizer, seen = adam(model), []
    for batch in loader(topology, shard, 2, split="node", allow_uneven=True):
        model(batch.double()[:, None].expand(-1, 5)).sum().backward()
        optimizer.step()
        seen.append(batch)
    loader(topology, range(100 + 18 * topology.node_rank), 2, split="node")
    with pytest.raises(GangError, match=r"shards have from 100 to 119 rows.*repeat 19.*allow_uneven=True"):
        loader(topology, range(100 + 19 * topology.node_rank), 2, split="node")
    with pytest.raises(GangError, match=r"from 3 to 11 rows.*split='node'"):
        loader(topology, shard, 2)
    with pytest.raises(GangError, match="Node 1 has no rows"):
        loader(topology, range(1 - topology.node_rank), 2, split="node")
    return len(seen), set(rows(seen)), full_state_dict(topology, model)["0.bias"].tolist()


def test_training_on_uneven_shards_finishes():
    steps, seen, weights = zip(*run_ranks(train_on_uneven_shards, procs=2), strict=True)
    assert steps == (3,) * 4
    assert (seen[0] | seen[1], seen[2] | seen[3]) == (set(range(11)), {100, 101, 102})
    assert weights == (weights[0],) * 4


def split_over_mesh(topology):
    grid = mesh(topology, dp=-1, tp=2)
    with pytest.raises(GangError, match="spans nodes"):
        loader(topology, range(4), split="node", mesh=mesh(topology, pp=2, dp=2))
    with pytest.raises(GangError, match="Add dp=-1"):
        loader(topology, range(4), mesh=grid["tp"])
    return [rows(loader(topology, range(4), shuffle=False, mesh=grid, split=s)) for s in ("gang", "node")]


def test_tensor_parallel_peers_get_the_same_rows():
    whole = [0, 1, 2, 3]
    assert run_ranks(split_over_mesh, procs=2) == [[[0, 2], whole]] * 2 + [[[1, 3], whole]] * 2


def test_an_epoch_can_be_repeated():
    batches = loader(alone(), range(30), 4)
    assert isinstance(batches, DataLoader)
    epochs = [rows(batches) for _ in range(3)]
    assert rows(loader(alone(), range(30), 4, epoch=2)) == epochs[2]
    batches.set_epoch(1)
    assert [rows(batches), rows(batches)] == epochs[1:]
    batches.sampler.set_epoch(0)
    assert rows(batches) == epochs[0]
    assert rows(loader(alone(), range(30), 4, seed=7)) not in epochs


def test_the_global_generator_is_left_alone():
    before = torch.get_rng_state()
    rows(loader(alone(), range(8), 4))
    assert torch.equal(torch.get_rng_state(), before)


def with_workers(topology):
    class Noisy:
        def __len__(self):
            return 20

        def __getitem__(self, row):
            return row + torch.rand(()).item()

    batches = loader(topology, Noisy(), 2, num_workers=2)
    first, second, states = rows(batches), [], []
    for batch in batches:
        second.append(batch)
        states.append(batches.state_dict())
    again = rows(loader(topology, Noisy(), 2, num_workers=2, epoch=1))
    return first, rows(second), again, states[2], batches.state_dict()


def test_workers_neither_skip_epochs_nor_move_the_position():
    [(first, second, again, inside, after)] = run_ranks(with_workers, nodes=1)
    assert first != second == again
    assert [(state["epoch"], state["rows"]) for state in (inside, after)] == [(1, 6), (2, 0)]


@pytest.mark.parametrize("taken", [1, 3, 4])
def test_a_restored_loader_carries_on_inside_its_epoch(taken):
    reference = loader(alone(), range(14), 4)
    expected = [rows(reference), rows(reference)]
    interrupted = loader(alone(), range(14), 4)
    running = iter(interrupted)
    head = rows(next(running) for _ in range(taken))
    resumed = loader(alone(), range(14), 4)
    resumed.load_state_dict(interrupted.state_dict())
    resumed.set_epoch(0)
    assert [head + rows(resumed), rows(resumed)] == expected


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(4), {"split": "rank"}, "Use 'gang'"),
        (iter([1]), {}, "length and indexing"),
        (ChainDataset([]), {"shuffle": True}, "Shuffle inside it"),
        (range(4), {"sampler": [0], "shuffle": True}, "Pass only one"),
        (range(4), {"batch_sampler": iter([[0]]), "split": "node"}, "needs a len"),
        (range(4), {"replay": True}, "is for an IterableDataset"),
        (range(4), {"train": False, "drop_last": True}, "lose rows"),
        ([], {}, "no rows"),
    ],
)
def test_bad_loader(dataset, options, message):
    with pytest.raises(GangError, match=message):
        loader(alone(), dataset, **options)
