"""A DataLoader that gives each rank its part of a data set."""

import hashlib
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ..gang import values
from ..gang.errors import GangError
from ..gang.topology import Topology
from . import row_order
from .base_loader import BaseLoader, require_even
from .global_batch import GlobalBatch
from .group import gather
from .passes import Passes, Position
from .row_order import OwnOrder, Sample, Witness
from .solitude import Solitude
from .streams import Share, StreamLoader

T = TypeVar("T")
EPOCHS_BETWEEN_SHARDS = 1_000_003


class GangSampler(DistributedSampler[int]):
    """One part of the rows. A DistributedSampler, so that Lightning does not split them again.

    With `padded_rows` the parts take turns, and wrap around until that many rows are taken and all parts
    are of one length. Without, each part is the same run of rows in every epoch. With an `own` order, the
    rows are its items: indices, or batches of them.
    """

    own: OwnOrder | None = None
    global_batch: GlobalBatch | None = None
    sample: Sample | None = None  # of the gang's rows
    shard: int | None = None  # Nodes with shards of their own shuffle each in its own way.
    start: Position | None = None  # of the pass that is reading
    rows: int
    padded_rows: int | None
    passes: Passes

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release stored no passes, and the rows of one part."""
        if "passes" not in state and state["padded_rows"]:
            state["padded_rows"] *= state["num_replicas"]
        vars(self).update({"passes": Passes(state["epoch"])} | state)

    def set_epoch(self, epoch: int) -> None:
        self.passes.suggest(operator.index(epoch))

    def __len__(self) -> int:
        if self.own:
            self._resize(len(self.own.sampler))
        return self.count(0)

    def count(self, skip: int) -> int:
        if self.global_batch:
            return self.global_batch.count(range(skip, self.padded_rows or 0))
        return len(self._turns(skip))

    def __iter__(self) -> Iterator[int]:
        start = self.start or Position(self.passes.next_start().epoch)
        if self.own:
            order, _ = self.own.of(start.epoch if self.padded_rows else 0)
            self._resize(len(order))
            return iter([order[position % len(order)] for position in self._positions(start.rows)])
        positions = torch.tensor([*self._positions(start.rows)], dtype=torch.long) % max(self.rows, 1)
        if (order_of := self.order_from(start))["seed"] is None:
            return iter(positions.tolist())
        seed = order_of["seed"] + ("shuffled_by_node" in order_of) * (self.shard or 0) * EPOCHS_BETWEEN_SHARDS
        if self.padded_rows is None:
            # Ranks evaluate at their own pace, so only the order within a part may depend on the epoch.
            positions = _shuffled(self.rows, seed)[positions]
            return iter(positions[_shuffled(len(positions), seed + start.epoch)].tolist())
        return iter(_shuffled(self.rows, seed + start.epoch)[positions].tolist())

    def order_from(self, start: Position) -> dict[str, Any]:
        """What fixes the order of an epoch. One that has begun ends as it began."""
        order: dict[str, Any] = {"seed": self.seed if self.shuffle else None, "length": self.padded_rows}
        if self.own:
            order = {"order": self.own.of(start.epoch if self.padded_rows else 0)[1]}
        order |= {"sample": self.sample} if self.sample else {}
        if not start.rows:
            return order if self.shard is None else order | {"shuffled_by_node": True}
        if "order" in order | start.order and order.get("order") != start.order.get("order"):
            change = "its sampler now gives that epoch another order"
        elif start.order.get("length", self.padded_rows) != self.padded_rows:
            change = f"its data set had {start.order['length']} rows and now has {self.padded_rows}"
        elif not row_order.is_same(self.sample or {}, start.order.get("sample", {})):
            change = (
                "its data set now has other rows at the same indices, as after an unsorted file listing or "
                "a random_split with no seed (if only their preparation has changed, pass check_order=False)"
            )
        else:
            return order | start.order
        raise GangError(
            f"The loader was saved inside epoch {start.epoch}, and {change}. Build it as it was then, or "
            f"give up the rest of that epoch with batches.set_epoch({start.epoch + 1}) after restore()."
        )

    def _resize(self, rows: int) -> None:
        """An order of the user's may have another length in each epoch."""
        self.rows = rows
        if self.padded_rows is None:
            return
        if not rows:
            raise GangError("The sampler gives no rows to train on. Pass one that can be iterated again.")
        if self.shard is None:
            self.padded_rows = rows
        elif rows > self.padded_rows:
            raise GangError(
                f"The sampler gives {rows} items, and the nodes agreed on {self.padded_rows} at most. With "
                "split='node', its len() when the loader is made must be the most that it ever gives."
            )

    def _positions(self, skip: int) -> Iterable[int]:
        steps = self.global_batch
        return steps.positions(range(skip, self.padded_rows or 0)) if steps else self._turns(skip)

    def _turns(self, skip: int) -> range:
        parts = self.num_replicas
        if self.padded_rows is not None:
            return range(skip + self.rank, self.padded_rows + (skip - self.padded_rows) % parts, parts)
        each, extra = divmod(self.rows, parts)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))


class GangLoader(BaseLoader[T]):
    """The loader of a data set with a length and indexing."""

    sampler: GangSampler
    _augmentation_seed = "0"
    _passes = property(lambda self: self.sampler.passes)
    _train = property(lambda self: self.sampler.padded_rows is not None)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # To predict, Lightning builds another of this class, around a batch sampler that wraps ours.
        return super().__iter__() if isinstance(self.sampler, GangSampler) else DataLoader.__iter__(self)

    def batches_done(self) -> int:
        """How many fewer than len() the next pass has."""
        return len(self) - self._batches_after(self._passes.next_start())

    def _batches_after(self, position: Position) -> int:
        left, size = self.sampler.count(position.rows), self.batch_size or 1
        return left // size if self.drop_last else -(-left // size)

    def _read(self, start: Position, measures: bool) -> Iterator[tuple[Any, Position]]:
        sampler, outer = self.sampler, self.sampler.start
        order = sampler.order_from(start)
        step = self._global.rows if self._global else (self.batch_size or 1) * sampler.num_replicas
        rows = len(sampler.own.of(start.epoch)[0]) if sampler.own and self._global else sampler.rows
        # Workers take their seeds from it, so a resumed epoch repeats its random augmentation.
        digest = hashlib.sha256(f"{sampler.seed}/{start.epoch}/{self._augmentation_seed}".encode()).digest()
        self.generator.manual_seed(int.from_bytes(digest[:8], "big"))
        sampler.start, sampler.epoch = start, start.epoch
        try:
            # Persistent workers serve one pass at a time, and a look from inside a loop would rewind it.
            batches = self._get_iterator() if outer else DataLoader.__iter__(self)
            # Counted here, because workers run the sampler ahead of training.
            for at, batch in zip(itertools.count(start.rows, step), batches, strict=False):
                batch, weight = self._weigh(batch, min(step, rows - at))
                yield batch, Position(start.epoch, at + step, order, weight=weight)
        finally:
            sampler.start = outer if sampler.start is start else sampler.start


def loader(
    topology: Topology,
    dataset: Any,
    batch_size: int | None = 1,
    *,
    train: bool = True,
    shuffle: bool | None = None,
    split: Literal["gang", "node", "rank"] = "gang",
    seed: int = 0,
    epoch: int = 0,
    mesh: DeviceMesh | None = None,
    check_order: bool = True,
    allow_uneven: bool = False,
    global_batch_size: int | None = None,
    micro_batch_size: int | None = None,
    batch_may_vary: bool = False,
    **options: Any,
) -> GangLoader[Any] | StreamLoader:
    """See `Gang.loader`. For training, all ranks must call this."""
    train, check_order = values.flag("train", train), values.flag("check_order", check_order)
    allow_uneven = values.flag("allow_uneven", allow_uneven)
    shuffle = None if shuffle is None else values.flag("shuffle", shuffle)
    if "drop_last" in options:
        options["drop_last"] = values.flag("drop_last", options["drop_last"] or False)
    _check(dataset, train, shuffle, split, options)
    may_vary = values.flag("batch_may_vary", batch_may_vary)
    if topology.sizes:
        _check_any_size(dataset, train, split, may_vary or global_batch_size is not None)
    part, parts = _part(topology, split, mesh)
    steps = None
    if global_batch_size is not None or micro_batch_size is not None:
        _check_global(dataset, batch_size, train, split, micro_batch_size, options)
        size, micro = values.whole_number("global_batch_size", global_batch_size), micro_batch_size
        micro = None if micro is None else values.whole_number("micro_batch_size", micro)
        steps = GlobalBatch(size, part, parts, options.get("drop_last", False), micro)
        batch_size, steps = len(steps.own(range(size))), steps if train else None
    shuffle, seed, epoch = train if shuffle is None else shuffle, operator.index(seed), operator.index(epoch)
    by_node, together = split == "node", train and topology.world_size > 1
    options.setdefault("pin_memory", topology.device != "cpu")
    passes = Passes(epoch, Witness(topology, "epochs") if together else None)
    if together and (parts > 1 or by_node):
        passes.on_step = Solitude(topology, has_global_batch=steps is not None).step
    if isinstance(dataset, IterableDataset):
        share = {
            "gang": Share(0, 1, part, parts),
            "node": Share(topology.node_rank, topology.num_nodes, part, parts),
            "rank": Share(part, parts, 0, 1),
        }[split]
        flags: dict[str, Any] = {"train": train, "check_order": check_order, "allow_uneven": allow_uneven}
        stream = StreamLoader(topology, dataset, batch_size, share, passes, seed, **flags, **options)
        stream._divide(steps)
        return stream
    role = "sampler" if options.get("batch_sampler") is None else "batch_sampler"
    own = options.pop(role, None)
    sampler = GangSampler(dataset, num_replicas=parts, rank=part, shuffle=shuffle, seed=seed)
    sampler.rows, sampler.padded_rows, sampler.passes = len(dataset), None, passes
    shard = sampler.shard = topology.node_rank if by_node else None
    sampler.global_batch = steps
    if train:
        step = None if allow_uneven else (batch_size or 1) * parts * topology.num_nodes
        rows = len(own if by_node and own is not None else dataset)
        sampler.padded_rows = _longest(topology, rows, split, step)
        options.pop("in_order", None)  # A position means that all batches before it are done.
    seeds = Witness(topology, f"seed/{together}/{shard}")
    if together and (shuffle or own is not None) and (ranks := seeds.disagreeing("", f"{seed}/{epoch}")):
        raise GangError(
            f"loader() got another seed= or epoch= on {ranks}. Ranks divide one shuffled order, so give "
            "all the same values. Augmentation in workers differs by rank anyway."
        )
    sharers = topology.local_world_size if by_node else topology.world_size
    if check_order and (train or sharers > 1) and len(dataset) and topology.main_port:
        sampler.sample = row_order.check_order(topology, dataset, options, by_node=by_node, together=together)
    if own is not None:
        witness = Witness(topology, f"sampler/{train}/{shard}/{len(dataset)}")
        own_seed = seed + (shard or 0) * EPOCHS_BETWEEN_SHARDS
        sampler.own = OwnOrder(own, role == "batch_sampler", own_seed, witness)
    options[role] = sampler
    # Left alone, a DataLoader draws from the global generator and so shifts dropout after a resume. The
    # user's generator is seeded alike on all ranks, so it only adds to the seed of ours.
    given = options.pop("generator", None)
    result = GangLoader(dataset, batch_size, generator=torch.Generator(), **options)
    vars(result)["sampler"] = sampler  # Beside a batch sampler, DataLoader leaves an unused one here.
    result._divide(steps)
    part_in_gang = part + parts * (shard or 0)
    result._augmentation_seed = f"{part_in_gang}/{given.initial_seed()}" if given else str(part_in_gang)
    return result


def _check(dataset: object, train: bool, shuffle: bool | None, split: str, options: dict[str, Any]) -> None:
    is_stream = isinstance(dataset, IterableDataset)
    if split not in ("gang", "node") and not (is_stream and split == "rank"):
        raise GangError(
            f"Cannot use split={split!r}. Use 'gang' when every node has the whole data set, 'node' when "
            "each has a shard of its own, or 'rank' for an IterableDataset that splits itself by rank."
        )
    if not is_stream and not all(hasattr(dataset, member) for member in ("__len__", "__getitem__")):
        raise GangError(
            f"loader() needs a data set with a length and indexing, which {type(dataset).__name__} is not. "
            "Make a stream a subclass of torch's IterableDataset, whose __iter__ starts it afresh."
        )
    samplers = [options[name] for name in ("sampler", "batch_sampler") if options.get(name) is not None]
    if is_stream and (shuffle or samplers):
        raise GangError("A stream has its own order. Shuffle inside it, and pass no shuffle= or sampler.")
    if len(samplers) + bool(shuffle) > 1:
        raise GangError("Each of shuffle=True, sampler and batch_sampler chooses the order. Pass only one.")
    if train and split == "node" and not all(hasattr(each, "__len__") for each in samplers):
        raise GangError("With split='node' a sampler needs a len(), so that nodes can take as many steps.")
    if not is_stream and (given := options.keys() & {"splits_by_worker", "replay"}):
        raise GangError(f"{min(given)}= is for an IterableDataset, and this one has indexing. Remove it.")
    if options.get("drop_last") and not train:
        raise GangError("drop_last=True would lose rows in evaluation. Remove it, or pass train=True.")


def _check_any_size(dataset: object, train: bool, split: str, is_batch_settled: bool) -> None:
    if split == "node":
        raise GangError(
            "Under min_nodes, split='node' would lose a node's shard with the node. Give every node the "
            "whole data set, with global_batch_size, or go through gang.items, which deals out all items."
        )
    if train and (split == "rank" or getattr(dataset, "_distributed", None)):
        raise GangError(
            "Under min_nodes, a stream that is already split cannot go on from its position at another size. "
            "Pass the whole stream, with no split= and no split_dataset_by_node(), and global_batch_size."
        )
    if train and not is_batch_settled:
        raise GangError(
            "Under min_nodes, a batch size for each rank gives a smaller gang smaller steps. Pass "
            "global_batch_size and multiply the loss by batches.weight, or accept it: batch_may_vary=True."
        )


def _check_global(
    dataset: object, batch_size: int | None, train: bool, split: str, micro: object, options: dict[str, Any]
) -> None:
    if batch_size != 1 or options.get("batch_sampler") is not None:
        raise GangError("With global_batch_size, pass no batch_size or batch_sampler. A sampler is fine.")
    if train and (split != "gang" or getattr(dataset, "_distributed", None)):
        raise GangError(
            "With global_batch_size a step has the same rows at any size, so every node needs the whole data "
            "set. Pass that, with no split= and no split_dataset_by_node(), or use batch_size."
        )
    if micro is not None and not train:
        raise GangError("micro_batch_size is for training. With train=False, pass it as batch_size.")


def _part(topology: Topology, split: str, mesh: DeviceMesh | None) -> tuple[int, int]:
    if mesh is not None and "dp" not in (mesh.mesh_dim_names or ()):
        raise GangError("loader() splits over a mesh's dp dimension, and this mesh has none. Add dp=-1.")
    peers = range(topology.world_size) if mesh is None else dist.get_process_group_ranks(mesh.get_group("dp"))
    if split == "node":
        local = [rank for rank in peers if rank // topology.local_world_size == topology.node_rank]
        if len(local) * topology.num_nodes != len(peers):
            raise GangError(
                "In this mesh one copy of the model spans nodes, which must then see the same rows. "
                "Use split='gang', or make dp the first dimension and a multiple of the number of nodes."
            )
        peers = local
    return peers.index(topology.rank), len(peers)


def _longest(topology: Topology, rows: int, split: str, step: int | None) -> int:
    """The most rows that any rank has to split. Every rank raises alike, so that none is left waiting."""
    lengths = gather(topology, rows) if topology.world_size > 1 else [rows]
    if 0 in lengths:
        node = lengths.index(0) // topology.local_world_size
        raise GangError(f"Node {node} has no rows to train on. Give every node at least one.")
    if split == "gang" and len(set(lengths)) > 1:
        raise GangError(
            f"The ranks' data sets differ in length, from {min(lengths)} to {max(lengths)} rows. "
            "If each node holds a shard of its own, pass split='node'."
        )
    shards = lengths[:: topology.local_world_size]
    if step and (repeated := max(lengths) * len(shards) - sum(shards)):
        sizes = f"The nodes' shards have from {min(shards)} to {max(shards)} rows"
        require_even(sum(shards), repeated, step, f"{sizes}, so each epoch would repeat {repeated} of them.")
    return max(lengths)


def _shuffled(count: int, seed: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))
