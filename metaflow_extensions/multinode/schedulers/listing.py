"""Each launcher lists its gang in the datastore, where `multinode status`, `stacks` and `stop` find it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import quote, unquote

from .. import internals
from ..gang.errors import GangError
from ..gang.failure import describe_error
from ..gang.spec import GangSpec
from ..tasks.logs.console import Console
from ..tasks.records import DATASTORE_THREADS

VERSION = 1
FOLDER = "multinode/gangs"
REFRESH_SECONDS = 30.0


@dataclass(frozen=True)
class Entry:
    """Enough to find the gang's records, whatever options it has."""

    run_id: str
    step: str
    task_id: str
    attempt: int
    nodes: int
    spare_nodes: int
    state: str  # waiting, running, succeeded or failed
    reason: str
    since: float
    updated_at: float


class Listing:
    """A launcher's entry. Its name starts with the time, so that a gang's latest one sorts last."""

    def __init__(self, spec: GangSpec, datastore: Any, console: Console) -> None:
        self._spec, self._datastore, self._console = spec, datastore, console
        self._ids = spec.run_id, spec.step.name, spec.control_task_id
        self._name = ",".join([str(time.time_ns()), *(quote(each, safe="") for each in self._ids)])
        self._last: Entry | None = None
        self._has_warned = False

    def post(self, state: str, reason: str = "") -> None:
        spec, last, now = self._spec, self._last, time.time()
        if last and (last.state, last.reason) == (state, reason) and now - last.updated_at < REFRESH_SECONDS:
            return
        since = last.since if last and last.state == state else now
        shape = spec.attempt, spec.num_nodes, spec.step.options.spare_nodes
        self._last = Entry(*self._ids, *shape, state, reason, since, now)
        try:
            record = {"version": VERSION, "value": asdict(self._last)}
            internals.put_json(self._datastore, f"{FOLDER}/{self._name}", record)
        except Exception as error:
            if not self._has_warned:
                self._console.say(f"Warning: `multinode status` may miss this gang: {describe_error(error)}")
            self._has_warned = True


def read_entries(datastore: Any, run_ids: set[str] | None, limit: int | None = None) -> list[Entry]:
    """The latest entry of each gang, newest first."""
    latest: dict[tuple[str, ...], str] = {}
    for name in sorted(internals.list_files(datastore, FOLDER), reverse=True):
        ids = tuple(map(unquote, name.split(",")[1:]))
        if len(ids) == 3 and (run_ids is None or ids[0] in run_ids):
            latest.setdefault(ids, name)

    def read(name: str) -> Entry:
        try:
            record = internals.get_json(datastore, f"{FOLDER}/{name}")
        except json.JSONDecodeError:  # The local datastore of Metaflow 2.19.0 writes in place.
            time.sleep(0.1)
            record = internals.get_json(datastore, f"{FOLDER}/{name}")
        if record["version"] > VERSION:
            raise GangError("A newer metaflow-multinode has started a gang of this flow. Upgrade to see it.")
        return Entry(**record["value"])

    with ThreadPoolExecutor(DATASTORE_THREADS) as pool:
        return list(pool.map(read, [*latest.values()][:limit]))
