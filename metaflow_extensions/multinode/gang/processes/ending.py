"""How a child of the fork server ends: as any Python program does, but sooner where that loses nothing.

Taking a forked interpreter apart copies every page of torch that it shares: 150 MB and half a second each.
"""

import atexit
import ctypes
import fcntl
import gc
import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FunctionType, ModuleType

# Their finalizers only release what the kernel releases anyway.
NOTHING_TO_FINISH = {"builtins", "asyncio", "_asyncio", "socket", "subprocess", "metaflow"}
_last_words: dict[int, Callable[[], None]] = {}  # by process, since a fork inherits them
_inherited_libraries: set[bytes] = set()


def note_libraries() -> None:
    """In the fork server. Under LD_PRELOAD none counts as its own, since a profiler reports at the exit."""
    if not os.environ.get("LD_PRELOAD"):
        _inherited_libraries.update(_libraries())


def after_exit_handlers(callback: Callable[[], None]) -> None:
    """Call it once this process's threads have ended, and every `atexit` handler has run."""
    _last_words[os.getpid()] = callback


@contextmanager
def orderly(may_hurry: bool) -> Iterator[None]:
    """Enter before any other exit handler is registered, so that ours runs last."""
    statuses: list[int] = []
    atexit.register(lambda: _leave(statuses[0] if statuses and may_hurry else None))
    try:
        yield
    except SystemExit as request:
        if isinstance(request.code, int | None):
            statuses.append(request.code or 0)
        raise


def written_descriptors() -> set[int]:
    """Those of the files on disk that are open for writing, in Python or in a native library."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            file, mode = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if descriptor > 2 and stat.S_ISREG(file.st_mode) and file.st_nlink and mode != os.O_RDONLY:
                found.add(descriptor)
    return found


def flush_files() -> set[int]:
    """Python's and C's, since the collector may close a file before its buffer. Returns the native ones."""
    ctypes.CDLL(None).fflush(None)
    written, pythons = written_descriptors(), set()
    for file in _files() if written else ():
        with suppress(OSError, ValueError, AttributeError):
            if (descriptor := file.fileno()) in written:
                pythons.add(descriptor)
                file.flush()
    return written - pythons


def _leave(status: int | None) -> None:
    native = flush_files()
    if last_words := _last_words.get(os.getpid()):
        last_words()
    # The collector lists only what was made since the fork server froze its heap.
    if status is None or native or any(map(_needs_shutdown, set(map(type, gc.get_objects())))):
        sys.modules[f"{__name__}.release"] = _Release("release")
        return
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    for file in _files():
        with suppress(Exception):
            if file.writable():
                file.close()
    # The native exit handlers of the user's libraries count. torch's only take it apart, for 0.2 s.
    if last_words and _libraries() - _inherited_libraries:
        ctypes.PyDLL(None).exit(status)
    ctypes.CDLL(None).fflush(None)
    os._exit(status)


class _Release(ModuleType):
    """Frees the objects in the flow file's variables, newest first, once Python has halted all threads.

    Our threads keep them alive, so they would go only after the modules that their finalizers need.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._variables = vars(sys.modules["__main__"])

    def __del__(self) -> None:
        for name in reversed([*self._variables]):
            if not issubclass(type(self._variables[name]), ModuleType | FunctionType | type | str | int):
                self._variables[name] = None
        gc.collect()


def _libraries() -> set[bytes]:
    """The files whose code is mapped, but for Python's and libc's own. Without /proc, an unknown one."""
    try:
        mapped = re.findall(rb" r-xp [^/\n]*(/.*)", Path("/proc/self/maps").read_bytes())
    except OSError:
        return {b"%d" % os.getpid()}
    return {path for path in mapped if b"/lib-dynload/" not in path and b"/libnss_" not in path}


def _needs_shutdown(kind: type) -> bool:
    """A writer that was left open may finish its work in `__del__`."""
    package = str(getattr(kind, "__module__", "")).partition(".")[0]
    return hasattr(kind, "__del__") and not issubclass(kind, io.IOBase) and package not in NOTHING_TO_FINISH


def _files() -> list[io.IOBase]:
    alive = gc.get_objects()
    kinds = {kind for kind in set(map(type, alive)) if issubclass(kind, io.IOBase)}
    return sorted((found for found in alive if type(found) in kinds), key=_depth)


def _depth(file: io.IOBase) -> int:
    """Text comes before the compressor under it, and that before its file."""
    if isinstance(file, io.TextIOWrapper):
        return 0
    if isinstance(file, io.BufferedWriter | io.BufferedRandom) and isinstance(file.raw, io.FileIO):
        return 2
    return 3 if isinstance(file, io.FileIO) else 1
