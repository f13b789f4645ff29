"""What a loader's worker does with a stream: find its place, read on, and keep this rank's rows.

Ranks that share a stream each read all of it, a step's rows at a time, and take turns at those rows.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from ..gang.errors import GangError
from .global_batch import GlobalBatch
from .randomness import GlobalRandomness
from .row_order import digest


class Place(NamedTuple):
    """Where a worker stands in its stream."""

    rows: int = 0
    last_row: str = ""  # its digest, if rows are checked
    has_ended: bool = False
    state: bytes | None = None  # the data set's own, unless it is to be read again from the start


class Step(NamedTuple):
    worker: int
    place: Place  # after this step
    own_rows: int
    is_batch: bool  # or else the end of a stream, too short to give every rank its batch
    batch: Any


@dataclass(frozen=True)
class Route:
    """One pass of one rank. `seeds` and `places` have an entry for each worker."""

    part: int
    parts: int
    batch_size: int | None
    fewest_rows: int  # that make a step, for all parts together
    collate: Callable[[Any], Any]
    seeds: Sequence[int]
    places: Sequence[Place]
    turn: int = 0  # the worker whose step comes first
    keeps_state: bool = False
    checks: bool = False
    global_batch: GlobalBatch | None = None


class Reader(IterableDataset[Step | None]):
    """Has the data set's attributes, since a worker_init_fn reaches for them through get_worker_info()."""

    _reads: tuple[Any, Route | None]

    def __init__(self, dataset: Any, route: Route | None) -> None:
        vars(self)["_reads"] = dataset, route

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # pickle asks for these before there is a data set
            raise AttributeError(name)
        return getattr(self._reads[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._reads[0], name, value)

    def __iter__(self) -> Iterator[Step | None]:
        (dataset, route), info = self._reads, get_worker_info()
        if route is None:
            raise GangError(
                "A loader that is rebuilt from this one, as by skip_first_batches(), would give each rank "
                "the whole stream. Pass the loader to gang.checkpoint() and gang.restore() instead."
            )
        worker = info.id if info else 0
        place, steps = route.places[worker], route.global_batch
        size = steps.rows if steps else (route.batch_size or 1) * route.parts
        if worker < route.turn:
            yield None  # A DataLoader always begins with worker 0.
        # The stream has the global generators to itself, so that it shuffles alike on all ranks that share
        # it, and when it is read again. What the training loop or the collate_fn draws must not move them.
        randomness = GlobalRandomness()
        if info:
            randomness.seed(route.seeds[worker] + 1 + route.part)
        with randomness.kept():
            randomness.seed(route.seeds[worker])
            rows = _resume(dataset, place, route.checks)
            generators = randomness.state_dict()
        while not place.has_ended:
            with randomness.kept():
                randomness.load_state_dict(generators)
                taken = list(islice(rows, size))
                generators = randomness.state_dict()
            if not taken:
                return
            state = pickle.dumps((dataset.state_dict(), generators)) if route.keeps_state else None
            last_row = digest(taken[-1]) if route.checks else ""
            place = Place(place.rows + len(taken), last_row, len(taken) < size, state)
            own = steps.own(taken) if steps else taken[route.part :: route.parts]
            is_batch = bool(own) and len(taken) >= route.fewest_rows
            batch = route.collate(own if route.batch_size else own[0]) if is_batch else None
            yield Step(worker, place, len(own), is_batch, batch)


def load_state(dataset: Any, state_and_generators: bytes) -> dict[str, Any]:
    """Give the data set its state back, and return that of the generators."""
    state, generators = pickle.loads(state_and_generators)
    dataset.load_state_dict(state)
    return dict(generators)


def _resume(dataset: Any, place: Place, checks: bool) -> Iterator[Any]:
    if place.has_ended:
        return iter(())
    if place.state:
        GlobalRandomness().load_state_dict(load_state(dataset, place.state))
    rows: Iterator[Any] = iter(dataset)
    if place.rows and not place.state:
        last = list(islice(rows, place.rows - 1, place.rows))
        if not last or (checks and place.last_row not in ("", digest(last[0]))):
            raise GangError(
                f"The stream's row {place.rows - 1} is not the one at which the loader was saved, so to "
                "carry on would lose some rows and double others. Seed the stream's shuffle by the epoch, or "
                "give it a state_dict(). If rows differ only by augmentation, pass check_order=False."
            )
    return rows
