"""Where a gang's checkpoints lie in the flow's datastore, and those of the executions that it continues."""

import hashlib
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from .. import internals
from ..gang.errors import GangError
from ..gang.plain import readable
from ..storage.outages import CLIENT_CONFIG, Patience
from ..storage.s3 import S3Store, split_s3_url
from ..storage.store import BlobStore, DirectoryStore

METADATA_FIELD = "multinode-checkpoints"
VERSION = 2
# Set in a gang's own processes, before they open a store. Others give up as soon as boto3 does.
patience: Patience | None = None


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


def job_records(flow_datastore: Any, run_id: str, step_name: str, position: Sequence[int]) -> list[str]:
    """Where launchers note the last job of each of those executions, as paths below the flow's folder."""
    gang = _gang_name(position)
    runs = (run_id, *_read_origins(flow_datastore, run_id, step_name, [gang])[gang])
    return [f"multinode/jobs/{run}/{step_name}/{gang}.json" for run in runs]


def beside(checkpoint_url: str, kind: str) -> str:
    """The gang's place for something else than checkpoints."""
    root, _, *gang = checkpoint_url.rsplit("/", 4)  # .../checkpoints/<run>/<step>/<gang>
    return "/".join([root, kind, *gang])


def training_id(urls: Sequence[str]) -> str:
    """From the place of the first execution. Trackers keep it, so the recipe must never change."""
    _, flow, _, _, *gang = urls[-1].rsplit("/", 6)
    # Two deployments number their runs alike. A directory may be moved, and its runs are named by the time.
    place = urls[-1] if "://" in urls[-1] else "/".join([flow, *gang])
    return f"{flow.encode('ascii', 'ignore').decode()[:24]}-{hashlib.sha256(place.encode()).hexdigest()[:12]}"


def open_store(url: str) -> BlobStore:
    if url.startswith("s3://"):
        bucket, prefix = split_s3_url(url)
        encryption = internals.configured("S3_SERVER_SIDE_ENCRYPTION", None)
        return S3Store(
            partial(_client, patience), bucket, prefix, encryption and {"ServerSideEncryption": encryption}
        )
    if "://" in url:
        raise GangError(f"Checkpoints need the local or the S3 datastore, and this run's is at {url}.")
    return DirectoryStore(url)


def outlast_outages(flow_datastore: Any, patience: Patience | None) -> None:
    if patience:
        internals.replace_s3_client(flow_datastore, partial(_client, patience), GangError)


def _client(patience: Patience | None) -> Any:
    return patience.lend_to(internals.s3_client(**CLIENT_CONFIG)) if patience else internals.s3_client()


def _read_origins(flow_datastore: Any, run_id: str, step_name: str, gangs: list[str]) -> dict[str, list[str]]:
    """For each gang, the runs that it continues, newest first."""
    if record := internals.get_json(flow_datastore, f"{_run_folder(run_id)}/{step_name}/origins.json"):
        origins = readable(record, VERSION, f"the origin of run {run_id}")["origins"]
        return {gang: origins.get(gang, []) for gang in gangs}
    # Version 1 has one list for all the gangs of a run.
    record = internals.get_json(flow_datastore, f"{_run_folder(run_id)}/origins.json")
    return dict.fromkeys(gangs, record["origins"] if record else [])


def _gang_name(position: Sequence[int]) -> str:
    return "-".join(["gang", *map(str, position)])


def _run_folder(run_id: str) -> str:
    return f"multinode/checkpoints/{run_id}"
