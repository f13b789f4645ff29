"""Rank 0's part in a save: compare what the ranks hold, and have each distinct piece written once."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ...gang.errors import GangError
from ...storage.checkpoints import layout

# A smaller data file is written anew each time, which leaves a small checkpoint whole in its own folder.
_WORTH_BYTES = 1 << 20


class Claim(NamedTuple):
    """A rank's word that it holds a box of the tensor `key`.

    The ranks whose boxes make up one copy of a tensor give the same `copy`: the lowest of their ranks.
    """

    key: str
    copy: int
    dtype: str
    shape: list[int]
    offsets: list[int]
    sizes: list[int]
    nbytes: int
    digest: str


class Stock:
    """What this process's earlier saves to a series have stored, so that frozen weights are written once."""

    def __init__(self) -> None:
        self._files: dict[str, dict[tuple[str, object], tuple[int, layout.Chunk]]] = {}

    def add(self, folder: str, claims: Sequence[Claim], chunks: dict[int, layout.Chunk]) -> None:
        """One rank's data file, whose `chunks` go by the index of their claim."""
        for index, chunk in chunks.items() if sum(claims[i].nbytes for i in chunks) >= _WORTH_BYTES else ():
            held = self._files.setdefault(layout.file_of(chunk, folder), {})
            held[claims[index].key, _content(claims[index])] = (
                claims[index].nbytes,
                chunk | {"folder": folder},
            )

    def find(
        self, claims: Sequence[Sequence[Claim]], existing: Callable[[], Collection[str]]
    ) -> dict[tuple[str, object], layout.Chunk]:
        """The chunks of each file of which half is still wanted. Less would keep too much else alive."""
        if not self._files:
            return {}
        present = set(existing())
        self._files = {file: held for file, held in self._files.items() if file in present}
        wanted = {(claim.key, _content(claim)) for own in claims for claim in own}
        found: dict[tuple[str, object], layout.Chunk] = {}
        for held in self._files.values():
            same = [each for each in held if each in wanted and each not in found]
            if 2 * sum(held[each][0] for each in same) >= sum(size for size, _ in held.values()):
                found |= {each: held[each][1] for each in same}
        return found


class Shares:
    """The tables of a checkpoint, and for each rank the chunks that it writes, by the index of its claim."""

    def __init__(
        self, claims: Sequence[Sequence[Claim]], stored: Mapping[tuple[str, object], layout.Chunk]
    ) -> None:
        self._stored = stored
        self.tables: layout.Tables = {"0": {}}
        self.chunks: list[dict[int, layout.Chunk]] = [{} for _ in claims]
        self._load = [0] * len(claims)
        by_key: dict[str, dict[int, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
        for rank, own in enumerate(claims):
            for index, claim in enumerate(own):
                by_key[claim.key][claim.copy].append((rank, index))
        self._claims = claims
        for key, copies in by_key.items():
            self._share(key, copies)

    def duties(self) -> list[str]:
        """For each rank, a 1 for each of its pieces that it writes, and a 0 for the others."""
        return [
            "".join("01"[index in chunks] for index in range(len(own)))
            for own, chunks in zip(self._claims, self.chunks, strict=True)
        ]

    def disagreements(self, forms: Sequence[dict[str, str]], may_differ: Collection[str]) -> dict[str, str]:
        """For each object that is not the same on all ranks, a phrase that says where."""
        found: dict[str, str] = {}
        for table, tensors in self.tables.items():
            for key in tensors:
                if table != "0" and key not in may_differ:
                    found.setdefault(layout.name_of(key), f"rank {table} has another '{key}'")
        for rank, own in enumerate(forms):
            for name, form in own.items():
                if form != forms[0].get(name, form):
                    found.setdefault(name, f"rank {rank} has another state than rank 0")
        return {name: where for name, where in found.items() if name in forms[0] and name.isidentifier()}

    def _share(self, key: str, copies: dict[int, list[tuple[int, int]]]) -> None:
        holders = defaultdict(list)
        homes: dict[frozenset[object], int] = {}
        distinct = []
        for copy, members in sorted(copies.items()):
            parts = [self._claims[rank][index] for rank, index in members]
            _check_whole(parts)
            for member, part in zip(members, parts, strict=True):
                holders[_content(part)].append(member)
            if (content := frozenset(map(_content, parts))) not in homes:
                homes[content] = copy if homes else 0
                distinct.append((homes[content], parts))
            if home := homes[content]:
                for rank, _ in members:
                    self.tables.setdefault(str(rank), {})[key] = home
        for home, parts in distinct:
            chunks = [self._assign(part, holders[_content(part)]) for part in parts if part.nbytes]
            whole = layout.StoredTensor(dtype=parts[0].dtype, shape=parts[0].shape, chunks=chunks)
            self.tables[str(home)][key] = whole

    def _assign(self, part: Claim, holders: list[tuple[int, int]]) -> layout.Chunk:
        # The generators' states have to end each data file.
        may_reuse = self._stored and not part.key.startswith(layout.RANDOMNESS)
        if may_reuse and (stored := self._stored.get((part.key, _content(part)))):
            return stored
        rank, index = min(holders, key=lambda holder: self._load[holder[0]])
        if index not in self.chunks[rank]:
            self._load[rank] += part.nbytes
            chunk = layout.Chunk(offsets=part.offsets, sizes=part.sizes, rank=rank, start=0, checksums=[])
            self.chunks[rank][index] = chunk
        return self.chunks[rank][index]


def _content(part: Claim) -> object:
    return part.dtype, *part.shape, *part.offsets, *part.sizes, part.digest


def _check_whole(parts: list[Claim]) -> None:
    first = parts[0]
    alike = all((part.dtype, part.shape) == (first.dtype, first.shape) for part in parts)
    if not alike or sum(math.prod(part.sizes) for part in parts) != math.prod(first.shape):
        raise GangError(
            f"The ranks' parts of '{first.key}' do not make up one tensor. "
            "Every rank must pass the same model, sharded in the same way."
        )
