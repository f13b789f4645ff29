"""Under min_nodes, training is the same at any size, or is refused."""

from dataclasses import replace

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler
from training.ranks import run_ranks
from training.test_checkpoint_ranks import Holder
from training.test_training_passes import Stream, read

from metaflow_extensions.multinode.gang.errors import GangError, SizeError
from metaflow_extensions.multinode.gang.topology import Topology
from metaflow_extensions.multinode.training.checkpoint import Checkpoints, DirectoryStore
from metaflow_extensions.multinode.training.loader import loader
from metaflow_extensions.multinode.training.parallel import mesh_shape
from metaflow_extensions.multinode.training.trainers.same_steps import Turns, round_to


def one_of(nodes, node=0, procs=1):
    return Topology(("a",) * nodes, 0, node, 0, procs, sizes=(1, 2, 3, 4))


class SplitByNode(Stream):
    _distributed = True


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        (range(4), {}, "batch_may_vary=True"),
        (Stream(), {"batch_size": 2, "batch_may_vary": "no"}, "batch_may_vary=True"),
        (range(4), {"batch_sampler": [[0]]}, "batch_may_vary=True"),
        (range(4), {"split": "node", "batch_may_vary": True}, "gang.items"),
        (range(4), {"split": "node", "train": False}, "gang.items"),
        (Stream(), {"split": "rank", "batch_may_vary": True}, "already split"),
        (SplitByNode(), {"batch_may_vary": True}, "already split"),
    ],
)
def test_loader_that_depends_on_the_size_is_refused(rows, options, words):
    with pytest.raises(GangError, match=words):
        loader(one_of(1), rows, **options)


@pytest.mark.parametrize(
    "options", [{"batch_may_vary": True}, {"global_batch_size": 3}, {"train": False, "split": "rank"}]
)
def test_other_loaders_give_every_row(options):
    assert read(loader(one_of(1), Stream(range(4)), **options)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("shape", "fit"),
    [
        ({"dp": -1, "pp": 2, "tp": 2}, (2, 4)),
        ({"dp": 4, "tp": 2}, (4,)),
        ({"dp": 2, "tp": 2}, None),
        ({"dp": -1, "pp": 5}, None),
    ],
)
def test_mesh_asks_for_another_size_only_if_the_full_one_fits(shape, fit):
    with pytest.raises(GangError, match="does not fit") as caught:
        mesh_shape(one_of(3, procs=2), shape)
    assert getattr(caught.value, "sizes", None) == fit


@pytest.mark.parametrize("rows", [1, 12, 21, 24, 45, 70])
@pytest.mark.parametrize("nodes", [1, 2, 3, 4])
def test_ranks_take_turns_at_the_batches_of_the_full_gang_or_leave_the_size(rows, nodes):
    full = [list(BatchSampler(DistributedSampler(range(rows), 4, rank), 2, False)) for rank in range(4)]
    order, padded = DistributedSampler(range(rows), 1, 0), round_to(rows, 4, down=False)
    ranks = [Turns(one_of(nodes, node), order, padded, 2, interleaves=True) for node in range(nodes)]
    if 4 * len(full[0]) % nodes:
        with pytest.raises(SizeError, match=r"on 1 or 2 or 4 node\(s\), and not on 3") as caught:
            ranks[0].accumulation(3)
        assert caught.value.sizes == (1, 2, 4)
        return

    def steps(batches, each):
        return [sorted(b for own in batches for b in own[at : at + each]) for at in range(0, 9 * each, each)]

    assert steps(list(map(list, ranks)), ranks[0].accumulation(3)) == steps(full, 3)
    assert {len(each) for each in ranks} == {len(list(ranks[0]))}


def save_own_state(topology, path):
    checkpoints, rank = Checkpoints(replace(topology, sizes=(1, 2)), DirectoryStore(path)), topology.rank
    for own in rank, torch.tensor(rank), Holder(rank):
        with pytest.raises(GangError, match="'place' is not the same on all ranks"):
            checkpoints.save(place=own)
    norm = torch.nn.BatchNorm1d(1)
    norm(torch.tensor([[0.0], [rank + 1]]))
    checkpoints.save(norm=norm, places=[0, 1])
    assert checkpoints.restore() == {"places": [0, 1]}


def test_state_that_only_this_size_could_restore_is_refused_at_the_first_save(tmp_path):
    run_ranks(save_own_state, tmp_path)
