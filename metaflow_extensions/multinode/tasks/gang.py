"""`current.multinode`. torch is imported only by the members that need it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from ..frameworks.torch.pytorch import Torch
from ..gang.errors import GangError
from ..gang.framework import Framework
from ..gang.metrics.figures import Figures
from ..gang.node.stop_switch import StepStopped
from ..gang.spec import GangSpec
from ..gang.topology import Topology
from ..gang.values import flag
from ..storage.lineage import Fence, Holds, run_of
from . import scripts
from .checkpoint_places import training_id

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh
    from torch.nn.parallel import DistributedDataParallel

    from ..gang.node.rank_link import RankLink
    from ..training.base_loader import BaseLoader
    from ..training.checkpoint import Checkpoints
    from ..training.parallel import Compression
    from .preparation import Preparations
    from .rank_folders import RankFolders
    from .saves import Saves

T = TypeVar("T")
Model = TypeVar("Model", bound="torch.nn.Module")


class Gang:
    """`current.multinode`: this rank's place in the gang, and helpers for torch.

    Every rank must call the same helpers in the same order. `log`, `folder`, `download` and a script that
    makes no process group are the exceptions.

    Attributes:
        id: One text for a training, the same after a restart, a retry and a `resume` that continues it.
        rank: This process's index among all ranks, from 0.
        world_size: The number of ranks on all nodes together.
        is_main: Whether this is rank 0, which is on node 0.
        local_rank: This process's index among the ranks of its node.
        local_world_size: The number of ranks on each node.
        node_rank: This node's index. Without `min_nodes` it is also that of its foreach item.
        num_nodes: The number of nodes.
        node_ips: The IP address of each node, in node order.
        main_ip: The IP address of node 0, as in `MASTER_ADDR`.
        main_port: The port of torch's store on node 0, as in `MASTER_PORT`.
        restart_count: How often the ranks have started again in this attempt, at another size too.
        backend: The torch.distributed backend that suits the devices, "nccl" or "gloo".
    """

    def __init__(
        self,
        topology: Topology,
        framework: Framework,
        spec: GangSpec,
        checkpoint_urls: Sequence[str],
        figures: Figures,
        folders: RankFolders,
        preparations: Preparations,
        link: RankLink,
        began: float,
        fence: Fence,
        items: Callable[[], list[Any]],
        saves: Saves,
        keeper: tuple[int, str] | None = None,
        folders_whole_since: int = 0,
    ) -> None:
        self._keeper, self._folders_whole_since = keeper, folders_whole_since
        self._items, self._saves = items, saves
        self._topology, self._framework, self._spec = topology, framework, spec
        self._checkpoint_urls, self._figures = checkpoint_urls, figures
        self._preparations, self._flow_directory = preparations, os.path.dirname(sys.argv[0])
        self._checkpoints: Checkpoints | None = None
        self._has_tp = self._has_flat_loader = False
        self._folders, self._link, self._began, self._fence = folders, link, began, fence
        self.id: str = training_id(checkpoint_urls)
        self.main_ip: str = topology.main_ip
        self.main_port: int = topology.main_port
        self.node_ips: list[str] = list(topology.node_ips)
        self.num_nodes: int = topology.num_nodes
        self.node_rank: int = topology.node_rank
        self.world_size: int = topology.world_size
        self.rank: int = topology.rank
        self.local_rank: int = topology.local_rank
        self.local_world_size: int = topology.local_world_size
        self.is_main: bool = topology.is_main
        self.restart_count: int = topology.restart_count
        self.backend: str = topology.backend

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_keeper": None, "_items": None}

    def __repr__(self) -> str:
        return f"<Gang: rank {self.rank} of {self.world_size}, on node {self.node_rank} of {self.num_nodes}>"

    @cached_property
    def device(self) -> torch.device:
        """This rank's GPU, or the CPU. A `jax.Device` under JAX, and a name under the other frameworks."""
        device: torch.device = self._framework.device(self._topology)
        return device

    @cached_property
    def items(self) -> list[Any]:
        """The foreach's items that this node covers now. Without `min_nodes` that is `[self.input]`."""
        return self._items()

    @property
    def client(self) -> Any:
        """Under `framework="dask"`, a client of the cluster over the gang."""
        return self._framework.client()

    def ddp(
        self, model: torch.nn.Module, *, compress: Compression | None = None, **options: Any
    ) -> DistributedDataParallel:
        """Move the model to this rank's device and wrap it in DistributedDataParallel."""
        topology = self._for_torch("ddp")
        from ..training import parallel

        return parallel.ddp(topology, model, compress=compress, **options)

    def loader(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        train: bool = True,
        split: Literal["gang", "node", "rank"] = "gang",
        **options: Any,
    ) -> BaseLoader[Any]:
        """A DataLoader of this rank's share of the rows. `batch_size` is per rank.

        With `global_batch_size` in its place, each step has the same rows at any world size: multiply the
        mean loss by the loader's `weight`. `micro_batch_size` then cuts a step into (batch, weight) pairs.
        Under `min_nodes`, training needs `global_batch_size` or `batch_may_vary=True`, and no `split`.

        With `train`, rows are shuffled, and repeated until all ranks take the same number of steps; without,
        each row comes once. `split="node"` is for a data set of which each node holds its own shard.
        A `sampler` or `batch_sampler` gives the order for the whole gang. An IterableDataset is divided too,
        unless `split="rank"`, and training on it ends when some rank's share does.
        """
        topology = self._for_torch("loader")
        from ..training.loader import loader

        self._has_flat_loader |= flag("train", train) and options.get("mesh") is None
        self._require_loaders_on_mesh()
        return loader(topology, dataset, batch_size, train=train, split=split, **options)

    def mesh(self, **sizes: int) -> DeviceMesh:
        """A device mesh, such as `mesh(dp=-1, tp=2)`."""
        topology = self._for_torch("mesh")
        from ..training import parallel

        mesh = parallel.mesh(topology, **sizes)
        self._has_tp |= dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=True)).get("tp", 1) > 1
        self._require_loaders_on_mesh()
        return mesh

    def _require_loaders_on_mesh(self) -> None:
        if self._has_tp and self._has_flat_loader:
            raise GangError(
                "The ranks of a `tp` dimension compute on the same rows, and a loader without mesh= gives "
                "each its own. Pass loader() that mesh, or to split over all ranks, mesh=gang.mesh(dp=-1)."
            )

    def shard(
        self, model: Model, *, mesh: DeviceMesh | None = None, cpu_offload: bool = False, **options: Any
    ) -> Model:
        """Shard the model in place with FSDP2."""
        topology = self._for_torch("shard")
        from ..training import parallel

        return parallel.shard(topology, model, mesh=mesh, cpu_offload=cpu_offload, **options)

    def full_state_dict(self, model: torch.nn.Module, *, main_only: bool = False) -> dict[str, Any]:
        """The whole state of a plain, wrapped or sharded model, on the CPU."""
        topology = self._for_torch("full_state_dict")
        from ..training import parallel

        return parallel.full_state_dict(topology, model, main_only=main_only)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        topology = self._for_torch("gather")
        from ..training import group

        return group.gather(topology, value)

    def broadcast(self, value: T, src: int = 0) -> T:
        """The value of rank `src`, on every rank."""
        topology = self._for_torch("broadcast")
        from ..training import group

        return group.broadcast(topology, value, src)

    def barrier(self) -> None:
        """Return once every rank has called this."""
        topology = self._for_torch("barrier")
        from ..training import group

        group.barrier(topology)

    def new_rendezvous(self) -> None:
        """Call before a second `init_process_group`, in this process or in a script that it starts."""
        topology = self._for_torch("new_rendezvous")
        from ..frameworks.torch import torch_store

        self.main_port = torch_store.renew(topology)

    def run_script(self, path: str | os.PathLike[str], /, *args: object) -> None:
        """Run a script as `__main__` in this rank, or with `"-m"` first, a module. Arguments are made text.

        It gets a process group of its own. An exit status other than 0 raises ScriptError. With
        `"accelerate", "launch"` and its options first, it gets their settings.
        """
        with self._framework.around_script(self._topology):
            scripts.run_script([path, *args], self._flow_directory, self._spec.step.tuning.exit_grace)
        if self._link.was_signalled:
            raise StepStopped  # The script's work is half done, and what follows must not build on it.
        if isinstance(self._framework, Torch):
            self.main_port = int(os.environ["MASTER_PORT"])

    def download(self, url: str | os.PathLike[str]) -> Path:
        """A local copy of what is at s3://, hf://, https:// or a shared path, the same on all nodes.

        It is fetched once a node and kept over restarts. The call returns when all nodes are ready.
        """
        return self._preparations.download(url)

    def once_per_node(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call the function in one rank of this node. All get its result, which is kept over restarts.

        It returns when the other nodes are ready too, however long they take.
        """
        return self._preparations.once_per_node(function, *args, **kwargs)

    def log(self, /, step: int | None = None, **values: Any) -> None:
        """Numbers or text for the progress line, the card and `read_metrics`. Without `step`, a call is one.

        It does not communicate, so any rank may call it at any time. A call on the main thread also shows
        that the rank is alive, so ranks that wait for it are not taken for hung.
        """
        self._figures.log(step, values)

    def should_stop(self) -> bool:
        """Whether the gang is about to be stopped, so that it is time to save and return. Call it each step.

        It turns true on all ranks at the same call. A step that returns because of it fails, and `resume` or
        `@retry` carries on from what it saved.
        """
        return self._link.should_stop()

    def checkpoint_due(self) -> bool:
        """Whether it is time to call `checkpoint`, by what a save costs and how often the gang has failed.

        Call it each step. It turns true on all ranks at the same call, and stays so until they save.
        """
        return self._open_checkpoints("checkpoint_due").is_due()

    def checkpoint(self, tag: str | None = None, /, *, background: bool = False, **values: Any) -> None:
        """Store models, optimizers, other objects with a state, and plain values, in the flow's datastore.

        A checkpoint with a `tag`, such as "best", stays until the next one with that tag replaces it.
        """
        with self._saves.waiting(is_resumable=tag is None):
            self._open_checkpoints("checkpoint").save(tag, background=background, **values)
        if tag is None and self._topology.sizes:
            self._link.offer_to_grow(self.wait_for_checkpoint)

    def restore(self, source: Any = ..., which: str | None = None, /, **objects: Any) -> dict[str, Any]:
        """Load the objects in place from the newest checkpoint. Returns its plain values, or {} if none.

        A gang with no checkpoint of its own starts from that of `source`. `source` and `which` are as for
        `load_checkpoint`. A tag or an id alone, as in `restore("best", model=model)`, is one of this gang's.
        """
        plain = self._restore(source, which, objects)
        self._saves.begin_work()
        return plain

    def _restore(self, source: Any, which: str | None, objects: dict[str, Any]) -> dict[str, Any]:
        checkpoints = self._open_checkpoints("restore")
        from ..training.checkpoint.checkpoints import Elsewhere
        from ..training.checkpoint.models import whole
        from .checkpoint_places import open_store
        from .stored_checkpoints import checkpoint_urls_of

        text = source.strip() if isinstance(source, str) else None
        if source is ...:
            return checkpoints.restore(**objects)
        if source is None or text == "":  # as from a Parameter that was left out
            return checkpoints.restore(**{name: whole(each) for name, each in objects.items()})
        if text and "/" not in text and which is None:
            return checkpoints.restore(None, text, **objects)
        with Holds() as holds:
            start = Elsewhere(lambda: checkpoint_urls_of(source), open_store, holds.take)
            return checkpoints.restore(start, which, **objects)

    def wait_for_checkpoint(self) -> None:
        """Return once the last background checkpoint is stored. The end of the step does this too."""
        if self._checkpoints:
            self._checkpoints.wait()

    def folder(
        self, name: str | os.PathLike[str] = "output", *, shared: bool | None = None, source: Any = None
    ) -> Path:
        """A directory on this node whose files survive a restart, a retry and a `resume`.

        It starts with what all nodes wrote, or with `shared=False` what this node did. A gang that has no
        snapshot of its own starts from the folder of `source`, which is as for `restore`. The first call
        decides both. Any rank may call this alone.
        """
        if self._topology.sizes and shared is not None and not flag("gang.folder(shared=...)", shared):
            raise GangError("Under min_nodes, shared=False gives nobody a lost node's files. Remove it.")
        return self._folders.path(name, shared, source)

    def save_folder(self, name: str | os.PathLike[str] = "output") -> None:
        """Take a snapshot of the folder now. If it is shared, every node then has the files of all nodes."""
        with self._saves.whole():
            self._folders.save(name)

    def _open_checkpoints(self, member: str) -> Checkpoints:
        if self._checkpoints is None:
            topology = self._for_torch(member)
            from ..training.checkpoint import Checkpoints
            from ..training.checkpoint.holding import Shelter
            from .checkpoint_places import open_store, patience

            own, *resumed = map(open_store, self._checkpoint_urls)
            runs = list(map(run_of, self._checkpoint_urls))
            keep = self._spec.step.tuning.keep_checkpoints
            shelter = self._keeper and Shelter(
                *self._keeper,
                may_restart=self.restart_count < self._spec.step.options.max_restarts,
                has_spares=self._spec.has_substitutes,
                on_kept=partial(self._saves.keep_checkpoint, outlives_main=self._spec.may_be_replaced(0)),
                uses_folders=self._folders.paths.__len__,
                is_stopping=self._link.has_stopped,
                folders_whole_since=self._folders_whole_since,
            )
            self._checkpoints = Checkpoints(
                topology,
                own,
                resumed,
                keep,
                runs=runs,
                on_stored=self._saves.end_checkpoint,
                logged=lambda: self._figures.counted,
                on_continued=self._figures.count_on_from,
                began=self._began,
                fence=self._fence,
                patience=patience,
                alongside=partial(self._saves.begin_checkpoint, self._folders.alongside_checkpoint),
                shelter=shelter,
            )
        return self._checkpoints

    def _for_torch(self, member: str) -> Topology:
        if not isinstance(self._framework, Torch):
            name = self._spec.step.options.framework
            raise GangError(f"gang.{member}() is built on torch, and this step has framework={name!r}.")
        return self._topology
