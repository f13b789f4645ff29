"""Datastore and metadata, also in processes that have no flow."""

import io
import json
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from metaflow.datastore import FlowDataStore
from metaflow.metadata_provider import MetaDatum


def open_datastore(flow_name: str, type_: str, root: str, metadata: Any = None) -> Any:
    from metaflow.plugins import DATASTORES

    storage = next(storage for storage in DATASTORES if type_ == storage.TYPE)
    return FlowDataStore(flow_name, metadata=metadata, storage_impl=storage, ds_root=root)


def replace_s3_client(flow_datastore: Any, make_client: Callable[[], Any], final: type[Exception]) -> None:
    """An error of the kind `final` that the client raises is not retried by Metaflow either."""
    if (storage := flow_datastore._storage_impl).TYPE == "s3":
        storage.s3_client, save = _S3Client(make_client, final), storage.save_bytes
        # With a `len_hint` above 10 a subprocess would do it, with a client of its own.
        storage.save_bytes = lambda blobs, overwrite=False, len_hint=0: save(blobs, overwrite)


class _S3Client:
    def __init__(self, make_client: Callable[[], Any], final: type[Exception]) -> None:
        self._make_client, self._final, self._errors = make_client, final, list[Exception]()

    @cached_property
    def client(self) -> Any:
        client = self._make_client()
        client.meta.events.register("after-call-error.s3", self._note)
        return client

    @property
    def error(self) -> Any:
        return self.client.exceptions.ClientError

    def _note(self, exception: Exception, **_: Any) -> None:
        self._errors += [exception] if isinstance(exception, self._final) else []

    def reset_client(self) -> None:
        """Metaflow calls this after it has swallowed an error, and before it sleeps for up to six minutes."""
        if errors := self._errors:
            self._errors = []
            raise errors[0]


def reconnect(flow_datastore: Any) -> None:
    """Read the credentials again. Metaflow does so after some errors, but not after a denial."""
    if flow_datastore.TYPE == "s3":
        flow_datastore._storage_impl.s3_client.reset_client()


def datastore_url(flow_datastore: Any, path: str) -> str:
    """`path` starts below the flow's own folder, here and in the three functions that follow."""
    return str(flow_datastore._storage_impl.full_uri(f"{flow_datastore.flow_name}/{path}"))


def put_json(flow_datastore: Any, path: str, value: Any) -> None:
    content = io.BytesIO(json.dumps(value).encode())
    flow_datastore._storage_impl.save_bytes([(f"{flow_datastore.flow_name}/{path}", content)], overwrite=True)


def get_json(flow_datastore: Any, path: str) -> Any:
    with flow_datastore._storage_impl.load_bytes([f"{flow_datastore.flow_name}/{path}"]) as loaded:
        _, file_name, _ = next(iter(loaded))
        return json.loads(Path(file_name).read_bytes()) if file_name else None


def list_files(flow_datastore: Any, path: str) -> list[str]:
    found = flow_datastore._storage_impl.list_content([f"{flow_datastore.flow_name}/{path}"])
    return [each.path.rstrip("/").rpartition("/")[2] for each in found if each.is_file]


def has_begun(task_datastore: Any) -> bool:
    return bool(task_datastore.has_metadata(task_datastore.METADATA_ATTEMPT_SUFFIX))


def is_done(task_datastore: Any) -> bool:
    return bool(task_datastore.has_metadata(task_datastore.METADATA_DONE_SUFFIX))


def open_metadata(flow_name: str, type_: str, flow_datastore: Any) -> Any:
    from metaflow.metaflow_environment import MetaflowEnvironment
    from metaflow.monitor import NullMonitor
    from metaflow.plugins import METADATA_PROVIDERS

    # Local metadata lies in the local datastore, whose root it reads from the class.
    type(flow_datastore._storage_impl).datastore_root = flow_datastore.datastore_root
    flow = SimpleNamespace(name=flow_name)
    provider = next(provider for provider in METADATA_PROVIDERS if type_ == provider.TYPE)
    return provider(MetaflowEnvironment(flow), flow, None, NullMonitor())


def register_metadata(metadata: Any, task_path: str, attempt: int, fields: Mapping[str, Any]) -> None:
    tags = [f"attempt_id:{attempt}"]
    types = {"attempt_ok": "internal_attempt_status"}
    entries = [
        MetaDatum(name, _storable(value), types.get(name, name), tags) for name, value in fields.items()
    ]
    metadata.register_metadata(*task_path.split("/"), entries)


def _storable(value: Any) -> str:
    """PostgreSQL takes no NUL and no lone surrogate, and Metaflow's service then drops the value silently."""
    return str(value).replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def fill_in_local_metadata(metadata: Any, task_path: str) -> None:
    """A container's local metadata lacks the run and the task, without which no card can be drawn."""
    if metadata.TYPE != "local":
        return
    ids = task_path.split("/")
    for depth, kind in enumerate(("flow", "run", "step", "task")):
        place = [*ids[:depth], *[None] * (len(ids) - depth)]
        record = Path(metadata._create_and_get_metadir(metadata._flow_name, *place), "_self.json")
        if not record.exists():
            metadata._ensure_meta(kind, *place)
            # At home the newer record wins, and that must be the real one, whose tags may have changed.
            os.utime(record, (0, 0))


def upload_local_metadata(task_datastore: Any) -> None:
    from metaflow.metadata_provider.util import sync_local_metadata_to_datastore
    from metaflow.metaflow_config import DATASTORE_LOCAL_DIR

    sync_local_metadata_to_datastore(DATASTORE_LOCAL_DIR, task_datastore)


def download_local_metadata(task_datastore: Any) -> None:
    from metaflow.metadata_provider.util import sync_local_metadata_from_datastore
    from metaflow.metaflow_config import DATASTORE_LOCAL_DIR

    if task_datastore.has_metadata("local_metadata"):
        sync_local_metadata_from_datastore(DATASTORE_LOCAL_DIR, task_datastore)


class _Overlay:
    """An object with some of its members replaced."""

    def __init__(self, original: Any, **members: Any) -> None:
        self._original = original
        vars(self).update(members)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def leave_no_trace(state: Any) -> None:
    """Let a rank run Metaflow's `step` command, which sets up the task, without recording a second task."""

    def nothing(*args: Any, **kwargs: Any) -> None:
        pass

    writes = ("register_run_id", "register_task_id", "register_metadata")
    beats = ("start_task_heartbeat", "stop_heartbeat")
    state.metadata = _Overlay(state.metadata, **dict.fromkeys(writes + beats, nothing))
    open_task = state.flow_datastore.get_task_datastore

    def open_for_reading(*args: Any, **kwargs: Any) -> Any:
        task = open_task(*args, **kwargs)
        silenced = dict.fromkeys(("init_task", "save_metadata", "persist", "done"), nothing)
        return _Overlay(task, **silenced) if kwargs.get("mode") == "w" else task

    state.flow_datastore = _Overlay(state.flow_datastore, get_task_datastore=open_for_reading)
