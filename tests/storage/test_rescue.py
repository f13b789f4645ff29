"""What a step writes beside its code on a remote node."""

import os
import threading
from dataclasses import replace

import pytest
from gang.played import gang_spec
from storage.played_folders import files_in

from metaflow_extensions.multinode.storage.folders import history, reading, rescue
from metaflow_extensions.multinode.storage.lineage import unfenced
from metaflow_extensions.multinode.tasks.node_folders import NodeFolders
from metaflow_extensions.multinode.tasks.stored_folders import stored_folder

SECRET = "a-long-token"
OLDEST_FIRST = {"data/1": "a", "data/2": "b", "data/3": "c", "out/config": "dd", "out/model": "eeee"}


class Node:
    def __init__(self, base, index=0):
        self.root, self.said, self.cancelled = base / f"node-{index}", [], threading.Event()
        self._base, self._urls = base, [f"{base}/multinode/checkpoints/1/train/gang"]
        (self.root / "flows").mkdir(parents=True)
        (self.root / "flows/flow.py").write_text("code")
        spec = gang_spec()
        spec = replace(spec, step=replace(spec.step, flow_command=[str(self.root / "flows/flow.py")]))
        self._folders = NodeFolders(spec, index, self._urls, self.said.append, unfenced)
        rescue.mark(self.root)
        self._marked_at = (self.root / rescue.MARK).stat().st_ctime_ns

    def run(self, files):
        for age, (name, text) in enumerate(files.items()):
            (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            os.utime(path, (age, age))
            while path.stat().st_ctime_ns <= self._marked_at:  # The disk's clock is coarse.
                os.utime(path, (age, age))
        self._folders.rescue([SECRET, "1"], self.cancelled)

    def download(self):
        (to := self._base / "download").mkdir()
        history.download(stored_folder(self._urls, rescue.NAME), to)
        return files_in(to)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_all_nodes_files_reach_a_download_and_none_is_left_to_keep(node, tmp_path, caplog):
    node.run({"model.pt": "1", "src/core/rows": "of 0"})
    Node(tmp_path, 1).run({"src/core/rows": "of 1"})
    assert node.download() == {"model.pt": "1", "src/core/rows": "of 0", "src/core/rows.node-1": "of 1"}
    (line,) = node.said
    assert "'model.pt'" in line and "download_folder(inputs[0], 'working-directory')" in line
    assert not rescue.written(node.root) and not caplog.text


def test_code_hidden_files_caches_and_core_dumps_are_no_output(node):
    node.run(dict.fromkeys([".netrc", "a/.cache/b", "__pycache__/c.pyc", "metaflow.s3.x/d", "core.7"], "x"))
    assert (node.said, node.download()) == ([], {})


def test_local_run_stores_nothing(node):
    (node.root / rescue.MARK).unlink()
    node.run({"model.pt": "1"})
    assert (node.said, node.download()) == ([], {})


def test_file_that_holds_a_secret_stays_on_the_node(node):
    node.run({"key.json": f'{{"token": "{SECRET}"}}', "model.pt": "1"})
    assert node.download() == {"model.pt": "1"} and "Warning: 'key.json' in" in node.said[1]


@pytest.mark.parametrize(
    ("limit", "value", "expected"),
    [
        ("MAX_FILES", 2, ["out/config", "out/model"]),
        ("MAX_BYTES", 7, ["data/3", "out/config", "out/model"]),
        ("MAX_BYTES", 2, ["out/config"]),
    ],
)
def test_newest_files_that_fit_are_stored_and_the_rest_is_named(node, monkeypatch, limit, value, expected):
    monkeypatch.setattr(rescue, limit, value)
    node.run(OLDEST_FIRST)
    assert node.download() == {path: OLDEST_FIRST[path] for path in expected}
    assert "Warning: 'data/1', 'data/2'" in node.said[1] and rescue.written(node.root)


def test_node_that_runs_out_of_time_keeps_what_it_has_uploaded(node, monkeypatch):
    def read_and_stop(*arguments, read=reading.read):
        tree = read(*arguments)
        node.cancelled.set()
        return tree

    monkeypatch.setattr(reading, "read", read_and_stop)
    node.run(OLDEST_FIRST)
    assert node.download() == {"out/model": "eeee"} and "'out/config'" in node.said[1]


def test_store_that_refuses_fails_no_finished_step(node, tmp_path):
    (tmp_path / "multinode").touch()  # where a directory must go
    node.run({"model.pt": "1"})
    (warning,) = node.said
    assert "'model.pt'" in warning and "NotADirectoryError" in warning and rescue.written(node.root)
