"""Nodes' copies of a folder and their snapshots, on a real disk."""

import contextlib
import io
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import pytest
from storage.played_folders import Gang, Store, files_in

from metaflow_extensions.multinode.gang.control.folder_messages import BeginSave
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.spec import Tuning
from metaflow_extensions.multinode.storage.folders import history, layout, reading
from metaflow_extensions.multinode.storage.folders.layout import Entry, Snapshot
from metaflow_extensions.multinode.storage.folders.transfer import PIECE_BYTES

LONG_AGO = 10**9  # in seconds since 1970


@pytest.fixture
def new_gang(tmp_path):
    gangs = []

    def new_gang(*runs, **options):
        gangs.append(Gang(tmp_path, runs or ("1",), **options))
        return gangs[-1]

    yield new_gang
    for gang in gangs:
        gang.close()


@contextlib.contextmanager
def left_open(path, text="ha", mode="w"):
    with path.open(mode) as file:
        print(text, end="", file=file, flush=True)
        yield file


def on_nodes(gang):
    return [files_in(path) for path in gang.paths]


@pytest.fixture
def gang(new_gang):
    return new_gang()


def test_failure_takes_back_only_what_it_tore_and_says_so(gang):
    gang.write(0, {"model": "1", "old": "1"})
    gang.snapshot()
    (gang.paths[0] / "old").unlink()
    gang.write(1, {"checkpoint/whole": "a moment ago"})
    first, second = gang.paths
    with (
        left_open(first / "model"),
        left_open(second / "checkpoint/new"),
        left_open(second / "rows", mode="a"),
    ):
        gang.fail()
    assert on_nodes(gang) == [{"model": "1", "checkpoint/whole": "a moment ago", "rows": "ha"}] * 2
    assert "takes back 'checkpoint/new', 'model' (open for writing when the ranks ended)." in gang.said[0]


def test_files_go_back_together_if_the_last_whole_version_of_a_torn_one_is_gone(gang):
    for epoch in "12":
        gang.write(0, {"model": epoch})
        gang.write(1, {"state": epoch, f"sample-{epoch}": epoch})
        gang.append(1, "log", epoch)
        if epoch == "1":
            gang.snapshot()
    with left_open(gang.paths[0] / "model"):
        gang.fail()
    assert gang.files() == {"model": "1", "state": "1", "sample-1": "1", "sample-2": "2", "log": "12"}
    assert "'state' (newer than the last whole version of a torn file)" in gang.said[0]


@pytest.mark.parametrize("finishes", [False, True])
def test_trainers_save_is_there_whole_or_not_at_all(gang, finishes):
    old, new = ({f"checkpoint-{step}/part-{node}": step for node in (0, 1)} for step in "12")
    for node, item in enumerate(old.items()):
        gang.write(node, dict([item]))
    gang.save(fetches=False)
    gang.write(1, {"before": "the save"})
    gang.call([0], BeginSave("output"))
    for node, item in enumerate(new.items()):
        gang.write(node, dict([item]))
    gang.move(0, "checkpoint-1")
    gang.append(0, "log", "saving")
    gang.snapshot()
    if finishes:
        gang.save(fetches=False)
    gang.fail()
    assert on_nodes(gang) == [(new if finishes else old) | {"before": "the save", "log": "saving"}] * 2
    assert ("(part of a Trainer's save that did not finish)" in gang.said[0]) != finishes


def test_after_a_lost_node_the_snapshot_is_whole_and_a_download_also_has_what_was_added(gang, caplog):
    saved = {"old": "saved", "shard-0": "saved", "shard-1": "saved", "log": "1"}
    for path, text in saved.items():
        gang.write(int(path == "shard-1"), {path: text})
    gang.snapshot()
    (gang.paths[0] / "old").unlink()
    gang.write(0, {"shard-0": "later", "new": "later"})
    gang.append(0, "log", "2")
    gang.end(lost=1)
    assert gang.said[0].startswith("Folder 'output' goes back to its snapshot of ")
    gang.copies[0].store_for_download(())
    assert gang.files() == saved | {"new": "later", "log": "12"}
    assert "not those of a node that was lost" in caplog.text
    gang._start()
    assert on_nodes(gang) == [saved] * 2 == [gang.files()] * 2


def test_checkpoint_has_what_was_flushed_to_an_open_file(gang):
    with left_open(gang.paths[1] / "predictions", "1,") as file:
        gang.snapshot()
        assert gang.files() == {}
        gang.checkpoint()
        print("2", end="", file=file, flush=True)
        gang.fail()
    assert gang.files() == {"predictions": "1,"}


def test_snapshot_of_no_change_stores_nothing(gang):
    gang.write(0, {"a/b": "1"})
    gang.checkpoint()
    gang.store.before_put = pytest.fail
    gang.checkpoint()
    gang.save()
    gang.checkpoint()
    gang.store.before_put = lambda key: None  # for the download's hold
    assert gang.files() == {"a/b": "1"}


def test_background_snapshot_is_taken_of_a_folder_that_is_never_quiet(new_gang):
    gang = new_gang(settle=0.05)
    gang.write(1, {"checkpoint": "weights"})
    gang.until(lambda: gang.stores, meanwhile=lambda: gang.write(0, {os.urandom(8).hex(): "sample"}))
    gang.end(lost=1)
    assert gang.files()["checkpoint"] == "weights"


def test_log_that_keeps_growing_is_stored_for_a_follower(new_gang, monkeypatch):
    monkeypatch.setattr(Tuning, "folder_patience", float("inf"))
    gang = new_gang(settle=0.05)
    gang.snapshots._is_followed = lambda: True
    gang.append(0, "log", ".")
    with (gang.paths[0] / "log").open("a", buffering=1) as log:
        gang.until(lambda: gang.stores >= 2, meanwhile=lambda: log.write("step\n"))
    assert "step" in gang.files()["log"]


def test_background_snapshots_that_never_work_fail_the_gang(new_gang):
    def deny(_):
        raise PermissionError("denied")

    gang = new_gang(settle=0.01, outage_limit=0.05)
    gang.store.before_put = deny
    gang.write(1, {"state": "1"})
    gang.until(lambda: gang.snapshots.failure)
    assert "every snapshot of folder 'output' has failed" in gang.snapshots.failure.summary
    assert gang.snapshots.failure.node == 1


def test_file_that_cannot_be_caught_stays_as_it_was_in_a_save_and_fails_the_steps_end(gang, monkeypatch):
    read = reading.read

    def read_too_late(*arguments):
        with (gang.paths[0] / "busy").open("r+") as file:
            file.write(file.read())
        return read(*arguments)

    gang.write(0, {"busy": "1"})
    gang.save()
    gang.write(0, {"busy": "2", "model": "2"})
    monkeypatch.setattr(reading, "read", read_too_late)
    gang.save()
    assert gang.files() == {"busy": "1", "model": "2"} and "no new version of 'busy'" in gang.said[0]
    gang.end(has_failed=False)
    assert "kept changing 'busy'" in gang.snapshots.failure.summary


def test_age_of_the_state_counts_from_the_first_change_that_is_not_stored(gang):
    assert gang.snapshots.unstored_since is None
    gang.write(1, {"state": "1"})
    gang.until(lambda: gang.snapshots.unstored_since)
    gang.snapshot()
    assert gang.snapshots.unstored_since is None


def test_nodes_that_write_different_bytes_to_one_path_each_keep_theirs(new_gang):
    gang = new_gang(nodes=3)
    for node in (0, 1):
        gang.write(node, {"config": "same", "rows.csv": f"of {node}"})
    gang.save()
    gang.append(1, "rows.csv", ", and more")
    gang.fail()
    assert [files["rows.csv"] for files in on_nodes(gang)] == ["of 0", "of 1, and more", "of 0"]
    assert gang.files() == {"config": "same", "rows.csv": "of 0", "rows.node-1.csv": "of 1, and more"}
    assert sum("different bytes to the same path in folder 'output': 'rows.csv'" in s for s in gang.said) == 1


def test_file_on_one_node_and_directory_on_another(gang):
    gang.write(0, {"a": "file", "b/x": "inside", "a.node-1": "taken"})
    gang.write(1, {"a/x": "inside", "b": "file"})
    gang.save()
    assert files_in(gang.paths[1]) == {"a/x": "inside", "b": "file", "a.node-1": "taken"}
    others = {"a.node-1.node-1/x": "inside", "b.node-1": "file"}
    assert gang.files() == {"a": "file", "b/x": "inside", "a.node-1": "taken"} | others


@pytest.mark.parametrize("movers", [[0], [1, 0]], ids=["one-node", "every-node"])
def test_renamed_or_deleted_directory_takes_all_nodes_files_along(gang, movers):
    for step in (1, 2, 3):
        for node in (0, 1):
            gang.write(node, {f"tmp/deep/part-{node}": f"{step} {node}"})
        for move in [("previous",), ("latest", "previous"), ("tmp", "latest")][3 - step :]:
            for node in movers:
                gang.move(node, *move)
    gang.snapshot()
    assert gang.files() == {
        f"{name}/deep/part-{node}": f"{step} {node}"
        for name, step in (("previous", 2), ("latest", 3))
        for node in (0, 1)
    }


def test_directories_that_a_subprocess_renames_and_deletes(gang):
    for node in (0, 1):
        gang.write(node, {f"old/part-{node}": "1", f"tmp/part-{node}": "2"})
    gang.snapshot()
    (gang.paths[0] / "tmp").rename(gang.paths[0] / "new")
    shutil.rmtree(gang.paths[0] / "old")
    gang.write(1, {"old/fresh": "3"})
    gang.save()
    assert on_nodes(gang) == [{"new/part-0": "2", "new/part-1": "2", "old/fresh": "3"}] * 2


def test_empty_directory_that_one_node_removes_keeps_the_others_files(gang):
    (gang.paths[0] / "out").mkdir()
    gang.write(1, {"out/rows": "1"})
    gang.snapshot()
    (gang.paths[0] / "out").rmdir()
    gang.snapshot()
    assert gang.files() == {"out/rows": "1"}


def test_copy_of_a_file_whose_pieces_were_pruned_is_uploaded_again(gang):
    gang.write(0, {"model": "first"})
    gang.save()
    for text in ("second", "third"):
        gang.write(0, {"model": text})
        gang.snapshot()
    shutil.copy(gang.paths[1] / "model", gang.paths[1] / "first")
    gang.snapshot()
    assert gang.files() == {"model": "third", "first": "first"}


@pytest.mark.parametrize("reader", ["download", "source"])
def test_snapshot_is_not_pruned_until_its_reader_is_done(gang, new_gang, monkeypatch, reader):
    gang.write(0, {"model": "first"})
    gang.snapshot()
    piece, pieces = gang.stored.piece, {key for key in gang.store.list() if key.startswith("pieces/")}

    def train_on(*place):
        monkeypatch.undo()
        for text in ("second", "third", "fourth"):
            gang.write(0, {"model": text})
            gang.snapshot()
        return piece(*place)

    monkeypatch.setattr(gang.stored, "piece", train_on)
    assert (gang if reader == "download" else new_gang("2", source=gang.stored)).files() == {"model": "first"}
    gang.write(0, {"model": "fifth"})
    gang.snapshot()
    assert not [key for key in gang.store.list() if key in pieces or key.startswith("hold.")]


def test_only_a_save_or_restart_of_a_shared_folder_fetches(gang):
    for node in (0, 1):
        gang.write(node, {f"shard-{node}": str(node) * 10})
    gang.checkpoint()
    gang.save(fetches=False)
    assert gang.store.fetched == 0
    gang.fail()
    assert gang.store.fetched == gang.store.uploaded == 20


def test_folder_that_is_not_shared_gives_each_node_its_own_files(new_gang):
    gang = new_gang(shared=False)
    own = [{f"step/shard-{node}": str(node), "meta": "same"} for node in (0, 1)]
    for node in (0, 1):
        gang.write(node, own[node] | {"old/x": "same"})
    gang.save()
    gang.move(0, "old")
    gang.fail()
    assert gang.store.fetched == 0
    assert on_nodes(new_gang(shared=False)) == [own[0], own[1] | {"old/x": "same"}]
    assert gang.files() == own[0] | own[1] | {"old/x": "same"}
    with pytest.raises(GangError, match="files of node 1, which no node of this gang would get"):
        new_gang(shared=False, nodes=1)


def test_shared_folder_that_cannot_fit_is_reported_at_its_snapshot(gang, monkeypatch):
    usage = shutil.disk_usage(gang.root)._replace(free=5)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    gang.write(0, {"shard": "x" * 10})
    gang.snapshot()
    assert "a restart could not fit folder 'output' on node 1. Open it with shared=False" in gang.said[0]
    with pytest.raises(GangError, match=r"on node 1, it needs .* Open it with shared=False"):
        gang.save()


def test_source_starts_a_larger_gang_until_it_has_a_snapshot_of_its_own(gang, new_gang):
    for node in (0, 1):
        gang.write(node, {f"part-{node}": "old"})
    gang.snapshot()
    larger = new_gang("other", nodes=3, source=gang.stored)
    assert on_nodes(larger) == [{"part-0": "old", "part-1": "old"}] * 3
    gang.store.delete("pieces/")
    larger.write(2, {"part-1": "new"})
    larger.fail()
    assert larger.files() == {"part-0": "old", "part-1": "new"}


def test_odd_names_links_empty_directories_modes_and_times(gang):
    odd = ["a b", "née\n\t*?", "-rf", ".hidden", "back\\slash", "%2F", "x" * 255, os.fsdecode(b"\xff"), "..."]
    gang.write(1, {f"odd/{name}": ascii(name) for name in odd} | {"empty": "", "run.sh": "true"})
    root = gang.paths[1]
    (root / "nothing/here").mkdir(parents=True)
    (root / "run.sh").chmod(0o750)
    for name, target in {"relative": "odd", "absolute": root / "run.sh", "dangling": "gone"}.items():
        (root / name).symlink_to(target)
    for name in ("run.sh", "odd"):
        os.utime(root / name, (LONG_AGO, LONG_AGO))
    gang.fail()
    for got in (gang.download(), gang.paths[0]):
        assert files_in(got / "odd") == {name: ascii(name) for name in odd}
        assert (got / "nothing/here").is_dir() and (got / "empty").read_bytes() == b""
        links = [os.readlink(got / name) for name in ("relative", "absolute", "dangling")]
        assert links == ["odd", "run.sh", "gone"]
        assert (got / "run.sh").stat().st_mode & 0o777 == 0o750
        assert (got / "run.sh").stat().st_mtime == (got / "odd").stat().st_mtime == LONG_AGO


def test_link_to_a_file_outside_is_that_file_and_other_links_stay_links(gang, tmp_path):
    (tmp_path / "blob").write_text("weights")
    for name, target in {"model": tmp_path / "blob", "data": tmp_path / "store", "up": ".."}.items():
        (gang.paths[0] / name).symlink_to(target)
    os.mkfifo(gang.paths[0] / "pipe")
    gang.fail()
    assert (tmp_path / "blob").read_text() == "weights"
    (tmp_path / "blob").unlink()
    for got in (gang.download(), gang.paths[1]):
        assert sorted(os.listdir(got)) == ["data", "model", "up"]
        assert (got / "model").read_text() == "weights"
        assert [os.readlink(got / name) for name in ("data", "up")] == [str(tmp_path / "store"), ".."]


@pytest.mark.parametrize("path", ["../escaped", "{root}/escaped", "link/escaped"])
def test_stored_path_cannot_escape(gang, tmp_path, path):
    entries = {"link": Entry("link", target=".."), path.format(root=tmp_path): Entry("file")}
    key, manifest = layout.encode("snapshots/00000001", Snapshot({0: entries}))
    gang.store.put(key, io.BytesIO(manifest))
    with pytest.raises(GangError, match="leads out of the folder"):
        gang.download()
    assert not (tmp_path / "escaped").exists()


def test_only_changes_are_uploaded_and_two_snapshots_are_kept(gang):
    large = os.urandom(2 * PIECE_BYTES)
    (gang.paths[0] / "large").write_bytes(large)
    gang.save()
    before = gang.store.uploaded
    (gang.paths[0] / "large").rename(gang.paths[0] / "renamed")
    with (gang.paths[0] / "renamed").open("ab") as file:
        file.write(b"tail")
    gang.snapshot()
    assert gang.store.uploaded - before == len(b"tail")
    assert (gang.download() / "renamed").read_bytes() == large + b"tail"
    (gang.paths[0] / "renamed").unlink()
    for text in "abc":
        gang.write(1, {"small": text})
        gang.snapshot()
    kinds = [key.partition("/")[0] for key in gang.store.list()]
    assert kinds == ["pieces"] * 2 + ["snapshots"] * 2
    gang.store.delete(gang.store.list()[-1])
    assert gang.files() == {"small": "b"}


def test_small_files_share_a_piece(gang):
    files = {f"{number % 7}/{number}": str(number) for number in range(300)}
    gang.write(0, files)
    gang.snapshot()
    assert sum(key.startswith("pieces/") for key in gang.store.list()) == 1
    assert gang.files() == files


def test_memory_does_not_grow_with_a_file(gang):
    size = 48 * PIECE_BYTES
    with (gang.paths[0] / "large").open("wb") as file:
        for offset in range(0, size, PIECE_BYTES):
            os.pwrite(file.fileno(), b"%d" % offset, offset)
    tracemalloc.start()
    try:
        gang.save()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert gang.store.uploaded == (gang.paths[1] / "large").stat().st_size > size - PIECE_BYTES
    assert peak < size / 2
    shutil.rmtree(gang.root)


def test_file_that_is_overwritten_during_its_upload_is_never_mixed(gang):
    model, versions = gang.paths[0] / "model", [os.urandom(12 * PIECE_BYTES) for _ in range(3)]
    model.write_bytes(versions[0])
    pending = versions[1:]

    def overwrite(key):
        """Once in each try. The second copies the file aside first."""
        with contextlib.suppress(IndexError):
            if key in firsts:
                model.write_bytes(pending.pop(0))

    firsts = {layout.piece_key(layout.digest_of(version[:PIECE_BYTES])) for version in versions}
    gang.store.before_put = overwrite
    gang.snapshot()
    assert not pending and (gang.download() / "model").read_bytes() == versions[1]
    shutil.rmtree(gang.root)


@pytest.mark.parametrize("failing", ["pieces", "parts", "snapshots"])
def test_interrupted_snapshot_leaves_the_last_one_and_can_be_repeated(gang, failing):
    def fail(key):
        if key.startswith(failing):
            raise OSError("the store is down")

    gang.write(0, {"state": "1"})
    gang.snapshot()
    gang.write(0, {"state": "2"})
    gang.store.before_put = fail
    with pytest.raises(GangError, match="the store is down"):
        gang.snapshot()
    assert gang.files() == {"state": "1"}
    gang.store.before_put = lambda key: None
    gang.snapshot()
    assert gang.files() == {"state": "2"}


def test_resumed_run_reads_its_origin_and_never_changes_it(gang, new_gang):
    gang.write(0, {"kept": "old", "deleted": "old"})
    gang.snapshot()
    keys, resumed = gang.store.list(), new_gang("2", "1")
    (resumed.paths[1] / "deleted").unlink()
    for text in "abc":
        resumed.write(1, {"new": text})
        resumed.snapshot()
    assert files_in(new_gang("3", "2", "1").paths[0]) == {"kept": "old", "new": "c"}
    assert gang.store.list() == keys


@pytest.mark.parametrize("kind", ["pieces", "snapshots"])
def test_damage_is_an_error(gang, new_gang, kind):
    gang.write(0, {"state": "1"})
    gang.snapshot()
    (key,) = (key for key in gang.store.list() if key.startswith(kind))
    gang.store.put(key, io.BytesIO(b"2"))
    with pytest.raises(GangError, match=r"is damaged: .* does not match its checksum"):
        new_gang()


def test_newer_version_is_refused(gang):
    data = json.dumps({"version": 3}).encode()
    gang.store.put(f"snapshots/00000001-{layout.digest_of(data)[:16]}.json", io.BytesIO(data))
    with pytest.raises(GangError, match="Upgrade metaflow-multinode"):
        gang.download()


def test_version_1_still_opens(new_gang, tmp_path):
    shutil.copytree(Path(__file__).with_name("folder_v1"), tmp_path / "store" / "1")
    root = new_gang().paths[0]
    assert files_in(root / "checkpoint-1") == {"model": "weights", "rng": "seed"}
    assert os.readlink(root / "last") == "checkpoint-1"


def test_failed_gang_of_version_1_still_downloads_and_resumes(new_gang, tmp_path):
    shutil.copytree(Path(__file__).with_name("failed_folder_v1"), tmp_path, dirs_exist_ok=True)
    saved = {"checkpoint-1/model": "weights", "checkpoint-1/rng": "seed", "train.log": "step 1\n"}
    stored = layout.StoredFolder("output", {"1": Store(tmp_path / "store/1")}, Store(tmp_path / "failed"))
    (to := tmp_path / "download").mkdir()
    history.download(stored, to)
    assert files_in(to) == saved | {"train.log": "step 1\nstep 2\n", "late/shard": "whole"}
    resumed = new_gang("2", "1")
    resumed.write(1, {"checkpoint-1/rng": "next"})
    resumed.fail()
    assert on_nodes(resumed) == [saved | {"checkpoint-1/rng": "next"}] * 2
    with pytest.raises(GangError, match="Leave out shared=False"):
        new_gang("3", "1", shared=False)
