"""A checkpoint that is being read while its gang goes on saving."""

import io
import queue
from types import SimpleNamespace

import pytest
import torch
from training.ranks import alone

from metaflow_extensions.multinode import api
from metaflow_extensions.multinode.storage import lineage
from metaflow_extensions.multinode.storage.checkpoints import layout
from metaflow_extensions.multinode.storage.store import DirectoryStore
from metaflow_extensions.multinode.tasks import stored_checkpoints
from metaflow_extensions.multinode.training.checkpoint import Checkpoints


class Trainer:
    def __init__(self, root, tag=None):
        self.store, self._tag, self._step = DirectoryStore(root), tag, 0
        self._checkpoints = Checkpoints(alone(), self.store, keep=1)
        self.save()

    def save(self, times=1):
        for _ in range(times):
            self._step += 1
            self._checkpoints.save(self._tag, weights=torch.full((4,), self._step), step=self._step)

    @property
    def numbers(self):
        return [int(key.split("/")[-2][:8]) for key in self.store.list() if key.endswith(layout.MANIFEST)]


class SlowReader(DirectoryStore):
    """The gang saves twice before each of its first `slow` reads of an index."""

    def __init__(self, trainer, may_write, slow):
        super().__init__(str(trainer.store))
        self._trainer, self._may_write, self._slow = trainer, may_write, slow

    def get(self, key, *arguments):
        if key.endswith(".index") and self._slow:
            self._slow -= 1
            self._trainer.save(2)
        super().get(key, *arguments)

    def put(self, key, source):
        if not self._may_write:
            raise PermissionError(key)
        super().put(key, source)


@pytest.fixture
def read(monkeypatch):
    def read(trainer, which=None, may_write=True, slow=1):
        monkeypatch.setattr(stored_checkpoints, "checkpoint_urls_of", lambda source: [source])
        monkeypatch.setattr(stored_checkpoints, "open_store", lambda _: SlowReader(trainer, may_write, slow))
        found = api.read_checkpoint("Flow/1/train", which=which)
        assert found["weights"].tolist() == [found["step"]] * 4
        return found["step"]

    return read


@pytest.mark.parametrize("tag", [None, "best"])
def test_checkpoint_stays_while_it_is_read_and_no_longer(tmp_path, read, tag):
    trainer = Trainer(tmp_path, tag)
    assert read(trainer, tag) == 1
    assert trainer.numbers == [1, 3]
    trainer.save()
    assert trainer.numbers == [4] and [key for key in trainer.store.list() if "00000004-" not in key] == []


def test_reader_that_may_not_write_gets_a_whole_checkpoint_or_the_reason(tmp_path, read):
    trainer = Trainer(tmp_path)
    assert read(trainer, may_write=False) == 3
    with pytest.raises(api.GangError, match=r"Checkpoint 00000003-\w+ was pruned while it was read"):
        read(trainer, layout.complete(trainer.store)[0], may_write=False)
    with pytest.raises(api.GangError, match=r"Each of 3 checkpoints .*KEEP_CHECKPOINTS"):
        read(trainer, may_write=False, slow=100)


def test_hold_of_a_dead_reader_expires_by_the_gangs_own_clock(tmp_path, monkeypatch):
    trainer, clock = Trainer(tmp_path), SimpleNamespace(now=1e9)
    monkeypatch.setattr(lineage, "time", SimpleNamespace(monotonic=lambda: clock.now))
    trainer.store.put(f"hold.{layout.complete(trainer.store)[0]}.{'d' * 16}.7", io.BytesIO())
    trainer.save(2)
    assert trainer.numbers == [1, 3]
    clock.now += lineage.EXPIRY_SECONDS + 1
    trainer.save()
    assert [key for key in trainer.store.list() if "00000004-" not in key] == []


def test_live_reader_outlasts_any_number_of_expiries(tmp_path, monkeypatch):
    trainer, clock, deleted, may_go_on = (
        Trainer(tmp_path),
        SimpleNamespace(now=0.0),
        queue.Queue(),
        queue.Queue(),
    )
    monkeypatch.setattr(lineage, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(lineage, "RENEW_SECONDS", 0.001)

    def delete(key):
        trainer.store.delete(key)
        deleted.put(key)
        may_go_on.get()

    with lineage.Holds() as holds:
        holds.take(SimpleNamespace(put=trainer.store.put, delete=delete), layout.complete(trainer.store)[0])
        for _ in range(3):
            deleted.get()
            trainer.save()
            clock.now += lineage.EXPIRY_SECONDS + 1
            may_go_on.put(None)
        may_go_on.get = lambda: None
        may_go_on.put(None)
    assert trainer.numbers == [1, 4]


def test_reader_that_comes_as_the_manifest_goes_keeps_the_data(tmp_path, monkeypatch):
    trainer = Trainer(tmp_path)
    (first,), delete = layout.complete(trainer.store), trainer.store.delete
    data = [key for key in trainer.store.list() if key.endswith(".data")]
    with lineage.Holds() as holds:

        def delete_after_a_hold(key):
            if key == f"{first}/{layout.MANIFEST}":
                holds.take(DirectoryStore(tmp_path), first)
            delete(key)

        monkeypatch.setattr(trainer.store, "delete", delete_after_a_hold)
        trainer.save(2)
        assert trainer.numbers == [3] and data and set(data) <= set(trainer.store.list())
    trainer.save()
    assert [key for key in trainer.store.list() if "00000004-" not in key] == []
