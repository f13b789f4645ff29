"""The checkpoints of a gang as a series: which to restore from, and which to keep."""

import io
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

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
    files: frozenset[str]  # that hold its data


class History:
    """The first of `stores` is the gang's own. The others hold older checkpoints, and are only read.

    `which` narrows them to the checkpoints with a tag, or to the one with an id.
    `hold` gets what `require` finds.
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
        self._summaries: dict[tuple[int, str], Summary] = {}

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

    def turned_to_nan(self, keys: Collection[str]) -> str | None:
        """The first of these tensors with NaN that had none when last saved."""
        last = {name: each for each in reversed([*self._readable()] if keys else []) for name in each.names}
        return next((k for k in keys if (each := last.get(layout.name_of(k))) and k not in each.nan), None)

    def begin(self) -> str:
        """Clear away unfinished checkpoints, and open a folder for a new one. No write may be running."""
        keys = self._prune(keep=None)
        # The random part keeps this write apart from one by a node that is cut off but still alive.
        folder = f"{layout.FORMAT.next_number(keys)}-{os.urandom(4).hex()}"
        self.mark(folder)
        return folder

    def mark(self, folder: str) -> None:
        """Unfinished puts are not listed, so without this their folder could not be found and pruned."""
        self.stores[0].put(f"{folder}/started", io.BytesIO())

    def commit(self, folder: str, manifest: layout.Manifest, keep: int) -> None:
        """Complete a checkpoint whose data is stored."""
        self._lineage.commit(f"{folder}/{layout.MANIFEST}", layout.encode(manifest))
        self._remember(0, folder, manifest)
        self._prune(keep)

    def _prune(self, keep: int | None) -> list[str]:
        """Also delete each checkpoint whose names are all in `keep` newer ones. Returns the keys before."""
        keys, kept = self.stores[0].list(), list[Summary]()
        folders, held = list(map(layout.folder_of, layout.FORMAT.manifests(keys))), self._lineage.held(keys)
        for summary in list(self._readable(iter([(0, folder) for folder in folders]))):
            if (
                keep is None
                or sum(newer.names >= summary.names for newer in kept) < keep
                or summary.folder in held
            ):
                kept.append(summary)
            else:
                folders.remove(self._summaries.pop((0, summary.folder)).folder)
        needed = {key for key in keys if layout.folder_of(key) in folders}
        self._lineage.prune(keys, needed.union(*(summary.files for summary in kept)))
        return keys

    def _with_plain_values(self) -> list[Summary]:
        """The newest checkpoint with plain values, and older ones whose values it would hide."""
        chosen, newer, summaries = [], set[str](), [self._summary(*each) for each in self._complete()]
        for summary in summaries:
            if summary.plain and newer.isdisjoint(summary.plain):
                chosen.append(summary)
            newer |= summary.plain
        return chosen or summaries[:1]

    def _complete(self) -> Iterator[tuple[int, str]]:
        found = ((source, layout.folder_of(key)) for source, key in self._lineage)
        return (each for each in found if self._only in (None, each[1]))

    def _readable(self, among: Iterator[tuple[int, str]] | None = None) -> Iterator[Summary]:
        for source, folder in among or self._complete():
            try:
                yield self._summary(source, folder)
            except layout.Damaged as error:
                _log.warning("%s", error)

    def _summary(self, source: int, folder: str) -> Summary:
        if (source, folder) not in self._summaries:
            self._remember(source, folder, layout.read_manifest(self.stores[source], folder))
        return self._summaries[source, folder]

    def _remember(self, source: int, folder: str, manifest: layout.Manifest) -> None:
        objects, plain = manifest["objects"], manifest["plain"]
        files = {layout.file_of(chunk, folder) for _, chunk in layout.chunks(manifest)}
        sets = objects + plain, objects, plain, manifest["nan"], manifest["awaited"], files
        self._summaries[source, folder] = Summary(source, folder, *map(frozenset, sets))
