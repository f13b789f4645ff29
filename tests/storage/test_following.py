"""The local copy that `multinode sync` keeps."""

import io
import os

import pytest

from metaflow_extensions.multinode.storage.folders import following, layout, union
from metaflow_extensions.multinode.storage.folders.following import Follower
from metaflow_extensions.multinode.storage.store import DirectoryStore


class Folder(layout.StoredFolder):
    """Its blocks have four bytes."""

    def __init__(self, root):
        super().__init__("output", {"1": DirectoryStore(root / "kept")}, DirectoryStore(root / "failed"))
        self.fetched = []

    def piece(self, run, piece):
        self.fetched.append(bytes(data := super().piece(run, piece)))
        return data

    def holds(self, files):
        def block(data):
            self.own.put(layout.piece_key(digest := layout.digest_of(data)), io.BytesIO(data))
            return layout.Block(digest, "1", digest, 0, len(data))

        tree = {
            path: layout.Entry("file", tuple(block(data[at : at + 4]) for at in range(0, len(data), 4)))
            for path, data in files.items()
        }
        snapshot = layout.Snapshot(union.apply({}, {0: layout.Part(tree, {}, {})}, is_shared=True))
        key, data = layout.encode(f"snapshots/{layout.FORMAT.next_number(self.own.list())}", snapshot)
        self.own.put(key, io.BytesIO(data))
        self.fetched.clear()


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_files_grow_in_place_and_only_new_blocks_are_fetched(tmp_path):
    folder, copy = Folder(tmp_path), tmp_path / "copy"
    folder.holds({"a/tfevents": b"01234", "gone": b"x", "shrinks": b"abcdefgh", "empty": b""})
    assert (follower := Follower(folder, copy, takes_all=False)).update() == (4, 0)
    (copy / "mine").write_bytes(b"!")
    with (copy / "a/tfevents").open("rb", buffering=0) as watched:
        assert watched.read() == b"01234"
        folder.holds(files := {"a/tfevents": b"012345678", "shrinks": b"abcd", "empty": b""})
        assert follower.update() == (2, 0) and watched.read() == b"5678"
    assert sorted(folder.fetched) == [b"4567", b"8"] and contents(copy) == files | {"mine": b"!"}
    assert Follower(folder, copy, takes_all=False).update() == (0, 0)


def test_link_in_the_copy_is_replaced_and_not_written_through(tmp_path):
    folder, copy = Folder(tmp_path), tmp_path / "copy"
    folder.holds({"log": b"new"})
    copy.mkdir()
    (tmp_path / "precious").write_bytes(b"old")
    os.symlink(tmp_path / "precious", copy / "log")
    Follower(folder, copy, takes_all=False).update()
    assert (tmp_path / "precious").read_bytes() == b"old" and contents(copy) == {"log": b"new"}


@pytest.mark.parametrize("takes_all", [False, True])
def test_checkpoints_and_large_files_are_fetched_only_when_asked_for(tmp_path, monkeypatch, takes_all):
    monkeypatch.setattr(following, "MAX_BYTES", 4)
    watched = {"checkpoints/runs/events.out.tfevents.1": b"large", "version_0/hparams.yaml": b"a"}
    heavy = ("hf/checkpoint-5/trainer_state.json", "last.ckpt", "a/Model.safetensors", "best.pth.tar")
    left_out = dict.fromkeys(heavy, b"w") | {"rows.csv": b"wwwww"}
    (folder := Folder(tmp_path)).holds(watched | left_out)
    Follower(folder, tmp_path / "copy", takes_all).update()
    assert contents(tmp_path / "copy") == (watched | left_out if takes_all else watched)
    assert (b"w" in folder.fetched) == takes_all
