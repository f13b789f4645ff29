"""The checkpoints of a gang as a series: which to restore from, and which to keep."""

import io
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from ...gang.errors import GangError
from ..lineage import Fence, Hold, Lineage, unfenced, unheld
from ..store import BlobStore
from . import layout

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Summary:
    """A complete checkpoint in the store numbered `source`."""

    source: int
    folder: str
    names: frozenset[str]
    objects: frozenset[str]
    plain: frozenset[str]
    nan: frozenset[str]
    awaited: frozenset[str]
    borrows: frozenset[str]
    id: str


class History:
    """The first of `stores` is the gang's own. The others hold older checkpoints, and are only read.

    `which` narrows them to the checkpoints with a tag, or to the one with an id.
    `hold` gets what `require` finds. What it has seen of the stores, it knows until `forget`.
    """

    def __init__(
        self,
        stores: Sequence[BlobStore],
        which: str | None = None,
        fence: Fence = unfenced,
        hold: Hold = unheld,
    ) -> None:
        self._roots, self._which, self._hold = stores, which, hold
        self._only = which if isinstance(which, str) and layout.FOLDER.fullmatch(which) else None
        self.stores = list(stores)
        if self._only:
            # The id may be that of a checkpoint with a tag.
            self.stores = [
                next(
                    (each for each in layout.series(store).values() if which in layout.complete(each)), store
                )
                for store in stores
            ]
        elif which is not None:
            self.stores = [layout.tagged(store, which) for store in stores]
        self._lineage = Lineage(layout.FORMAT, self.stores, _log.warning, fence)
        self._names: dict[int, Sequence[str]] = {}  # by source
        self._manifests: dict[tuple[int, str], Summary | layout.Damaged | None] = {}

    def forget(self) -> None:
        self._names, self._manifests = {}, {}

    def require(self, wanted: Collection[str]) -> list[Summary]:
        """As `choose`, where it is an error to find nothing."""
        if chosen := self.choose(wanted):
            for each in chosen:
                self._hold(self.stores[each.source], each.folder)
            return chosen
        tags = sorted({tag for store in self._roots for tag in layout.series(store) if tag})
        if self._which is None:
            asked = " without a tag" if tags else ""
            hint = "Check the run's id. Did that step call checkpoint()?"
        else:
            asked, hint = f" with the tag or id {self._which!r}", "Another run is given as FLOW/RUN/STEP."
        hint = f"Give one of the tags {tags}." if tags else hint
        raise GangError(f"There is no complete checkpoint{asked} in {self._roots[0]}. {hint}")

    def choose(self, wanted: Collection[str], aside: range = range(0)) -> list[Summary]:
        """The newest checkpoint that has all the `wanted` names, or none if they are yet to be saved.

        Saves of other names since the gang asked are passed over, if their number of objects is in `aside`.
        """
        if not wanted:
            return self._with_plain_values()
        others = []
        for source, folder in self._complete():
            summary = self._summary(source, folder)
            if summary.names.issuperset(wanted):
                return [summary]
            others.append(summary)
        if all(
            each.names.isdisjoint(wanted) and each.awaited.issuperset(wanted) and len(each.objects) in aside
            for each in others
        ):
            return []
        closest = max(others, key=lambda summary: len(summary.names.intersection(wanted)))
        raise GangError(
            f"No checkpoint has all of {sorted(wanted)}: {closest.folder} in {self.stores[closest.source]} "
            f"has no '{min(set(wanted) - closest.names)}', only {sorted(closest.names)}. "
            "Restore under the names that one call of checkpoint() was given, and give other saves a tag."
        )

    def require_values(self, chosen: list[Summary], is_alike: Callable[[Summary], bool]) -> None:
        """Refuse to go on without a plain value that a like checkpoint has: the loop would take a default."""
        names = set[str]().union(*(each.names for each in chosen))
        for other in filter(is_alike, self._readable() if chosen else ()):
            if lost := sorted(other.plain - names):
                folder, store = chosen[0].folder, self.stores[chosen[0].source]
                raise GangError(
                    f"Checkpoint {folder} lacks {lost}, which the earlier {other.folder} has. Pass the same "
                    "values to every checkpoint() of these objects, or give the odd one a tag. Then take it "
                    f"as it is in a new run, with restore('FLOW/RUN/STEP', '{folder}', ...), or go back to "
                    f"the one before: delete {folder}/manifest.json in {store}, and `resume`."
                )

    def newest_names(self) -> frozenset[str]:
        return next((self._summary(*newest).names for newest in self._complete()), frozenset())

    def own(self) -> list[Summary]:
        """The sound ones in the gang's own store, newest first."""
        return [each for folder in self._folders(0) if isinstance(each := self._read(0, folder), Summary)]

    def turned_to_nan(self, keys: Collection[str]) -> str | None:
        """The first of these tensors with NaN that had none when last saved."""
        last = {name: each for each in reversed([*self._readable()] if keys else []) for name in each.names}
        return next((k for k in keys if (each := last.get(layout.name_of(k))) and k not in each.nan), None)

    def begin(self) -> tuple[str, set[str]]:
        """Clear away unfinished checkpoints, and open a folder for a new one. No write may be running.

        Also returns the folders that stay.
        """
        # The random part keeps this write apart from one by a node that is cut off but still alive.
        folder = f"{layout.FORMAT.next_number(self._listing(0))}-{os.urandom(4).hex()}"
        self.clear(self._retire(keep=None))
        staying = self._needed(self._folders(0))
        self.forget()
        self.mark(folder)
        return folder, staying

    def mark(self, folder: str) -> None:
        """Unfinished puts are not listed, so without this their folder could not be found and pruned."""
        self.stores[0].put(f"{folder}/started", io.BytesIO())

    def commit(self, folder: str, manifest: layout.Manifest, keep: int) -> list[str]:
        """Complete a checkpoint whose data is stored. Returns the folders that are now to be cleared."""
        self._lineage.commit(f"{folder}/{layout.MANIFEST}", layout.encode(manifest))
        self._manifests[0, folder] = _summarise(0, folder, manifest)
        return self._retire(keep)

    def clear(self, folders: Collection[str]) -> None:
        """Each as a whole, which also frees the uploads that a kill has left in it."""
        if self._lineage.discard(names := {f"{folder}/" for folder in folders}):
            self._names[0] = [name for name in self._listing(0) if name not in names]

    def delete_files(self, folders: Collection[str], names: Collection[str]) -> None:
        """A rank's part in clearing them. The rest of the gang must have been told so."""
        self._lineage.discard([f"{folder}/{name}" for folder in folders for name in names])

    def _retire(self, keep: int | None) -> list[str]:
        """Take the manifest of each whose names are all in `keep` newer ones. Returns the unused folders."""
        folders, held, kept = self._folders(0), self._lineage.held(self._listing(0)), list[Summary]()
        old = list[Summary]()
        for summary in self._readable(range(1)) if keep else ():
            is_replaced = sum(newer.names >= summary.names for newer in kept) >= (keep or 0)
            (old if is_replaced and summary.folder not in held else kept).append(summary)
        if not self._lineage.discard([f"{each.folder}/{layout.MANIFEST}" for each in old]):
            return []
        self._manifests |= {(0, each.folder): None for each in old}
        unused = sorted(set(folders) - self._needed(folders))
        if unused:
            # A reader may have come since the listing, and have read a manifest that is now gone.
            held = self._lineage.held(self.stores[0].names("hold."))
        return unused if all(self._read(0, folder) for folder in held) else []

    def _needed(self, folders: Collection[str]) -> set[str]:
        complete = {folder for folder in folders if self._read(0, folder)}
        return complete.union(*(summary.borrows for summary in self.own()))

    def _with_plain_values(self) -> list[Summary]:
        """The newest checkpoint with plain values, and older ones whose values it would hide."""
        chosen, newer, summaries = [], set[str](), [self._summary(*each) for each in self._complete()]
        for summary in summaries:
            if summary.plain and newer.isdisjoint(summary.plain):
                chosen.append(summary)
            newer |= summary.plain
        return chosen or summaries[:1]

    def _complete(self, sources: range | None = None) -> Iterator[tuple[int, str]]:
        for source in sources or range(len(self.stores)):
            folders = (folder for folder in self._folders(source) if self._only in (None, folder))
            yield from ((source, folder) for folder in folders if self._read(source, folder))

    def _readable(self, sources: range | None = None) -> Iterator[Summary]:
        for source, folder in self._complete(sources):
            try:
                yield self._summary(source, folder)
            except layout.Damaged as error:
                _log.warning("%s", error)

    def _summary(self, source: int, folder: str) -> Summary:
        if isinstance(found := self._read(source, folder), Summary):
            return found
        raise cast(layout.Damaged, found)

    def _folders(self, source: int) -> list[str]:
        return layout.folders(self._listing(source))

    def _listing(self, source: int) -> Sequence[str]:
        """Never of the folders' files, of which each rank has some."""
        if source not in self._names:
            self._names[source] = self.stores[source].names()
        return self._names[source]

    def _read(self, source: int, folder: str) -> Summary | layout.Damaged | None:
        if (source, folder) not in self._manifests:
            try:
                manifest = layout.find_manifest(self.stores[source], folder)
                self._manifests[source, folder] = manifest and _summarise(source, folder, manifest)
            except layout.Damaged as error:
                self._manifests[source, folder] = error
        return self._manifests[source, folder]


def _summarise(source: int, folder: str, manifest: layout.Manifest) -> Summary:
    objects, plain = frozenset(manifest["objects"]), frozenset(manifest["plain"])
    nan, awaited, borrows = map(frozenset, (manifest["nan"], manifest["awaited"], manifest["borrows"]))
    return Summary(source, folder, objects | plain, objects, plain, nan, awaited, borrows, manifest["id"])
