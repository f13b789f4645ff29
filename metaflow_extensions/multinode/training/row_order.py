"""Sees that ranks which split one data set have the same rows, and draw them in the same order."""

import ctypes
import hashlib
import itertools
import json
import logging
import pickle
import random
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..gang.errors import GangError
from ..gang.topology import Topology
from .group import gather, shared_store
from .randomness import GlobalRandomness

SAMPLE_ROWS = 32
SEARCH_SECONDS = 5.0
MAX_FIELDS = 32
ADVICE = (
    "Ranks take rows by index, so some would be lost and others doubled. Sort file listings, and give "
    "random_split or a shuffle one seed on all ranks. If each node has a shard of its own, pass "
    "split='node'. To skip this check, pass check_order=False."
)
Row = dict[str, str]  # a digest of each field, such as the image and the label
_evaluations: Counter[int] = Counter()
_witnesses: Counter[str] = Counter()
_log = logging.getLogger(__name__)


@dataclass
class Rows:
    """Reads rows where the loader will: a data set may open its files in the first process that reads."""

    dataset: Any
    options: Mapping[str, Any]

    def digests(self, indices: Iterable[int]) -> Iterator[Row]:
        names = ("worker_init_fn", "multiprocessing_context", "timeout")
        worker: dict[str, Any] = {name: self.options[name] for name in names if name in self.options}
        reader = DataLoader(
            self.dataset,
            sampler=itertools.chain([0], indices),  # The first row is read before anything is seeded.
            collate_fn=_digest_and_seed,
            generator=torch.Generator(),
            num_workers=min(self.options.get("num_workers", 0), 1),
            **worker,
        )
        with GlobalRandomness().kept():
            yield from itertools.islice(reader, 1, None)


class Witness:
    """Compares a rank's values with those of the first rank to give them, so that none has to wait.

    The witnesses of one `scope` are paired between ranks in the order in which they are made.
    """

    def __init__(self, topology: Topology, scope: str) -> None:
        _witnesses[scope] += 1
        self._scope = f"{scope}/{_witnesses[scope]}"
        self._topology = topology if topology.world_size > 1 and topology.main_port else None

    def __getstate__(self) -> dict[str, Any]:
        """A loader that is stored as an artifact opens where its gang is gone."""
        return vars(self) | {"_topology": None}

    def disagreeing(self, key: str, value: str) -> str | None:
        """Words such as "ranks 0 and 3", if another rank gave another value."""
        if not self._topology:
            return None
        store, rank = shared_store(self._topology, "rows"), self._topology.rank
        other, first = store.compare_set(f"{self._scope}/{key}", "", f"{rank}:{value}").decode().split(":")
        return None if first == value or int(other) == rank else f"ranks {other} and {rank}"


class OwnOrder:
    """Draws from a sampler or a batch sampler once for each epoch, whatever passes a rank makes."""

    def __init__(self, sampler: Any, gives_batches: bool, seed: int, witness: Witness) -> None:
        self.sampler = sampler
        self.digests: dict[int, str] = {}  # by epoch, of the orders that were drawn or restored
        self._gives_batches, self._seed, self._witness = gives_batches, seed, witness
        self._drawn: dict[int, tuple[list[Any], str]] = {}
        self._next_epoch = 0

    def of(self, epoch: int, is_begun: bool) -> list[Any]:
        """The indices, or the batches of them, for all ranks together."""
        if epoch not in self._drawn:
            self._skip_to(epoch)
            order = self._draw(epoch)
            # Two are kept, because a look from inside a loop draws the next epoch's.
            self._drawn = dict([*self._drawn.items()][-1:]) | {epoch: (order, digest(order))}
            if ranks := self._witness.disagreeing(str(epoch), self._drawn[epoch][1]):
                raise GangError(
                    f"The sampler gives {ranks} different orders for epoch {epoch}, so some rows would be "
                    "lost and others doubled. loader() divides one order among the ranks: give all the same "
                    "sampler over the whole data set, not a DistributedSampler, and seed its generator alike."
                )
        order, found = self._drawn[epoch]
        if is_begun and self.digests.get(epoch, found) != found:
            raise GangError(
                f"The loader was saved inside epoch {epoch}, and its sampler now gives that epoch another "
                "order. Build the sampler as it was then, or leave the loader out of restore()."
            )
        self.digests[epoch] = found
        return order

    def _skip_to(self, epoch: int) -> None:
        """A sampler with a generator of its own has to pass through the epochs before a restored one."""
        before = None
        for _ in range(self._next_epoch, epoch):
            if before == (before := digest(self._draw(epoch))):
                break  # It has no such memory.
        self._next_epoch = max(self._next_epoch, epoch + 1)

    def _draw(self, epoch: int) -> list[Any]:
        for each in self.sampler, getattr(self.sampler, "sampler", None):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        randomness = GlobalRandomness()
        with randomness.kept():
            randomness.seed(self._seed + epoch)
            return [list(item) if self._gives_batches else item for item in self.sampler]


def check_order(topology: Topology, rows: Rows, *, by_node: bool, together: bool) -> None:
    """Raise if another rank has these rows in another order, and warn if it has other rows.

    Unless all ranks call this `together`, each compares its rows with those of the first to have called.
    """
    length = len(rows.dataset)
    indices = sorted({0, length - 1, *random.Random(0).sample(range(length), min(length, SAMPLE_ROWS))})
    twice = list(rows.digests(indices * 2))
    sample = twice[: len(indices)]
    # A field that differs between two readings is augmented from a generator of the data set's own.
    pairs = zip(sample, twice[len(indices) :], strict=True)
    unsteady = sorted({name for one, other in pairs for name, _ in one.items() ^ other.items()})
    mine: list[Any] = [topology.rank, sample, unsteady]
    if together:
        theirs = gather(topology, mine)[topology.rank - topology.local_rank if by_node else 0]
    else:
        _evaluations[length] += 1
        key = f"{topology.node_rank if by_node else ''}/{length}/{_evaluations[length]}"
        theirs = json.loads(shared_store(topology, "rows").compare_set(key, "", json.dumps(mine)))
    finding = _compare(rows, indices, mine, theirs)
    findings = list(filter(None, gather(topology, finding) if together else [finding]))
    for is_certain, text in findings:
        if is_certain:
            raise GangError(f"{text} {ADVICE}")
    if findings and (topology.is_main or not together):
        _log.warning(f"Warning: {findings[0][1]} {ADVICE}")


def _compare(rows: Rows, indices: list[int], mine: list[Any], theirs: list[Any]) -> tuple[bool, str] | None:
    (rank, here, unsteady_here), (other_rank, there, unsteady_there) = mine, theirs
    steady = {name for row in here + there for name in row} - {*unsteady_here, *unsteady_there}
    unequal = [name for name in steady if [row.get(name) for row in here] != [row.get(name) for row in there]]
    if not unequal:
        return None

    def identity(row: Row) -> tuple[str | None, ...]:
        return tuple(map(row.get, unequal))

    # A label that many rows share proves nothing by turning up at another index.
    tells_rows_apart = len(set(map(identity, there))) > 0.75 * len(there)
    moved = {
        identity(other): index
        for index, own, other in zip(indices, here, there, strict=True)
        if identity(own) != identity(other) and tells_rows_apart
    }
    deadline = time.monotonic() + SEARCH_SECONDS
    search = itertools.takewhile(lambda _: time.monotonic() < deadline, range(len(rows.dataset)))
    for index, row in enumerate(rows.digests(search) if moved else ()):
        if identity(row) in moved:
            return True, (
                f"The ranks' data sets are in different orders: row {moved[identity(row)]} on rank "
                f"{other_rank} is row {index} on rank {rank}."
            )
    # Where a field such as the label agrees, the rest is augmentation that is seeded by rank.
    if any(len({row.get(name) for row in here}) > 1 for name in steady.difference(unequal)):
        return None
    return False, f"The data sets of ranks {other_rank} and {rank} differ in their order or their rows."


def _digest_and_seed(batch: list[Any]) -> Row:
    """Every rank then reads the next row with the same random numbers, and so augments it alike."""
    GlobalRandomness().seed(0)
    (row,) = batch
    if isinstance(row, list | tuple):
        row = dict(enumerate(row))
    fields = row if isinstance(row, Mapping) and len(row) <= MAX_FIELDS else {"": row}
    return {str(name): digest(value) for name, value in fields.items()}


class _ValuePickler(pickle.Pickler):
    def persistent_id(self, value: object) -> object:
        # A pickled tensor holds an address, and all of the storage that it is a view of.
        if isinstance(value, torch.Tensor):
            plain = value.detach().cpu().to_dense().clone(memory_format=torch.contiguous_format)
            return tuple(value.shape), ctypes.string_at(plain.data_ptr(), plain.nbytes)
        return None


def digest(value: object) -> str:
    """The same for equal values in any process, or empty if the value cannot be pickled."""
    found = hashlib.sha1(usedforsecurity=False)
    try:
        _ValuePickler(SimpleNamespace(write=found.update), protocol=5).dump(value)
    except Exception:
        return ""  # A row may hold an open file, which only its collate_fn reads.
    return found.hexdigest()
