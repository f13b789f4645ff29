"""Each row of a stream goes to one rank once, also across a restore, or the user is told."""

import itertools
import random
import re

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info
from training.ranks import alone, run_ranks
from training.test_training_passes import place, read, trained
from training.test_training_samplers import everyones

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.training.checkpoint import Checkpoints, DirectoryStore
from metaflow_extensions.multinode.training.group import gather
from metaflow_extensions.multinode.training.loader import loader
from metaflow_extensions.multinode.training.parallel import mesh

ROWS = list(range(46))


class Stream(IterableDataset):
    def __init__(self, rows=ROWS):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Shuffled(Stream):
    """It draws from a global generator for each row."""

    def __iter__(self):
        left = list(self.rows)
        while left:
            yield left.pop(torch.randint(len(left), ()))


class ByWorker(Stream):
    def __iter__(self):
        info = get_worker_info()
        return iter([self.rows[:30], self.rows[30:]][info.id] if info and info.num_workers > 1 else self.rows)


def cut_for_worker(worker):
    """As torch's manual does it."""
    dataset = get_worker_info().dataset
    dataset.rows = dataset.rows[24 * worker :][:24]


class Stateful(Stream):
    """It goes back to its start when it ends, and `reads` shows what it had to read."""

    at, reads = 0, 0

    def __iter__(self):
        rows = list(ByWorker(self.rows))
        while self.at < len(rows):
            self.at, self.reads = self.at + 1, self.reads + 1
            yield rows[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Unseeded(Stream):
    def __iter__(self):
        return iter(random.SystemRandom().sample(self.rows, len(self.rows)))


def noisy_collate(rows):
    torch.rand(1 + rows[0])
    return torch.tensor(rows)


def check_restores(topology, make, stops, rows=ROWS):
    """A pass that is cut after each of `stops` steps, in epoch 1, goes on as if it had not been."""
    batches, states = make(), []
    first = trained(batches, each_step=lambda: torch.rand(1 + topology.rank))
    second = []
    for batch in batches:
        second.append(trained([batch]))
        states.append(batches.state_dict())
    assert place(batches.state_dict()) == (2, 0)
    assert everyones(topology, first) == everyones(topology, list(itertools.chain(*second))) == rows
    for stop in stops:
        resumed = make()
        resumed.load_state_dict(states[stop])
        assert [trained([batch]) for batch in resumed] == second[stop:][1:], stop
        assert place(resumed.state_dict()) == (2, 0)
    return first, list(itertools.chain(*second))


def divide_streams(topology):
    for kind, options in [
        (Stream, {}),
        (Shuffled, {"collate_fn": noisy_collate}),
        (Shuffled, {"collate_fn": noisy_collate, "num_workers": 2}),
        (ByWorker, {"num_workers": 2, "persistent_workers": True}),
        (Stream, {"num_workers": 2, "worker_init_fn": cut_for_worker}),
        (Stateful, {}),
        (Stateful, {"num_workers": 2}),
    ]:

        def make(kind=kind, options=options, **more):
            return loader(topology, kind(), 2, **options, **more)

        first, second = check_restores(topology, make, [2, -1])
        assert (first != second) == (kind is Shuffled)
        assert everyones(topology, read(make(train=False))) == ROWS
    assert trained(loader(topology, ByWorker(), 2, num_workers=2), 2)[2] == 30 + topology.rank


@pytest.mark.slow
def test_ranks_and_workers_divide_a_stream_and_carry_on_after_a_restore():
    run_ranks(divide_streams)


def unequal_streams(topology):
    def steps(rows, **options):
        try:
            return len(list(loader(topology, Stream(rows), 2, **options)))
        except GangError as error:
            return re.search(r"took (\d+) rows, and (\d+) or more.*allow_uneven=True", str(error)).groups()

    own = range(100 * topology.rank, 100 * topology.rank + [4, 9][topology.rank])
    endless = itertools.count() if topology.rank else own
    assert steps(own, split="node") == ("8", "5") and steps(endless, split="rank") == ("8", "10")
    assert steps(endless, split="rank", allow_uneven=True) == 2
    assert steps(range(100 + 14 * topology.rank), split="rank") == 50
    assert steps(range(100 + 15 * topology.rank), split="rank") == ("200", "15")
    assert steps(range(9)) == steps(range(11), drop_last=True) == 2
    results = []
    assert read(loader(topology, Stream(own), 2, split="rank", train=False)) == list(own)

    # Saved on the last step: one rank has nothing left, and the other has.
    batches, resumed = (loader(topology, Stream(own), 2, split="rank", allow_uneven=True) for _ in range(2))
    states = [batches.state_dict() for _ in batches]
    resumed.load_state_dict(states[-1])
    assert read(resumed) == [] and read(resumed) == list(own)[:4]
    # A look moves nothing: by one rank at first, and by all after a restore.
    batches = loader(topology, Stream(own), 2, split="rank", allow_uneven=True)
    if topology.is_main:
        next(iter(batches))
    assert trained(batches) == list(own)[:4] and batches.state_dict()["epoch"] == 1
    batches.load_state_dict(states[0])
    next(iter(batches))
    assert trained(batches) == list(own)[2:4]
    batches.load_state_dict(gather(topology, states[0])[1 - topology.rank])
    with pytest.raises(GangError, match=r"reading stream \d of 2.*same ranks"):
        read(batches)

    for rows in own, Unseeded():
        with pytest.raises(GangError, match=r"ranks 0 and 1 different rows.*split='rank'"):
            trained(loader(topology, Stream(rows), 2))
    try:
        read(loader(topology, Stream(own), 2, train=False))
    except GangError as error:
        results.append("different rows" in str(error))
    peers = loader(topology, Stream(), 2, mesh=mesh(topology, pp=2, dp=1))
    assert trained(peers) == ROWS
    return results


@pytest.mark.slow
def test_unequal_streams_end_together_and_streams_that_should_be_equal_are_compared():
    main, other = run_ranks(unequal_streams)
    assert main + other == [True]


def carry_on(topology, path, steps):
    batches = loader(topology, Shuffled(range(48)), 2)
    checkpoints = Checkpoints(topology, DirectoryStore(path))
    checkpoints.restore(batches=batches)
    seen = trained(running := iter(batches), steps)
    checkpoints.save(batches=batches)
    running.close()
    return seen


@pytest.mark.slow
def test_a_checkpoint_takes_a_shared_stream_to_another_world_size(tmp_path):
    parts = run_ranks(carry_on, tmp_path, 3) + run_ranks(carry_on, tmp_path, None, nodes=3)
    assert sorted(itertools.chain(*parts)) == list(range(48))


def hugging_face_streams(topology):
    from datasets import Dataset, concatenate_datasets
    from datasets.distributed import split_dataset_by_node

    table = Dataset.from_dict({"row": range(48)})

    def collate(rows):
        return torch.tensor([each["row"] for each in rows])

    def make(shards, seed=1, is_split=False, **options):
        stream = table.to_iterable_dataset(shards).shuffle(seed, buffer_size=8, max_buffer_input_shards=1)
        stream = split_dataset_by_node(stream, topology.rank, 2) if is_split else stream
        return loader(topology, stream, 2, collate_fn=collate, **options)

    for options in {"shards": 4, "num_workers": 2}, {"shards": 3}, {"shards": 4, "is_split": True}:
        first, second = check_restores(topology, lambda o=options: make(**o), [2], list(range(48)))
        assert first != second
    assert (
        len({row // 12 for row in trained(make(4, is_split=True))}) == 2
    )  # It has opened only its own files.
    with pytest.raises(GangError, match="give its shuffle a seed"):
        trained(make(4, seed=topology.rank))

    files = table.to_iterable_dataset(4)
    uneven = concatenate_datasets(
        [table.select(rows).to_iterable_dataset() for rows in (range(44), range(44, 48))]
    )
    for stream, workers, reshuffles in [
        (uneven, 0, True),
        (files.skip(8), 2, False),
        (files.take(8), 2, False),
        (files.skip(8).shuffle(1, buffer_size=8), 0, True),
        (files.shuffle(1, buffer_size=8).skip(8), 0, False),
        (files.shuffle(1, buffer_size=8).take(20), 1, False),
        (concatenate_datasets([files.skip(40), files.take(8)]), 2, False),
        (files.filter(lambda _, index: index >= 8, with_indices=True), 2, False),
    ]:
        of_one_process = sorted(each["row"] for each in stream)
        batches = loader(topology, stream, 2, collate_fn=collate, num_workers=workers)
        epochs = [trained(batches) for _ in range(4 if stream is uneven else 2)]
        assert all(everyones(topology, rows) == of_one_process for rows in epochs)
        assert any(rows != epochs[0] for rows in epochs) == reshuffles


@pytest.mark.slow
def test_a_hugging_face_stream_gives_the_gang_the_rows_of_one_process():
    run_ranks(hugging_face_streams)


def saved_after(steps, dataset, **options):
    batches = loader(alone(), dataset, 4, **options)
    trained(running := iter(batches), steps)
    state = batches.state_dict()
    running.close()
    return state


@pytest.mark.parametrize(("replay", "reads"), [(None, 6), (True, 46)])
def test_a_stream_with_a_state_is_not_read_again(replay, reads):
    resumed = loader(alone(), stream := Stateful(), 4, replay=replay)
    resumed.load_state_dict(saved_after(10, Stateful(), replay=replay))
    assert (trained(resumed), stream.reads) == (ROWS[40:], reads)


def test_a_stream_with_a_state_is_measured_whole_after_a_restore():
    resumed = loader(alone(), Stateful(), 4)
    next(iter(resumed))
    resumed.load_state_dict(saved_after(10, Stateful()))
    with torch.no_grad():
        assert read(resumed) == ROWS
    assert trained(resumed) == ROWS[40:]


def test_a_stream_with_a_state_goes_on_in_the_epoch_after_a_break():
    stopped, resumed = (loader(alone(), Stateful(), 4) for _ in range(2))
    trained(stopped, 2)
    stopped.set_epoch(1)
    resumed.load_state_dict(stopped.state_dict())
    assert trained(resumed, 2) == trained(stopped, 2) == ROWS[8:16]


def test_a_begun_epoch_ends_with_the_workers_that_it_began_with():
    head = trained(stopped := loader(alone(), ByWorker(), 4, num_workers=2), 3)
    resumed = loader(alone(), ByWorker(), 4)
    resumed.load_state_dict(stopped.state_dict())
    assert sorted(head + trained(resumed)) == trained(resumed) == ROWS


@pytest.mark.parametrize("rows", [ROWS[::-1], ROWS[:7]])
def test_a_position_is_not_taken_into_a_stream_that_has_changed(rows):
    resumed = loader(alone(), Stream(rows), 4)
    resumed.load_state_dict(saved_after(2, Stream()))
    with pytest.raises(GangError, match="row 7 is not the one at which the loader was saved"):
        read(resumed)


def test_a_stream_that_cannot_be_compared_gets_one_worker(caplog):
    stream = Unseeded(range(1000))
    assert sorted(read(loader(alone(), stream, 500, num_workers=2))) == list(range(1000))
    assert "num_workers is 1, not 2" in caplog.text and "splits_by_worker=True" in caplog.text


def test_a_stream_leaves_the_global_generator_alone_and_is_no_empty_epoch_when_used_up():
    before, batches = torch.get_rng_state(), loader(alone(), Stream(iter(Shuffled())), None)
    assert sorted(batches) == ROWS and torch.equal(torch.get_rng_state(), before)
    with pytest.raises(GangError, match="no batch for rank 0"):
        read(batches)
