"""A rank's side of the checkpoint that the agents keep in memory.

It is either a copy of a stored checkpoint, or stands in for its `base`: the newest stored one, which has the
same names. So the store alone decides which checkpoint a restore gets, and memory at most makes it newer.
"""

import json
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from ...gang.topology import Topology
from ...storage.checkpoints import keeper
from ...storage.checkpoints.history import History, Summary
from ...storage.checkpoints.layout import Chunk
from ...storage.store import BlobStore
from . import buffers, checksums, pieces, reading
from .exchange import Exchange
from .pacing import Pacing
from .pieces import Piece
from .restoring import Restoration
from .writing import Draft, Share

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shelter:
    """What the node's agent offers, and what the gang can make of it."""

    port: int
    token: str
    may_restart: bool = True
    has_spares: bool = False
    uses_folders: Callable[[], object] = bool
    is_stopping: Callable[[], bool] = bool
    on_kept: Callable[[], None] = lambda: None  # for a save that stays there
    folders_whole_since: int = 0  # the first round of whose writes no folder has lost any


class About(NamedTuple):
    id: str
    base: str | None
    world_size: int
    round: int
    uses_folders: bool
    pace: Sequence[float]


class Kept(NamedTuple):
    save: str
    about: About
    draft: Draft
    memory: memoryview
    starts: Mapping[str, int]  # by key


class Holding:
    def __init__(self, topology: Topology, exchange: Exchange, pacing: Pacing, shelter: Shelter) -> None:
        self._topology, self._exchange, self._pacing, self._shelter = topology, exchange, pacing, shelter
        self._own = keeper.Client(topology.node_ips[topology.node_rank], shelter.port, shelter.token)
        self._map = cache(keeper.map_slot)
        self._copied: tuple[str, memoryview, dict[str, int]] | None = None
        self._trouble = ""
        self.may_keep, self._is_on = shelter.may_restart, True
        self.kept: Kept | None = None

    def copy(self, given: Sequence[Piece]) -> bool:
        """Move the pieces to the node's memory, without waiting for any rank. False if it has no room."""
        topology, self._copied = self._topology, None
        if not (self._is_on and (self.may_keep or topology.local_world_size > 1)):
            return False
        # Only its checksums show that another rank copies a piece. A GPU takes them in next to no time.
        is_shared = topology.local_world_size > 1
        pieces.for_all([p for p in given if not p.data.is_cpu or (is_shared and p.copy < 0)], Piece.hash)
        unique = os.urandom(8).hex()
        named = {_name(piece.key, piece.checksums or unique, piece.data.nbytes): piece for piece in given}
        save = f"{topology.restart_count:09d}-{self._exchange.next_round:012d}-{topology.main_port}"
        claimed = set[str]()
        try:
            memory = self._map(self._own.open(save, self.kept and self.kept.save)[0])
            sizes = {name: piece.data.nbytes for name, piece in named.items()}
            for found, names in self._own.place(save, sizes, topology.local_world_size):
                starts = dict(zip(named, found, strict=True))
                claimed.update(names)
                for name in names:
                    buffers.copy_into(memory[starts[name] : starts[name] + sizes[name]], named[name].data)
        except OSError as error:
            if claimed:  # Other ranks may count on them.
                raise
            self._trouble = str(error)
            return False
        for name, piece in named.items():
            own = memory[starts[name] : starts[name] + sizes[name]]
            piece.data = buffers.as_tensor(own, piece.data.dtype).view(piece.data.shape)
            piece.is_weight &= name in claimed
        self._copied = save, memory, {piece.key: starts[name] for name, piece in named.items()}
        return True

    def keep(self, call: str, draft: Draft, history: History, is_prompted: bool) -> bool:
        """Have the agents keep what was last copied. Returns whether it need not be stored as well."""
        topology, manifest, shelter = self._topology, draft.manifest, self._shelter

        def report() -> tuple[str, tuple[int, str], bool, bool]:
            if self._copied:
                save, _, starts = self._copied
                with suppress(OSError):  # The next request will say so.
                    self._own.rename(save, {_name_of(key, draft.chunks[key]): starts[key] for key in starts})
            trouble = "" if self._copied else self._trouble
            return trouble, self._own[1:], bool(shelter.uses_folders()), shelter.is_stopping()

        def decide(reports: list[Any]) -> tuple[tuple[str, About, bool], list[Any]]:
            newest = next(iter(history.own()), None)
            names = frozenset(manifest["objects"]), frozenset(manifest["plain"])
            base = newest.id if newest and (newest.objects, newest.plain) == names else None
            is_urgent = any(each[3] for each in reports) or self._pacing.is_time_to_store()
            stays = is_prompted and base is not None and not is_urgent
            uses_folders, pace = any(each[2] for each in reports), self._pacing.export()
            about = About(
                manifest["id"], base, topology.world_size, topology.restart_count, uses_folders, pace
            )
            neighbours = [reports[self._neighbour(rank)][1] for rank in range(topology.world_size)]
            return (self._first_trouble([each[0] for each in reports]), about, stays), neighbours

        (trouble, about, stays), contact = self._exchange.deal(call, report, decide, opens=False)
        if not trouble and self._copied:
            kept = Kept(self._copied[0], About(*about), draft, *self._copied[1:])
            trouble = self._try(call, lambda: self._put(kept, contact))
            self.kept = kept
        if trouble:
            self.may_keep = self._is_on = False
            self._drop()
            if topology.is_main:
                _log.warning("No checkpoint is kept in memory, so each is stored: %s.", trouble)
        self._copied = None
        if stays and not trouble:
            shelter.on_kept()
        return stays and not trouble

    def adopt(self, call: str, history: History) -> bool:
        """Take over what the agents have kept, on all ranks or on none. Returns whether it is not stored."""
        topology = self._topology

        def report() -> Any:
            with suppress(OSError):
                return self._own[1:], self._own.saves() if topology.local_rank == 0 else ()
            return None, ()

        def decide(reports: list[Any]) -> tuple[tuple[str, About, bool] | None, list[Any]]:
            abouts, holders = {}, defaultdict[str, dict[int, int]](dict)
            for holder, (_, saves) in enumerate(reports):
                for save, about, ranks in saves:
                    abouts[save] = About(*about)
                    for rank in ranks:
                        if rank not in holders[save] or rank - rank % topology.local_world_size == holder:
                            holders[save][rank] = holder
            for save, about in sorted(abouts.items(), reverse=True):
                is_whole = len(holders[save]) == about.world_size == topology.world_size
                is_stored = about.id in (each.id for each in history.own())
                if is_whole and (is_stored or self._may_stand_in(about, history.own())):
                    sources = [(holder, *reports[holder][0]) for _, holder in sorted(holders[save].items())]
                    return (save, about, is_stored), sources
            return None, []

        found, source = self._exchange.deal(call, report, decide, opens=True)
        if not found:
            self._drop()
            return False
        save, about, is_stored = found[0], About(*found[1]), found[2]
        # Each rank fetches a share of what its node lacks, so all have to be done before any checks.
        holder = self._client(source[0], source[1:])
        if trouble := self._try(call, lambda: self._fetch(save, about, holder)) or self._try(
            call, self._check
        ):
            self._drop()
            if topology.is_main:
                _log.warning("The checkpoint in memory cannot be used, so the stored one is: %s.", trouble)
            return False
        self._pacing.resume(about.pace, is_stored)
        return not is_stored

    def open(self, store: BlobStore, folder: str) -> Restoration:
        assert self.kept
        return Restoration(_Reader(self.kept, store, folder, self._topology))

    def _drop(self) -> None:
        """Training goes on without what is kept, so no later round may come back to it."""
        self.kept = None
        self._map.cache_clear()
        with suppress(OSError):
            self._own.drop()

    def _may_stand_in(self, about: About, stored: Sequence[Summary]) -> bool:
        """It took no snapshot, so only a folder that has lost nothing since has all that goes with it."""
        has_its_files = not about.uses_folders or about.round >= self._shelter.folders_whole_since
        return has_its_files and bool(stored) and stored[0].id == about.base

    def _put(self, kept: Kept, contact: Any) -> None:
        rank, entry = self._topology.rank, json.dumps(kept.draft[:3])
        self._own.put(kept.save, rank, kept.about, entry)
        if self._shelter.has_spares and self._topology.num_nodes > 1:
            # The next node needs only what it does not have itself: under DDP, a few KB.
            neighbour, views = self._client(self._neighbour(rank), contact), _views(kept)
            for _, names in neighbour.place(kept.save, {name: len(each) for name, each in views.items()}, 1):
                neighbour.write(kept.save, {name: views[name] for name in names})
            neighbour.put(kept.save, rank, kept.about, entry)

    def _fetch(self, save: str, about: About, holder: keeper.Client) -> None:
        manifest, rows, shares = json.loads(entry := holder.get(save, self._topology.rank))
        chunks = {key: Chunk(*row) for key, row in rows.items()}
        sizes = {_name_of(key, chunk): reading.length_of(chunk) for key, chunk in chunks.items()}
        memory, *slots = map(self._map, self._own.open(save, None))
        for starts, names in self._own.place(save, sizes, self._topology.local_world_size):
            views = {name: memory[at : at + sizes[name]] for name, at in zip(sizes, starts, strict=True)}
            holder.read(save, {name: views[name] for name in names})
        self._own.put(save, self._topology.rank, about, entry)
        data = {key: buffers.as_tensor(view) for key, view in zip(chunks, views.values(), strict=True)}
        draft = Draft(manifest, chunks, [Share(*share) for share in shares], data)
        self.kept = Kept(save, about, draft, memory, dict(zip(chunks, starts, strict=True)))
        # The next save goes to the other slot, whose page faults would make its pause four times as long.
        for other in (each for each in slots if each is not memory):
            pages = other[min(starts) : max(starts)]
            threading.Thread(target=buffers.touch, args=[pages], name="multinode-checkpoint").start()

    def _check(self) -> None:
        assert self.kept
        for key, chunk in self.kept.draft.chunks.items():
            if checksums.of_tensor(self.kept.draft.data[key]) != chunk.checksums:
                raise OSError(f"'{key}' does not match its checksum")

    def _try(self, call: str, work: Callable[[], None]) -> str:
        """Returns, on all ranks, what went wrong on the first."""

        def attempt() -> str:
            try:
                work()
            except OSError as error:
                return str(error) or type(error).__name__
            return ""

        return self._exchange.run(call, attempt, self._first_trouble, opens=False)

    def _first_trouble(self, troubles: list[str]) -> str:
        size = self._topology.local_world_size
        return next((f"on node {rank // size}, {each}" for rank, each in enumerate(troubles) if each), "")

    def _neighbour(self, rank: int) -> int:
        return (rank + self._topology.local_world_size) % self._topology.world_size

    def _client(self, rank: int, contact: Sequence[Any]) -> keeper.Client:
        return keeper.Client(self._topology.node_ips[rank // self._topology.local_world_size], *contact)


class _Reader(reading.Reader):
    """It has only this rank's pieces, which were checked when they were adopted."""

    def __init__(self, kept: Kept, store: BlobStore, folder: str, topology: Topology) -> None:
        super().__init__(store, folder, kept.draft.manifest, topology.rank, topology.world_size)
        self._memory = kept.memory
        self._indexes[self.rank] = {
            key: chunk._replace(checksums="", start=kept.starts[key])
            for key, chunk in kept.draft.chunks.items()
        }

    def _index(self, rank: int) -> dict[str, Chunk]:
        if rank != self.rank:
            raise self.damaged("its copy in memory has only each rank's own shards")
        return self._indexes[rank]

    def _mapped(self, file: str) -> memoryview:
        return self._memory


def _name(key: str, checksums: str, size: int) -> str:
    """Checksums tell apart only what is equally long."""
    return f"{checksums}/{size}/{key}"


def _name_of(key: str, chunk: Chunk) -> str:
    return _name(key, chunk.checksums, reading.length_of(chunk))


def _views(kept: Kept) -> dict[str, memoryview]:
    return {
        _name_of(key, chunk): kept.memory[kept.starts[key] :][: reading.length_of(chunk)]
        for key, chunk in kept.draft.chunks.items()
    }
