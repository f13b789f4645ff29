"""Each launcher lists its gang in the datastore, where `multinode status`, `stacks` and `stop` find it."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any
from urllib.parse import quote, unquote

from .. import internals
from ..gang.control.reporter import POLL_SECONDS
from ..gang.failure import Failure, describe_error
from ..gang.plain import readable
from ..gang.spec import GangSpec
from ..tasks.logs.console import Console
from ..tasks.records import DATASTORE_THREADS, Records

VERSION = 1
FOLDER = "multinode/gangs"
REFRESH_SECONDS = 10.0


@dataclass(frozen=True)
class Entry:
    """Enough to find the gang's records, whatever options it has."""

    run_id: str
    step: str
    task_id: str
    attempt: int
    nodes: int
    spare_nodes: int
    state: str  # waiting, running, succeeded, stopped or failed
    reason: str
    since: float
    updated_at: float  # 0 once its launcher has left it


class Listing:
    """A launcher's entry. Its name starts with the time, so that a gang's latest one sorts last.

    It works in its own thread: Metaflow retries S3 for minutes, in which the launcher has a job to watch.
    """

    def __init__(self, records: Records, console: Console, also_as: GangSpec | None = None) -> None:
        """`also_as` has joined the gang, so that the commands find it under both runs."""
        self._records, self._console, spec = records, console, records.spec
        ids, now = (spec.run_id, spec.step.name, spec.control_task_id), time.time()
        named = {(each.run_id, each.step.name, each.control_task_id) for each in (spec, also_as or spec)}
        self._names = [",".join([str(time.time_ns()), *(quote(i, safe="") for i in each)]) for each in named]
        shape = spec.attempt, spec.num_nodes, spec.step.options.spare_nodes
        self._entry = Entry(*ids, *shape, "waiting", "", now, now)
        self._changed, self._is_last = threading.Event(), False
        self._thread = threading.Thread(target=self._keep_posting, daemon=True)
        # Looked for while the gang waits. Once it runs, the main node does so, and lets the ranks save.
        self.stop_request: Failure | None = None

    def post(self, state: str, reason: str = "") -> None:
        if (state, reason) != ((last := self._entry).state, last.reason):
            since = last.since if last.state == state else time.time()
            self._entry = replace(last, state=state, reason=reason, since=since)
            self._changed.set()
        if self._thread.ident is None:
            self._thread.start()

    def close(self, state: str, reason: str = "", patience: float = 10.0) -> None:
        self.post(state, reason)
        self._is_last = True
        self._changed.set()
        self._thread.join(patience)

    def leave(self) -> None:
        self._entry = replace(self._entry, updated_at=0)
        self.close(self._entry.state, self._entry.reason)

    def _keep_posting(self) -> None:
        posted, posted_at, has_warned = None, 0.0, False
        while True:
            self._changed.clear()
            is_last, entry = self._is_last, self._entry
            try:
                if entry is not posted or time.time() - posted_at >= REFRESH_SECONDS:
                    value = asdict(replace(entry, updated_at=entry.updated_at and time.time()))
                    for name in self._names:
                        record = {"version": VERSION, "value": value}
                        internals.put_json(self._records.datastore, f"{FOLDER}/{name}", record)
                    posted, posted_at = entry, time.time()
                if entry.state == "waiting" and not is_last:
                    self.stop_request = self._records.stop_request()
            except Exception as error:
                if not has_warned:
                    self._console.say(
                        f"Warning: `multinode status` may miss this gang: {describe_error(error)}"
                    )
                has_warned = True
                with suppress(Exception):
                    internals.reconnect(self._records.datastore)
            if is_last:
                return
            self._changed.wait(POLL_SECONDS)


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
        return Entry(**readable(record, VERSION, "a gang of this flow")["value"])

    with ThreadPoolExecutor(DATASTORE_THREADS) as pool:
        entries: dict[tuple[str, ...], Entry] = {}
        for entry in pool.map(read, [*latest.values()][:limit]):
            entries.setdefault((entry.run_id, entry.step, entry.task_id), entry)
        return list(entries.values())
