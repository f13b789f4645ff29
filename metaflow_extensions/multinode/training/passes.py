"""Which passes over a loader are epochs, and where in its epoch the loop stands.

All ranks must shuffle by the same epoch, or they lose some rows and double others. Yet one rank may look at
a batch, or go through the loader alone. So a pass counts only once it is known to be the whole gang's:
because the ranks communicated during it, or because all of them say afterwards that they made it.
And once the loader has trained, a pass under `torch.no_grad()` only measures.
"""

import itertools
import logging
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ..gang.errors import GangError
from ..gang.topology import Topology
from .group import shared_store

# How long a rank that made a pass without communicating waits to hear that the others made it too.
PATIENCE_SECONDS = 10.0
_loaders = itertools.count()
_log = logging.getLogger(__name__)


@dataclass
class Pass:
    epoch: int
    rows: int  # taken by all ranks together, since the start of the epoch; of a stream, the steps
    collectives: tuple[int, ...] = ()  # as it began
    generation: int = 0
    batches: int = 0
    is_open: bool = True
    is_finished: bool = False
    is_look: bool = False
    is_counted: bool = False
    has_gradients: bool = False
    position: Any = None  # where a stream stands after those steps


class Peers:
    """Asks the other ranks about a pass. Through the store, since they may never make the same call."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._number = next(_loaders)
        self._asked: Counter[str] = Counter()

    def all_made_a_pass(self) -> bool:
        store, key = shared_store(self._topology, "passes"), self._key(f"pass/{collectives()[:1]}")
        everyone = store.add(f"{key}/ranks", 1) == self._topology.world_size
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not everyone and not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.005)
        # The first answer stands, so a rank that comes late does as the others did.
        if store.compare_set(key, "", str(everyone)) == b"True":
            return True
        _log.warning(
            "A pass over this loader is not counted as an epoch, because other ranks did not make it. "
            f"Call set_epoch() before each epoch to save the {PATIENCE_SECONDS:.0f} s spent waiting for them."
        )
        return False

    def require_same_epoch(self, current: Pass) -> None:
        began, now = current.collectives[:1], collectives()[:1]
        if began == now:
            return
        store, key = shared_store(self._topology, "passes"), self._key(f"epoch/{began}/{now}")
        epoch, rank = store.compare_set(key, "", f"{current.epoch} {self._topology.rank}").decode().split()
        if int(epoch) != current.epoch:
            raise GangError(
                f"Rank {self._topology.rank} shuffles this loader for epoch {current.epoch} and rank {rank} "
                f"for epoch {epoch}, so some rows would be lost and others doubled. "
                "Call set_epoch(epoch) on all ranks, with the same number, before each pass."
            )

    def _key(self, moment: str) -> str:
        self._asked[moment] += 1
        return f"{self._number}/{moment}/{self._asked[moment]}"


class Passes:
    def __init__(self, epoch: int, peers: Peers | None) -> None:
        self.next_epoch = epoch
        self._peers = peers
        self._generation = 0  # how many passes have counted
        self._counted: Pass | None = None
        self._doubtful: Pass | None = None
        self._restored: Pass | None = None
        self._measuring: Pass | None = None
        self._before: Pass | None = None  # the epoch before the counted one
        self._trains: bool | None = None  # whether the counted or restored pass had gradients
        self._follows_a_look = False
        self._is_chosen = False
        self._guess = ""

    def __getstate__(self) -> dict[str, Any]:
        """A loader that is stored as an artifact opens where its gang is gone."""
        return vars(self) | {"_peers": None}

    def choose(self, epoch: int) -> None:
        self.next_epoch, self._doubtful = epoch, None
        self._follows_a_look, self._is_chosen, self._guess = False, True, ""
        if self._counted and not self._counted.is_open:
            self._counted = None

    def begin(self) -> Pass:
        # Looks that follow each other are a loop that takes each batch with next(iter(batches)).
        doubtful = self._doubtful
        is_kept = doubtful and doubtful.is_open and doubtful.batches == 1
        is_look = bool(doubtful and (doubtful.is_look or (is_kept and self._restored)))
        if not is_look or self._follows_a_look:
            self._settle()
        self._doubtful, self._follows_a_look = None, is_look
        if self._guess:
            _log.warning(
                f"The loader was saved after a break {self._guess}, call set_epoch(epoch) before each pass."
            )
            self._guess = ""
        # A position that was saved before training began is not that of the training.
        start = (
            Pass(self.next_epoch, 0) if self._trains is False and torch.is_grad_enabled() else self._start()
        )
        return Pass(start.epoch, start.rows, collectives(), self._generation, position=start.position)

    def follow(self, current: Pass) -> None:
        """Call for each batch, and when there is none left."""
        current.has_gradients |= torch.is_grad_enabled()
        if current.is_counted:
            self._counted, self._doubtful, self._trains = current, None, current.has_gradients
        elif current.generation != self._generation:
            return  # An iterator that was kept while other epochs went by.
        elif self._trains and not current.has_gradients:
            self._measuring = current
        elif not current.batches:
            self._count(current)  # What is left of an epoch that was saved on its last batch.
        elif (current.batches > 1 or current.is_finished) and collectives() != current.collectives:
            if self._peers:
                self._peers.require_same_epoch(current)
            self._count(current)
        else:
            self._doubtful = current

    def end(self, current: Pass) -> None:
        current.is_open = False
        current.is_look = (
            current.batches == 1 and not current.is_finished and collectives() == current.collectives
        )

    def state(self, rows_in_epoch: int) -> dict[str, Any]:
        doubtful, counted, measuring = self._doubtful, self._counted, self._measuring
        is_inside_a_loop = counted and counted.is_open and counted.batches > 1
        if measuring and measuring.is_open and not is_inside_a_loop:
            doubtful = self._doubtful = measuring  # A loop that saves is the work itself.
        if (
            doubtful
            and (doubtful.is_open or not is_inside_a_loop)
            and (self._is_chosen or not doubtful.is_look)
        ):
            self._settle()
        if (last := self._counted) is None or last.is_finished:
            last = self._start()
        state = {"epoch": last.epoch, "rows": last.rows}
        if self._trains is not None:
            state["trains"] = self._trains
        if last.position:
            state["position"] = last.position
        if not last.is_open:
            # A break stops the training, unless it is how this loop ends its epochs.
            before = self._before
            is_usual = last.rows >= rows_in_epoch or bool(before and before.rows == last.rows)
            state["ends_epoch"] = is_usual and not (before and before.is_finished)
        return state

    def restore(self, state: dict[str, Any], rows_in_epoch: int) -> None:
        epoch, rows = state["epoch"], state["rows"]
        self.choose(epoch + state.get("ends_epoch", 0))
        self._generation, self._counted, self._is_chosen = self._generation + 1, None, False
        # A loop that saved after a pass, under that pass's number, finds nothing left of it.
        self._restored = Pass(epoch, rows) if rows else Pass(epoch - 1, rows_in_epoch)
        self._restored.position = state.get("position")
        self._trains, self._measuring = state.get("trains"), None
        if state.get("ends_epoch") is False:
            self._guess = (
                f"in epoch {epoch}, and carries on with the rest of it. If the break ended the epoch"
            )
        elif "ends_epoch" in state and rows >= rows_in_epoch:
            self._guess = f"at the end of epoch {epoch}, and goes on to the next. If your loop does not"

    def _start(self) -> Pass:
        """Where the next pass begins."""
        restored = self._restored
        return restored if restored and restored.epoch == self.next_epoch else Pass(self.next_epoch, 0)

    def _settle(self) -> None:
        doubtful, self._doubtful = self._doubtful, None
        if doubtful and (self._peers is None or self._peers.all_made_a_pass()):
            self._count(doubtful)

    def _count(self, current: Pass) -> None:
        before = self._counted or self._restored
        self._before = before if before and before.epoch < current.epoch else None
        current.is_counted, self._trains, self._measuring = True, current.has_gradients, None
        self.next_epoch, self._generation = current.epoch + 1, self._generation + 1
        self._counted, self._doubtful, self._restored, self._is_chosen = current, None, None, False


def collectives() -> tuple[int, ...]:
    """How many collectives each process group has started, the default group first."""
    return tuple(map(collectives_of, dist.distributed_c10d._world.pg_map))


def collectives_of(group: Any) -> int:
    # From the backends, since on torch 2.6 a group with one for each device cannot tell.
    return sum(group._get_backend(device)._get_sequence_number_for_group() for device in group._device_types)
