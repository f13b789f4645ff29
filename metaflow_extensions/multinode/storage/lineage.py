"""Numbered commits in a gang's store, and in those of the runs that it continues.

Checkpoints and folder snapshots are both kept this way, each with its own data format. Data is stored first,
and counts once a manifest names it. A manifest is written last and deleted first.
"""

import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ..gang.errors import GangError
from .store import THREADS, BlobStore

Fence = Callable[[], None]  # raises on a machine that the gang has given up


def unfenced() -> None:
    """For a reader, and for a gang that replaces no machine."""


@dataclass(frozen=True)
class Format:
    """Which keys are a format's own. Those of one commit have its `number`, and may have a `directory`."""

    manifest: re.Pattern[str]
    owned: re.Pattern[str]

    def manifests(self, keys: Collection[str]) -> list[str]:
        """Newest first."""
        return sorted(filter(self.manifest.fullmatch, keys), reverse=True)

    def next_number(self, keys: Collection[str]) -> str:
        numbers = (int(found["number"] or 0) for found in map(self.owned.fullmatch, keys) if found)
        return f"{max(numbers, default=0) + 1:08d}"


class Lineage:
    """The first of `stores` is the gang's own. The others are older, and are only read."""

    def __init__(
        self, format: Format, stores: Sequence[BlobStore], warn: Callable[[str], None], fence: Fence
    ) -> None:
        self._format, self._stores, self._warn, self._fence = format, stores, warn, fence

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """The index of its store and the key of each manifest, newest first."""
        for index, store in enumerate(self._stores):
            yield from ((index, key) for key in self._format.manifests(store.list()))

    def commit(self, key: str, manifest: bytes) -> None:
        self._fence()
        self._stores[0].put(key, io.BytesIO(manifest))

    def prune(self, keys: Collection[str], needed: Collection[str]) -> None:
        """Delete those of the own store's `keys` that are not `needed`. No upload may be under way."""
        owned = [found for found in map(self._format.owned.fullmatch, keys) if found]
        in_use = {found.groupdict().get("directory") for found in owned if found[0] in needed} | {None}
        garbage = {found[0]: found.groupdict().get("directory") for found in owned if found[0] not in needed}
        manifests = self._format.manifests(garbage)
        # A directory goes as a whole if it can, which also frees the uploads that a kill has left in it.
        data = {key if directory in in_use else str(directory) for key, directory in garbage.items()}
        if garbage:
            self.discard(manifests, data.difference(manifests))

    def discard(self, *batches: Collection[str], store: BlobStore | None = None) -> None:
        self._fence()
        store = store or self._stores[0]
        try:
            with ThreadPoolExecutor(THREADS) as pool:
                for batch in batches:
                    list(pool.map(store.delete, batch))
        except GangError:
            raise
        except Exception as error:
            # Wasted space is no reason to stop a gang, and the next commit tries again.
            self._warn(f"Warning: old files in {store} could not be deleted: {error}")


def run_of(url: str) -> str:
    """A gang's store is at .../<run>/<step>/<gang>."""
    return url.split("/")[-3]
