"""Ranks whose rows or models are in another order than their peers', or than when saved, are told."""

import os
import random
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset, random_split
from training.ranks import alone, run_ranks
from training.test_training_passes import step

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.training.group import barrier, gather
from metaflow_extensions.multinode.training.loader import loader
from metaflow_extensions.multinode.training.parallel import ddp, mesh, shard

IMAGES = torch.arange(600.0).reshape(200, 3)


class Images:
    def __init__(self, order=range(200), augment=lambda image, row: image):
        self.order, self.augment, self.readers = order, augment, set()

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        self.readers.add(os.getpid())
        row = self.order[index]
        return {"image": self.augment(IMAGES[row], row), "label": row % 10}


def listing(topology, count=200):
    return random.Random(topology.node_rank).sample(range(count), count)


def jitter(image, row):
    return image + torch.rand(3) + random.random() + numpy.random.rand()


def position(batches, restored=None):
    """One step later."""
    if restored:
        batches.load_state_dict(restored)
    for _ in batches:
        step()
        return batches.state_dict()


def other_orders(topology):
    torch.manual_seed(topology.rank)
    own = numpy.random.default_rng()
    within_labels = sorted(listing(topology), key=lambda row: row % 10)
    for dataset, options in [
        ([f"{row}.jpg" for row in listing(topology, 20_000)], {}),
        (Images(listing(topology), jitter), {}),
        (Images(listing(topology), jitter), {"num_workers": 2}),
        (Images(within_labels), {"shuffle": False}),
        (random_split(TensorDataset(IMAGES), [0.8, 0.2])[0], {}),
        (Images(listing(topology), lambda image, row: image + own.random()), {}),
        (torch.randn(50, 2), {}),
    ]:
        with pytest.raises(GangError, match=r"Ranks \d and \d have different rows.*Sort.*split='node'"):
            loader(topology, dataset, 4, **options)
    saved = position(loader(topology, listing(topology), 4, split="node"))
    assert gather(topology, saved) == [saved] * 2
    assert position(loader(topology, listing(topology), 4, split="node"), saved)["rows"] == 8
    with pytest.raises(GangError, match="now has other rows"):
        position(
            loader(topology, listing(topology)[:: 1 if topology.is_main else -1], 4, split="node"), saved
        )
    loader(topology, listing(topology), 4, check_order=False)
    if topology.is_main:
        loader(topology, listing(topology), 4, train=False)
    barrier(topology)
    if not topology.is_main:
        with pytest.raises(GangError, match="different rows"):
            loader(topology, listing(topology), 4, train=False)


def test_data_sets_with_other_rows_or_in_other_orders_are_refused():
    run_ranks(other_orders)


def augmented(topology):
    own = numpy.random.default_rng()
    augmentations = [
        jitter,
        lambda image, row: image.flip(0) if own.random() < 0.5 else image,
    ]
    before = random.getstate(), torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()
    for each in augmentations:
        loader(topology, Images(augment=each), 4)
    saved = position(loader(topology, [(f"{topology.rank}-{row}", IMAGES[row]) for row in range(200)], 4))
    assert gather(topology, saved) == [saved] * 2
    loader(topology, [Path(f"/disk-{topology.rank}/{row}.jpg") for row in range(200)], 4)
    assert before == (random.getstate(), torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist())
    lazy = Images()
    loader(topology, lazy, 4, num_workers=1)
    assert not lazy.readers


def test_random_augmentation_is_no_alarm_and_the_check_leaves_no_trace():
    run_ranks(augmented)


def lone_loader(dataset, **options):
    return loader(replace(alone(), main_port=1), dataset, 4, **options)


def files(directory, order=range(200)):
    return [f"{directory}/{row}/image.jpg" for row in order]


def own_noise(image, row):
    return image + numpy.random.default_rng().random()


@pytest.mark.parametrize(
    "make",
    [
        lambda order: files("/data", order),
        lambda order: Images(order, jitter),
        lambda order: Images(order, own_noise),
        lambda order: Images(sorted(order, key=lambda row: row % 10)),
        lambda _: random_split(TensorDataset(IMAGES), [0.8, 0.2])[0],
        lambda order: list(enumerate(IMAGES[list(order)])),
        lambda order: TensorDataset(IMAGES[list(order)], torch.arange(200)),
        lambda order: list(zip(files(f"/shard-{order[0]}"), IMAGES + order[0], strict=True)),
    ],
    ids=[
        *("paths", "seeded augmentation", "unseeded augmentation", "within labels", "random_split"),
        *("own index", "own index as a tensor", "another shard with the same names"),
    ],
)
def test_a_begun_epoch_is_not_continued_on_other_rows(make):
    saved, resumed = position(lone_loader(make(range(200)))), lone_loader(make(range(200)[::-1]))
    with pytest.raises(GangError, match=r"now has other rows.*check_order=False.*set_epoch\(1\)"):
        position(resumed, saved)
    resumed.set_epoch(1)
    assert position(resumed)["epoch"] == 1


@pytest.mark.parametrize(
    ("first", "second", "unchecked"),
    [
        (Images(augment=jitter), Images(augment=jitter), None),
        (Images(augment=own_noise), Images(augment=own_noise), None),
        (files("/scratch/data/0"), files("/scratch/data.2/1"), None),
        (list(enumerate(IMAGES, 1000)), list(enumerate(IMAGES / 2, 1000)), None),
        ([(row, "one host") for row in range(200)], [(row, "another") for row in range(200)], None),
        (IMAGES, IMAGES / 2, "second"),
        (IMAGES, IMAGES, "first"),
    ],
    ids=[
        "seeded augmentation",
        "unseeded augmentation",
        "moved",
        "same ids",
        "an index and a constant",
        "check off",
        "no stored sample",
    ],
)
def test_a_begun_epoch_is_continued_on_the_same_rows(first, second, unchecked):
    saved = position(lone_loader(first, check_order=unchecked != "first"))
    assert position(lone_loader(second, check_order=unchecked != "second"), saved)["rows"] == 8


def heads(names, buffers=""):
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
    for name in buffers:
        model.register_buffer(name, torch.zeros(2))
    return model


def other_models(topology):
    is_odd = topology.rank == 0
    for wrap in ddp, shard:
        for odd, expected in [
            (heads("ba", "xy"), "rank 0 has parameter 'b.weight' where rank 1 has parameter 'a.weight'"),
            (heads("ac", "xy"), "rank 0 has parameter 'c.weight' where rank 1 has parameter 'b.weight'"),
            (heads("ab", "yx"), "rank 0 has buffer 'y' where rank 1 has buffer 'x'"),
            (heads("ab", "x"), "rank 0 has nothing more where rank 1 has buffer 'y'"),
        ]:
            with pytest.raises(GangError, match=expected):
                wrap(topology, odd if is_odd else heads("ab", "xy"))
    stages, own = mesh(topology, pp=3, dp=1), "abc"[topology.rank]
    ddp(topology, heads(own), process_group=stages.get_group("dp"))
    shard(topology, nn.Sequential(*heads("abc"[: topology.rank + 1]).values()), mesh=stages)


def test_models_whose_tensors_differ_in_name_or_order_are_refused():
    run_ranks(other_models, nodes=3)
