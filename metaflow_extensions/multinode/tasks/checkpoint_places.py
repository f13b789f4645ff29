"""Where a gang's checkpoints lie in the flow's datastore, and those of the executions that it continues."""

from collections.abc import Collection, Sequence
from typing import Any

from .. import internals
from ..gang.errors import GangError
from ..storage.s3 import S3Store, split_s3_url
from ..storage.store import BlobStore, DirectoryStore

METADATA_FIELD = "multinode-checkpoints"
VERSION = 2


def record_origin(
    flow_datastore: Any, run_id: str, step_name: str, origin_run_id: str, positions: Collection[Sequence[int]]
) -> None:
    """Note that the step's gangs at `positions` continue those of the origin. Any other starts afresh."""
    earlier = _read_origins(flow_datastore, origin_run_id, step_name, list(map(_gang_name, positions)))
    record = {"version": VERSION, "origins": {gang: [origin_run_id, *runs] for gang, runs in earlier.items()}}
    internals.put_json(flow_datastore, f"{_run_folder(run_id)}/{step_name}/origins.json", record)


def checkpoint_urls(flow_datastore: Any, run_id: str, step_name: str, position: Sequence[int]) -> list[str]:
    """The gang's own place first. `position` keeps the gangs of an outer foreach apart."""
    gang = _gang_name(position)
    return [
        internals.datastore_url(flow_datastore, f"{_run_folder(run)}/{step_name}/{gang}")
        for run in (run_id, *_read_origins(flow_datastore, run_id, step_name, [gang])[gang])
    ]


def open_store(url: str) -> BlobStore:
    if url.startswith("s3://"):
        bucket, prefix = split_s3_url(url)
        encryption = internals.configured("S3_SERVER_SIDE_ENCRYPTION", None)
        return S3Store(
            internals.s3_client, bucket, prefix, encryption and {"ServerSideEncryption": encryption}
        )
    if "://" in url:
        raise GangError(f"Checkpoints need the local or the S3 datastore, and this run's is at {url}.")
    return DirectoryStore(url)


def _read_origins(flow_datastore: Any, run_id: str, step_name: str, gangs: list[str]) -> dict[str, list[str]]:
    """For each gang, the runs that it continues, newest first."""
    if record := internals.get_json(flow_datastore, f"{_run_folder(run_id)}/{step_name}/origins.json"):
        if record["version"] > VERSION:
            raise GangError(f"A newer metaflow-multinode resumed run {run_id}. Upgrade to read it.")
        return {gang: record["origins"].get(gang, []) for gang in gangs}
    # Version 1 has one list for all the gangs of a run.
    record = internals.get_json(flow_datastore, f"{_run_folder(run_id)}/origins.json")
    return dict.fromkeys(gangs, record["origins"] if record else [])


def _gang_name(position: Sequence[int]) -> str:
    return "-".join(["gang", *map(str, position)])


def _run_folder(run_id: str) -> str:
    return f"multinode/checkpoints/{run_id}"
