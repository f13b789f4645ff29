"""With global_batch_size, any gang takes the steps of one process."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import WeightedRandomSampler
from training.ranks import adam, alone, assert_same, make_model, run_ranks
from training.test_checkpoint_ranks import listen
from training.test_training_passes import Reshuffled, Stream, read
from training.test_training_streams import ByWorker

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.topology import Topology
from metaflow_extensions.multinode.training.checkpoint import Checkpoints, DirectoryStore
from metaflow_extensions.multinode.training.global_batch import GlobalBatch
from metaflow_extensions.multinode.training.loader import loader
from metaflow_extensions.multinode.training.parallel import ddp, full_state_dict, mesh, shard

TABLE = torch.randn(46, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
# With 7 rows to a step, the last has too few for three ranks.
SOURCES = {
    "indexed": lambda: {"dataset": range(22)},
    "sampler": lambda: {"dataset": range(30), "sampler": WeightedRandomSampler(range(30), 23)},
    "stream": lambda: {"dataset": Reshuffled(range(22))},
    "workers": lambda: {"dataset": ByWorker(), "num_workers": 2},
}
CASES = [
    ("indexed", ddp, None),
    ("indexed", shard, 2),
    ("sampler", ddp, 2),
    ("stream", shard, None),
    ("stream", ddp, 2),
    ("workers", ddp, None),
]


@pytest.mark.parametrize("parts", [1, 2, 3, 7])
@pytest.mark.parametrize("micro", [1, 2, 9])
def test_the_ranks_make_as_many_passes_and_weigh_each_row_alike(parts, micro):
    for rows in range(1, 16):
        ranks = [GlobalBatch(15, part, parts, False, micro) for part in range(parts)]
        steps = [each.weigh(each.collate(list, each.own(range(rows))), rows)[0] for each in ranks]
        assert {len(step) for step in steps} == {-(-rows // (parts * micro))}
        weights = [0] * rows
        for batch, weight in itertools.chain(*steps):
            assert 0 < len(batch) <= micro
            for row in batch:
                weights[row] += weight / len(batch) / parts
        assert weights == pytest.approx([1 / rows] * rows)


@pytest.mark.parametrize("drops_last", [False, True])
def test_positions_are_counted_without_listing_them(drops_last):
    for size, part, skip, rows in itertools.product((1, 2, 7), range(3), (0, 5, 30), range(16)):
        steps, epoch = GlobalBatch(size, part, 3, drops_last, None), range(skip, rows)
        assert steps.count(epoch) == len(list(steps.positions(epoch)))


def loss(model, rows):
    return torch.nn.functional.mse_loss(model(TABLE[rows, :5]), TABLE[rows, 5:])


def train_for(topology, path, steps):
    weights = []
    for number, (source, wrap, micro) in enumerate(CASES):
        model = wrap(topology, make_model())
        batches = loader(topology, **SOURCES[source](), global_batch_size=7, micro_batch_size=micro)
        objects = {"model": model, "optimizer": (optimizer := adam(model)), "batches": batches}
        checkpoints = Checkpoints(topology, DirectoryStore(path / str(number)))
        checkpoints.restore(**objects)
        running = (step for _ in batches.epochs(2) for step in batches)
        for step in itertools.islice(running, steps):
            optimizer.zero_grad()
            for rows, weight in step if micro else [(step, batches.weight)]:
                (loss(model, rows) * weight).backward()
            optimizer.step()
        checkpoints.save(**objects)
        weights.append(full_state_dict(topology, model))
    return weights


def train_alone(topology):
    weights = []
    for source, _, _ in CASES:
        optimizer, batches = adam(model := make_model()), loader(topology, **SOURCES[source](), batch_size=7)
        for rows in itertools.chain(batches, batches):
            optimizer.zero_grad()
            loss(model, rows).backward()
            optimizer.step()
        weights.append(dict(model.state_dict()))
    return weights


@pytest.mark.slow
def test_a_gang_that_is_resized_inside_an_epoch_ends_with_the_weights_of_one_process(tmp_path):
    run_ranks(train_for, tmp_path, 2, nodes=2)
    assert_same(run_ranks(train_for, tmp_path, None, nodes=3)[0], run_ranks(train_alone, nodes=1)[0], 1e-12)


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


def lengths(topology):
    for rows, drop_last in itertools.product((range(5), SizedStream(range(5))), (False, True)):
        for size, steps in {1: 5, 2: 3 - drop_last, 3: 2 - drop_last}.items():
            batches = loader(topology, rows, global_batch_size=size, drop_last=drop_last)
            assert len(batches) == len(list(batches)) == steps


def training_apart(topology):
    def train(batches, model, after_step=lambda _: None):
        optimizer = adam(model)
        for rows in batches:
            loss(model, rows).backward()
            optimizer.step()
            after_step(model)

    def average(model):
        for each in model.parameters():
            dist.all_reduce(each.data.div_(2))

    warnings, wrapped = listen(), ddp(topology, make_model())
    for rows, model in (
        (range(12), make_model()),
        (Stream(range(12)), make_model()),
        (range(12), wrapped.module),
    ):
        with pytest.raises(GangError, match=r"without communicating.*gang.ddp\(model\).*pass batch_size"):
            train(loader(topology, rows, global_batch_size=2), model)
    train(loader(topology, range(12), global_batch_size=2), make_model(), average)
    train(loader(topology, range(12), 1), ddp(topology, make_model()))
    train(loader(topology, range(12), 1, mesh=mesh(topology, dp=1, pp=2)), make_model())
    assert not warnings
    train(loader(topology, range(12), 1), make_model())
    assert ["without communicating" in each.getMessage() for each in warnings] == [True] * topology.is_main


def lengths_and_training_apart(topology):
    lengths(topology)
    training_apart(topology)


def test_ranks_have_the_steps_of_one_process_and_may_not_take_them_apart():
    run_ranks(lengths_and_training_apart)


def test_the_weight_is_that_of_the_batch_which_the_loop_has():
    batches = loader(alone(), range(3), global_batch_size=2)
    batches._divide(GlobalBatch(2, 0, 2, False, None))
    weights = []
    for _ in batches:
        with torch.no_grad():
            next(iter(batches))
        weights.append(batches.weight)
    assert weights == [1, 2] and loader(alone(), range(3), 2).weight == 1
    with pytest.raises(GangError, match="Read it inside"):
        _ = batches.weight


def test_evaluation_gives_each_row_once():
    ranks = [Topology(("a",) * 3, 0, node, 0, 1) for node in range(3)]
    parts = [read(loader(each, range(7), global_batch_size="2", train=False)) for each in ranks]
    assert list(itertools.chain(*parts)) == list(range(7))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": 4}, "pass no batch_size"),
        ({"batch_sampler": [[0]]}, "pass no batch_size"),
        ({"split": "node"}, "whole data set"),
        ({"global_batch_size": 0}, "global_batch_size must be a whole number"),
        ({"global_batch_size": None, "micro_batch_size": 2}, "global_batch_size must be a whole number"),
        ({"micro_batch_size": 1.5}, "micro_batch_size must be a whole number"),
        ({"micro_batch_size": 2, "train": False}, "pass it as batch_size"),
    ],
)
def test_what_would_depend_on_the_size_is_refused(options, words):
    with pytest.raises(GangError, match=words):
        loader(alone(), range(8), **{"global_batch_size": 4} | options)
