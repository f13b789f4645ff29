import json
import math
import pickle
from types import SimpleNamespace

import pytest
import torch

from metaflow_extensions.multinode.gang.control.messages import Progress
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.machine.devices import selector_of, use_of
from metaflow_extensions.multinode.gang.membership.generation import Generation
from metaflow_extensions.multinode.gang.metrics.figures import MAX_NAMES, MAX_POINTS, Figures
from metaflow_extensions.multinode.gang.metrics.journal import Journal, stragglers
from metaflow_extensions.multinode.gang.options import Options
from metaflow_extensions.multinode.gang.spec import GangSpec, Tuning
from metaflow_extensions.multinode.plugins.cards.card_layout import components


def test_a_million_calls_take_fixed_memory_and_keep_the_curves_shape():
    figures = Figures(keeps_curves=True, write=id)
    for i in range(1_000_000):
        figures.log(None, {"x": i})
    points = figures.curves()["x"]
    assert MAX_POINTS / 2 <= len(points) <= MAX_POINTS and len(pickle.dumps(figures)) < 10_000
    assert points[-1][0] == figures.summary()["step"] == 1_000_000
    assert all(0 <= step - value < 10_000 for step, value in points)


def test_values_that_are_not_finite_are_shown_but_not_drawn():
    figures = Figures(keeps_curves=True, write=id)
    for value in (torch.tensor(2.0, requires_grad=True), math.inf, None, math.nan):
        figures.log(None, {"loss": value})
    assert figures.curves() == {"loss": [(1, 2.0)]}
    assert figures.summary()["values"] == {"loss": "nan"}


def test_steps_may_repeat_and_go_back():
    figures = Figures(keeps_curves=False, write=id)
    for steps in ([1, 1], [2, 1], [5], [3], [4]):
        for step in steps:
            figures.log(step, {})
        summary = figures.summary()
    assert summary["step"] == 4 and summary["step_seconds"] > 0


@pytest.mark.parametrize(("step", "value"), [(None, torch.ones(3)), (None, [1]), ("soon", 1)])
def test_what_is_no_number_is_refused(step, value):
    with pytest.raises(GangError, match=r"gang\.log\((loss|step)=\.\.\.\) takes"):
        Figures(keeps_curves=True, write=id).log(step, {"loss": value})


def test_of_very_many_names_the_first_are_shown_and_all_are_kept():
    figures = Figures(keeps_curves=True, write=(kept := []).append)
    for i in range(1000):
        figures.log(None, {f"name{i}": i})
    assert len(figures.summary()["values"]) == MAX_NAMES
    assert kept == [(i + 1, {f"name{i}": i}) for i in range(1000)]


def row(rank, seconds=1.0, waiting=0.0, samples=60):
    return {
        "rank": rank,
        "node": rank,
        "step": 1,
        "step_seconds": seconds,
        "waiting": waiting,
        "samples": samples,
    }


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([row(0), row(1, seconds=1.1), row(2, seconds=2)], {2}),
        ([row(0, waiting=0.8), row(1, waiting=0.1)], {1}),
        ([row(0, waiting=0.8, samples=5), row(1, waiting=0.1, samples=5)], set()),
        ([row(0, waiting=0.3), row(1, waiting=0.2)], set()),
    ],
    ids=["slower", "waited for", "too few samples", "even"],
)
def test_stragglers(rows, expected):
    assert stragglers(rows) == expected


def test_card_of_8000_ranks_after_many_restarts_is_small_and_shows_the_straggler():
    journal = Journal(
        GangSpec(
            SimpleNamespace(options=Options(), tuning=Tuning()),
            "1",
            "2",
            "",
            num_nodes=1000,
            submitted_at=1.0,
        ),
        SimpleNamespace(generation=Generation.first(1000), count_machines=lambda: 1000),
    )
    for _ in range(500):
        journal.begin_restart(1)
        journal.begin_training()
        journal.take(0, Progress([], {"loss": [(i, 1.0) for i in range(MAX_POINTS)]}, 8))
    for node in range(1000):
        ranks = [row(rank, seconds=3 if rank == 7777 else 1) for rank in range(node * 8, node * 8 + 8)]
        journal.take(node, Progress(ranks, None, 8))
    shown = journal.for_card()
    card = components(shown)
    assert len(json.dumps(card)) < 100_000
    assert [cells[0] for cells in card["ranks"]["data"] if "straggler" in cells] == ["7777"]
    assert shown["phases"][0][0] == "queued"
    assert shown["gpu_hours"] == pytest.approx(8 * shown["node_hours"])


@pytest.mark.parametrize(
    ("device", "visible", "percent"),
    [
        ("cuda:1", "", 20),
        ("cuda:0", "1", 20),
        ("cuda:1", "1,GPU-aa", 97),
        ("cuda:0", "MIG-1", None),
        ("cpu", "", None),
    ],
)
def test_gpu_use_is_that_of_the_ranks_own_device(device, visible, percent):
    listing = "0, GPU-aaaa, 97, 30000\n1, GPU-bbbb, 20, 512\n2, GPU-cccc, [N/A], 0\n"
    assert (
        use_of(selector_of(device, {"CUDA_VISIBLE_DEVICES": visible}), listing).get("gpu_percent") == percent
    )
