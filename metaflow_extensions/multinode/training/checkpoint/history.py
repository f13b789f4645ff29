"""The checkpoints of a gang as a series: which to restore from, and which to keep."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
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
        if chosen := self.choose(wanted, for_training=False):
            return chosen
        tags = sorted({tag for store in self._roots for tag in layout.series(store) if tag})
        if self._which is None:
            asked = " without a tag" if tags else ""
            hint = "Check the run's id. Did that step call checkpoint()?"
        else:
            asked, hint = f" with the tag or id {self._which!r}", "Another run is given as FLOW/RUN/STEP."
        hint = f"Give one of the tags {tags}." if tags else hint
        raise GangError(f"There is no complete checkpoint{asked} in {self._roots[0]}. {hint}")

    def choose(self, wanted: Collection[str], for_training: bool) -> list[Summary]:
        """The newest checkpoint that has all the `wanted` names, or none if they are yet to be saved."""
        if not wanted:
            return self._with_plain_values()
        others = []
        for source, folder in self._complete():
            summary = self._summary(source, folder)
            if summary.names.issuperset(wanted):
                if for_training:
                    self._warn_of_hidden_values(summary, wanted)
                return [summary]
            others.append(summary)
        if not others:
            return []
        # A gang may save its best model and die before its first full checkpoint.
        is_early = all(each.names.isdisjoint(wanted) and each.awaited.issuperset(wanted) for each in others)
        if not (for_training and is_early):
            raise GangError(self._lack(wanted, others))
        _log.warning("%s Starting afresh.", self._lack(wanted, others))
        return []

    def newest_names(self) -> frozenset[str]:
        return next((self._summary(*newest).names for newest in self._complete()), frozenset())

    def turned_to_nan(self, keys: Sequence[str]) -> tuple[str, Summary] | None:
        """The first of these tensors with NaN that had none when last saved, and that checkpoint."""
        last: dict[str, Summary | None] = {}
        for key in keys:
            if (name := layout.name_of(key)) not in last:
                last[name] = next((each for each in self._readable() if name in each.names), None)
            if (summary := last[name]) and key not in summary.nan:
                return key, summary
        return None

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
        for newest in self._complete():
            self._summary(*newest)  # raises if it is damaged
            break
        chosen, newer = [], set[str]()
        summaries = list(self._readable())
        for summary in summaries:
            if summary.plain and newer.isdisjoint(summary.plain):
                chosen.append(summary)
            newer |= summary.plain
        return chosen or summaries[:1]

    def _warn_of_hidden_values(self, chosen: Summary, wanted: Collection[str]) -> None:
        for other in self._readable(sources=chosen.source + 1):
            if other.names.issuperset(wanted) and (hidden := other.plain - chosen.names):
                _log.warning(
                    "Checkpoint %s is the newest with %s, but lacks %s, which an older one has. If it is not "
                    "meant to replace that one, save it under other names, as in checkpoint(best=model).",
                    *(chosen.folder, sorted(wanted), sorted(hidden)),
                )
                return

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
        sets = (
            manifest["objects"] + manifest["plain"],
            manifest["plain"],
            manifest["nan"],
            manifest["awaited"],
            {layout.file_of(chunk, folder) for _, chunk in layout.chunks(manifest)},
        )
        self._summaries[source, folder] = Summary(source, folder, *map(frozenset, sets))

    def _lack(self, wanted: Collection[str], others: list[Summary]) -> str:
        closest = max(others, key=lambda summary: len(summary.names.intersection(wanted)))
        return (
            f"No checkpoint has all of {sorted(wanted)}: {closest.folder} in {self.stores[closest.source]} "
            f"has no '{min(set(wanted) - closest.names)}', only {sorted(closest.names)}. "
            "Restore under the names that one call of checkpoint() was given."
        )
