"""`gang.checkpoint_due()`, on clocks that the tests wind."""

import dataclasses
import itertools
import threading

import pytest
from training.ranks import alone, run_ranks

from metaflow_extensions.multinode.storage.store import DirectoryStore
from metaflow_extensions.multinode.training.checkpoint import Checkpoints
from metaflow_extensions.multinode.training.checkpoint.pacing import Pacing


def saves(topology, steps, step_s, save_s, age_s=0):
    """The steps at which a loop saves."""
    now, found = 0.0, []
    pacing = Pacing(topology, -age_s, lambda: now)
    for step in range(steps):
        now += step_s
        if pacing.is_due(is_saving=False):
            now += save_s
            pacing.note_save(now - save_s, ["model"])
            found.append(step)
    return found


def gaps(steps):
    return [later - earlier for earlier, later in itertools.pairwise(steps)]


@pytest.mark.parametrize(
    ("save_s", "restarts", "seconds"), [(2, 0, 2000), (8, 0, 4000), (2, 3, 1000), (300, 9999, 3000)]
)
def test_the_interval_follows_the_cost_and_the_failures(save_s, restarts, seconds):
    topology = dataclasses.replace(alone(), restart_count=restarts)
    steps = saves(topology, 10_000, 1, save_s, age_s=10**6)
    assert steps[0] == 0 and len(steps) > 2
    assert gaps(steps) == pytest.approx([seconds] * len(gaps(steps)), rel=0.01)


def test_saves_of_other_names_do_not_put_it_off():
    now, due = 0, []
    pacing = Pacing(alone(), -(10**6), lambda: now)
    for step in range(5000):
        now += 1
        if pacing.is_due(is_saving=False):
            pacing.note_save(now - 2, ["model", "optimizer"])
            due.append(step)
        pacing.note_save(now - 1, ["model"])
    assert gaps(due) == pytest.approx([2000] * 2, rel=0.01)


@pytest.mark.parametrize("tag", [None, "best"])
def test_the_first_is_due_whatever_else_is_being_saved(tmp_path, tag):
    class Slow(DirectoryStore):
        def put(self, key, source):
            gate.wait()
            super().put(key, source)

    gate, checkpoints = threading.Event(), Checkpoints(alone(), Slow(tmp_path))
    checkpoints.save(tag, background=True, average=1)
    is_due = checkpoints.is_due()
    gate.set()
    checkpoints.wait()
    assert is_due


def test_a_run_of_quick_calls_does_not_put_it_off():
    now = 0.0
    pacing = Pacing(alone(), -(10**6), lambda: now)
    pacing.note_restore(-2, ["model"])
    assert not any(pacing.is_due(is_saving=False) for _ in range(20_000))
    now += 3000
    assert any(pacing.is_due(is_saving=False) for _ in range(100))


def on_a_clock_of_its_own(topology):
    return saves(topology, 2000, 0.01 * (1 + 3 * topology.rank), 0.1 * (3 - topology.rank))


def test_ranks_whose_clocks_differ_save_at_the_same_steps():
    first, *others = run_ranks(on_a_clock_of_its_own, nodes=3)
    assert len(first) > 5 and others == [first, first]


def test_it_stays_due_until_a_save_and_is_not_due_during_one():
    pacing = Pacing(alone(), 0, itertools.count().__next__)
    assert [pacing.is_due(is_saving=False) for _ in range(3)] == [True] * 3
    assert not any(pacing.is_due(is_saving=True) for _ in range(100))
