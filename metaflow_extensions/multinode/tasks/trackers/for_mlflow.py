"""MLflow's server chooses a run's id, so a restart that asks for a new run is handed the earlier one."""

import functools
import io
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from ...gang.failure import Failure, describe_error
from ..checkpoint_places import beside, open_store
from .runs import Run, Runs, read

TRACKER = "mlflow"
CLOSE_SECONDS = 60.0


def join(runs: Runs, module: ModuleType) -> None:
    client_class = module.MlflowClient
    create, log_param, log_batch = client_class.create_run, client_class.log_param, client_class.log_batch
    terminate = client_class.set_terminated
    logged: dict[str, dict[str, str]] = {}  # the parameters that each continued run had

    @functools.wraps(create)
    def create_run(
        client: Any, experiment_id: Any, start_time: Any = None, tags: Any = None, run_name: Any = None
    ) -> Any:
        given = dict(tags or {})
        if not runs.is_rank or "mlflow.parentRunId" in given:
            return create(client, experiment_id, start_time, tags, run_name)
        name = run_name or given.get("mlflow.runName")
        ours = {"metaflow.pathspec": runs.pathspec, "multinode.id": runs.gang_id}
        run = reopen(client, experiment_id, name, given | ours)
        run = run or create(client, experiment_id, start_time, given | ours, run_name)
        runs.note(Run(TRACKER, run.info.run_id, name, _without_password(client.tracking_uri), os.getcwd()))
        return run

    def reopen(client: Any, experiment_id: Any, name: str | None, tags: dict[str, Any]) -> Any:
        try:
            if run_id := runs.to_continue(TRACKER, name, lambda each: _is_in(client, experiment_id, each)):
                client.update_run(run_id, status="RUNNING")
                for key, value in tags.items():
                    if not key.startswith("mlflow."):
                        client.set_tag(run_id, key, value)
                logged[run_id] = (run := client.get_run(run_id)).data.params
                return run
        except Exception as error:  # Such as a colleague's run, or an old client. The code asked for neither.
            reason = _without_password(describe_error(error))
            print(f"Warning: MLflow gets a new run, since the earlier one failed: {reason}", file=sys.stderr)
        return None

    @functools.wraps(terminate)
    def set_terminated(client: Any, run_id: str, status: Any = None, *args: Any, **kwargs: Any) -> None:
        terminate(client, run_id, status, *args, **kwargs)
        if status in (None, "FINISHED"):
            runs.note_end(run_id)

    def became_tag(client: Any, run_id: str, key: str, value: Any) -> bool:
        """MLflow refuses a second value, and a path to resume from is one."""
        if differs := logged.get(run_id, {}).get(key, str(value)) != str(value):
            client.set_tag(run_id, f"latest.{key}"[:250], value)
        return differs

    @functools.wraps(log_param)
    def log_one(client: Any, run_id: str, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        first = logged[run_id][key] if became_tag(client, run_id, key, value) else value
        result = log_param(client, run_id, key, first, *args, **kwargs)
        return value if result is first else result

    @functools.wraps(log_batch)
    def log_many(client: Any, run_id: str, metrics: Any = (), params: Any = (), *args: Any, **kw: Any) -> Any:
        params = [each for each in params if not became_tag(client, run_id, each.key, each.value)]
        return log_batch(client, run_id, metrics, params, *args, **kw)

    client_class.create_run, client_class.log_param, client_class.log_batch = create_run, log_one, log_many
    client_class.set_terminated = set_terminated


def close(places: Sequence[str], attempt: int, failure: Failure | None, say: Callable[[str], None]) -> None:
    """Give the runs the gang's ending. A kill leaves one open, and Python's exit calls any FINISHED."""
    status = "FINISHED" if not failure else "KILLED" if failure.kind == "stopped" else "FAILED"
    try:
        store, done = open_store(beside(places[0], "trackers")), f"closed-{attempt}-{status}"
        opened = [(key.split("/"), run) for key, run in read(store, TRACKER)]
        if opened and done not in store.list():
            _send(endings(opened, status))
            store.put(done, io.BytesIO())
    except Exception as error:
        say(f"Warning: the gang's MLflow run could not be marked {status}: {describe_error(error)}")


def endings(opened: Sequence[tuple[Sequence[str], Run]], status: str) -> list[tuple[Run, str, bool]]:
    """Each run, its status, and whether that replaces the code's own. A key is rank, round and number."""
    last = {key[0]: key for key, _ in opened}
    by_id = {
        run.id: (
            run,
            status if key[1] == last[key[0]][1] else "KILLED",
            key == last[key[0]] and status != "FINISHED",
        )
        for key, run in opened
    }
    return list(by_id.values())


def _send(orders: list[tuple[Run, str, bool]]) -> None:
    """In a process of its own, since MLflow's client waits for minutes for a server that is down."""
    own = os.environ.get("MLFLOW_TRACKING_URI", "")
    rows = [
        (own if _without_password(own) == run.address else address, run.id, status, insists)
        for run, status, insists in orders
        if (address := _reachable(run))
    ]
    if not rows:
        return
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("end_mlflow_runs.py")],
        input=json.dumps(rows),
        env={"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", **os.environ},
        capture_output=True,
        text=True,
        timeout=CLOSE_SECONDS,
        check=False,
    )
    if done.returncode:
        raise OSError(_without_password(done.stderr.strip().rpartition("\n")[2]))


def _reachable(run: Run) -> str | None:
    """A store on a disk may have gone with its node, and MLflow would make an empty one."""
    parts = urlsplit(run.address)
    if parts.scheme not in ("", "file", "sqlite") or run.address == "databricks":
        return run.address
    path = Path(run.directory, parts.path.removeprefix("/" if parts.scheme == "sqlite" else ""))
    return f"{'sqlite:///' if parts.scheme == 'sqlite' else ''}{path}" if path.exists() else None


def _is_in(client: Any, experiment_id: Any, run_id: str) -> bool:
    try:
        info = client.get_run(run_id).info
    except Exception as error:
        if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False
    return bool(info.experiment_id == str(experiment_id) and info.lifecycle_stage == "active")


def _without_password(text: str) -> str:
    """A database's may have a slash, or be in the query."""
    return re.sub(r"(://\S*?)\?\S*", r"\1", re.sub(r"(?<=://)(?!/)\S*@", "", text))
