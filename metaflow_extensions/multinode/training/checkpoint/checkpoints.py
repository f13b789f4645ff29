"""Save and restore a gang's training state."""

import gc
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from ...gang.errors import GangError
from ...gang.topology import Topology
from ...storage.checkpoints import layout
from ...storage.checkpoints.history import History
from ...storage.lineage import Fence, Hold, run_of, unfenced, unheld
from ...storage.outages import Patience
from ...storage.store import BlobStore
from ..randomness import GlobalRandomness
from . import catalog, models
from .background import Background, in_thread
from .buffers import Staging
from .exchange import Exchange, Vote
from .holding import Holding, Shelter
from .matching import Namer
from .pacing import Pacing
from .restoring import check_target, rehearse
from .saving import Saving
from .writing import Draft, Writer


class Elsewhere(NamedTuple):
    """Another gang's checkpoints. Only rank 0 looks for them, and only if they are needed."""

    find_urls: Callable[[], list[str]]
    open_store: Callable[[str], BlobStore]
    hold: Hold = unheld


class _Unstored(NamedTuple):
    """A checkpoint that is only in memory."""

    draft: Draft
    await_alongside: Callable[[], None]


class _OnlyObjects(dict[str, Any]):
    """No plain values, but true, so that `if not restore(...)` means that there was no checkpoint."""

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return dict, ()


_collector_is_paused = False
# A loader's state_dict() may start its workers.
os.register_at_fork(after_in_child=lambda: gc.enable() if _collector_is_paused else None)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Records of many tensors set off full garbage collections, which would take most of a call's time."""
    global _collector_is_paused
    if was_enabled := gc.isenabled():
        _collector_is_paused = True
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            _collector_is_paused = False
            gc.enable()


class Checkpoints:
    """One rank's handle on its gang's checkpoints. All ranks make the same calls, in the same order.

    The newest `keep` checkpoints of each set of names stay in `store`. `fallbacks` are the stores of the runs
    that this one resumes, newest first, and are only read. `runs` names the run of `store` and of each
    fallback, for the line that a restore prints. `logged` gives the step that gang.log has counted to, and
    `on_continued` gets that back. `began` is the time at which the gang did. No process group
    is needed or created. Each save calls `alongside`, which starts what must be stored with it, and returns a
    function that waits for that. `patience` is that of the stores' clients. `shelter` is the agent's memory.
    """

    def __init__(
        self,
        topology: Topology,
        store: BlobStore,
        fallbacks: Sequence[BlobStore] = (),
        keep: int = 2,
        *,
        runs: Sequence[str] = (),
        on_stored: Callable[[], None] = lambda: None,
        logged: Callable[[], int | None] = lambda: None,
        on_continued: Callable[[int], None] = lambda _: None,
        began: float | None = None,
        alongside: Callable[[], Callable[[], None]] = lambda: lambda: None,
        fence: Fence = unfenced,
        patience: Patience | None = None,
        shelter: Shelter | None = None,
    ) -> None:
        if type(keep) is not int or keep < 1:
            raise GangError(f"Cannot keep {keep!r} checkpoints. Give a whole number, 1 or more.")
        self._topology = topology
        self._sources = (store, *fallbacks)
        self._logged, self._on_continued = logged, on_continued
        self._runs, self._on_stored, self._alongside = runs, on_stored, alongside
        self._history, self._fence = History(self._sources, fence=fence), fence
        self._writers: dict[str | None, Writer] = {None: Writer(topology.rank, self._history, keep)}
        self._namer, self._staging = Namer(), Staging()
        self._awaited: set[str] = set()
        self._exchange = Exchange(topology)
        self._randomness = GlobalRandomness(topology.device)
        self._background = Background(patience or Patience(0), topology.is_main)
        self._pacing, self._last_was_paced = Pacing(topology, began or time.time()), False
        self._holding = shelter and Holding(topology, self._exchange, self._pacing, shelter)
        self._may_adopt = topology.restart_count > 0
        self._unstored: _Unstored | None = None
        self._lingering: tuple[Vote, Future[None]] | None = None
        # What restore() was given together with a source, and the models that were last saved.
        self._from_elsewhere: list[tuple[str, Callable[[], object]]] = []
        self._saved = weakref.WeakValueDictionary[str, torch.nn.Module]()

    def is_due(self) -> bool:
        """Whether it is time for a save without a tag. All ranks get one answer."""
        return self._pacing.is_due(self._last_was_paced and self._background.is_running)

    @_collector_paused()
    def save(self, tag: str | None = None, /, *, background: bool = False, **values: Any) -> None:
        """Store stateful objects and plain values, after any save that is still running.

        In the `background`, this returns once the rank has copied what it holds to host memory. With a `tag`,
        it replaces only the checkpoint with that tag.
        """
        writer = self._writer(tag)
        _check_values(background, values)
        self._background.wait(tag, values)
        # Stored after this save, what is in memory would pass for the newer of the two.
        is_replaced = self._unstored and _names_of(self._unstored.draft) <= values.keys()
        self._end_lingering(stores=tag is None and not is_replaced)
        self._may_adopt &= tag is not None
        began, holding, is_prompted = time.time(), self._holding, self._pacing.has_prompted
        is_kept = False
        if background and tag is None and holding and holding.may_keep:
            is_kept = is_prompted or not holding.kept or _names_of(holding.kept.draft) <= values.keys()
        values = {name: models.whole(values[name]) for name in sorted(values)}
        names = list(values)
        call = f"checkpoint({f'{tag!r}, ' if tag else ''}{', '.join(values)})"
        with self._exchange.guard(call):
            if tag is None:
                self._require_same_objects(values)
                self._saved.update({k: v for k, v in values.items() if isinstance(v, torch.nn.Module)})
            values[layout.RANDOMNESS] = self._randomness
            saving = Saving(self._topology, values, self._namer, self._awaited, self._logged())
            await_alongside = self._alongside()
            self._settle_gpu()
            if background and not (holding and holding.copy(saving.pieces)):
                for piece in saving.pieces:
                    piece.data = self._staging.copy(piece.data)  # which training cannot change

        def finish(before_commit: Callable[[str], None]) -> None:
            try:
                draft = saving.compare(call, self._exchange, writer.history)
                self._unstored = None if tag is None else self._unstored
                if is_kept and holding and holding.keep(call, draft, writer.history, is_prompted):
                    self._unstored = _Unstored(draft, await_alongside)
                else:
                    self._store(call, writer, draft, before_commit, is_paced=is_kept)
            finally:
                # Before wait() returns, or the next save's copies could be made beside these.
                saving.release()
                if background:
                    self._staging.release()
            self._linger()

        def before_commit(folder: str) -> None:
            self._background.await_others(await_alongside, partial(writer.history.mark, folder))

        if not background:
            finish(lambda _: await_alongside())
        self._last_was_paced = tag is None and self._pacing.note_save(began, values)
        if background:
            self._background.start(tag, names, partial(finish, before_commit))

    def _store(
        self, call: str, writer: Writer, draft: Draft, before_commit: Callable[[str], None], is_paced: bool
    ) -> None:
        began = time.time()
        writer.write(call, self._exchange, draft, before_commit)
        if is_paced:
            self._pacing.note_stored(began)
        self._background.note_stored()
        self._on_stored()

    def _linger(self) -> None:
        """Stand by to store what is only in memory. So one rank alone can have that done."""
        if not (unstored := self._unstored) or self._lingering:
            return
        vote, call = self._exchange.open_vote(), "storing the last checkpoint"

        def store_if_wanted() -> None:
            if vote.result():
                self._unstored = None
                self._store(
                    call, self._writers[None], unstored.draft, lambda _: unstored.await_alongside(), True
                )

        self._lingering = vote, in_thread(store_if_wanted)

    def _end_lingering(self, stores: bool) -> None:
        self._linger()  # in case the last call has failed
        if self._lingering:
            (vote, done), self._lingering = self._lingering, None
            vote.cast(stores)
            done.result()

    def _writer(self, tag: str | None) -> Writer:
        if tag is not None:
            stores = [layout.tagged(each, tag) for each in self._sources]
            self._writers.setdefault(tag, Writer(self._topology.rank, History(stores, fence=self._fence), 1))
        return self._writers[tag]

    def _require_same_objects(self, saved: Mapping[str, object]) -> None:
        for name, restored in self._from_elsewhere:
            if name in saved and not models.holds(saved[name], restored()):
                raise GangError(
                    f"restore() was given one '{name}' with a source, and the gang saves another under that "
                    "name, whose state the first would then get. Load a teacher or a reference model with "
                    "load_checkpoint(), and pass checkpoint() the very objects that restore() got."
                )

    def wait(self) -> None:
        """Return once the last background save is stored for the whole gang, or raise its error."""
        self._background.wait()
        self._end_lingering(stores=True)
        if self._unstored:
            raise GangError(
                "The last checkpoint is only in memory, and other ranks have gone on to their next call "
                "without storing it. Call wait_for_checkpoint() on every rank."
            )

    @_collector_paused()
    def restore(
        self, start: Elsewhere | None = None, which: str | None = None, /, **objects: Any
    ) -> dict[str, Any]:
        """Load `objects` in place from the newest checkpoint that has them all, and return its plain values.

        With any object, and at the same world size, the global random generators are restored too.
        Without a checkpoint of its own the gang takes one from `start`, or else changes nothing and gets {}.
        `which` is a tag or an id: among the checkpoints of `start`, if there is one.
        """
        self._background.wait()
        self._end_lingering(stores=False)
        call, topology, began, holding = "restore()", self._topology, time.time(), self._holding
        given = objects
        history = History(self._sources, which) if which is not None and not start else self._history
        whole = {name: models.whole(each) for name, each in objects.items()}
        is_partly = any(whole[name] is not each for name, each in objects.items())

        self._history.forget()
        if holding and self._may_adopt and history is self._history:
            self._may_adopt = False
            if holding.adopt(call, history) and holding.kept:
                self._unstored = _Unstored(holding.kept.draft, self._alongside())
        kept = holding and holding.kept
        # The ids of the stored checkpoints in whose place it is taken.
        in_memory = {kept.about.id, self._unstored and kept.about.base} if kept else set()

        def report() -> list[str]:
            for name, target in objects.items():
                check_target(name, target)
            for name in objects if start else ():
                with suppress(TypeError):  # not every object can be referred to weakly
                    self._from_elsewhere.append((name, weakref.ref(models.unwrapped(whole[name]))))
            self._require_same_objects(self._saved)
            return list(objects)

        def choose(names: list[list[str]]) -> tuple[list[str], list[tuple[int, str, bool]]]:
            wanted, urls = set[str]().union(*names), []
            if history is not self._history and wanted:
                chosen = history.require(wanted)
            else:
                # As many objects as are wanted, or only plain values, could be these under other names.
                chosen = history.choose(wanted, aside=range(sys.maxsize) if start else range(1, len(wanted)))
            history.require_values(chosen, lambda other: other.names >= wanted)
            self._awaited |= set() if chosen else wanted
            if start and not chosen:
                urls = start.find_urls()
                theirs = History(list(map(start.open_store, urls)), which, hold=start.hold)
                chosen = theirs.require(wanted)
                if not is_partly:
                    theirs.require_values(chosen, lambda other: other.objects == chosen[0].objects)
            is_own = history is self._history and not urls
            return urls, [(each.source, each.folder, is_own and each.id in in_memory) for each in chosen]

        # One rank chooses, so that all read the same checkpoint whatever each would have listed.
        urls, found = self._exchange.run(call, report, choose, opens=True)
        restorations = []
        # Fine-tuning is a new run, with seeds of its own.
        randomness = self._randomness if objects and not (urls and is_partly) else None
        if start and urls:
            history = History(list(map(start.open_store, urls)), which)
        elif start:  # The gang's own checkpoint has the new head too.
            objects = whole

        def prepare() -> None:
            self._settle_gpu()
            nodes_here = topology.node_ips.count(topology.node_ips[topology.node_rank])
            ranks_here = nodes_here * topology.local_world_size
            for source, folder, is_held in found:
                store = history.stores[source]
                if holding and is_held:
                    restoration = holding.open(store, folder)
                else:
                    restoration = catalog.open_one(store, folder, topology.rank, topology.world_size)
                restoration.prepare(objects, self._namer, randomness, ranks_here, topology.device)
                restorations.append(restoration)

        def apply() -> None:
            for restoration in restorations:
                restoration.apply()
            self._settle_gpu()

        if found:
            try:
                self._exchange.together(call, prepare)
            except GangError:
                if not (holding and any(is_held for _, _, is_held in found)):
                    raise
                # Such as other shards than were saved. Nothing has changed yet, and the store has all.
                self._end_lingering(stores=True)
                holding.kept = None
                return self.restore(start, which, **given)
            self._exchange.together(call, apply)
            if objects:
                self._pacing.note_restore(began, objects)
            if history is self._history and (step := restorations[0].manifest["logged"]):
                self._on_continued(step)
            if topology.is_main:
                self._say_restored(history, found, urls)
        elif objects:
            self._exchange.together(call, lambda: rehearse(whole, self._namer))
        if holding and not holding.may_keep:  # The next failure is the gang's end, and that of its memory.
            self._end_lingering(stores=True)
        self._linger()
        plain = {name: value for restoration in restorations for name, value in restoration.plain.items()}
        return _OnlyObjects() if objects and found and not plain else plain

    def _say_restored(self, history: History, found: list[tuple[int, str, bool]], urls: list[str]) -> None:
        runs = list(map(run_of, urls)) or self._runs
        taken = " and ".join(
            (f"in memory, {'newer than' if self._unstored else 'a copy of'} " if is_held else "")
            + (f"{folder} of run {runs[source]}" if runs else f"{folder} in {history.stores[source]}")
            for source, folder, is_held in found
        )
        advice = ""
        if urls:
            advice = "The gang has none of its own yet. To start afresh, give restore() no source."
        elif history is self._history and any(source for source, *_ in found):
            advice = "To start afresh, use `run` instead of `resume`."
        print(f"Restored checkpoint {taken}. {advice}".strip(), flush=True)

    def _settle_gpu(self) -> None:
        """Threads copy the tensors on the default stream, which does not wait for the caller's own."""
        if self._topology.device != "cpu":
            torch.cuda.synchronize(self._topology.device)


def _names_of(draft: Draft) -> set[str]:
    return {*draft.manifest["objects"], *draft.manifest["plain"]}


def _check_values(background: object, values: Mapping[str, object]) -> None:
    if not isinstance(background, bool):
        raise GangError(f"background must be True or False, not a {type(background).__name__}.")
    if not values:
        raise GangError("There is nothing to save. Name the values, as in checkpoint(model=model, step=5).")
    if "tag" in values:
        raise GangError(
            "tag= would store a plain value, in a checkpoint that is pruned like any other. Put the tag "
            "first, as in checkpoint('best', model=model), or give the value another name."
        )
    for name in values:
        if not name.isidentifier():
            raise GangError(f"{name!r} cannot name a value in a checkpoint. Use a Python identifier.")
