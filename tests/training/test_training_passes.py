"""Which rows each pass over a loader yields, whatever the loop around it does."""

import itertools
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler
from training.ranks import alone, run_ranks

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.topology import Topology
from metaflow_extensions.multinode.training.checkpoint import Checkpoints, DirectoryStore
from metaflow_extensions.multinode.training.loader import loader

ROWS = range(24)
PEEKS = {
    "a batch": lambda batches: next(iter(batches)) is None,
    "two peeks": lambda batches: [next(iter(batches)) for _ in range(2)],
    "a kept iterator": lambda batches: (kept := iter(batches), next(kept)),
    "the sampler": lambda batches: list(batches.sampler),
    "passes without gradients": torch.no_grad()(lambda batches: [list(batches) for _ in range(2)]),
}


class Stream(IterableDataset):
    def __init__(self, rows=ROWS):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Reshuffled(Stream):
    def __iter__(self):
        return iter(torch.randperm(len(self.rows)).tolist())


both_kinds = pytest.mark.parametrize("rows", [ROWS, Reshuffled()], ids=["indexed", "stream"])


def step():
    torch.optim.SGD([torch.zeros(1)]).step()


def trained(batches, steps=None, each_step=lambda: None):
    """The rows of a pass with an optimizer step for each batch."""
    seen = []
    for batch in itertools.islice(batches, steps):
        step()
        seen += batch.tolist()
        each_step()
    return seen


def read(batches):
    return [row for batch in batches for row in batch.tolist()]


def place(state):
    return state["epoch"], state["rows"]


def order(epoch, rows=ROWS):
    return read(loader(alone(), rows, 4, epoch=epoch))


def restored(batches, rows=ROWS, **options):
    resumed = loader(alone(), rows, 4, **options)
    resumed.load_state_dict(batches.state_dict())
    return resumed


def stopped_in_epoch_1(rows=ROWS, uses_epochs=False):
    batches = loader(alone(), rows, 4)
    for epoch in batches.epochs(2) if uses_epochs else range(2):
        trained(batches, 2 if epoch else None)
        if epoch:
            return batches


class Training:
    """Three epochs, after which weight[row] says how often the row's gradient has been applied."""

    def __init__(self, rows, moment, accumulates, uses_epochs):
        self.model = torch.nn.Embedding.from_pretrained(torch.zeros(24, 1), freeze=False)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.batches = loader(alone(), rows, 4)
        self.moment, self.accumulates, self.uses_epochs = moment, accumulates, uses_epochs

    def run(self, path, stop=None):
        objects = {"model": self.model, "optimizer": self.optimizer, "batches": self.batches}
        checkpoints, moments = Checkpoints(alone(), DirectoryStore(path)), itertools.count()
        first = checkpoints.restore(**objects).get("epoch", 0)

        def stops(moment, epoch):
            if is_due := moment == self.moment and next(moments) == stop:
                checkpoints.save(**objects, epoch=epoch)
            return is_due

        for epoch in self.batches.epochs(3) if self.uses_epochs else range(first, 3):
            for count, rows in enumerate(self.batches, 1):
                if stops("top", epoch):
                    return None
                (-self.model(rows).sum()).backward()
                if count % self.accumulates == 0:
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                if stops("bottom", epoch):
                    return None
            if stops("between", epoch + 1):
                return None
        return self.model.weight.flatten().tolist()


@both_kinds
@pytest.mark.parametrize("uses_epochs", [False, True])
@pytest.mark.parametrize(
    ("moment", "accumulates", "stops"),
    [("top", 1, (0, 3, 6)), ("top", 3, (1, 4, 8)), ("bottom", 3, (0, 3, 5, 7, 17)), ("between", 2, (0, 2))],
)
def test_each_gradient_reaches_the_weights_once(tmp_path, rows, uses_epochs, moment, accumulates, stops):
    for stop in stops:
        first, second = (Training(rows, moment, accumulates, uses_epochs) for _ in range(2))
        assert first.run(tmp_path / str(stop), stop) is None
        assert second.run(tmp_path / str(stop)) == [3] * 24, stop


def test_batches_whose_step_a_scaler_skipped_count_with_the_next():
    weight, batches, places = torch.zeros(1, requires_grad=True), loader(alone(), ROWS, 4), []
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu")
    for count, _ in enumerate(batches, 1):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * (torch.inf if count in (2, 3, 6) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        places.append(batches.state_dict()["rows"])
    assert places == [4, 4, 4, 16, 20, 20] and place(batches.state_dict()) == (1, 0)


def test_a_compiled_step_counts_too():
    batches, optimizer = loader(alone(), ROWS, 4), torch.optim.SGD([torch.zeros(1)])
    compiled = torch.compile(lambda: optimizer.step(), backend="eager")
    for count, _ in enumerate(batches):
        assert count == 0 or place(batches.state_dict()) == (0, 4 * count)
        compiled()


@both_kinds
def test_epochs_yields_and_sets_those_that_are_not_finished(rows):
    batches = loader(alone(), rows, 4)
    read(batches)
    assert [(epoch, trained(batches)) for epoch in batches.epochs(2)] == [(e, order(e, rows)) for e in (0, 1)]
    assert list(restored(batches, rows).epochs(2)) == [] and list(batches.epochs(4)) == [2, 3]
    resumed = restored(stopped_in_epoch_1(rows), rows)
    assert [trained(resumed) for _ in resumed.epochs(3)] == [order(1, rows)[8:], order(2, rows)]


@both_kinds
@pytest.mark.parametrize("uses_epochs", [False, True])
def test_a_pass_that_measures_sees_every_row_and_moves_nothing(rows, uses_epochs):
    batches = restored(stopped_in_epoch_1(rows, uses_epochs), rows)

    @torch.no_grad()
    def measure():
        before = batches.state_dict()
        assert sorted(read(batches)) == list(ROWS) and batches.state_dict() == before

    measure()
    assert not uses_epochs or sorted(read(batches)) == list(ROWS)
    for epoch in batches.epochs(3) if uses_epochs else (1, 2):
        assert trained(batches, each_step=measure) == order(epoch, rows)[8 * (epoch == 1) :]
        measure()


@both_kinds
@pytest.mark.parametrize("gradients", [False, True])
def test_without_an_optimizer_a_batch_counts_once_it_is_taken(rows, gradients):
    with torch.set_grad_enabled(gradients):
        running, head = iter(batches := loader(alone(), rows, 4)), []
        for batch in running:
            head += batch.tolist()
            assert head + read(restored(batches, rows)) == order(0, rows)
        assert read(batches) == order(1, rows) != head


def test_a_loop_that_fetches_without_gradients_and_steps_is_training():
    encoded = torch.no_grad()(lambda batches: (yield from batches))
    head = trained(encoded(batches := loader(alone(), ROWS, 4)), 2)
    assert head + trained(encoded(restored(batches))) == order(0)


def test_a_step_after_the_pass_counts_for_it():
    batches = loader(alone(), ROWS, 4)
    for epoch in range(3):
        assert read(batches) == order(epoch)
        step()


def test_a_loop_over_first_batches_does_not_get_the_same_for_ever():
    batches = loader(alone(), ROWS, 4)
    assert [trained([next(iter(batches))]) for _ in range(5)] == [order(e)[:4] for e in (0, 0, 0, 1, 2)]


def test_set_epoch_decides_whether_a_restored_epoch_goes_on():
    after_break, after_pass = stopped_in_epoch_1(), loader(alone(), ROWS, 4)
    trained(after_pass)
    for saved, epoch, rows in (after_break, 1, order(1)[8:]), (after_break, 2, order(2)), (after_pass, 0, []):
        resumed = restored(saved)
        resumed.set_epoch(epoch)
        assert [trained(resumed), trained(resumed)] == [rows, order(epoch + 1)]


@pytest.mark.parametrize("uses_epochs", [False, True])
def test_a_save_after_a_break_that_ends_the_epoch_must_say_so(uses_epochs):
    def loop(says_so):
        batches = loader(alone(), ROWS, 4)
        for epoch in batches.epochs(3) if uses_epochs else range(3):
            assert trained(batches, 2) == order(epoch)[:8]
            if says_so:
                batches.set_epoch(epoch + 1)
            yield place(batches.state_dict())

    assert list(loop(says_so=True)) == [(1, 0), (2, 0), (3, 0)]
    with pytest.raises(GangError, match=r"saved after a break.*set_epoch\(epoch \+ 1\)"):
        list(loop(says_so=False))


@pytest.mark.parametrize(
    ("uses_epochs", "loop", "words"),
    [
        (False, read, r"no optimizer stepped.*torch.no_grad"),
        (True, trained, r"trains from row 0.*batches.epochs"),
        (False, lambda batches: list(zip(batches, batches, strict=True)), "Two passes take turns"),
        (False, lambda batches: batches.sampler.set_epoch(0), r"set back to epoch 0.*batches.epochs"),
        (False, lambda batches: batches.load_state_dict({"version": 3}), "Upgrade"),
    ],
)
def test_what_would_lose_or_double_rows_is_refused(uses_epochs, loop, words):
    with pytest.raises(GangError, match=words):
        loop(restored(stopped_in_epoch_1(uses_epochs=uses_epochs)))


def test_an_epoch_whose_last_rows_were_only_measured_is_not_trained_again():
    trained(stopped := loader(alone(), ROWS, 4), 5)
    resumed = restored(stopped)
    with pytest.raises(GangError, match=r"no optimizer stepped.*torch.no_grad"):
        for _ in resumed.epochs(1):
            read(resumed)
            trained(resumed)


def test_saves_are_refused_once_steps_are_no_longer_announced():
    batches = loader(alone(), range(1100), 1)
    with pytest.raises(GangError, match=r"1001 batches have had none.*CUDA graph"):
        for count, _ in enumerate(batches):
            if count < 3:
                step()
            batches.state_dict()


def test_two_optimizers_and_a_second_loader_keep_each_position():
    batches, held_out, places = loader(alone(), ROWS, 4), loader(alone(), range(8), 4), []
    for _ in batches:
        places.append(batches.state_dict()["rows"])
        step()
        with torch.no_grad():
            assert sorted(read(held_out)) == list(range(8))
        step()
    assert places[1:] == [4, 8, 12, 16, 20]


@pytest.mark.parametrize("options", [{"seed": 7}, {"shuffle": "off"}, {"num_workers": 2, "in_order": False}])
def test_a_begun_epoch_ends_in_the_order_that_it_began_with(options):
    resumed = restored(stopped_in_epoch_1(), **options)
    assert trained(resumed) == order(1)[8:] and resumed.in_order
    assert trained(resumed) == read(loader(alone(), ROWS, 4, epoch=2, **options))


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [(range(28), {}, "had 24 rows and now has 28"), (ROWS, {"sampler": ROWS}, "another order")],
)
def test_a_position_is_not_taken_into_other_rows(rows, options, words):
    resumed = restored(stopped_in_epoch_1(), rows, **options)
    with pytest.raises(GangError, match=rf"{words}.*set_epoch\(2\)"):
        trained(resumed)
    resumed.set_epoch(2)
    assert sorted(trained(resumed)) == list(rows)


def torchs_order(topology, epoch):
    sampler = DistributedSampler(ROWS, topology.world_size, topology.rank)
    sampler.set_epoch(epoch)
    return list(sampler)


def look_alone(topology):
    for name, peek in PEEKS.items():
        batches, kept = loader(topology, ROWS, 2), []
        for epoch in range(2):
            kept.append(topology.is_main and peek(batches))
            assert trained(batches) == torchs_order(topology, epoch), name
    batches = loader(topology, ROWS, 2)
    for epoch in batches.epochs(2):
        kept.append(topology.is_main and list(batches))
        assert trained(batches) == torchs_order(topology, epoch)

    for options in {}, {"num_workers": 1, "persistent_workers": True}:
        batches, states = loader(topology, ROWS, 4, **options), []
        for epoch in range(2):
            seen = []
            for batch in batches:
                kept.append(topology.is_main and next(iter(batches)))
                seen += trained([batch])
                states.append(place(batches.state_dict()))
            assert seen == torchs_order(topology, epoch)
        assert states == [(epoch, rows) for epoch in range(2) for rows in (8, 16, 24)]


def test_a_look_by_one_rank_changes_no_epoch():
    run_ranks(look_alone)


def disagree(topology):
    def differ_in_seed():
        loader(topology, ROWS, seed=topology.rank, check_order=False)

    def differ_in_epoch():
        batches = loader(topology, ROWS, 2)
        batches.set_epoch(topology.rank)
        trained(batches, 1)

    def pass_alone_and_train_without_an_optimizer():
        batches = loader(topology, ROWS, 2)
        running = iter(batches if not topology.is_main or list(batches) else ())
        next(running)
        dist.all_reduce(torch.ones(1))
        next(running)

    told = {}
    for mistake in differ_in_seed, differ_in_epoch, pass_alone_and_train_without_an_optimizer:
        try:
            mistake()
        except GangError as error:
            told[mistake.__name__] = str(error)
    return told


def test_ranks_that_shuffle_differently_are_named():
    told = dict(item for each in run_ranks(disagree) for item in each.items())
    assert len(told) == 3 and all(
        "ranks 0 and 1" in text or "ranks 1 and 0" in text for text in told.values()
    )


def test_shuffled_evaluation_is_whole_whatever_one_rank_did():
    ranks = [Topology(("a", "b"), 0, node, 0, 1) for node in range(2)]
    first, second = (loader(topology, ROWS, 2, train=False, shuffle=True) for topology in ranks)
    assert read(first) != read(first)
    assert sorted(read(first) + read(second)) == list(ROWS)


def test_flags_may_be_text():
    assert read(loader(alone(), range(5), 2, train="false", drop_last="no")) == [0, 1, 2, 3, 4]
    with pytest.raises(GangError, match=r"shuffle.*True or False"):
        loader(alone(), ROWS, shuffle="sometimes")


def carry_on(topology, state):
    batches = loader(topology, range(23), 2)
    if state:
        batches.load_state_dict(state)
    return trained(batches, None if state else 2), batches.state_dict()


def test_another_world_size_takes_exactly_the_rows_that_are_left():
    before = run_ranks(carry_on, None, nodes=2)
    assert before[0][1] == before[1][1]
    after = run_ranks(carry_on, before[0][1], nodes=3)
    assert sorted(row for seen, _ in before + after for row in seen) == list(range(23))


def loader_of_a_gang(topology):
    return loader(topology, ROWS, 4)


def test_a_loader_stored_as_an_artifact_works_without_its_gang():
    first, second = run_ranks(loader_of_a_gang)
    for _ in range(2):
        assert sorted(read(first) + read(second)) == list(ROWS)


def restore_released(topology):
    """Each file has, for two ranks, a pickled loader, and positions with the rows that came after them."""
    from datasets import Dataset

    files = Dataset.from_dict({"row": ROWS}).to_iterable_dataset(4)
    options = {
        "node": {"split": "node"},
        "sampler": {"sampler": RandomSampler(ROWS)},
        "stream": {"dataset": Stream()},
        "hugging_face": {
            "dataset": files.shuffle(1, buffer_size=4, max_buffer_input_shards=1),
            "collate_fn": lambda rows: torch.tensor([each["row"] for each in rows]),
        },
    }
    names = []
    for path in sorted((Path(__file__).parent / "loader_positions").iterdir()):
        stored = pickle.loads(path.read_bytes())[topology.rank]
        assert read(pickle.loads(stored["loader"])) == torchs_order(topology, 0)
        for name, (state, rest) in stored["positions"].items():
            first, second = (
                loader(topology, **{"dataset": ROWS} | options.get(name, {}), batch_size=2) for _ in "12"
            )
            first.load_state_dict(state)
            head = trained(first, 1)
            second.load_state_dict(first.state_dict())
            assert head + trained(second) == rest, (path.name, name)
            assert len(trained(second)) == (24 if name == "node" else 12)
            names.append(name)
    return names


@pytest.mark.slow
def test_what_earlier_releases_stored_goes_on_as_it_would_have():
    assert [len(names) for names in run_ranks(restore_released)] == [8, 8]


class Noise:
    def __len__(self):
        return 24

    def __getitem__(self, row):
        return torch.randint(1 << 40, ())


def randomness(topology):
    seeded = {"generator": torch.Generator().manual_seed(0)}
    noise = [read(loader(topology, Noise(), 4, num_workers=1, **how)) for how in ({"split": "node"}, seeded)]
    return noise, read(loader(topology, ROWS, 4, split="node"))


def test_nodes_shuffle_and_augment_each_in_its_own_way():
    (noise, shuffled), (other_noise, other_shuffled) = run_ranks(randomness)
    assert all(not set(one) & set(other) for one, other in zip(noise, other_noise, strict=True))
    assert shuffled != other_shuffled
