"""Nodes' copies of a folder and their snapshots, on a real disk. The test plays the coordinator."""

import contextlib
import io
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import pytest

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.storage.folders import history, layout
from metaflow_extensions.multinode.storage.folders.copy import Copy
from metaflow_extensions.multinode.storage.folders.history import History
from metaflow_extensions.multinode.storage.folders.layout import Entry, Manifest, StoredFolder
from metaflow_extensions.multinode.storage.folders.transfer import PIECE_BYTES
from metaflow_extensions.multinode.storage.store import DirectoryStore

LONG_AGO = 10**9  # in seconds since 1970


class Store(DirectoryStore):
    def __init__(self, root):
        super().__init__(root)
        self.uploaded, self.before_put = 0, lambda key: None

    def put(self, key, source):
        self.before_put(key)
        self.uploaded += len(source.getvalue()) if key.startswith("pieces/") else 0
        super().put(key, source)


class Gang:
    """Writing counts as settled at once."""

    def __init__(self, root, runs=("1",)):
        self.root, self.said = root, []
        stores = {run: Store(root / "store" / run) for run in runs}
        self.stored = StoredFolder("output", stores, Store(root / "failed"))
        self.store, self.history = self.stored.own, History(self.stored, 3600, self.said.append)
        self.paths = [root / f"{os.urandom(4).hex()}-node-{node}" for node in range(2)]
        self.copies = [Copy(path, self.stored, 0, 3600, self.said.append) for path in self.paths]
        self.restart()

    def restart(self):
        self.newest = self.history.begin()
        for copy in self.copies:
            copy.restore(self.newest)

    def snapshot(self, is_shared=False):
        keys = [copy.capture(self.newest) for copy in self.copies]
        self.newest = self.history.commit(keys, is_shared=is_shared, may_wait=False)
        for copy in self.copies if is_shared else ():
            copy.share(self.newest)

    def automatic_snapshot(self):
        states = [copy.look() for copy in self.copies]
        keys = [
            copy.capture_settled(self.newest, state.settled_at, lambda: True)
            for copy, state in zip(self.copies, states, strict=True)
        ]
        made = all(keys) and self.history.commit(keys, is_shared=False, may_wait=True)
        self.newest = made or self.newest
        return bool(made)

    def write(self, node, files):
        for name, text in files.items():
            (self.paths[node] / name).parent.mkdir(parents=True, exist_ok=True)
            (self.paths[node] / name).write_text(text)

    def let_time_pass(self):
        """A deletion counts against another node's write only if it is later by a tick of the clock."""
        probe, start = self.root / "clock", None
        while not start or probe.stat().st_ctime_ns < start + 30_000_000:
            probe.touch()
            start = start or probe.stat().st_ctime_ns
        for copy in self.copies:
            copy.look()

    def download(self):
        (to := self.root / os.urandom(4).hex()).mkdir()
        history.download(self.stored, to)
        return to

    def files(self):
        return files_in(self.download())


def files_in(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def new_gang(tmp_path):
    gangs = []
    yield lambda *runs: gangs.append(Gang(tmp_path, runs or ("1",))) or gangs[-1]
    for gang in gangs:
        for copy in gang.copies:
            copy.close()


@pytest.fixture
def gang(new_gang):
    return new_gang()


def test_every_node_restarts_with_the_union_and_nothing_later(gang):
    gang.write(0, {"checkpoint-1/model": "weights", "state": "old"})
    gang.write(1, {"checkpoint-1/rng_1": "seed"})
    gang.snapshot()
    assert not (gang.paths[0] / "checkpoint-1/rng_1").exists()
    gang.write(0, {"state": "ne", "checkpoint-2/model": "wei"})
    (gang.paths[1] / "checkpoint-1/rng_1").unlink()
    gang.restart()
    expected = {"checkpoint-1/model": "weights", "checkpoint-1/rng_1": "seed", "state": "old"}
    assert [files_in(path) for path in gang.paths] == [expected, expected]
    assert not (gang.paths[0] / "checkpoint-2").exists()
    assert gang.said == []


def test_lowest_node_wins_a_conflict_with_one_warning(gang):
    for node in (0, 1):
        gang.write(node, {"config": "same", "result": f"of {node}"})
    gang.snapshot()
    gang.snapshot(is_shared=True)
    assert gang.files() == files_in(gang.paths[1]) == {"config": "same", "result": "of 0"}
    (warning,) = gang.said
    assert "wrote different bytes to the same path in folder 'output': 'result'. The lowest" in warning
    gang.write(1, {"result": "later"})
    gang.snapshot()
    assert gang.files()["result"] == "later"


def test_file_on_one_node_and_directory_on_another(gang):
    gang.write(0, {"a": "file", "b/x": "inside"})
    gang.write(1, {"a/x": "inside", "b": "file"})
    gang.snapshot(is_shared=True)
    assert gang.files() == files_in(gang.paths[1]) == {"a": "file", "b/x": "inside"}
    assert "'a', 'b'" in gang.said[0]


@pytest.mark.parametrize("between", ["nothing", "snapshot", "restart"])
def test_directory_that_the_main_node_deletes_goes_with_all_nodes_files(gang, between):
    for step in (1, 2, 3):
        for node in (0, 1):
            gang.write(node, {f"run/checkpoint-{step}/part-{node}": f"{step} {node}"})
        gang.let_time_pass()
        shutil.rmtree(gang.paths[0] / f"run/checkpoint-{step - 1}", ignore_errors=True)
        if between != "nothing":
            gang.snapshot()
        if between == "restart":
            gang.restart()
    gang.snapshot(is_shared=True)
    expected = {"run/checkpoint-3/part-0": "3 0", "run/checkpoint-3/part-1": "3 1"}
    assert gang.files() == files_in(gang.paths[1]) == expected
    assert os.listdir(gang.download() / "run") == ["checkpoint-3"]


@pytest.mark.parametrize("renamers", [[0], [1, 0]], ids=["main-node", "every-node"])
def test_renamed_directory_takes_all_nodes_files_along(gang, renamers):
    for step in (1, 2, 3):
        for node in (0, 1):
            gang.write(node, {f"tmp/deep/part-{node}": f"{step} {node}"})
        for root in (gang.paths[node] for node in renamers):
            shutil.rmtree(root / "previous", ignore_errors=True)
            if step > 1:
                (root / "latest").rename(root / "previous")
            (root / "tmp").rename(root / "latest")
        gang.snapshot()
        gang.let_time_pass()
    expected = {
        f"{name}/deep/part-{node}": f"{step} {node}"
        for name, step in (("previous", 2), ("latest", 3))
        for node in (0, 1)
    }
    assert gang.files() == expected
    shutil.rmtree(gang.paths[0] / "previous")
    gang.snapshot(is_shared=True)
    assert sorted(files_in(gang.paths[1])) == ["latest/deep/part-0", "latest/deep/part-1"]
    assert gang.said == []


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
    gang.snapshot()
    gang.restart()
    for got in (gang.download(), gang.paths[0]):
        assert files_in(got / "odd") == {name: ascii(name) for name in odd}
        assert (got / "nothing/here").is_dir() and (got / "empty").read_bytes() == b""
        links = [os.readlink(got / name) for name in ("relative", "absolute", "dangling")]
        assert links == ["odd", "run.sh", "gone"]
        assert (got / "run.sh").stat().st_mode & 0o777 == 0o750
        assert (got / "run.sh").stat().st_mtime == (got / "odd").stat().st_mtime == LONG_AGO


def test_links_that_lead_out_and_pipes_are_left_out_with_a_warning(gang, tmp_path):
    (tmp_path / "outside").write_text("not the gang's")
    (gang.paths[0] / "absolute").symlink_to(tmp_path / "outside")
    (gang.paths[0] / "up").symlink_to("..")
    os.mkfifo(gang.paths[0] / "pipe")
    gang.snapshot()
    assert os.listdir(gang.download()) == []
    assert sorted(warning.split("'")[1] for warning in gang.said) == ["absolute", "pipe", "up"]
    gang.restart()
    assert (tmp_path / "outside").exists()


@pytest.mark.parametrize("path", ["../escaped", "{root}/escaped", "link/escaped"])
def test_stored_path_cannot_escape(gang, tmp_path, path):
    entries = {"link": Entry("link", target=".."), path.format(root=tmp_path): Entry("file")}
    layout.write_manifest(gang.store, "snapshots/00000001", Manifest(entries))
    with pytest.raises(GangError, match="leads out of the folder"):
        gang.download()
    assert not (tmp_path / "escaped").exists()


def test_only_changes_are_uploaded_and_two_snapshots_are_kept(gang):
    large = os.urandom(2 * PIECE_BYTES)
    for path in gang.paths:
        (path / "large").write_bytes(large[: PIECE_BYTES if path == gang.paths[1] else None])
    gang.snapshot(is_shared=True)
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
    assert kinds == ["parts"] * 2 + ["pieces"] * 2 + ["snapshots"] * 2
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
        gang.snapshot(is_shared=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert gang.store.uploaded == (gang.paths[1] / "large").stat().st_size > size - PIECE_BYTES
    assert peak < size / 2
    shutil.rmtree(gang.root)


def test_checkpoint_with_some_of_the_last_ones_files_is_waited_for(gang):
    for node in (0, 1):
        gang.write(node, {f"checkpoint-9/model-{node}.bin": "9", f"checkpoint-9/rng_{node}.pth": "9"})
    assert gang.automatic_snapshot()
    for node, name in ((0, "model-0.bin"), (1, "rng_1.pth"), (0, "rng_0.pth")):
        gang.write(node, {f"checkpoint-10/{name}": "10"})
        assert not gang.automatic_snapshot()
    gang.write(1, {"checkpoint-10/model-1.bin": "10"})
    assert gang.automatic_snapshot()
    assert len(gang.files()) == 8


def test_open_file_holds_a_snapshot_back_and_an_open_log_does_not(gang):
    with (gang.paths[0] / "train.log").open("w") as log:
        print("step 1\nstep", end="", file=log, flush=True)
        with (gang.paths[1] / "model").open("w") as model:
            print("half", end="", file=model, flush=True)
            assert not gang.automatic_snapshot()
            model.write(" and half")
        assert gang.automatic_snapshot()
        assert gang.files() == {"train.log": "step 1\n", "model": "half and half"}
    gang.snapshot()
    assert gang.files()["train.log"] == "step 1\nstep"


def test_file_that_is_overwritten_during_its_upload_is_never_mixed(gang):
    model, versions = gang.paths[0] / "model", [os.urandom(12 * PIECE_BYTES) for _ in range(3)]
    model.write_bytes(versions[0])
    pending = []

    def overwrite(key):
        with contextlib.suppress(IndexError):
            model.write_bytes(pending.pop())

    gang.store.before_put = overwrite
    pending.append(versions[1])
    assert not gang.automatic_snapshot()
    # From now on it is copied aside first.
    pending.append(versions[2])
    assert gang.automatic_snapshot() and not pending
    assert (gang.download() / "model").read_bytes() == versions[1]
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
    with pytest.raises(OSError, match="the store is down"):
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


def test_failed_gang_gives_logs_and_complete_files_but_a_retry_gets_only_the_snapshot(gang, new_gang, caplog):
    gang.write(0, {"old": "saved", "model": "saved"})
    gang.snapshot()
    (gang.paths[0] / "old").unlink()
    gang.write(0, {"bad_batch": "whole"})
    with (gang.paths[0] / "model").open("w") as torn:
        print("ha", file=torn, flush=True)
        gang.copies[0].note_closed_files()
    # Its rank was killed with no warning.
    gang.write(1, {"rank1.log": "last words\n", "next/shard": "ha"})
    for node, copy in enumerate(gang.copies):
        copy.store_after_failure(node)
    saved = {"old": "saved", "model": "saved"}
    assert gang.files() == saved | {"bad_batch": "whole", "rank1.log": "last words\n"}
    assert "may be incomplete" in caplog.text
    assert files_in(new_gang().paths[0]) == saved == gang.files()


@pytest.mark.parametrize("kind", ["pieces", "snapshots"])
def test_damage_is_an_error(gang, new_gang, kind):
    gang.write(0, {"state": "1"})
    gang.snapshot()
    (key,) = (key for key in gang.store.list() if key.startswith(kind))
    gang.store.put(key, io.BytesIO(b"2"))
    with pytest.raises(GangError, match=r"is damaged: .* does not match its checksum"):
        new_gang()


def test_newer_version_is_refused(gang):
    data = json.dumps({"version": 2}).encode()
    gang.store.put(f"snapshots/00000001-{layout.digest_of(data)[:16]}.json", io.BytesIO(data))
    with pytest.raises(GangError, match="Upgrade metaflow-multinode"):
        gang.download()


def test_version_1_still_opens(new_gang, tmp_path):
    shutil.copytree(Path(__file__).with_name("folder_v1"), tmp_path / "store" / "1")
    root = new_gang().paths[0]
    assert files_in(root / "checkpoint-1") == {"model": "weights", "rng": "seed"}
    assert os.readlink(root / "last") == "checkpoint-1"
