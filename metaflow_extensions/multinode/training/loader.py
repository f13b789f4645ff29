"""A DataLoader that gives each rank its part of a data set."""

import hashlib
import logging
import operator
import sys
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ..gang import values
from ..gang.errors import GangError
from ..gang.topology import Topology
from . import row_order
from .group import gather
from .passes import Passes, Peers
from .row_order import OwnOrder
from .streams import Share, StreamLoader

T = TypeVar("T")
EPOCHS_BETWEEN_SHARDS = 1_000_003
_log = logging.getLogger(__name__)


class GangSampler(DistributedSampler[int]):
    """One part of the rows. A DistributedSampler, so that Lightning does not split them again.

    With `padded_rows` the parts take turns, and wrap around until that many rows are taken and all parts
    are of one length. Without, each part is the same run of rows in every epoch. With an `own` order, the
    rows are its items: indices, or batches of them.
    """

    own: OwnOrder | None = None
    begun: tuple[int, int] | None = None  # a restored epoch, and the seed with which it has to end

    def __init__(
        self,
        dataset: Any,
        part: int,
        parts: int,
        *,
        shuffle: bool,
        seed: int,
        padded_rows: int | None,
        passes: Passes,
        shard: int | None,
    ) -> None:
        super().__init__(dataset, num_replicas=parts, rank=part, shuffle=shuffle, seed=seed)
        self.rows = len(dataset)
        self.padded_rows = padded_rows
        self.passes = passes
        self.shard = shard  # Nodes with shards of their own shuffle each in its own way.
        self.epoch_shuffled_alike: int | None = None
        self.epoch, self.skip = passes.next_epoch, 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release stored none of these."""
        vars(self).update(
            {"passes": Passes(state["epoch"], None), "shard": None, "epoch_shuffled_alike": None} | state
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A restored position holds only for its own epoch."""
        self.epoch, self.skip = operator.index(epoch), 0
        self.passes.choose(self.epoch)

    def __len__(self) -> int:
        if self.own:
            self._resize(len(self.own.sampler))
        return len(self._positions(0))

    def __iter__(self) -> Iterator[int]:
        if self.own:
            trains = self.padded_rows is not None
            order = self.own.of(self.epoch if trains else 0, is_begun=trains and self.skip > 0)
            self._resize(len(order))
            return iter([order[position % len(order)] for position in self._positions(self.skip)])
        positions = torch.tensor(self._positions(self.skip), dtype=torch.long) % max(self.rows, 1)
        if self.shuffle and self.padded_rows is None:
            # Ranks evaluate at their own pace, so only the order within a part may depend on the epoch.
            positions = self._shuffled(self.rows, 0)[positions][self._shuffled(len(positions), self.epoch)]
        elif self.shuffle:
            positions = self._shuffled(self.rows, self.epoch)[positions]
        return iter(positions.tolist())

    def seed_of(self, epoch: int) -> int:
        return self.begun[1] if self.begun and self.begun[0] == epoch else self.seed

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

    def _shuffled(self, count: int, epoch: int) -> torch.Tensor:
        shard = 0 if epoch == self.epoch_shuffled_alike else self.shard or 0
        seed = self.seed_of(self.epoch) + epoch + shard * EPOCHS_BETWEEN_SHARDS
        return torch.randperm(count, generator=torch.Generator().manual_seed(seed))

    def _positions(self, skip: int) -> range:
        parts = self.num_replicas
        if self.padded_rows is not None:
            return range(skip + self.rank, self.padded_rows + (skip - self.padded_rows) % parts, parts)
        each, extra = divmod(self.rows, parts)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))


class GangLoader(DataLoader[T]):
    """A DataLoader that counts its epochs, and whose position can go into a checkpoint."""

    sampler: GangSampler
    _augmentation_seed = "0"
    _open_passes = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass; later passes count on from it."""
        self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        sampler, passes = self.sampler, self.sampler.passes
        current = passes.begin()
        sampler.epoch, sampler.skip = current.epoch, current.rows
        # Workers take their seeds from it, so a resumed epoch repeats its random augmentation.
        digest = hashlib.sha256(f"{sampler.seed}/{current.epoch}/{self._augmentation_seed}".encode()).digest()
        self.generator.manual_seed(int.from_bytes(digest[:8], "big"))
        # Persistent workers serve one pass at a time, and a look from inside a loop would rewind its pass.
        batches = self._get_iterator() if self._open_passes else super().__iter__()
        self._open_passes += 1
        try:
            for batch in batches:
                # Counted here, because workers run the sampler ahead of training.
                current.rows += self._rows_in_a_step
                current.batches += 1
                passes.follow(current)
                yield batch
            current.is_finished = True
            passes.follow(current)
        finally:
            self._open_passes -= 1
            passes.end(current)

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many of its rows all ranks together have taken."""
        state = self.sampler.passes.state(self._rows_in_an_epoch)
        if self.sampler.shard is not None and state["epoch"] != self.sampler.epoch_shuffled_alike:
            state["shuffled_by_node"] = True
        if (own := self.sampler.own) and state["rows"] and state["epoch"] in own.digests:
            state["order"] = own.digests[state["epoch"]]
        elif state["rows"] and not own and self.sampler.padded_rows:
            state["seed"] = self.sampler.seed_of(state["epoch"]) if self.sampler.shuffle else None
            state["length"] = self.sampler.padded_rows
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass carry on from `state`. An evaluation pass always starts at its first row."""
        self.sampler.passes.restore(state, self._rows_in_an_epoch)
        if self.sampler.own and "order" in state:
            self.sampler.own.digests[state["epoch"]] = state["order"]
        # An epoch that began with one order for all nodes has to end with it.
        if state["rows"] and "shuffled_by_node" not in state:
            self.sampler.epoch_shuffled_alike = state["epoch"]
        if state.get("seed") is not None:
            self.sampler.begun = state["epoch"], state["seed"]
        if "length" in state and (change := self._change_of_order(state)):
            _log.warning(
                f"Warning: the loader was saved inside epoch {state['epoch']}, and {change}. So the rest "
                "of that epoch may miss some rows and repeat others. To avoid that, save between epochs."
            )

    def _change_of_order(self, state: dict[str, Any]) -> str | None:
        if self.sampler.padded_rows not in (None, state["length"]):
            return f"its data set had {state['length']} rows and now has {self.sampler.padded_rows}"
        if self.sampler.padded_rows and self.sampler.shuffle != (state["seed"] is not None):
            return "its shuffle has been switched since"
        return "it has in_order=False" if self.num_workers > 1 and not self.in_order else None

    @property
    def _rows_in_a_step(self) -> int:
        return (self.batch_size or 1) * self.sampler.num_replicas

    @property
    def _rows_in_an_epoch(self) -> int:
        return sys.maxsize if self.sampler.own else len(self) * self._rows_in_a_step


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
    **dataloader_kwargs: Any,
) -> GangLoader[Any] | StreamLoader:
    """This rank's part of `dataset`, in batches of `batch_size` rows a rank.

    For training, all ranks must call this, and rows repeat until all take the same number of steps. For
    evaluation each row comes once, and the ranks' parts, joined in rank order, are the data set.
    With split="node", `dataset` is the node's own shard. With a `mesh`, only its dp dimension splits rows.
    An iterable data set gets a `StreamLoader`.
    """
    train, check_order = values.flag("train", train), values.flag("check_order", check_order)
    shuffle = None if shuffle is None else values.flag("shuffle", shuffle)
    if "drop_last" in dataloader_kwargs:
        dataloader_kwargs["drop_last"] = values.flag("drop_last", dataloader_kwargs["drop_last"] or False)
    _check(dataset, train, shuffle, split, dataloader_kwargs)
    part, parts = _mesh_part(topology, split, mesh) if mesh is not None else _part(topology, split)
    shuffle, seed, epoch = train if shuffle is None else shuffle, operator.index(seed), operator.index(epoch)
    by_node, together = split == "node", train and topology.world_size > 1
    dataloader_kwargs.setdefault("pin_memory", topology.device != "cpu")
    if isinstance(dataset, IterableDataset):
        share = {
            "gang": Share(0, 1, part, parts),
            "node": Share(topology.node_rank, topology.num_nodes, part, parts),
            "rank": Share(part, parts, 0, 1),
        }[split]
        options: dict[str, Any] = {"train": train, "seed": seed, "epoch": epoch, "check_order": check_order}
        return StreamLoader(topology, dataset, batch_size, share, **options, **dataloader_kwargs)
    role = "sampler" if dataloader_kwargs.get("batch_sampler") is None else "batch_sampler"
    own = dataloader_kwargs.pop(role, None)
    padded_rows = (
        _longest(topology, len(own if by_node and own is not None else dataset), split) if train else None
    )
    if together and (shuffle or own is not None):
        _require_same_shuffle(topology, seed, epoch, by_node)
    if check_order and _part(topology, split)[1] > 1 and len(dataset) and topology.main_port:
        rows = row_order.Rows(dataset, dataloader_kwargs)
        row_order.check_order(topology, rows, by_node=by_node, together=together)
    passes = Passes(epoch, Peers(topology) if together else None)
    shard = topology.node_rank if by_node else None
    sampler = GangSampler(
        dataset, part, parts, shuffle=shuffle, seed=seed, padded_rows=padded_rows, passes=passes, shard=shard
    )
    if own is not None:
        witness = row_order.Witness(topology, f"sampler/{train}/{shard}/{len(dataset)}")
        own_seed = seed + (shard or 0) * EPOCHS_BETWEEN_SHARDS
        sampler.own = OwnOrder(own, role == "batch_sampler", own_seed, witness)
    dataloader_kwargs[role] = sampler
    # Left alone, a DataLoader draws from the global generator and so shifts dropout after a resume. The
    # user's generator is seeded alike on all ranks, so it only adds to the seed of ours.
    given = dataloader_kwargs.pop("generator", None)
    result = GangLoader(dataset, batch_size, generator=torch.Generator(), **dataloader_kwargs)
    vars(result)["sampler"] = sampler  # Beside a batch sampler, DataLoader leaves an unused one here.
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
        raise GangError(
            f"{min(given)}= is for an IterableDataset, and this data set has indexing. Remove it."
        )
    if options.get("drop_last") and not train:
        raise GangError("drop_last=True would lose rows in evaluation. Remove it, or pass train=True.")


def _part(topology: Topology, split: str) -> tuple[int, int]:
    if split == "node":
        return topology.local_rank, topology.local_world_size
    return topology.rank, topology.world_size


def _mesh_part(topology: Topology, split: str, mesh: DeviceMesh) -> tuple[int, int]:
    if "dp" not in (mesh.mesh_dim_names or ()):
        raise GangError("loader() splits over a mesh's dp dimension, and this mesh has none. Add dp=-1.")
    peers = dist.get_process_group_ranks(mesh.get_group("dp"))
    if split == "node":
        local = [rank for rank in peers if rank // topology.local_world_size == topology.node_rank]
        if len(local) * topology.num_nodes != len(peers):
            raise GangError(
                "In this mesh one copy of the model spans nodes, which must then see the same rows. "
                "Use split='gang', or make dp the first dimension and a multiple of the number of nodes."
            )
        peers = local
    return peers.index(topology.rank), len(peers)


def _longest(topology: Topology, rows: int, split: str) -> int:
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
    return max(lengths)


def _require_same_shuffle(topology: Topology, seed: int, epoch: int, by_node: bool) -> None:
    given = gather(topology, f"seed={seed}, epoch={epoch}")
    for rank, own in enumerate(given):
        first = rank - rank % topology.local_world_size if by_node else 0
        if own != given[first]:
            raise GangError(
                f"loader() got {given[first]} on rank {first} and {own} on rank {rank}. Ranks divide one "
                "shuffled order, so give all the same values. Augmentation in workers differs by rank anyway."
            )
