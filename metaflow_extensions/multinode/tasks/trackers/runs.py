"""The tracker runs that a rank has opened, kept in the datastore for the ranks that come after it."""

import io
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from ...gang.metrics.logbook import round_name
from ...gang.plain import readable, revive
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
    is_complete: bool = False  # whether the code has ended it and gone on


class Runs:
    def __init__(
        self, spec: GangSpec, topology: Topology, places: Sequence[str], is_leaving: Callable[[], bool]
    ) -> None:
        self._is_leaving = is_leaving
        self.gang_id, self.pathspec = training_id(places), f"{spec.step.flow_name}/{spec.task_paths[0]}"
        self.own_id = self.gang_id + (f"-rank{topology.rank}" if topology.rank else "")
        self._urls = [f"{beside(place, 'trackers')}/{topology.rank}" for place in places]
        self._round, self._pid = round_name(spec.attempt, topology.restart_count, spec.past.laps), os.getpid()
        self._opened: list[Run] = []
        self._earlier: dict[str, list[Run]] = {}  # by tracker

    @property
    def is_rank(self) -> bool:
        return os.getpid() == self._pid

    def has_any(self, tracker: str) -> bool:
        return bool(self._of(tracker) or any(run.tracker == tracker for run in self._opened))

    def to_continue(self, tracker: str, name: str | None, exists: Callable[[str], bool] = bool) -> str | None:
        """The one earlier run of that name, or an only run that was cut off: names may hold the time."""
        earlier = [run for run in self._of(tracker) if exists(run.id)]
        taken = {run.id for run in self._opened if run.tracker == tracker}
        is_cut_off = not taken and not any(run.is_complete for run in earlier)
        found = [run for run in earlier if run.name == name] or (earlier if is_cut_off else [])
        return found[0].id if len(found) == 1 and found[0].id not in taken else None

    def note(self, run: Run) -> None:
        self._store(len(self._opened), run)
        self._opened.append(run)

    def note_end(self, run_id: str) -> None:
        """Code also ends its run as a success in a `finally`, at a stop and at exit. Those do not count."""
        if self.is_rank and sys.exc_info()[1] is None and not self._is_leaving():
            for number, run in enumerate(self._opened):
                if run.id == run_id:
                    self._store(number, replace(run, is_complete=True))

    def _store(self, number: int, run: Run) -> None:
        record = json.dumps({"version": VERSION, "value": asdict(run)}).encode()
        open_store(self._urls[0]).put(f"{self._round}/{number:06d}.{run.tracker}.json", io.BytesIO(record))

    def _of(self, tracker: str) -> list[Run]:
        if tracker not in self._earlier:
            found = {run.id: run for url in self._urls[::-1] for _, run in read(open_store(url), tracker)}
            self._earlier[tracker] = list(found.values())
        return self._earlier[tracker]


def read(store: BlobStore, tracker: str) -> Iterator[tuple[str, Run]]:
    """Each run with its key, oldest first."""
    for key in sorted(key for key in store.list() if key.endswith(f".{tracker}.json")):
        store.get(key, content := io.BytesIO())
        record = readable(json.loads(content.getvalue()), VERSION, f"a tracker's run in {store}")
        yield key, revive(Run, record["value"])
