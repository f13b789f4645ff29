"""A sampler of the user's gives one order, which the ranks divide."""

import random
from collections import Counter

import numpy
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler
from training.ranks import alone, run_ranks
from training.test_training_passes import read, trained

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.training.group import gather
from metaflow_extensions.multinode.training.loader import loader

ROWS = range(24)


class Buckets:
    """Batches of rows with one remainder by 3, whose number depends on a generator that keeps running."""

    def __init__(self, seed=0):
        self.random = random.Random(seed)

    def __iter__(self):
        size = self.random.choice([2, 4])
        buckets = [self.random.sample(ROWS[rest::3], 8) for rest in range(3)]
        batches = [bucket[at : at + size] for bucket in buckets for at in range(0, 8, size)]
        return iter(self.random.sample(batches, len(batches)))


class FromNumpy:
    def __iter__(self):
        return iter(numpy.random.permutation(24))


ORDERS = [
    lambda: {"batch_size": 2, "sampler": WeightedRandomSampler([1] * 24, 24, replacement=False)},
    lambda: {"batch_size": 2, "sampler": RandomSampler(ROWS, generator=torch.Generator().manual_seed(3))},
    lambda: {"batch_size": 2, "sampler": FromNumpy(), "num_workers": 1},
    lambda: {"batch_sampler": BatchSampler(DistributedSampler(ROWS, 1, 0), 3, drop_last=False)},
    lambda: {"batch_sampler": Buckets()},
]


def everyones(topology, rows):
    return sorted(row for part in gather(topology, rows) for row in part)


def divide_orders(topology):
    torch.manual_seed(topology.rank)
    for order in ORDERS:
        batches, epochs, states = loader(topology, ROWS, **order()), [], []
        for _ in range(4):
            if topology.is_main:
                next(iter(batches))
            states.append(batches.state_dict())
            epochs.append(trained(batches))
            assert everyones(topology, epochs[-1]) == list(ROWS)
        assert len(set(map(tuple, epochs))) == 4
        resumed = loader(topology, ROWS, **order())
        resumed.load_state_dict(states[3])
        head = trained(running := iter(resumed), 2)
        again = loader(topology, ROWS, **order())
        again.load_state_dict(resumed.state_dict())
        assert head + trained(again) == head + trained(running) == epochs[3]
        assert everyones(topology, read(loader(topology, ROWS, train=False, **order()))) == list(ROWS)

    assert all(len(set(batch.remainder(3).tolist())) == 1 for batch in loader(topology, ROWS, **ORDERS[4]()))
    weighted = WeightedRandomSampler([9, 1, 0], 400)
    batches = loader(topology, range(3), 50, sampler=weighted)
    counts = Counter(everyones(topology, trained(batches)))
    assert len(batches) == 4 and counts[0] > 330 and counts[0] + counts[1] == 400

    own = range(6 - 2 * topology.node_rank)
    batches = loader(topology, own, split="node", batch_sampler=BatchSampler(own, 2, drop_last=False))
    assert trained(batches) == [[0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 0, 1]][topology.rank]

    told = []
    for order in {"batch_sampler": Buckets(topology.rank)}, {"sampler": DistributedSampler(ROWS)}:
        try:
            next(iter(loader(topology, ROWS, **order)))
        except GangError as error:
            told.append(str(error))
    return told


@pytest.mark.slow
def test_ranks_divide_a_samplers_order_in_every_epoch_and_after_a_restore():
    told = [text for texts in run_ranks(divide_orders) for text in texts]
    assert len(told) == 2 and all("different orders for epoch 0" in text for text in told)


def test_a_position_is_not_taken_into_another_order():
    stopped, resumed = (loader(alone(), ROWS, batch_sampler=Buckets(seed)) for seed in range(2))
    trained(running := iter(stopped), 2)
    resumed.load_state_dict(stopped.state_dict())
    with pytest.raises(GangError, match="now gives that epoch another order"):
        read(resumed)
    running.close()


def test_a_sampler_that_is_used_up_is_no_empty_epoch():
    batches = loader(alone(), ROWS, sampler=iter(ROWS))
    assert read(batches) == list(ROWS)
    with pytest.raises(GangError, match="iterated again"):
        read(batches)
