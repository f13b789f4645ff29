"""One save, from a rank's values to the manifest."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, TypedDict

from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ...gang.errors import GangError
from ...gang.topology import Topology
from ...storage.checkpoints import layout
from ...storage.checkpoints.history import History
from ..passes import collectives_of
from . import objects, writing
from .exchange import Exchange
from .matching import Namer
from .sharing import Claim, Shares, Stock

_warn_once = cache(logging.getLogger(__name__).warning)


class _Report(TypedDict):
    claims: list[Claim]
    forms: dict[str, str]
    nan: dict[str, bool]  # as in Contents.weights
    moments: dict[str, tuple[int, int]]


class Saving:
    """Made when checkpoint() is called, without a word to other ranks. `finish` may run in a thread."""

    def __init__(
        self, topology: Topology, values: Mapping[str, Any], namer: Namer, awaited: set[str]
    ) -> None:
        self._topology = topology
        contents = objects.collect(values, namer)
        self.pieces = list(writing.cut(topology.rank, contents.tensors))
        # Last in the data files: every restore checks these few bytes, and so notices a file cut short.
        self.pieces.sort(key=lambda piece: piece.key.startswith(layout.RANDOMNESS))
        self._weights, self._may_differ = contents.weights, contents.may_differ
        self._forms, self._moments = contents.forms, _moments([*contents.tensors.values(), *values.values()])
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
        for name in self._manifest["plain"] if topology.sizes else ():
            self._forms[name] = objects.form_of(values[name]) or ""

    def finish(
        self,
        call: str,
        exchange: Exchange,
        history: History,
        stock: Stock,
        keep: int,
        before_commit: Callable[[str], None],
    ) -> None:
        rank, store = self._topology.rank, history.stores[0]
        folder, duties = exchange.run(
            call, self._report, lambda reports: self._decide(reports, history, stock), opens=True
        )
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
            before_commit(folder)
            return written

        exchange.run(call, write, commit, opens=False)

    def _report(self) -> _Report:
        nan = {p.key: self._weights[p.key] for p in self.pieces if p.key in self._weights and p.has_nan()}
        claims = writing.read_all(self.pieces, writing.Piece.claim)
        return _Report(claims=claims, forms=self._forms, nan=nan, moments=self._moments)

    def _decide(self, reports: list[_Report], history: History, stock: Stock) -> tuple[str, list[str]]:
        """On rank 0: the folder and each rank's duties."""
        _require_one_moment(reports)
        nan = {key: is_trained for report in reports for key, is_trained in report["nan"].items()}
        if key := next((key for key in nan if nan[key]), None) or history.turned_to_nan(nan):
            raise GangError(
                f"'{key}' has turned to NaN, so training has diverged. Earlier checkpoints are kept: lower "
                "the learning rate or clip the gradients, and `resume`. A harmless NaN goes in a buffer."
            )
        self._claims = [[Claim(*claim) for claim in report["claims"]] for report in reports]
        # In this order, so that no file is counted on and then cleared away.
        folder = history.begin()
        self._shares = Shares(self._claims, stock.find(self._claims, history.stores[0].list))
        differing = self._shares.disagreements([report["forms"] for report in reports], self._may_differ)
        for name in differing if self._topology.sizes else ():
            raise GangError(
                f"'{name}' is not the same on all ranks: {differing[name]}. Under min_nodes another number "
                "of ranks must be able to restore it. Save gang.gather() of it, or its mean, or leave it out."
            )
        self._manifest.update({"nan": list(nan), "differing": differing, "tables": self._shares.tables})
        for name in differing.keys() & self._models:
            _warn_once(
                f"'{name}' is not the same on all ranks: {differing[name]}. Only {self._topology.world_size} "
                "ranks can restore it, each its own. To load it anywhere, average or gather it before saving."
            )
        return folder, self._shares.duties()


def _moments(values: Iterable[object]) -> dict[str, tuple[int, int]]:
    """For each mesh and DDP model: how often its tensors have been written, and its collectives so far."""
    writes: Counter[Any] = Counter()
    moments = {}
    for value in values:
        if isinstance(value, DTensor) and not value.is_inference():
            writes[value.device_mesh] += value._version
        for each in value.modules() if isinstance(value, nn.Module) else ():
            if isinstance(each, DistributedDataParallel):
                count = sum(parameter._version for parameter in each.parameters())
                moments[each.process_group.group_name] = count, collectives_of(each.process_group)
    return moments | {
        str(mesh.mesh.tolist()): (count, sum(map(collectives_of, mesh.get_all_groups())))
        for mesh, count in writes.items()
        if mesh.get_coordinate() is not None
    }


def _require_one_moment(reports: list[_Report]) -> None:
    """Hashes cannot show this. Either count alone can differ for harmless reasons."""
    first: dict[str, tuple[int, tuple[int, int]]] = {}
    for rank, report in enumerate(reports):
        for mesh, moment in report["moments"].items():
            other, others_moment = first.setdefault(mesh, (rank, moment))
            if moment[0] != others_moment[0] and moment[1] != others_moment[1]:
                raise GangError(
                    f"ranks {other} and {rank} called it at different steps, so their parts do not fit "
                    "together. Save by the step's number or at gang.checkpoint_due(), not by a clock."
                )
