"""Numbered commits in a gang's store, and in those of the runs that it continues.

Checkpoints and folder snapshots are both kept this way, each with its own data format. Data is stored first,
and counts once a manifest names it. A manifest is written last and deleted first.
"""

import io
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from ..gang.errors import GangError
from .store import THREADS, BlobStore

Fence = Callable[[], None]  # raises on a machine that the gang has given up
Hold = Callable[[BlobStore, str], None]  # keeps a commit's directory in that store from being pruned

# A reader keeps writing new holds and deleting its old ones. So one that stays is a dead reader's, which the
# pruner can tell by its own clock.
HOLD = re.compile(r"hold\.(?P<directory>.+)\.[0-9a-f]{16}\.\d+")
RENEW_SECONDS, EXPIRY_SECONDS = 10.0, 120.0
_first_seen: dict[str, float] = {}  # by hold


def unfenced() -> None:
    """For a reader, and for a gang that replaces no machine."""


def unheld(store: BlobStore, directory: str) -> None:
    """For a gang's own commits, which only it prunes."""


class Holds(ExitStack):
    """What a reader takes inside this context is not pruned until it leaves, or dies."""

    def take(self, store: BlobStore, directory: str) -> None:
        """Read the manifest after this: if it is still there, so is all the data."""
        stem, is_done = f"hold.{directory}.{os.urandom(8).hex()}", threading.Event()

        def unless_refused(call: Callable[..., None], beat: int, *arguments: object) -> None:
            # A reader that may not write goes without, and finds out if something is missing.
            with suppress(Exception):
                call(f"{stem}.{beat}", *arguments)

        put, delete = partial(unless_refused, store.put), partial(unless_refused, store.delete)

        def renew() -> None:
            # Two stand at a time, since a listing may miss one that comes and one that goes meanwhile.
            for beat in itertools.count(1):
                if is_done.wait(RENEW_SECONDS):
                    break
                put(beat, io.BytesIO())
                if beat >= 2:
                    delete(beat - 2)
            for last in range(max(beat - 2, 0), beat):
                delete(last)

        put(0, io.BytesIO())
        (renewing := threading.Thread(target=renew, name="multinode-hold", daemon=True)).start()
        self.callback(renewing.join)
        self.callback(is_done.set)


@dataclass(frozen=True)
class Format:
    """Which keys are a format's own. Those of one commit have its `number`."""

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

    def held(self, keys: Collection[str]) -> set[str]:
        """The directories that live readers hold, by a listing of the own store."""
        now = time.monotonic()
        holds = {each[0]: each["directory"] for each in map(HOLD.fullmatch, keys) if each}
        dead = {key for key in holds if now - _first_seen.setdefault(key, now) > EXPIRY_SECONDS}
        if dead:
            self.discard(dead)
        return {directory for key, directory in holds.items() if key not in dead}

    def prune(self, keys: Collection[str], needed: Collection[str]) -> None:
        """Delete those of the own store's `keys` that are not `needed`. No upload may be under way."""
        garbage = {key for key in keys if self._format.owned.fullmatch(key) and key not in needed}
        if garbage and self.discard(manifests := self._format.manifests(garbage)):
            self.discard(garbage.difference(manifests))

    def discard(self, keys: Collection[str], store: BlobStore | None = None) -> bool:
        """Whether they are gone."""
        store = store or self._stores[0]
        if keys:
            self._fence()
        try:
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(store.delete, keys))
        except GangError:
            raise
        except Exception as error:
            # Wasted space is no reason to stop a gang, and the next commit tries again.
            self._warn(f"Warning: old files in {store} could not be deleted: {error}")
            return False
        return True


def run_of(url: str) -> str:
    """A gang's store is at .../<run>/<step>/<gang>."""
    return url.split("/")[-3]
