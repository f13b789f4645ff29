"""`gang.download`, `gang.once_per_node` and large artifacts: work that one rank does for its node.

Whichever rank takes a lock first does the work, and renames the result into place. The node's scratch
directory outlasts a restart, and the lock ends with its process.
"""

import fcntl
import functools
import hashlib
import json
import os
import pickle
import shutil
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

from metaflow import FlowSpec

from .. import internals
from ..frameworks.cluster import Cluster
from ..frameworks.torch import torch_contents
from ..gang.errors import GangError, PeerError
from ..gang.framework import Framework
from ..gang.node.rank_link import RankLink
from ..gang.topology import Topology
from ..storage import download
from ..storage.contents import digest_of
from ..storage.outages import CLIENT_CONFIG
from ..storage.store import BlobStore
from . import artifacts, checkpoint_places

T = TypeVar("T")
_PLAIN = list, tuple, set, frozenset, dict, range, slice


class Preparations:
    def __init__(
        self,
        scratch: Mapping[str, str],
        topology: Topology,
        link: RankLink,
        framework: Framework,
        folders: Mapping[str, Path],
        checkpoint_urls: Sequence[str],
        job: str,
    ) -> None:
        """`scratch` has the `path` of the machine's directory or an `error`, and this node's `slot` in it.

        `folders` are those that the rank has opened so far.
        """
        self._folders, self._checkpoint_urls, self._job = folders, checkpoint_urls, job
        self._scratch, self._topology, self._link = scratch, topology, link
        self._calls: Counter[str] = Counter()
        self._has_collectives = type(framework) is not Framework
        # In a cluster only rank 0 runs the body, and so does one rank inside a function of once_per_node.
        self._is_alone, self._is_inside = isinstance(framework, Cluster), False

    def download(self, url: str | os.PathLike[str]) -> Path:
        own, *earlier = map(_store_of_pins, self._checkpoint_urls)
        source = download.source_of(url, _s3_client, pins := download.Pins(own, earlier, self._job))
        path = (slot := self._slot(source.address)) / source.name
        with self._turn(slot, then_pause=self._has_collectives):
            if not path.exists():
                shutil.rmtree(partial := slot.with_suffix(".partial"), ignore_errors=True)
                partial.mkdir()
                pins.require_same(source, source.fetch(partial / path.name))
                partial.rename(slot)
        return path

    def load_artifact(self, digest: str, size: int, fetch: Callable[[], Any]) -> Any:
        is_shared = self._topology.local_world_size > 1 and not self._is_alone and "path" in self._scratch
        if not is_shared or size < artifacts.LARGE_BYTES:
            return fetch()
        with suppress(OSError):  # such as a disk too full even for a lock
            return self._load_shared(self._slot(f"artifact {digest}"), fetch)
        return fetch()

    def _load_shared(self, slot: Path, fetch: Callable[[], Any]) -> Any:
        with self._turn(slot, then_pause=False):
            if not (slot.exists() or (refused := slot.with_suffix(".refused")).exists()):
                if not artifacts.publish(value := fetch(), slot):
                    with suppress(OSError):
                        refused.touch()
                    return value
                del value
        return artifacts.read(slot) if slot.exists() else fetch()

    def once_per_node(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        if not callable(function):
            raise GangError(
                f"gang.once_per_node takes a function, and got a {type(function).__name__}. "
                "Write once_per_node(prepare, x), not once_per_node(prepare(x))."
            )
        if self._is_inside:
            return function(*args, **kwargs)
        if not self._link.is_steps_thread():
            raise GangError(
                "gang.once_per_node was called from a thread or a worker process, where the ranks' calls "
                "have no common order. Call it in the step, and start the threads inside the function."
            )
        # Ranks match their calls by the place in the code, since equal objects may pickle differently.
        caller = sys._getframe(2)
        place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        self._calls[place] += 1
        slot = self._slot(f"{self._topology.restart_count} {place} {self._calls[place]}")
        with self._turn(slot, then_pause=True):
            _require_same_arguments(slot.with_suffix(".arguments"), [args, kwargs, _written_into(function)])
            if slot.exists():
                return self._read(slot)  # type: ignore[no-any-return]
            self._write(slot, failure="the process ended")
            try:
                return self._run_or_recall(slot, place, function, args, kwargs)  # type: ignore[no-any-return]
            except Exception as error:
                self._write(slot, failure=traceback.format_exception_only(error)[-1].strip())
                raise

    def _run_or_recall(self, slot: Path, place: str, function: Any, args: Any, kwargs: Any) -> Any:
        """A call that was made before a restart is not made again, unless the step itself repeats it."""
        kept = self._slot(
            fingerprint((place, self._shares(), function, args, kwargs)) or os.urandom(16).hex()
        )
        repeated, this_round = (
            kept.with_suffix(f".{end}") for end in ("again", self._topology.restart_count)
        )
        if this_round.exists():
            repeated.touch()
        this_round.touch()
        written, before = kept.with_suffix(".files"), self._files_in_folders()
        # A restart may have set a folder back.
        if kept.exists() and not repeated.exists() and before.keys() >= set(json.loads(written.read_text())):
            result = self._read(kept)
        else:
            # Nodes on one machine take turns, since the function may write to a fixed path.
            with _locked(Path(self._scratch["path"], "lock")):
                self._is_inside = True
                try:
                    result = function(*args, **kwargs)
                finally:
                    self._is_inside = False
            changed = self._files_in_folders().items() - before.items()
            written.write_text(json.dumps([file for file, _ in changed]))
            self._write(kept, result=result)
        os.link(kept, partial := slot.with_suffix(".partial"))
        partial.replace(slot)
        return result

    def _shares(self) -> str:
        """Each share of the items that this machine has had. Work for one may overwrite that for the last."""
        file, own = self._slot("shares"), f" {self._topology.node_rank}/{self._topology.num_nodes}"
        with file.open("a+") as shares:
            shares.seek(0)
            if not shares.read().endswith(own):
                shares.write(own)
        return file.read_text()

    def _files_in_folders(self) -> dict[str, int]:
        """Each as its size and path, with the time of its last change."""
        found = {}
        for folder in list(self._folders.values()):
            for directory, _, names in os.walk(folder):
                for name in names:
                    with suppress(OSError):
                        status = os.lstat(path := os.path.join(directory, name))
                        found[f"{status.st_size} {path}"] = status.st_mtime_ns
        return found

    def _write(self, slot: Path, result: Any = None, failure: str = "") -> None:
        with (partial := slot.with_suffix(".partial")).open("wb") as file:
            try:
                pickle.dump((result, failure, self._topology.rank), file)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise GangError(
                    f"The result of the function given to gang.once_per_node cannot be pickled for the "
                    f"node's other ranks: {error}. Return a path or plain values, and open it in each rank."
                ) from None
        partial.replace(slot)

    def _read(self, slot: Path) -> Any:
        with slot.open("rb") as file:
            result, failure, rank = pickle.load(file)
        if failure:
            raise PeerError(f"gang.once_per_node failed on rank {rank}: {failure}", rank)
        return result

    def _slot(self, name: str) -> Path:
        if "error" in self._scratch:
            raise GangError(self._scratch["error"])
        (directory := Path(self._scratch["path"], self._scratch["slot"])).mkdir(exist_ok=True)
        return directory / hashlib.sha256(os.fsencode(name)).hexdigest()[:24]

    @contextmanager
    def _turn(self, slot: Path, then_pause: bool) -> Iterator[None]:
        then_pause &= not (self._is_alone or self._is_inside)
        with self._link.preparing(then_pause), _locked(slot.with_suffix(".lock")):
            yield


@functools.cache
def _store_of_pins(checkpoint_url: str) -> BlobStore:
    return checkpoint_places.open_store(checkpoint_places.beside(checkpoint_url, "downloads"))


def _s3_client() -> Any:
    assert checkpoint_places.patience
    return checkpoint_places.patience.lend_to(
        internals.s3_client(download.bucket.CONNECTIONS, **CLIENT_CONFIG)
    )


def _written_into(function: Any) -> list[Any]:
    """The arguments that a partial or a lambda holds.

    Not a `def`'s variables, which may differ with no harm: a rank to print, or a time to count from.
    """
    if isinstance(function, functools.partial):
        return [function.args, function.keywords, _written_into(function.func)]
    if not isinstance(function, FunctionType) or function.__name__ != "<lambda>":
        return []
    held = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            held.append(cell.cell_contents)
    return held


def _require_same_arguments(record: Path, arguments: list[Any]) -> None:
    """Otherwise the result would be that of whichever rank happened to come first."""

    def plain(value: Any) -> Any:
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            return torch_contents.Essence()(value)
        is_plain = type(value) in _PLAIN or isinstance(value, Path | type | FunctionType)
        return value if is_plain or hasattr(type(value), "__array_interface__") else ()

    own = str(digest_of(arguments, plain))
    if not record.exists():
        record.write_text(own)
    elif record.read_text() != own:
        raise GangError(
            "The ranks of a node gave gang.once_per_node different arguments, or a lambda with different "
            "variables, but all get one result. Pass only what is the same on the node, such as "
            "gang.node_rank, or call the function in each rank."
        )


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough if the work has forked.


def fingerprint(call: object) -> str | None:
    """Equal in a later round if the call has the same inputs. None if they cannot be pickled."""
    return digest_of(call, _described)


def _names_in(code: CodeType) -> list[str]:
    """Also in its comprehensions and inner functions."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _described(value: Any) -> Any:
    """What stands for the things that pickle takes by name alone, or not at all."""
    if isinstance(value, FunctionType):
        code, captured = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        scopes = [value.__globals__, *(vars(each) for each in captured if isinstance(each, FlowSpec))]
        named = [scope.get(name) for scope in scopes for name in _names_in(code)]
        plain = [each for each in named if isinstance(each, (int, float, str, Path))]
        # One by one, so that a dict of clients, which cannot be pickled, drops out alone.
        plain += [digest_of(each) or "" for each in named if type(each) in _PLAIN]
        place = f"{code.co_filename}:{code.co_firstlineno}:{code.co_name}"
        return place, captured, value.__defaults__, value.__kwdefaults__, plain
    if isinstance(value, ModuleType):
        return value.__name__
    is_ours = isinstance(value, FlowSpec) or type(value).__module__ == f"{__package__}.gang"
    return type(value).__name__ if is_ours else value
