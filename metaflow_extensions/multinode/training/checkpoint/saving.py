"""One save, from a rank's values to the manifest."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypedDict

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ...gang.errors import GangError
from ...gang.topology import Topology
from ..passes import collectives_of
from . import layout, objects, writing
from .exchange import Exchange
from .history import History
from .matching import Namer
from .sharing import Claim, Shares, Stock

_log = logging.getLogger(__name__)


class _Report(TypedDict):
    claims: list[Claim]
    forms: dict[str, str]
    nan: list[str]
    moments: dict[str, tuple[int, int]]


class Saving:
    """Made when checkpoint() is called, without a word to other ranks. `finish` may run in a thread."""

    def __init__(
        self,
        topology: Topology,
        values: Mapping[str, Any],
        namer: Namer,
        awaited: Collection[str],
        warn_once: Callable[[str], None],
    ) -> None:
        self._topology, self._warn_once = topology, warn_once
        contents = objects.collect(values, namer)
        self.pieces = list(writing.cut(topology.rank, contents.tensors))
        # Last in the data files: every restore checks these few bytes, and so notices a file cut short.
        self.pieces.sort(key=lambda piece: piece.key.startswith(layout.RANDOMNESS))
        self._weights, self._may_differ = contents.weights, contents.may_differ
        self._forms, self._moments = contents.forms, _moments(contents.tensors.values())
        names = [name for name in values if name.isidentifier()]
        self._models = [name for name in names if isinstance(values[name], nn.Module)]
        self._manifest = layout.Manifest(
            version=layout.VERSION,
            world_size=topology.world_size,
            objects=[name for name in names if name in self._forms],
            plain=[name for name in names if name not in self._forms],
            differing={},
            nan=[],
            awaited=sorted(awaited),
            tables={},
        )

    def finish(
        self,
        call: str,
        exchange: Exchange,
        history: History,
        stock: Stock,
        keep: int,
        before_commit: Callable[[], None],
    ) -> bool:
        """Whether anything was stored."""
        rank, store = self._topology.rank, history.stores[0]
        decision = exchange.run(
            call, self._report, lambda reports: self._decide(call, reports, history, stock), opens=True
        )
        if decision is None:
            return False
        folder, duties = decision
        self.pieces[:] = (piece for piece, duty in zip(self.pieces, duties[rank], strict=True) if duty == "1")

        def commit(reports: list[list[tuple[int, list[str]]]]) -> None:
            for chunks, written in zip(self._shares.chunks, reports, strict=True):
                for index, (start, checksums) in zip(sorted(chunks), written, strict=True):
                    chunks[index].update({"start": start, "checksums": checksums})
            history.commit(folder, self._manifest, keep)
            for claims, chunks in zip(self._claims, self._shares.chunks, strict=True):
                stock.add(folder, claims, chunks)

        def write() -> list[tuple[int, list[str]]]:
            written = writing.write(store, folder, rank, self.pieces)
            before_commit()
            return written

        exchange.run(call, write, commit, opens=False)
        return True

    def _report(self) -> _Report:
        nan = [piece.key for piece in self.pieces if piece.key in self._weights and piece.has_nan()]
        return _Report(claims=writing.claims(self.pieces), forms=self._forms, nan=nan, moments=self._moments)

    def _decide(
        self, call: str, reports: list[_Report], history: History, stock: Stock
    ) -> tuple[str, list[str]] | None:
        """On rank 0: the folder and each rank's duties, or None if nothing is to be stored."""
        _require_one_moment(reports)
        nan = list(dict.fromkeys(key for report in reports for key in report["nan"]))
        if turned := history.turned_to_nan(nan):
            _log.warning(
                "%s stored nothing, because '%s' has turned to NaN. Checkpoint %s, from before that, is "
                "kept. Find out why training diverged: a lower learning rate or clipped gradients may help.",
                *(call, turned[0], turned[1].folder),
            )
            return None
        self._claims = [[Claim(*claim) for claim in report["claims"]] for report in reports]
        # In this order, so that no file is counted on and then cleared away.
        folder = history.begin()
        self._shares = Shares(self._claims, stock.find(self._claims, history.stores[0].list))
        differing = self._shares.disagreements([report["forms"] for report in reports], self._may_differ)
        self._manifest.update({"nan": nan, "differing": differing, "tables": self._shares.tables})
        if nan:
            self._warn_once(f"'{nan[0]}' holds NaN. It is stored, as no earlier checkpoint has it without.")
        for name in differing.keys() & self._models:
            self._warn_once(
                f"'{name}' is not the same on all ranks: {differing[name]}. Only {self._topology.world_size} "
                "ranks can restore it, each its own. To load it anywhere, average or gather it before saving."
            )
        return folder, self._shares.duties()


def _moments(tensors: Iterable[torch.Tensor]) -> dict[str, tuple[int, int]]:
    """By the ranks of each mesh: how often its tensors have been written, and its collectives so far."""
    writes: Counter[Any] = Counter()
    for tensor in tensors:
        if isinstance(tensor, DTensor) and not tensor.is_inference():
            writes[tensor.device_mesh] += tensor._version
    return {
        str(mesh.mesh.tolist()): (count, sum(map(collectives_of, mesh.get_all_groups())))
        for mesh, count in writes.items()
        if mesh.get_coordinate() is not None
    }


def _require_one_moment(reports: list[_Report]) -> None:
    """Shards have no copy to be compared with. Either count alone can differ for harmless reasons."""
    first: dict[str, tuple[int, tuple[int, int]]] = {}
    for rank, report in enumerate(reports):
        for mesh, moment in report["moments"].items():
            other, others_moment = first.setdefault(mesh, (rank, moment))
            if moment[0] != others_moment[0] and moment[1] != others_moment[1]:
                raise GangError(
                    f"ranks {other} and {rank} called it at different steps, so their shards do not fit "
                    "together. Save by the step's number or at gang.checkpoint_due(), not by a clock."
                )
