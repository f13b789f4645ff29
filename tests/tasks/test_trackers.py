"""One training is one run in MLflow, W&B and TensorBoard, and `multinode sync` follows it."""

import json
import socket
import time
import urllib.request
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from gang.played import gang_spec
from gang_flow import gang_flow
from harness import PATIENCE

from metaflow_extensions.multinode.tasks.checkpoint_places import training_id
from metaflow_extensions.multinode.tasks.trackers import for_mlflow, for_tensorboard, for_wandb
from metaflow_extensions.multinode.tasks.trackers.runs import Run, Runs

# Nothing may try to leave this machine.
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    **{f"WANDB__DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")},
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}
SERVER = """
import os
os.environ |= {f"_MLFLOW_SERVER_{name}": os.path.abspath(name) for name in ("FILE_STORE", "ARTIFACT_ROOT")}
os.environ |= {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
from mlflow.server import app
from werkzeug.serving import make_server
server = make_server("127.0.0.1", 0, app, threaded=True)
print("PORT", server.port, flush=True)
server.serve_forever()
"""
BODY = """
    from tracked_training import train
    life = 2 if current.origin_run_id else gang.restart_count
    if gang.is_main:
        report([gang.id, current.pathspec])
        (gang.folder() / "checkpoint-2").mkdir(exist_ok=True)
        (gang.folder() / "checkpoint-2" / "state.json").write_text("{}")
        writer = train(gang.folder(), life)
        if life == 0:
            print("LOGGED")
            wait_for_file("synced")
            os.kill(os.getpid(), signal.SIGKILL)
        writer.close()
        assert life == 2, "a bad row"
"""


def statuses(address):
    def post(call, **query):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{address}/api/2.0/mlflow/{call}", json.dumps(query).encode(), headers
        )
        return json.load(urllib.request.urlopen(request))

    ids = [each["experiment_id"] for each in post("experiments/search", max_results=9)["experiments"]]
    return [run["info"]["status"] for run in post("runs/search", experiment_ids=ids)["runs"]]


@pytest.fixture(scope="module")
def seen(shared_local):
    local = shared_local
    local.add("tracked_training.py")
    server = local.spawn("-c", SERVER, env=OFFLINE)
    try:
        address = f"http://127.0.0.1:{server.wait_for(r'PORT ([0-9]+)')[0]}"
        env = OFFLINE | {"MLFLOW_TRACKING_URI": address, "METAFLOW_MULTINODE_FOLDER_SETTLE": "0.5"}
        first = local.start(flow := gang_flow(local, BODY, max_restarts=1), "run", env=env)
        first.wait_for("LOGGED")
        sync = local.start(flow, "multinode", "sync", first.run_id, "copy", "--follow")

        def live():
            return [
                path
                for path in local.folder.glob("copy/events/*tfevents*")
                if path.read_bytes().count(b"loss") == 2
            ]

        # The writer is still open, and has not been asked to flush.
        deadline = time.monotonic() + PATIENCE
        while not live():
            assert sync.process.poll() is None and time.monotonic() < deadline, sync.output
            time.sleep(0.1)
        (local.folder / "synced").touch()
        first.finish(ok=False)
        sync.finish()
        followed, after_failure = sorted(local.folder.glob("copy/*/*tfevents*")), statuses(address)
        resumed = local.run(flow, "resume", env=env)
        local.run(flow, "multinode", "sync", resumed.run_id, "copy")
        found = local.ask("from tracked_training import *; answer = what_trackers_have('copy')", env=env)
        return SimpleNamespace(
            **found,
            statuses=[after_failure, statuses(address)],
            id=resumed.result[0],
            pathspecs=[pathspec for _, pathspec in first.reports() + resumed.reports()],
            sync=sync.output,
            followed=followed,
        )
    finally:
        server.process.kill()


@pytest.mark.slow
def test_mlflow_has_one_run_with_the_gangs_ending(seen):
    (run,) = seen.mlflow
    assert seen.statuses == [["FAILED"], ["FINISHED"]]
    assert run["loss"] == [[step, step // 2] for step in range(6)]
    assert run["params"] == {"rate": "0.1", "resumed_from": "0"}
    tags = {"metaflow.pathspec": seen.pathspecs[-1], "multinode.id": seen.id, "latest.resumed_from": "2"}
    assert run["tags"] | tags == run["tags"]


@pytest.mark.slow
def test_wandb_has_one_id(seen):
    assert seen.wandb_ids == [seen.id] * 3
    assert seen.wandb_tags == ["mine", seen.pathspecs[-1]] and seen.wandb_exits[-1] == [0]
    assert [0] not in seen.wandb_exits[:-1]


@pytest.mark.slow
def test_tensorboard_follows_one_run_without_its_checkpoints(seen):
    loss = [[step, step // 2] for step in range(6)]
    assert seen.tensorboard == {"events": {"loss": loss, "metaflow/pathspec/text_summary": seen.pathspecs}}
    assert [path.parent.name for path in seen.followed] == ["events"] * 2
    assert "--all copies them too" in seen.sync


def runs_of(tmp_path, restart_count=0, rank=0, is_leaving=bool):
    place = f"{tmp_path}/Flow/multinode/checkpoints/1/train/gang"
    return Runs(gang_spec(), SimpleNamespace(rank=rank, restart_count=restart_count), [place], is_leaving)


@pytest.mark.parametrize(
    ("earlier", "now", "continued"),
    [
        (["Dec01"], ["Dec02", "evaluation"], ["0", None]),
        ([None], [None, None], ["0", None]),
        (["fold 0", "fold 1"], ["fold 1", "fold 2"], ["1", None]),
        (["fold 0", "fold 1"], ["fold 2"], [None]),
        ([None, None], [None], [None]),
    ],
    ids=["renamed", "unnamed", "by name", "a new name among several", "cannot tell"],
)
def test_which_run_a_restart_continues(tmp_path, earlier, now, continued):
    runs = partial(runs_of, tmp_path)
    first, second, found = runs(0), runs(1), []
    for number, name in enumerate(earlier):
        first.note(Run("mlflow", str(number), name))
    for name in now:
        found.append(second.to_continue("mlflow", name))
        second.note(Run("mlflow", found[-1] or "new", name))
    assert found == continued
    assert runs(1).to_continue("wandb", now[0]) is runs(1, rank=1).to_continue("mlflow", now[0]) is None


@pytest.mark.parametrize(
    ("rank", "environ", "options", "expected"),
    [
        (0, {}, {}, "{}"),
        (3, {}, {}, "{}-rank3"),
        (0, {"WANDB_RUN_ID": "mine"}, {}, "mine"),
        (3, {}, {"id": "mine"}, "mine"),
        (0, {}, {"settings": {"run_id": "mine"}}, "mine"),
    ],
)
def test_wandb_id_that_the_user_set_is_kept(tmp_path, monkeypatch, rank, environ, options, expected):
    def init(id=None, settings=None, resume=None):
        return SimpleNamespace(
            id=id or (settings or {}).get("run_id") or environ["WANDB_RUN_ID"], disabled=True
        )

    monkeypatch.setattr(for_wandb, "os", SimpleNamespace(environ=environ, getenv=environ.get))
    runs, wandb = runs_of(tmp_path, rank=rank), SimpleNamespace(init=init, run=None)
    for_wandb.set_defaults(runs)
    for_wandb.join(runs, bool, wandb)
    assert wandb.init(**options).id == expected.format(runs.gang_id)


@pytest.mark.parametrize(
    ("ended", "name", "continued"),
    [
        ("by the code", "fold 1", None),
        ("by the code", "fold 0", "first"),
        ("in a finally", "fold 1", "first"),
        ("at exit", "fold 1", "first"),
    ],
)
def test_finished_run_is_continued_only_under_its_name(tmp_path, ended, name, continued):
    first = runs_of(tmp_path, is_leaving=lambda: ended == "at exit")
    first.note(Run("mlflow", "first", "fold 0"))
    with suppress(ValueError):
        try:
            if ended == "in a finally":
                raise ValueError
        finally:
            first.note_end("first")
    assert runs_of(tmp_path, 1).to_continue("mlflow", name) == continued


@pytest.mark.parametrize(
    ("starts", "expected"),
    [([[1], [2]], [2]), ([[1, 2], [3]], [1, 1, 1])],
    ids=["one training", "a restart in the second fold"],
)
def test_how_many_writers_share_each_default_directory_of_tensorboard(tmp_path, starts, expected):
    for restarts, seconds in enumerate(starts):

        class Writer:
            add_event = id

            def __init__(self, logdir, flush_secs=120, filename_suffix=""):
                (directory := tmp_path / logdir).mkdir(parents=True, exist_ok=True)
                (directory / f"events.{len([*directory.iterdir()])}{filename_suffix}").touch()

        for_tensorboard.join_writer(runs_of(tmp_path, restarts), MagicMock(EventFileWriter=Writer))
        for second in seconds:
            Writer(f"{tmp_path}/runs/Dec31_17-00-0{second}_{socket.gethostname()}")
    assert [len([*directory.iterdir()]) for directory in tmp_path.glob("runs/*")] == expected


def test_mlflow_run_that_may_not_be_continued_does_not_stop_training(tmp_path, capsys):
    class Client:
        tracking_uri = "https://me:secret@mlflow"
        log_param = log_batch = set_terminated = print

        def create_run(self, *_):
            return SimpleNamespace(info=SimpleNamespace(run_id="new"))

        def get_run(self, run_id):
            raise PermissionError(f"403 from {self.tracking_uri}")

    runs_of(tmp_path).note(Run("mlflow", "a colleague's", None))
    for_mlflow.join(runs_of(tmp_path, 1), SimpleNamespace(MlflowClient=Client))
    assert Client().create_run("0").info.run_id == "new"
    assert "403 from https://mlflow" in capsys.readouterr().err
    assert not any("secret" in path.read_text() for path in tmp_path.rglob("*.json"))


@pytest.mark.parametrize(
    ("address", "recorded"),
    [
        ("https://me:p@ss@host:5000/mlflow", "https://host:5000/mlflow"),
        ("postgresql://me:a/b?c@host/runs", "postgresql://host/runs"),
        ("postgresql://host/runs?user=me&password=secret", "postgresql://host/runs"),
        ("mssql+pyodbc:///?odbc_connect=PWD%3Dsecret", "mssql+pyodbc:///"),
        ("file:///home/me@work/mlruns", "file:///home/me@work/mlruns"),
    ],
)
def test_no_password_is_recorded(address, recorded):
    assert for_mlflow._without_password(address) == recorded


def test_only_each_ranks_last_run_is_made_to_share_a_failure():
    keys = {"abandoned": "0/0/0", "fold": "0/1/0", "last": "0/1/1", "rank 1's": "1/0/0"}
    opened = [(key.split("/"), Run("mlflow", name, name)) for name, key in keys.items()]
    found = [tuple(rest) for _, *rest in for_mlflow.endings(opened, "FAILED")]
    assert found == [("KILLED", False), ("FAILED", False), ("FAILED", True), ("FAILED", True)]
    assert not any(insists for *_, insists in for_mlflow.endings(opened, "FINISHED"))


def test_id_is_that_of_the_first_execution_and_never_changes():
    def id_of(*runs, root="s3://one", gang="gang"):
        return training_id([f"{root}/Flow/multinode/checkpoints/{run}/train/{gang}" for run in runs])

    assert id_of(43, 42) == id_of(42) == "Flow-da64ffb0a215"
    assert len({id_of(42), id_of(43), id_of(42, root="s3://two"), id_of(42, gang="gang-1")}) == 4
    assert id_of(42, root="/before/a/move") == id_of(42, root="/after")
