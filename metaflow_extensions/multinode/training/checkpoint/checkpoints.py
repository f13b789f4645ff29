"""Save and restore a gang's training state."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from ...gang.errors import GangError
from ...gang.topology import Topology
from ...storage.store import BlobStore
from ..randomness import GlobalRandomness
from . import layout
from .exchange import Exchange
from .history import History
from .matching import Namer
from .restoring import Restoration, check_target
from .saving import Saving


class Checkpoints:
    """One rank's handle on its gang's checkpoints. All ranks make the same calls, in the same order.

    The newest `keep` checkpoints of each set of names stay in `store`. `fallbacks` are the stores of the runs
    that this one resumes, newest first, and are only read. `runs` names the run of `store` and of each
    fallback, for the line that a restore prints. No process group is needed or created.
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
        self._sources = (store, *fallbacks)
        self._keep = keep
        self._runs = runs
        self._history = History(self._sources)
        self._namer = Namer()
        self._awaited: set[str] = set()
        self._warnings: set[str] = set()
        self._exchange = Exchange(topology)
        self._randomness = GlobalRandomness(topology.device)
        self._pending: Future[None] | None = None

    def save(self, /, background: bool = False, **values: Any) -> None:
        """Store stateful objects and plain values, after any save that is still running.

        In the `background`, this returns once the rank has copied what it holds to host memory.
        """
        _check_values(background, values)
        self.wait()
        values = dict(sorted(values.items()))
        call = f"checkpoint({', '.join(values)})"
        with self._exchange.guard(call):
            values[layout.RANDOMNESS] = self._randomness
            saving = Saving(self._topology, values, self._namer, self._awaited, self._warnings)
            self._settle_gpu()
            for piece in saving.pieces if background else ():
                piece.snapshot()
        finish = partial(saving.finish, call, self._exchange, self._history, self._sources[0], self._keep)
        if not background:
            return finish()
        done: Future[None] = Future()

        def write() -> None:
            try:
                try:
                    finish()
                finally:
                    # Before wait() returns, or the next snapshot could be taken beside this one.
                    saving.pieces.clear()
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
        """Load `objects` in place from the newest checkpoint that has them all, and return its plain values.

        With any object, and at the same world size, the global random generators are restored too.
        Without a checkpoint nothing changes and the result is {}.
        """
        self.wait()
        call, topology = "restore()", self._topology

        def report() -> list[str]:
            for name, target in objects.items():
                check_target(name, target)
            return list(objects)

        def choose(names: list[list[str]]) -> list[tuple[int, str]]:
            wanted = set[str]().union(*names)
            if not (chosen := self._history.choose(wanted, for_training=True)):
                self._awaited |= wanted
            return [(each.source, each.folder) for each in chosen]

        # One rank chooses, so that all read the same checkpoint whatever each would have listed.
        found = self._exchange.run(call, report, choose, opens=True)
        place, restorations = (topology.rank, topology.world_size, topology.device), []

        def prepare() -> None:
            self._settle_gpu()
            for source, folder in found:
                restoration = Restoration(self._sources[source], folder, *place)
                restoration.prepare(objects, self._namer, self._randomness if objects else None)
                restorations.append(restoration)

        def apply() -> None:
            for restoration in restorations:
                restoration.apply()
            self._settle_gpu()

        if found:
            self._exchange.together(call, prepare)
            self._exchange.together(call, apply)
            if topology.is_main:
                self._say_restored(found)
        return {name: value for restoration in restorations for name, value in restoration.plain.items()}

    def _say_restored(self, found: list[tuple[int, str]]) -> None:
        taken = " and ".join(
            f"{folder} of run {self._runs[source]}" if self._runs else f"{folder} in {self._sources[source]}"
            for source, folder in found
        )
        print(f"Restored checkpoint {taken}. To start afresh, use `run` instead of `resume`.", flush=True)

    def _settle_gpu(self) -> None:
        """Threads copy the tensors on the default stream, which does not wait for the caller's own."""
        if self._topology.device != "cpu":
            torch.cuda.synchronize(self._topology.device)


def load_checkpoint(store: BlobStore, /, *fallbacks: BlobStore, **objects: Any) -> dict[str, Any]:
    """Load `objects` from the newest checkpoint that has them all, and return rank 0's plain values.

    This needs no gang. The stores are searched in order. Unlike `restore`, it raises when there is no
    checkpoint, and leaves the random generators alone.
    """
    for name, target in objects.items():
        check_target(name, target)
    stores = (store, *fallbacks)
    chosen = History(stores).choose(objects, for_training=False)
    if not chosen:
        raise GangError(f"There is no complete checkpoint in {store}. Did that step call checkpoint()?")
    plain: dict[str, Any] = {}
    for each in chosen:
        restoration = Restoration(stores[each.source], each.folder)
        restoration.prepare(objects, Namer())
        restoration.apply()
        plain |= restoration.plain
    return plain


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
