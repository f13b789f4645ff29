"""Sees that ranks which split one data set have the same rows, and draw them in the same order."""

import ctypes
import hashlib
import json
import operator
import os
import pickle
import random
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..gang.errors import GangError
from ..gang.topology import Topology
from .group import gather, shared_store
from .randomness import GlobalRandomness

SAMPLE_ROWS = 32
MAX_FIELDS = 32
WORKER_OPTIONS = ("worker_init_fn", "multiprocessing_context", "timeout")
Row = dict[str, str]  # each field, such as the image and the label: its text, or else its digest
Sample = dict[str, tuple[str, bool]]  # of each field: a digest of some rows, and whether it tells them apart
_witnesses: Counter[str] = Counter()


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

    def first(self, key: str, value: str) -> tuple[int, str]:
        """The first rank to give a value, and that value."""
        if not self._topology:
            return 0, value
        store, own = shared_store(self._topology, "rows"), f"{self._topology.rank}:{value}"
        rank, first = store.compare_set(f"{self._scope}/{key}", "", own).decode().split(":", 1)
        return int(rank), first

    def disagreeing(self, key: str, value: str) -> str | None:
        """Words such as "ranks 0 and 3", if another rank gave another value."""
        (other, first), rank = self.first(key, value), self._topology.rank if self._topology else 0
        return None if first == value or other == rank else f"ranks {other} and {rank}"


class OwnOrder:
    """Draws from a sampler or a batch sampler once for each epoch, whatever passes a rank makes."""

    def __init__(self, sampler: Any, gives_batches: bool, seed: int, witness: Witness) -> None:
        self.sampler = sampler
        self._gives_batches, self._seed, self._witness = gives_batches, seed, witness
        self._drawn: dict[int, tuple[list[Any], str]] = {}
        self._next_epoch = 0

    def of(self, epoch: int) -> tuple[list[Any], str]:
        """The indices, or the batches of them, for all ranks together, and their digest."""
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
        return self._drawn[epoch]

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


def check_order(
    topology: Topology, dataset: Any, options: Mapping[str, Any], *, by_node: bool, together: bool
) -> Sample:
    """Raise unless this rank has the same rows as the first to get here.

    `together`, all ranks raise, or else return one sample, which stands for the rows of the whole gang.
    """
    here = _sample(dataset, options)
    witness = Witness(topology, f"rows/{together}/{by_node and topology.node_rank}/{len(dataset)}")
    other, text = witness.first("sample", json.dumps(here))
    finding = f"Ranks {other} and {topology.rank} have different rows at the same index."
    # One rank speaks for those that share its rows, or each would receive the samples of all.
    speaks = not together or (topology.local_rank if by_node else topology.rank) == 0
    report = None if is_same(here, json.loads(text)) else finding, here if speaks else None
    reports = gather(topology, report) if together else [report]
    for found in filter(None, (found for found, _ in reports)):
        raise GangError(
            f"{found} Ranks take rows by index, so some would be lost and others doubled. Sort file "
            "listings, and give random data, random_split or a shuffle one seed on all ranks. If each node "
            "has a shard of its own, pass split='node'. If they differ on purpose, pass check_order=False."
        )
    shards = [sample for _, sample in reports if sample is not None]
    return {
        name: (digest("".join(each[name][0] for each in shards)), all(each[name][1] for each in shards))
        for name in shards[0]
        if all(name in each for each in shards)
    }


def is_same(here: Sample, there: Sample) -> bool:
    equal = {name: here[name][0] == there[name][0] for name in here.keys() & there.keys()}
    # A field that tells the rows apart proves their order, even if another, such as a path, differs.
    return all(equal.values()) or any(equal[name] and here[name][1] for name in equal)


def _sample(dataset: Any, options: Mapping[str, Any]) -> Sample:
    length = len(dataset)
    indices = sorted({0, length - 1, *random.Random(0).sample(range(length), min(length, SAMPLE_ROWS))})
    # Where the loader will read, since a data set may open its files in the first process that does.
    given = {key: options[key] for key in options.keys() & WORKER_OPTIONS}
    given |= {"num_workers": min(options.get("num_workers", 0), 1), "generator": torch.Generator()}
    # The first row is read before anything is seeded.
    reader = DataLoader(dataset, sampler=[0, *indices, *indices], collate_fn=_digest_and_seed, **given)
    with GlobalRandomness().kept():
        rows = list(reader)[1:]
    fields = {name: [row.get(name, "") for row in rows] for row in rows for name in row}
    # A field that differs between two readings is augmented from a generator of the data set's own.
    half = len(indices)
    steady = {name: column[:half] for name, column in fields.items() if column[:half] == column[half:]}
    if (own := list(map(str, indices))) in steady.values():
        # The index is equal in any order. What is the same beside every index, such as a host, is no data.
        steady = {name: column for name, column in steady.items() if column != own and len(set(column)) > 1}
    return {name: _summary(column) for name, column in steady.items()}


def _summary(column: list[str]) -> tuple[str, bool]:
    # Paths count from their common directory, since a download lies elsewhere on another node or attempt.
    start = os.path.commonprefix(column).rfind("/") + 1  # noqa: RUF071 (commonpath refuses other text)
    # Then they prove nothing: other shards may name their files alike.
    return digest(json.dumps([each[start:] for each in column])), not start and len({*column}) == len(column)


def _digest_and_seed(batch: list[Any]) -> Row:
    """Every rank then reads the next row with the same random numbers, and so augments it alike."""
    GlobalRandomness().seed(0)
    (row,) = batch
    if isinstance(row, list | tuple):
        row = dict(enumerate(row))
    fields = row if isinstance(row, Mapping) and len(row) <= MAX_FIELDS else {"": row}
    return {str(key): _text_of(value) for key, value in fields.items()}


def _text_of(value: Any) -> str:
    with suppress(TypeError, RuntimeError):
        return str(operator.index(value))  # also NumPy's and torch's whole numbers
    return str(value) if isinstance(value, str | PurePath) else digest(value)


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
