"""The checkpoints of a gang as a series: which to restore from, and which to keep."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...gang.errors import GangError
from ...storage.store import BlobStore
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
    """

    def __init__(self, stores: Sequence[BlobStore], which: str | None = None) -> None:
        self._roots, self._which = stores, which
        self._only = which if isinstance(which, str) and layout.FOLDER.fullmatch(which) else None
        self.stores = list(stores)
        if self._only:
            # The id may be that of a checkpoint with a tag.
            self.stores = [
                next((each for each in layout.series(store).values() if which in layout.folders(each)), store)
                for store in stores
            ]
        elif which is not None:
            self.stores = [layout.Tagged(store, which) for store in stores]
        self._summaries: dict[tuple[int, str], Summary] = {}

    def require(self, wanted: Collection[str]) -> list[Summary]:
        """As `choose`, where it is an error to find nothing."""
        if chosen := self.choose(wanted):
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
        after = max(layout.folders(self.stores[0]), default=None)
        self._delete(())
        return layout.begin(self.stores[0], after)

    def commit(self, folder: str, manifest: layout.Manifest, keep: int) -> None:
        """Complete a checkpoint, and delete each one whose names are all in `keep` newer ones."""
        layout.commit(self.stores[0], folder, manifest)
        self._remember(0, folder, manifest)
        self._delete(self._superseded(keep))

    def _with_plain_values(self) -> list[Summary]:
        """The newest checkpoint with plain values, and older ones whose values it would hide."""
        self.newest_names()  # raises if the newest is damaged
        chosen, newer, summaries = [], set[str](), list(self._readable())
        for summary in summaries:
            if summary.plain and newer.isdisjoint(summary.plain):
                chosen.append(summary)
            newer |= summary.plain
        return chosen or summaries[:1]

    def _superseded(self, keep: int) -> Iterator[str]:
        kept: list[Summary] = []
        for summary in self._readable(sources=1):
            if sum(newer.names >= summary.names for newer in kept) < keep:
                kept.append(summary)
            else:
                yield summary.folder

    def _delete(self, folders: Iterable[str]) -> None:
        store = self.stores[0]
        try:
            for folder in folders:
                layout.retire(store, folder)
                self._summaries.pop((0, folder), None)
            layout.clear(store, lambda: {file for each in self._readable(sources=1) for file in each.files})
        except Exception as error:
            # Wasted space is no reason to stop a gang, and the next save tries again.
            _log.warning("Old checkpoints in %s could not be deleted: %s", store, error)

    def _complete(self, sources: int | None = None) -> Iterator[tuple[int, str]]:
        for source, store in enumerate(self.stores[:sources]):
            for folder, complete in layout.folders(store).items():
                if complete and self._only in (None, folder):
                    yield source, folder

    def _readable(self, sources: int | None = None) -> Iterator[Summary]:
        for source, folder in self._complete(sources):
            try:
                yield self._summary(source, folder)
            except GangError as error:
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
