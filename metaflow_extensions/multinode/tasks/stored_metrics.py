"""What a gang has given `gang.log`, as a later step or a notebook reads it."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..gang.metrics import logbook
from ..storage.store import THREADS, BlobStore
from .checkpoint_places import beside, open_store
from .stored_checkpoints import checkpoint_urls_of


def read_metrics(source: Any) -> dict[str, list[tuple[int, float]]]:
    """The numbers from `gang.log` of a running or ended gang, as `{name: [(step, value), ...]}`.

    `source` is as for `load_checkpoint`. Each name comes from the lowest rank that logs it, with one value a
    step: what a restart, a retry or a `resume` logs again replaces what was there.
    """
    stores = [open_store(beside(url, "metrics")) for url in reversed(checkpoint_urls_of(source))]

    def read(place: tuple[BlobStore, str]) -> tuple[str, Any]:
        store, key = place
        store.get(key, content := io.BytesIO())
        return f"{store}/{key}", json.loads(content.getvalue())

    with ThreadPoolExecutor(THREADS) as pool:
        return logbook.combine(
            pool.map(read, [(store, key) for store in stores for key in sorted(store.list())])
        )
