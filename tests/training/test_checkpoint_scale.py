"""What a rank asks of the store does not grow with the gang."""

import random
import sys
from pathlib import Path

import pytest
from training.ranks import run_ranks

from metaflow_extensions.multinode.storage.checkpoints import layout


def simulate_gangs(_, sizes):
    import torch

    sys.path.insert(0, str(Path(__file__).parents[2]))
    from benchmarks.large_checkpoint import simulate

    found = []
    for ranks in sizes:
        found.append(simulate(ranks, layers=2, width=1000, heads=8, hidden=30, words=100))
        torch.distributed.destroy_process_group()
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory use from /proc")
def test_a_save_and_a_restore_cost_a_rank_the_same_among_1000_as_among_8():
    [[small, large]] = run_ranks(simulate_gangs, [8, 1000], nodes=1)
    fetched = "fetched beside it in a restore (MB)"
    assert 0 < large[fetched] < 1.2 * small[fetched]
    assert large["requests of that restore"] <= small["requests of that restore"] <= 20
    assert large["its requests"] == small["its requests"] and large["its listings"] == 2


def test_runs_give_their_rows_back():
    chance = random.Random(0)
    for count in range(1, 200):
        rows = [[chance.randrange(2), chance.choice([0, 0, 0, -1, index])] for index in range(count)]
        assert layout.from_runs(layout.to_runs(rows)) == rows


def test_a_mesh_of_two_dimensions_is_one_run():
    rows = [[8 * outer + inner, 0, 3 * outer, 5 * inner] for outer in range(1000) for inner in range(8)]
    assert len(runs := layout.to_runs(rows)) == 1 and layout.from_runs(runs) == rows
