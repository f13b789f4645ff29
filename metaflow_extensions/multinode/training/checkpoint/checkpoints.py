"""Save and restore a gang's training state."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from ...gang.errors import GangError
from ...gang.topology import Topology
from . import layout, writing
from .exchange import Exchange
from .objects import check_target, is_stateful
from .randomness import GlobalRandomness
from .reading import Reader
from .store import BlobStore

# Not an identifier, so no value of the user's can have this name.
_RANDOMNESS = "@random"


class Checkpoints:
    """One rank's handle on its gang's checkpoints. All ranks make the same calls, in the same order.

    The newest `keep` checkpoints stay in `store`. `fallbacks` are the stores of the runs that this one
    resumes, newest first, and are only read. `runs` names the run of `store` and of each fallback, for the
    line that a restore prints. No process group is needed or created.
    """

    def __init__(
        self,
        topology: Topology,
        store: BlobStore,
        fallbacks: Sequence[BlobStore] = (),
        keep: int = 2,
        *,
        runs: Sequence[str] = (),
    ) -> None:
        if type(keep) is not int or keep < 1:
            raise GangError(f"Cannot keep {keep!r} checkpoints. Give a whole number, 1 or more.")
        self._topology = topology
        self._store = store
        self._sources = (store, *fallbacks)
        self._keep = keep
        self._runs = runs
        self._exchange = Exchange(topology)
        self._randomness = GlobalRandomness(topology.device)
        self._pending: Future[None] | None = None

    def save(self, /, background: bool = False, **values: Any) -> None:
        """Store stateful objects and plain values, after any save that is still running.

        In the `background`, this returns once the rank has copied its share to host memory.
        """
        _check_values(background, values)
        self.wait()
        kinds = {name: is_stateful(values[name]) for name in sorted(values)}
        everything = {name: values[name] for name in kinds} | {_RANDOMNESS: self._randomness}
        pieces, delegated = writing.plan(self._topology, everything)
        if not background:
            self._settle_gpu()
            self._write(kinds, pieces, delegated)
            return
        pieces = [piece.snapshot() for piece in pieces]
        done: Future[None] = Future()

        def write() -> None:
            try:
                try:
                    self._write(kinds, pieces, delegated)
                finally:
                    # Before wait() returns, or the next snapshot could be taken beside this one.
                    pieces.clear()
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(None)

        # A daemon, because a rank that has failed must not stay alive waiting for its peers.
        threading.Thread(target=write, name="multinode-checkpoint", daemon=True).start()
        self._pending = done

    def wait(self) -> None:
        """Return once the background save, if any, is complete for the whole gang, or raise its error."""
        if self._pending is not None:
            error = self._pending.exception()
            self._pending = None
            if error is not None:
                raise error

    def restore(self, /, **objects: Any) -> dict[str, Any]:
        """Load `objects` in place from the newest complete checkpoint, and return its plain values.

        With any object, and at the same world size, the global random generators are restored too.
        Without a checkpoint nothing changes and the result is {}.
        """
        for name, target in objects.items():
            check_target(name, target)
        self.wait()
        # One rank chooses, so that all read the same checkpoint whatever each would have listed.
        found = self._exchange.run("restore()", lambda: None, lambda _: self._find_latest(), opens=True)
        if found is None:
            return {}
        topology, (source, folder) = self._topology, found
        reader = Reader(self._sources[source], folder, topology.rank, topology.world_size, topology.device)
        self._settle_gpu()
        plain = reader.restore(objects)
        self._settle_gpu()
        if objects and reader.same_size:
            reader.load_into(_RANDOMNESS, self._randomness)
        if topology.is_main:
            origin = f"of run {self._runs[source]}" if self._runs else f"in {self._sources[source]}"
            print(f"Restored checkpoint {folder} {origin}. To start afresh, use `run` instead of `resume`.")
        return plain

    def _settle_gpu(self) -> None:
        """Threads copy the tensors on the default stream, which does not wait for the caller's own."""
        if self._topology.device != "cpu":
            torch.cuda.synchronize(self._topology.device)

    def _find_latest(self) -> tuple[int, str] | None:
        for source, store in enumerate(self._sources):
            if folder := layout.latest(store):
                return source, folder
        return None

    def _write(self, kinds: Mapping[str, bool], pieces: list[writing.Piece], delegated: list[str]) -> None:
        topology, store = self._topology, self._store
        call = f"checkpoint({', '.join(kinds)})"
        digests: dict[str, str] = {}

        def hash_private() -> None:
            if topology.world_size > 1:
                digests.update((piece.key, piece.digest()) for piece in pieces if piece.private)

        folder, main_digests = self._exchange.run(
            call, hash_private, lambda _: (layout.begin(store), digests), opens=True
        )

        def write_data() -> layout.Tables:
            # What equals rank 0's is stored once, by rank 0.
            same = (
                set()
                if topology.is_main
                else {key for key in digests if digests[key] == main_digests.get(key)}
            )
            return writing.write(store, folder, topology.rank, [p for p in pieces if p.key not in same])

        def commit(reports: list[layout.Tables]) -> None:
            manifest = layout.Manifest(
                version=layout.VERSION,
                world_size=topology.world_size,
                objects=[name for name, stateful in kinds.items() if stateful],
                plain=[name for name, stateful in kinds.items() if not stateful],
                tables=writing.merge(reports, delegated),
            )
            layout.commit(store, folder, manifest)
            layout.prune(store, self._keep)

        self._exchange.run(call, write_data, commit, opens=False)


def load_checkpoint(store: BlobStore, /, *fallbacks: BlobStore, **objects: Any) -> dict[str, Any]:
    """Load the newest complete checkpoint into `objects`, in one process, and return rank 0's plain values.

    The stores are searched in order. Unlike `restore`, this raises when there is no checkpoint, and leaves
    the random generators alone.
    """
    for name, target in objects.items():
        check_target(name, target)
    for source in (store, *fallbacks):
        if folder := layout.latest(source):
            return Reader(source, folder).restore(objects)
    raise GangError(f"There is no complete checkpoint in {store}. Did that step call checkpoint()?")


def _check_values(background: object, values: Mapping[str, object]) -> None:
    if not isinstance(background, bool):
        raise GangError(
            f"background must be True or False, not a {type(background).__name__}. "
            "Give values by name, as in checkpoint(model=model, step=5)."
        )
    if not values:
        raise GangError("There is nothing to save. Name the values, as in checkpoint(model=model, step=5).")
    for name in values:
        if not name.isidentifier():
            raise GangError(f"{name!r} cannot name a value in a checkpoint. Use a Python identifier.")
