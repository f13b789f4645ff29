"""Ends a forked child after its threads and exit handlers, but before the interpreter is taken apart.

Freeing torch means copying every page that the child shares: 150 MB and half a second for each.
"""

import atexit
import contextlib
import gc
import io
import os
import sys
from collections.abc import Iterator

# Their finalizers only release what the kernel releases anyway.
NOTHING_TO_FINISH = {"builtins", "asyncio", "_asyncio", "socket", "subprocess", "metaflow"}


@contextlib.contextmanager
def quick_exit() -> Iterator[None]:
    """Enter before any other exit handler is registered, so that ours runs last."""
    statuses: list[int] = []
    atexit.register(lambda: _leave(statuses[0]) if statuses else None)
    try:
        yield
    except SystemExit as request:
        if isinstance(request.code, int | None):
            statuses.append(request.code or 0)
        raise


def _leave(status: int) -> None:
    # The collector lists only what was made since the fork server froze its heap.
    alive = gc.get_objects()
    if any(map(_needs_shutdown, set(map(type, alive)))):
        return
    files = [found for found in alive if issubclass(type(found), io.IOBase)]
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    for file in sorted(files, key=_depth):
        with contextlib.suppress(Exception):
            if file.writable():
                file.close()
    os._exit(status)


def _needs_shutdown(kind: type) -> bool:
    """A writer that was left open may finish its work in `__del__`."""
    package = str(getattr(kind, "__module__", "")).partition(".")[0]
    return hasattr(kind, "__del__") and not issubclass(kind, io.IOBase) and package not in NOTHING_TO_FINISH


def _depth(file: io.IOBase) -> int:
    """Text closes before the compressor under it, and that before its file."""
    if isinstance(file, io.TextIOWrapper):
        return 0
    if isinstance(file, io.BufferedWriter | io.BufferedRandom) and isinstance(file.raw, io.FileIO):
        return 2
    return 3 if isinstance(file, io.FileIO) else 1
