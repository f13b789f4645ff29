"""A DataLoader over an iterable data set, whose passes end at the same step on all ranks."""

import functools
import importlib
import logging
import pickle
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from ..gang.errors import GangError
from ..gang.topology import Topology
from . import stream_stages
from .base_loader import BaseLoader, require_even
from .group import ensure_process_group
from .passes import Passes, Position
from .row_order import SAMPLE_ROWS, WORKER_OPTIONS, Witness, digest
from .solitude import LOADERS_GROUP
from .stream_reader import Place, Reader, Route, Step, load_state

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


class StreamLoader(BaseLoader[Any]):
    """It holds the options, and each pass reads through a plain DataLoader of its own."""

    _allows_uneven, _sets_epoch = False, True
    # Without workers, a data set's own state outlasts a pass.
    _first_state: bytes | None = None  # before any pass
    _restored_state: bytes | None = None  # until a pass trains

    def __init__(
        self,
        topology: Topology,
        dataset: Any,
        batch_size: int | None,
        share: Share,
        passes: Passes,
        seed: int,
        *,
        train: bool,
        check_order: bool,
        allow_uneven: bool,
        splits_by_worker: bool | None = None,
        replay: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dataset, batch_size, **options)
        self._rank, self._train, self._seed, self._checks = topology.rank, train, seed, check_order
        self._stream, self._share, self._passes, self._allows_uneven = dataset, share, passes, allow_uneven
        self._gang = topology if train and topology.world_size > 1 else None
        self._witness = Witness(topology, f"stream/{train}/{share[:2]}/{type(dataset).__name__}")
        self._evaluations = 0
        if self._gang:
            ensure_process_group(topology)
        # Hugging Face's state leaves out the rows in a shuffle buffer, which a restore would lose.
        is_hugging_face = type(dataset).__module__ == "datasets.iterable_dataset"
        has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._keeps_state = train and has_state and not (is_hugging_face if replay is None else replay)
        split = getattr(dataset, "_distributed", None)  # by split_dataset_by_node
        if split and (1, split.rank, split.world_size) == share[1:]:
            self._share = Share(share.part, share.parts, 0, 1)
        self._sets_epoch = not is_hugging_face or stream_stages.can_set_epoch(dataset)
        if train and not self._sets_epoch and topology.is_main:
            _log.warning("Each epoch has the same order, since the stream picks its rows by their place.")
        # Several workers would each have to read all of a stream that they do not split.
        safe = min(self.num_workers, 0 if is_hugging_face and stream_stages.picks_by_place(dataset) else 1)
        if splits_by_worker is None and self.num_workers > safe:
            splits_by_worker = (
                stream_stages.can_deal_files(dataset) if is_hugging_face else self._workers_differ()
            )
            if not splits_by_worker and topology.is_main:
                _log.warning(
                    f"num_workers is {safe}, not {self.num_workers}, because more may not get the rows that "
                    "one process gets. If you know that they do, pass splits_by_worker=True."
                )
        self._workers = self.num_workers if splits_by_worker else safe

    def __getstate__(self) -> dict[str, Any]:
        """A loader that is stored as an artifact opens where its gang is gone."""
        return vars(self) | {"_gang": None}

    def __len__(self) -> int:
        if self._share.streams > 1 or self._workers > 1:
            raise TypeError("The number of steps is not known for a stream that several readers divide.")
        self._has_told_length = True
        if self._global:
            return -(-self._global.count(range(len(self._stream))) // (self.batch_size or 1))
        steps, rest = divmod(len(self._stream), (self.batch_size or 1) * self._share.parts)
        return steps + (rest >= self._fewest_rows(self._share) and rest > self._share.part)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._first_state:
            load_state(self._stream, self._first_state)
        readers, _, places = state.get("position", ((), 0, []))
        self._restored_state = Place(*places[0]).state if readers == (*self._share[:2], 1) else None

    def _fewest_rows(self, share: Share) -> int:
        if self._global:
            return self._global.rows if self.drop_last else 1
        return ((self.batch_size or 1) if self.drop_last else 1) * share.parts if self._train else 1

    def _evaluate(self) -> Iterator[Any]:
        # Ranks evaluate at their own pace, so the order may not depend on an epoch, and none may wait.
        rows_read, places = "", [Place()] * max(self._workers, 1)
        for step in self._steps(self._stream, self._share, 0, 0, places):
            rows_read = digest(rows_read + step.place.last_row)
            if step.is_batch:
                yield step.batch
        self._evaluations += 1
        if self._share.parts > 1 and (ranks := self._witness.disagreeing(str(self._evaluations), rows_read)):
            raise GangError(_DIFFERENT.format(ranks))

    def _read(self, start: Position, measures: bool) -> Iterator[tuple[Any, Position]]:
        """This rank's steps, for as long as every rank has one."""
        if self._keeps_state and not self._workers:
            self._first_state = self._first_state or pickle.dumps((self._stream.state_dict(), {}))
            if self._restored_state and not measures:
                load_state(self._stream, self._restored_state)
                self._restored_state = None
        stream, share, turn, places = self._readers_from(start)
        epoch = start.order.get("stream_epoch", start.epoch) if start.rows else start.epoch * self._sets_epoch
        steps, count, dropped = self._steps(stream, share, epoch, turn, places), start.rows, 0
        while True:
            while (step := next(steps, None)) and not step.is_batch:
                dropped += 0 if self.drop_last else step.own_rows
            if not step and not count:
                raise GangError(f"The stream has no batch for rank {self._rank}. Every rank needs one.")
            # One rank may look at a first batch alone, unless another's restored stream may have ended.
            is_look = step and count == start.rows and not (count and share.streams > 1)
            if not (is_look or self._all_go_on(step, share, places)) or not step:
                break
            batch, weight = self._weigh(step.batch, step.place.rows - places[step.worker][0])
            places = [tuple(step.place) if at == step.worker else old for at, old in enumerate(places)]
            position = (*share[:2], len(places)), (step.worker + 1) % len(places), places
            order, count = {"position": position, "stream_epoch": epoch}, count + 1
            yield batch, Position(start.epoch, count, order, weight=weight)
        if not self._allows_uneven:
            self._count_dropped(steps, share, places, dropped + (step.own_rows if step else 0))

    def _readers_from(self, start: Position) -> tuple[Any, Share, int, list[Any]]:
        """A begun epoch ends with as many workers, and dealt by file if an earlier release did so."""
        stream, streams, part, parts = share = self._share
        if not start.rows:
            return self._stream, share, 0, [tuple(Place())] * max(self._workers, 1)
        (was, were, _), turn, places = start.order["position"]
        if (was, were) == (stream, streams):
            return self._stream, share, turn, places
        can_deal = hasattr(self._stream, "_ex_iterable") and not self._global
        if can_deal and (was, were) == (stream * parts + part, streams * parts):
            deal = importlib.import_module("datasets.distributed").split_dataset_by_node
            return deal(self._stream, part, parts), Share(was, were, 0, 1), turn, places
        raise GangError(
            f"The loader was saved inside epoch {start.epoch}, reading stream {was} of {were}, and now reads "
            f"stream {stream} of {streams}. Use the same ranks, or give up the rest of that epoch with "
            f"batches.set_epoch({start.epoch + 1}) after restore()."
        )

    def _all_go_on(self, step: Step | None, share: Share, places: list[Any]) -> bool:
        last_rows = [place[1] for place in places] + [step.place.last_row if step else ""]
        reports = self._exchange(bool(step), share.stream, int(digest("".join(last_rows))[:15], 16))
        first: dict[int, int] = {}
        for rank, (_, stream, rows_read) in enumerate(reports):
            if reports[other := first.setdefault(stream, rank)][2] != rows_read:
                raise GangError(_DIFFERENT.format(f"ranks {other} and {rank}"))
        return all(has_step for has_step, _, _ in reports)

    def _count_dropped(self, steps: Iterator[Step], share: Share, places: list[Any], dropped: int) -> None:
        taken = sum(place[0] for place in places) * share.streams
        in_a_step = (self.batch_size or 1) * share.parts * share.streams
        # What is left may have no end, so it is counted only until it is too much.
        while dropped <= 2 * in_a_step + taken / 19 and (step := next(steps, None)):
            dropped += step.own_rows if step.is_batch or not self.drop_last else 0
        # Tensor-parallel peers have the same part.
        reports = self._exchange(share.stream, share.part, dropped)
        dropped = sum({(stream, part): rows for stream, part, rows in reports}.values())
        what = f"One rank's stream ended after the gang took {taken} rows, and {dropped} or more are left."
        require_even(taken + dropped, dropped, in_a_step, what)

    def _exchange(self, *numbers: int) -> list[list[int]]:
        if not self._gang:
            return [list(numbers)]
        ensure_process_group(self._gang)
        own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        found = [torch.empty_like(own) for _ in range(self._gang.world_size)]
        dist.all_gather(found, own, group=_cpu_group(dist.group.WORLD))
        return torch.stack(found).tolist()

    def _steps(self, stream: Any, share: Share, epoch: int, turn: int, places: list[Any]) -> Iterator[Step]:
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        seed = f"{self._seed}/{epoch}/{share.stream}"
        seeds = [int(digest(f"{seed}/{worker}")[:15], 16) for worker in range(len(places))]
        batches = share.part, share.parts, self.batch_size, self._fewest_rows(share), self.collate_fn
        starts = [Place(*place) for place in places]
        route = Route(*batches, seeds, starts, turn, self._keeps_state, self._checks, self._global)
        return self._follow(stream, route)

    def _follow(self, stream: Any, route: Route) -> Iterator[Step]:
        workers = len(route.places) if len(route.places) > 1 or self._workers else 0
        names = (*WORKER_OPTIONS, "prefetch_factor") if workers else ()
        steps: DataLoader[Any] = DataLoader(
            Reader(stream, route),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=self.pin_memory,
            generator=torch.Generator().manual_seed(route.seeds[0]),
            **{name: getattr(self, name) for name in names},
        )
        return filter(None, steps)

    def _workers_differ(self) -> bool:
        """Whether the data set gives each worker rows of its own, and the same each time."""
        count = self.num_workers
        route = Route(0, 1, SAMPLE_ROWS, 1, _digests, [0] * count, [Place()] * count)
        first, again = ([s.batch for s in islice(self._follow(self._stream, route), count)] for _ in range(2))
        return first == again and len(set().union(*first)) >= 0.75 * sum(len(set(rows)) for rows in first)


@functools.lru_cache(maxsize=1)
def _cpu_group(world: object) -> Any:
    """A group of its own, since on NCCL each step's answer would have to wait for the GPU."""
    return dist.new_group(backend="gloo", group_desc=LOADERS_GROUP)


def _unchanged(step: Any) -> Any:
    return step


def _digests(rows: list[Any]) -> list[str]:
    return list(map(digest, rows))
