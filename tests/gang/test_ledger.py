"""Node-hours, goodput and cost, by a clock that the test turns."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from gang.played import gang_spec

from metaflow_extensions.multinode import settings
from metaflow_extensions.multinode.gang.control.messages import Progress
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.membership.generation import Generation
from metaflow_extensions.multinode.gang.metrics import journal, ledger


class Gang:
    def __init__(self, monkeypatch, nodes=4, machines=4, now=1e9):
        self.generation, self.machines, self.now = Generation.first(nodes), machines, now
        monkeypatch.setattr(journal, "time", SimpleNamespace(time=lambda: self.now))
        self.journal = journal.Journal(replace(gang_spec(nodes), price=2.0), self)

    def count_machines(self):
        return self.machines

    def wait(self, hours):
        self.now += hours * 3600
        self.journal.summary()

    def train(self, hours, **times):
        self.journal.begin_training()
        self.wait(hours)
        self.journal.take(0, Progress([], None, 0, times={k: v * 3600 for k, v in times.items()}))

    def spent(self, has_survived=True):
        hours = ledger.account([self.journal.summary()], has_survived)["node_hours_by_use"]
        return {use: round(part, 6) for use, part in hours.items() if part}


def test_every_node_hour_has_one_use(monkeypatch):
    gang = Gang(monkeypatch, machines=5)
    gang.wait(1)
    gang.train(10, set_up=1, saving=2, saved=4)
    gang.journal.begin_restart(1)
    gang.machines = 4
    gang.wait(0.5)
    gang.train(6, set_up=0.5, saving=0.5, saved=3)
    rest = {"starting": 5 + 4, "restarting": 2 + 2, "saving": 8 + 2, "idle": 10}
    assert gang.spent() == {"kept": 16 + 20, "lost": 12, **rest}
    assert gang.spent(has_survived=False) == {"kept": 16 + 12, "lost": 12 + 8, **rest}
    spent = ledger.account([gang.journal.summary()], has_survived=True)
    assert [spent[key] for key in ("node_hours", "estimated_cost_usd", "goodput")] == pytest.approx(
        [81, 162, 36 / 81]
    )
    assert ledger.describe_rest(spent).startswith("14.8% lost to failures, 12.3% saving, ")


def test_machines_count_only_while_the_gang_has_them(monkeypatch):
    """It starts with two of four, grows to four, and shrinks to two with a third that waits."""
    gang = Gang(monkeypatch)
    for size, machines in ((2, 2), (4, 4), (2, 3)):
        gang.journal.begin_restart(0)
        gang.generation, gang.machines = Generation.first(size), machines
        gang.train(1, saved=1)
        assert gang.journal.summary()["nodes"] == size
    assert gang.spent() == {"kept": 8, "idle": 1}


@pytest.mark.parametrize(("has_folder", "use"), [(False, "lost"), (True, "unknown")])
def test_failed_round_that_shows_no_saves_is_no_goodput(monkeypatch, has_folder, use):
    gang = Gang(monkeypatch)
    gang.train(1)
    if has_folder:
        gang.journal.note_snapshot()
    assert (gang.spent(), gang.spent(has_survived=False)) == ({"kept": 4}, {use: 4})


@pytest.mark.parametrize(("began_at", "gap"), [(1e9, {"restarting": 3}), (0, {})], ids=["lost", "queued"])
def test_new_main_node_carries_the_account_on(monkeypatch, began_at, gap):
    first = Gang(monkeypatch)
    first.train(3, saved=2)
    last_word = first.journal.summary()
    second = Gang(monkeypatch, now=first.now + 3600)
    second.generation = replace(second.generation, began_at=began_at)
    second.journal.carry_on(last_word)
    second.train(1)
    assert second.spent() == {"kept": 8 + 4, "lost": 4} | gap


def attempt(price=None, **hours):
    return {"node_hours": sum(hours.values()), "hours": hours, "price": price}


@pytest.mark.parametrize(
    ("attempts", "price", "expected"),
    [
        ([{}], 3, (0, None, None)),
        ([attempt(2, kept=1, unsaved=1), {}, attempt(10, unsaved=2)], 3, (4, 24, 0.75)),
        ([attempt(2, kept=1), attempt(kept=1)], None, (2, None, 1)),
        ([{"node_hours": 5}], 3, (5, 15, None)),
    ],
    ids=["waiting", "retried on another type", "a price is missing", "of an earlier release"],
)
def test_attempts_add_up(attempts, price, expected):
    spent = ledger.account(attempts, has_survived=True, price=price)
    assert (spent["node_hours"], spent["estimated_cost_usd"], spent["goodput"]) == expected


@pytest.mark.parametrize(
    ("given", "of_p4d", "of_any"),
    [
        ("21.96", 21.96, 21.96),
        (" $3 / Hour", 3, 3),
        ("3 USD", 3, 3),
        ('{"P4d.24xlarge": "$20"}', 20, None),
        ({"p5.48xlarge": 55}, None, None),
        ("", None, None),
    ],
)
def test_price_as_people_type_it(monkeypatch, given, of_p4d, of_any):
    monkeypatch.setattr(settings.internals, "configured", lambda *_: given)
    assert (settings.price("p4d.24xlarge"), settings.price()) == (of_p4d, of_any)


@pytest.mark.parametrize("given", ["3 EUR", "-1", "nan", "{p4d: 3}", '{"p4d": null}', "3,50"])
def test_what_is_no_price_is_refused(monkeypatch, given):
    monkeypatch.setattr(settings.internals, "configured", lambda *_: given)
    with pytest.raises(GangError, match="METAFLOW_MULTINODE_PRICE must be dollars a node-hour"):
        settings.price()
