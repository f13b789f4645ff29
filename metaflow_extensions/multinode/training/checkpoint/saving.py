"""One save, from a rank's values to a draft on which the ranks agree."""

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypedDict

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ...gang.errors import GangError
from ...gang.topology import Topology
from ...storage.checkpoints import layout
from ...storage.checkpoints.history import History
from ..passes import collectives_of
from . import objects, pieces, sharing
from .exchange import Exchange
from .matching import Namer
from .pieces import Piece
from .sharing import Answer, Claim, Order, digest
from .writing import Draft, Share

_warn_once = cache(logging.getLogger(__name__).warning)


class _Report(TypedDict):
    claims: list[Claim]
    forms: dict[str, str]
    nan: dict[str, bool]  # as in Contents.weights
    moments: dict[str, tuple[int, int]]


class Saving:
    """Made when checkpoint() is called, without a word to other ranks. `compare` may run in a thread."""

    def __init__(
        self,
        topology: Topology,
        values: Mapping[str, Any],
        namer: Namer,
        awaited: set[str],
        logged: int | None,
    ) -> None:
        self._topology, self._awaited, self._logged = topology, sorted(awaited), logged
        contents = objects.collect(values, namer)
        self.pieces = list(pieces.cut(contents.tensors))
        for piece in self.pieces:
            piece.is_weight = piece.key in contents.weights
        self._weights, self._may_differ, self._packs = contents.weights, contents.may_differ, contents.packs
        self._forms, self._moments = contents.forms, _moments([*contents.tensors.values(), *values.values()])
        names = [name for name in values if name.isidentifier()]
        self._models = [name for name in names if isinstance(values[name], nn.Module)]
        self._objects = [name for name in names if name in self._forms]
        self._plain = [name for name in names if name not in self._forms]
        for name in self._plain if topology.sizes else ():
            self._forms[name] = objects.form_of(values[name]) or ""
        self._groups: list[list[Piece]] = []
        self._chunks: dict[str, layout.Chunk] = {}

    def compare(self, call: str, exchange: Exchange, history: History) -> Draft:
        _, given = exchange.deal(
            call, self._report, lambda reports: self._order(reports, history), opens=True
        )
        orders = [Order(*order) for order in given]
        manifest, odd = exchange.deal(call, lambda: self._answer(orders, exchange), self._settle, opens=False)
        alone = Share("", 1, 0, [])
        shares, data = {"": alone}, {piece.key: piece.data for piece in self.pieces}
        for group, order, bits in zip(self._groups, orders, (int(each, 16) for each in odd), strict=True):
            share = shares.setdefault(order.team, Share(order.team, order.writers, order.place, []))
            for bit, piece in enumerate(group):
                (alone if bits and bits >> bit & 1 else share).keys.append(piece.key)
        for share in shares.values():
            # What one call reads lies together, and odd lengths come late, which keeps the rest aligned.
            share.keys.sort(
                key=lambda k: (
                    k.startswith(layout.RANDOMNESS),
                    k.endswith(".outline"),
                    data[k].nbytes % 8 > 0,
                    k,
                )
            )
        return Draft(manifest, self._chunks, list(shares.values()), data)

    def release(self) -> None:
        self.pieces, self._groups = [], []

    def _report(self) -> _Report:
        pieces.for_all(self.pieces, Piece.examine)
        groups = defaultdict(list)
        for piece in sorted(self.pieces, key=lambda piece: piece.key):
            groups[self._packs[piece.key], piece.sharding].append(piece)
        self._groups = list(groups.values())
        nan = {piece.key: self._weights[piece.key] for piece in self.pieces if piece.has_nan}
        nan = next(({key: True} for key in nan if nan[key]), nan)
        claims = list(map(self._claim, self._groups))
        return _Report(claims=claims, forms=self._forms, nan=nan, moments=self._moments)

    def _claim(self, group: list[Piece]) -> Claim:
        first = group[0]
        keys = digest([first.copy < 0, [(p.key, _name_of(p.data.dtype), *p.shape) for p in group]])
        boxes, grids = list[int](), dict[object, str]()
        for piece in group:
            shape, sizes = tuple(piece.shape), tuple(piece.data.shape)
            if first.copy >= 0 and shape not in grids:
                grids[shape] = f"{keys}:{len(boxes)}"
                boxes += *piece.offsets, *sizes
            box = shape, tuple(piece.offsets), sizes, grids.get(shape, "")
            self._chunks[piece.key] = layout.Chunk(_name_of(piece.data.dtype), *box, piece.checksums or "")
        content, size = digest([p.checksums for p in group]), sum(p.data.nbytes for p in group)
        elements = sum(p.data.numel() for p in group), sum(math.prod(p.shape) for p in group)
        return Claim(keys, content, size, first.copy, boxes, *elements, first.key)

    def _order(self, reports: list[_Report], history: History) -> tuple[None, list[list[Order]]]:
        _require_one_moment(reports)
        nan = {key: is_trained for report in reports for key, is_trained in report["nan"].items()}
        if key := next((key for key in nan if nan[key]), None) or history.turned_to_nan(nan):
            raise GangError(
                f"'{key}' has turned to NaN, so training has diverged. Earlier checkpoints are kept: lower "
                "the learning rate or clip the gradients, and `resume`. A harmless NaN goes in a buffer."
            )
        self._nan, self._all_forms = list(nan), [report["forms"] for report in reports]
        self._teams = sharing.Teams([[Claim(*claim) for claim in report["claims"]] for report in reports])
        return None, self._teams.orders()

    def _answer(self, orders: Sequence[Order], exchange: Exchange) -> list[Answer]:
        rank, groups = self._topology.rank, list(zip(self._groups, orders, strict=True))
        sums = {
            group[0].key: [digest(piece.checksums) for piece in group]
            for group, order in groups
            if order.leader >= 0
        }
        if led := {group[0].key: sums[group[0].key] for group, order in groups if order.leader == rank}:
            exchange.leave(str(rank), led)
        leaders = {each: exchange.take(str(each)) for each in {o.leader for o in orders} - {-1, rank}}
        answers = []
        for group, order in groups:
            name, odd = group[0].key, 0
            if order.leader in leaders:
                pairs = enumerate(zip(sums[name], leaders[order.leader][name], strict=True))
                odd = sum(1 << bit for bit, (own, other) in pairs if own != other)
            answers.append(Answer(f"{odd:x}", [piece.key for piece in group] if order.tells_keys else ()))
        return answers

    def _settle(self, answers: list[list[Answer]]) -> tuple[layout.Manifest, list[list[str]]]:
        teams, world_size = self._teams, self._topology.world_size
        odd = teams.settle([[Answer(*answer) for answer in own] for own in answers])
        uneven = {key: teams.uneven[key] for key in (*self._packs, *teams.uneven) if key in teams.uneven}
        counted = {key: uneven[key] for key in uneven if key not in self._may_differ}
        differing = sharing.disagreements(counted, self._all_forms)
        for name in differing if self._topology.sizes else ():
            raise GangError(
                f"'{name}' is not the same on all ranks: {differing[name]}. Under min_nodes another number "
                "of ranks must be able to restore it. Save gang.gather() of it, or its mean, or leave it out."
            )
        for name in differing.keys() & self._models:
            _warn_once(
                f"'{name}' is not the same on all ranks: {differing[name]}. Only {world_size} ranks can "
                "restore it, each its own. To load it anywhere, average or gather it before saving."
            )
        manifest = layout.Manifest(
            version=layout.VERSION,
            id=os.urandom(8).hex(),
            world_size=world_size,
            size=0,
            objects=self._objects,
            plain=self._plain,
            differing=differing,
            nan=self._nan,
            awaited=self._awaited,
            logged=self._logged,
            borrows=[],
            uneven=list(uneven),
            elsewhere=teams.elsewhere,
            grids=teams.grids,
        )
        return manifest, odd


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
        digest(mesh.mesh.tolist()): (count, sum(map(collectives_of, mesh.get_all_groups())))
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
