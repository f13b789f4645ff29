"""A DataLoader over an iterable data set, whose passes end at the same step on all ranks."""

import functools
import importlib
import logging
import operator
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from ..gang.errors import GangError
from ..gang.topology import Topology
from .group import ensure_process_group
from .passes import Pass, Passes, Peers, collectives
from .row_order import SAMPLE_ROWS, Witness, digest
from .stream_reader import Place, Reader, Route, Step, load_state

# What is left of a longer stream may have no end, so it is counted only this far.
COUNTED_BATCHES = 100
_DIFFERENT = (
    "The stream gives {} different rows. Each keeps only its share, so some would be lost and others "
    "doubled. If the stream already splits itself by rank, pass split='rank', or by node, split='node'. "
    "If not, sort its file listings and give its shuffle a seed. If rows differ only by augmentation, pass "
    "check_order=False."
)
_log = logging.getLogger(__name__)


class Share(NamedTuple):
    """The gang reads `streams` different streams. This rank takes one of the `parts` of one of them."""

    stream: int
    streams: int
    part: int
    parts: int


@dataclass
class _Tally:
    rows_read: str = ""  # a digest of the last row of each step
    dropped: int = 0


class StreamLoader(DataLoader[Any]):
    """It holds the options, and each pass reads through a plain DataLoader of its own."""

    def __init__(
        self,
        topology: Topology,
        dataset: Any,
        batch_size: int | None,
        share: Share,
        *,
        train: bool,
        seed: int,
        epoch: int,
        check_order: bool,
        splits_by_worker: bool | None = None,
        replay: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dataset, batch_size, **options)
        self._rank, self._train, self._seed, self._checks = topology.rank, train, seed, check_order
        self._stream, self._share = dataset, share
        self._gang = topology if train and topology.world_size > 1 else None
        self._passes = Passes(epoch, Peers(topology) if self._gang else None)
        self._witness = Witness(topology, f"stream/{train}/{share[:2]}/{type(dataset).__name__}")
        self._evaluations = 0
        if self._gang:
            ensure_process_group(topology)
        # Hugging Face's state leaves out the rows in a shuffle buffer, which a restore would lose.
        is_hugging_face = type(dataset).__module__ == "datasets.iterable_dataset"
        has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._keeps_state = train and has_state and not (is_hugging_face if replay is None else replay)
        if is_hugging_face and share.parts > 1:
            self._deal_shards()
        if splits_by_worker is None:
            splits_by_worker = is_hugging_face or self.num_workers < 2 or self._workers_differ()
        # Several workers would each have to read all of such a stream, and be no faster than one.
        self._workers = self.num_workers if splits_by_worker else min(self.num_workers, 1)

    def __getstate__(self) -> dict[str, Any]:
        """A loader that is stored as an artifact opens where its gang is gone."""
        return vars(self) | {"_gang": None}

    def __len__(self) -> int:
        if self._share.streams > 1 or self._workers > 1:
            raise TypeError("The number of steps is not known for a stream that several readers divide.")
        steps, rest = divmod(len(self._stream), (self.batch_size or 1) * self._share.parts)
        return steps + (rest >= self._fewest_rows and rest > self._share.part)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._training_pass() if self._train else self._evaluation_pass()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass; later passes count on from it."""
        self._passes.choose(operator.index(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and where this rank's workers stand after the last batch that the loop has had."""
        return self._passes.state(sys.maxsize)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass carry on from `state`."""
        self._passes.restore(state, sys.maxsize)
        readers, _, places = state.get("position", ((), 0, []))
        # Without workers, the data set's state outlasts a pass.
        if not self._workers and readers == self._readers and (place := Place(*places[0])).state:
            load_state(self._stream, place)

    @property
    def _readers(self) -> tuple[int, int, int]:
        return self._share.stream, self._share.streams, max(self._workers, 1)

    @property
    def _fewest_rows(self) -> int:
        each = (self.batch_size or 1) if self.drop_last else 1
        return each * self._share.parts if self._train else 1

    def _training_pass(self) -> Iterator[Any]:
        current, tally = self._passes.begin(), _Tally()
        readers, turn, places = current.position or (self._readers, 0, [tuple(Place())] * self._readers[2])
        if readers != self._readers:
            words = "stream {} of {} with {} worker(s)"
            raise GangError(
                f"The loader was saved inside an epoch, reading {words.format(*readers)}, and now reads "
                f"{words.format(*self._readers)}. Use the same ranks and num_workers, or leave the loader "
                "out of restore() to start the epoch again."
            )
        # Rows without a position are all the rows: see Passes.restore.
        is_over = current.rows and not current.position
        steps = iter(()) if is_over else self._steps(current.epoch, turn, places, tally)
        try:
            while step := self._next_of_all(steps, current, tally):
                places = [tuple(step.place) if at == step.worker else old for at, old in enumerate(places)]
                current.position = self._readers, (step.worker + 1) % len(places), places
                current.rows += 1
                current.batches += 1
                self._passes.follow(current)
                yield step.batch
            self._say_dropped(steps, current.epoch, tally)
            current.is_finished = True
            self._passes.follow(current)
        finally:
            self._passes.end(current)

    def _evaluation_pass(self) -> Iterator[Any]:
        # Ranks evaluate at their own pace, so the order may not depend on an epoch, and none may wait.
        tally = _Tally()
        for step in self._steps(0, 0, [Place()] * self._readers[2], tally):
            yield step.batch
        self._evaluations += 1
        self._require_same(str(self._evaluations), tally.rows_read)

    def _next_of_all(self, steps: Iterator[Step], current: Pass, tally: _Tally) -> Step | None:
        """This rank's next step, if every rank has one."""
        step = next(steps, None)
        if not step and not current.rows:
            raise GangError(
                f"The stream has no batch for rank {self._rank} to train on. Give every rank at least one."
            )
        # One rank may look at a first batch alone, unless a restored stream of another may be at its end.
        if step and not current.batches and not (current.rows and self._share.streams > 1):
            return step
        rows_read = int(tally.rows_read[:15] or "0", 16)
        reports = self._exchange(bool(step), self._share.stream, rows_read)
        if not current.batches:
            current.collectives = collectives()  # A look by all ranks is still no epoch.
        first: dict[int, int] = {}
        for rank, (_, stream, rows_read) in enumerate(reports):
            if reports[other := first.setdefault(stream, rank)][2] != rows_read:
                raise GangError(_DIFFERENT.format(f"ranks {other} and {rank}"))
        if all(has_step for has_step, _, _ in reports):
            return step
        tally.dropped += step.own_rows if step else 0
        return None

    def _say_dropped(self, steps: Iterator[Step], epoch: int, tally: _Tally) -> None:
        left = [step.own_rows for step in islice(steps, COUNTED_BATCHES)]
        own = self._share.stream, self._share.part, tally.dropped + sum(left), len(left) == COUNTED_BATCHES
        reports = self._exchange(*own)
        # Tensor-parallel peers have the same part.
        dropped = sum({(stream, part): rows for stream, part, rows, _ in reports}.values())
        if dropped and self._rank == 0:
            ranks = [rank for rank, report in enumerate(reports) if report[2]]
            amount = f"at least {dropped}" if any(report[3] for report in reports) else dropped
            _log.warning(
                f"Epoch {epoch} drops {amount} row(s) of the stream, on {len(ranks)} rank(s) such as rank "
                f"{ranks[0]}: training ends when some rank has no row for the next step."
            )

    def _exchange(self, *numbers: int) -> list[list[int]]:
        if not self._gang:
            return [list(numbers)]
        ensure_process_group(self._gang)
        found = [
            torch.empty(len(numbers), dtype=torch.int64, device="cpu") for _ in range(self._gang.world_size)
        ]
        own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_gather(found, own, group=_cpu_group(dist.group.WORLD))
        return torch.stack(found).tolist()

    def _steps(self, epoch: int, turn: int, places: list[Any], tally: _Tally) -> Iterator[Step]:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)
        seeds = [
            int(digest(f"{self._seed}/{epoch}/{self._share.stream}/{worker}")[:15], 16)
            for worker in range(len(places))
        ]
        route = Route(
            *(self._share.part, self._share.parts, self.batch_size, self._fewest_rows, self.collate_fn),
            *(seeds, [Place(*place) for place in places], turn, self._keeps_state, self._checks),
        )
        for step in self._read(route, self._workers):
            tally.rows_read = digest(tally.rows_read + step.place.last_row) if self._checks else ""
            if step.is_batch:
                yield step
            elif not self.drop_last:
                tally.dropped += step.own_rows

    def _read(self, route: Route, workers: int) -> Iterator[Step]:
        names = ("timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor") if workers else ()
        steps: DataLoader[Any] = DataLoader(
            Reader(self._stream, route),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=self.pin_memory,
            generator=torch.Generator().manual_seed(route.seeds[0]),
            **{name: getattr(self, name) for name in names},
        )
        return filter(None, steps)

    def _first_rows(self, workers: int) -> list[list[str]]:
        """The digests of some rows of each worker, all with the same random numbers."""
        count, found = max(workers, 1), dict[int, list[str]]()
        route = Route(0, 1, SAMPLE_ROWS, 1, _digests, [0] * count, [Place()] * count)
        for step in islice(self._read(route, workers), count):
            found.setdefault(step.worker, step.batch)
        return list(found.values())

    def _workers_differ(self) -> bool:
        """Whether the data set gives each worker rows of its own. To say no is always safe."""
        first = self._first_rows(self.num_workers)
        if len(set[str]().union(*first)) < 0.75 * sum(len(set(rows)) for rows in first):
            reason = "does not split itself by get_worker_info()"
        elif first != self._first_rows(self.num_workers):
            reason = "differs each time it is read. If it splits itself by worker, pass splits_by_worker=True"
        else:
            return True
        if self._rank == 0:
            _log.warning(f"One worker is used, not {self.num_workers}, because the stream {reason}.")
        return False

    def _deal_shards(self) -> None:
        """Let each rank open only its own files of a Hugging Face stream, where they divide evenly."""
        stream, streams, part, parts = self._share
        if split := getattr(self._stream, "_distributed", None):
            if streams > 1 or (split.rank, split.world_size) != (part, parts):
                return
        elif self._stream.n_shards % parts == 0:
            if self._checks:  # A shuffle with no seed deals other shards on each rank.
                self._require_same("shards", digest(self._first_rows(min(self.num_workers, 1))))
            distributed = importlib.import_module("datasets.distributed")
            self._stream = distributed.split_dataset_by_node(self._stream, part, parts)
        else:
            return
        self._share = Share(stream * parts + part, streams * parts, 0, 1)

    def _require_same(self, key: str, rows: str) -> None:
        if self._share.parts > 1 and (ranks := self._witness.disagreeing(key, rows)):
            raise GangError(_DIFFERENT.format(ranks))


@functools.lru_cache(maxsize=1)
def _cpu_group(world: object) -> Any:
    """A group of its own, since on NCCL each step's answer would have to wait for the GPU."""
    return dist.new_group(backend="gloo")


def _unchanged(step: Any) -> Any:
    return step


def _digests(rows: list[Any]) -> list[str]:
    return list(map(digest, rows))
