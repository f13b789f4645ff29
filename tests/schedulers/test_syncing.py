import io
from types import SimpleNamespace

import pytest

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.schedulers import syncing
from metaflow_extensions.multinode.storage.folders import layout
from metaflow_extensions.multinode.tasks.stored_folders import stored_folder


@pytest.fixture
def gang(tmp_path, monkeypatch):
    """It has begun to upload its first snapshot."""
    places = [f"{tmp_path}/Flow/multinode/checkpoints/1/train/gang"]
    records = SimpleNamespace(get=lambda _: None, put=lambda *_: None, places=lambda: places)
    gang = SimpleNamespace(
        name="1/train/2", state="running", records=records, entry=SimpleNamespace(attempt=0)
    )
    gang.store = stored_folder(places, "logs").own
    gang.store.put("parts/first.json", io.BytesIO())
    monkeypatch.setattr(syncing, "find_gangs", lambda *_: [gang])
    monkeypatch.setattr(syncing, "POLL_SECONDS", 0)
    return gang


def test_follower_waits_for_the_first_snapshot_and_ends_with_the_gang(gang, tmp_path):
    said = syncing.sync(None, "1", tmp_path / "copy", None, follows=True, takes_all=False)
    assert next(said).startswith("Waiting for the first snapshot")
    key, data = layout.encode("snapshots/00000001", layout.Snapshot({0: {"log": layout.Entry("file")}}))
    gang.store.put(key, io.BytesIO(data))
    gang.state = "failed"
    assert len(list(said)) == 1 and (tmp_path / "copy" / "log").is_file()


@pytest.mark.parametrize(
    ("directory", "words"), [("copy", "no folder named 'typo'. It has 'logs'"), (__file__, "is a file")]
)
def test_bad_input_is_refused(gang, tmp_path, directory, words):
    with pytest.raises(GangError, match=words):
        list(syncing.sync(None, "1", tmp_path / directory, "typo", follows=False, takes_all=False))
