"""Metaflow's stored log lines: `[MFLOG|0|time|source|id]text`."""

import itertools
from collections.abc import Iterable
from datetime import datetime, timezone

# An id that starts with this marks a line that belongs in the node's log, but not on the console.
STORE_ONLY_ID = b"~"
_ids = itertools.count()


def stamp(lines: Iterable[bytes], *, store_only: bool = False) -> list[bytes]:
    """Readers sort by time and then by id, so ids count up."""
    now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%f").encode()
    mark = STORE_ONLY_ID if store_only else b""
    return [b"[MFLOG|0|%sZ|task|%s%012d]%s\n" % (now, mark, next(_ids), line) for line in lines]


def for_console(stamped: bytes, node: int) -> bytes | None:
    """A rank's line has its tag. Any other gets its node's."""
    header, _, text = stamped.partition(b"]")
    if header.rpartition(b"|")[2].startswith(STORE_ONLY_ID):
        return None
    return stamped if text.startswith(b"[rank ") else b"%s][node %d] %s" % (header, node, text)


def text_of(stamped: bytes) -> bytes:
    return stamped.partition(b"]")[2]
