"""The tracker runs that a rank has opened, kept in the datastore for the ranks that come after it."""

import io
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass

from ...gang.errors import GangError
from ...gang.metrics.logbook import round_name
from ...gang.plain import revive
from ...gang.spec import GangSpec
from ...gang.topology import Topology
from ...storage.store import BlobStore
from ..checkpoint_places import beside, open_store, training_id

VERSION = 1


@dataclass(frozen=True)
class Run:
    tracker: str
    id: str
    name: str | None
    address: str = ""  # of its MLflow store
    directory: str = ""  # in which a relative address holds


class Runs:
    def __init__(self, spec: GangSpec, topology: Topology, places: Sequence[str]) -> None:
        self.gang_id, self.pathspec = training_id(places), f"{spec.step.flow_name}/{spec.task_paths[0]}"
        self.own_id = self.gang_id + (f"-rank{topology.rank}" if topology.rank else "")
        self._urls = [f"{beside(place, 'trackers')}/{topology.rank}" for place in places]
        self._round, self._pid = round_name(spec.attempt, topology.restart_count, spec.past.laps), os.getpid()
        self._opened: list[Run] = []
        self._earlier: dict[str, Run] | None = None

    @property
    def is_rank(self) -> bool:
        return os.getpid() == self._pid

    def has_any(self, tracker: str) -> bool:
        return bool(self._of(tracker) or any(run.tracker == tracker for run in self._opened))

    def to_continue(self, tracker: str, name: str | None, exists: Callable[[str], bool] = bool) -> str | None:
        """The one earlier run of that name. Names may hold the time, so the first takes an only run too."""
        earlier = [run for run in self._of(tracker) if exists(run.id)]
        taken = {run.id for run in self._opened if run.tracker == tracker}
        found = [run for run in earlier if run.name == name] or ([] if taken else earlier)
        return found[0].id if len(found) == 1 and found[0].id not in taken else None

    def note(self, run: Run) -> None:
        record = json.dumps({"version": VERSION, "value": asdict(run)}).encode()
        open_store(self._urls[0]).put(f"{self._round}/{len(self._opened):06d}.json", io.BytesIO(record))
        self._opened.append(run)

    def _of(self, tracker: str) -> list[Run]:
        if self._earlier is None:
            self._earlier = {run.id: run for url in reversed(self._urls) for _, run in read(open_store(url))}
        return [run for run in self._earlier.values() if run.tracker == tracker]


def read(store: BlobStore) -> Iterator[tuple[str, Run]]:
    """Each run with its key, oldest first."""
    for key in sorted(key for key in store.list() if key.endswith(".json")):
        store.get(key, content := io.BytesIO())
        if (record := json.loads(content.getvalue()))["version"] > VERSION:
            raise GangError(f"A newer metaflow-multinode wrote the tracker runs in {store}. Upgrade.")
        yield key, revive(Run, record["value"])
