"""What `gang.download` can fetch, and how the nodes come to have the same."""

import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...gang.errors import GangError
from ...gang.plain import readable
from ..store import BlobStore
from .bucket import BucketSource
from .disk import DiskSource
from .hub import HubSource
from .source import Source
from .web import WebSource

VERSION = 1
# pathlib takes one of the two slashes away.
URL = re.compile(r"(?P<scheme>[a-z][a-z\d+.-]*)://?(?P<rest>.*)", re.IGNORECASE | re.DOTALL)
USAGE = (
    "gang.download takes 's3://bucket/key', 'hf://owner/model', 'hf://datasets/owner/name', 'https://...' "
    "or a path, and got {}. To fetch from anywhere else, give gang.once_per_node a function that does it."
)


@dataclass(frozen=True)
class Pins:
    """What the first node found at an address. `earlier` are the stores of the runs that the gang resumes."""

    own: Any  # a store that can `create`
    earlier: Sequence[BlobStore]
    job: str  # tells the attempts apart

    def revision(self, address: str, look_up: Callable[[], str]) -> str:
        """For the whole training, since an old revision can still be fetched."""
        key = _key("revision", address)
        found = next(filter(None, (_read(store, key) for store in (self.own, *self.earlier))), None)
        return found or self._claim(key, look_up())

    def require_same(self, source: Source, digest: str) -> None:
        """For one attempt, since old contents are gone once they have changed."""
        if self._claim(_key(f"contents/{self.job}", source.address), digest) != digest:
            raise GangError(
                f"{source} is not what another node of this gang got: it has changed since, or it differs "
                "between machines. Keep it as it is while the gang runs. `resume` or @retry fetches it anew."
            )

    def _claim(self, key: str, value: str) -> str:
        while (found := _read(self.own, key)) is None:
            self.own.create(key, json.dumps({"version": VERSION, "value": value}).encode())
        return found


def source_of(url: object, s3_client: Callable[[], Any], pins: Pins) -> Source:
    if not isinstance(url, str | os.PathLike) or not (text := os.fsdecode(url).strip()):
        raise GangError(USAGE.format(repr(url)))
    if not (found := URL.fullmatch(text)):
        return DiskSource(text)
    scheme, rest = found["scheme"].lower(), found["rest"]
    if scheme == "s3":
        return BucketSource(rest, s3_client)
    if scheme == "hf":
        return HubSource(rest, pins.revision)
    if scheme in ("https", "http"):
        return WebSource(f"{scheme}://{rest}")
    raise GangError(USAGE.format(f"a URL of {scheme}://"))


def _key(kind: str, address: str) -> str:
    # An address may hold a password or a signature.
    return f"{kind}/{hashlib.sha256(os.fsencode(address)).hexdigest()}.json"


def _read(store: BlobStore, key: str) -> str | None:
    with suppress(FileNotFoundError):
        store.get(key, content := io.BytesIO())
        return str(readable(json.loads(content.getvalue()), VERSION, "a download's version")["value"])
    return None
