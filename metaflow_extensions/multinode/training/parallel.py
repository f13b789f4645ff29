"""Ways to spread a model over the gang: DDP, device meshes and FSDP2."""

import hashlib
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from ..frameworks.torch import torch_build
from ..gang.errors import GangError, SizeError
from ..gang.topology import Topology
from .group import ensure_process_group

# FSDP and DTensor are imported where they are used: they would slow the start of every DDP rank.

M = TypeVar("M", bound=nn.Module)
Compression = Literal["fp16", "bf16", "powersgd"]
Blocks = type[nn.Module] | tuple[type[nn.Module], ...]


def ddp(
    topology: Topology,
    model: nn.Module,
    *,
    compress: Compression | None = None,
    powersgd_rank: int = 4,
    powersgd_start: int = 10,
    **ddp_kwargs: Any,
) -> DistributedDataParallel:
    """Move `model` to the rank's device and wrap it. All ranks start from rank 0's weights."""
    _check_model("ddp", model)
    if compress not in (None, "fp16", "bf16", "powersgd"):
        raise GangError(f"Unknown compress={compress!r}. Use 'fp16', 'bf16', 'powersgd' or None.")
    if powersgd_rank < 1 or powersgd_start < 2:
        raise GangError(
            "PowerSGD needs powersgd_rank of at least 1 and, since DDP rearranges its buckets after the "
            f"first step, powersgd_start of at least 2. Got {powersgd_rank} and {powersgd_start}."
        )
    ensure_process_group(topology)
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    given_mesh = ddp_kwargs.get("device_mesh")
    _require_same_names(
        model, given_mesh.get_group(0) if given_mesh else ddp_kwargs.get("process_group"), ignored
    )
    device = torch.device(topology.device)
    if device.type == "cuda":
        ddp_kwargs.setdefault("device_ids", [device])
    wrapped = DistributedDataParallel(model.to(device), **ddp_kwargs)
    if compress:
        _add_compression(wrapped, compress, powersgd_rank, powersgd_start)
    return wrapped


def _add_compression(
    model: DistributedDataParallel, compress: Compression, powersgd_rank: int, powersgd_start: int
) -> None:
    group = model.process_group
    nccl = model.device_type == "cuda" and "nccl" in dist.get_backend_config(group)
    hook: Callable[[Any, GradBucket], torch.futures.Future[torch.Tensor]]
    state: object = group
    if compress == "fp16":
        hook = default_hooks.fp16_compress_hook
    elif compress == "bf16":
        hook = default_hooks.bf16_compress_hook if nccl else _bf16_on_gloo
    else:
        hook = powerSGD_hook.powerSGD_hook if nccl else _powersgd_on_gloo
        state = powerSGD_hook.PowerSGDState(group, powersgd_rank, start_powerSGD_iter=powersgd_start)
    model.register_comm_hook(state, hook)


def _bf16_on_gloo(group: dist.ProcessGroup, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    # DDP refuses torch's hook by its name when NCCL is missing, although gloo reduces bfloat16 too.
    return default_hooks.bf16_compress_hook(group, bucket)


def _powersgd_on_gloo(
    state: powerSGD_hook.PowerSGDState, bucket: GradBucket
) -> torch.futures.Future[torch.Tensor]:
    # The hook starts collectives from callbacks. With two buckets in flight, gloo's threads start them in
    # a different order on each rank and hang or crash, so each bucket finishes before the next begins.
    future = powerSGD_hook.powerSGD_hook(state, bucket)
    future.wait()
    return future


def mesh(topology: Topology, **sizes: int) -> DeviceMesh:
    """Arrange the ranks in named dimensions, outermost first. One size may be -1, for the rest.

    `tp` is always the innermost dimension, and stays inside a node.
    """
    shape = mesh_shape(topology, sizes or {"dp": -1})
    ensure_process_group(topology)
    return _make_mesh(topology, tuple(shape.values()), tuple(shape))


def _make_mesh(topology: Topology, sizes: tuple[int, ...], names: tuple[str, ...] | None) -> DeviceMesh:
    device_type = torch.device(topology.device).type
    if topology.backend != "gloo" or not torch.cuda.is_available():
        return init_device_mesh(device_type, sizes, mesh_dim_names=names)
    # Until 2.11, torch would put NCCL in the place of gloo here, and NCCL refuses ranks that share a GPU.
    ranks = torch.arange(topology.world_size, dtype=torch.int).view(sizes)
    groups = [
        dist.new_subgroups_by_enumeration(ranks.movedim(dim, -1).reshape(-1, size).tolist())[0]
        for dim, size in enumerate(sizes)
    ]
    return DeviceMesh.from_group(
        groups if len(groups) > 1 else groups[0], device_type, ranks, mesh_dim_names=names
    )


def mesh_shape(topology: Topology, sizes: dict[str, int]) -> dict[str, int]:
    """Check `sizes` against the gang, fill in the -1 and put `tp` last."""
    call = f"mesh({', '.join(f'{name}={size!r}' for name, size in sizes.items())})"
    values = list(sizes.values())
    if any(type(size) is not int or (size < 1 and size != -1) for size in values) or values.count(-1) > 1:
        raise GangError(f"{call}: give whole numbers of at least 1, and -1 for at most one dimension.")
    fixed = math.prod(size for size in values if size != -1)
    shape = {name: topology.world_size // fixed if size == -1 else size for name, size in sizes.items()}
    if math.prod(shape.values()) != topology.world_size:
        ranks = {nodes: nodes * topology.local_world_size for nodes in topology.sizes}
        fit = tuple(nodes for nodes, n in ranks.items() if n == fixed or (-1 in values and n % fixed == 0))
        if fit and fit[-1] == topology.sizes[-1]:
            raise SizeError(f"{call} does not fit {topology.num_nodes} node(s).", fit)
        raise GangError(
            f"{call} does not fit the gang's {topology.world_size} ranks ({topology.num_nodes} nodes x "
            f"{topology.local_world_size}). Choose sizes whose product is {topology.world_size}; "
            "dp=-1 takes what the others leave."
        )
    if "tp" in shape:
        shape["tp"] = shape.pop("tp")
        if topology.local_world_size % shape["tp"]:
            raise GangError(
                f"{call}: tensor parallelism stays inside a node, so tp must divide its "
                f"{topology.local_world_size} rank(s). Change tp or procs_per_node."
            )
    return shape


def shard(
    topology: Topology,
    model: M,
    *,
    mesh: DeviceMesh | None = None,
    cpu_offload: bool = False,
    blocks: Blocks | None = None,
    **fsdp_kwargs: Any,
) -> M:
    """Shard `model` in place with FSDP2, starting from the first rank's weights, and return it.

    Only one block at a time is whole on a device. Blocks are the modules of the classes in `blocks`, by
    default the members of the outermost ModuleLists and Sequentials. Create the optimizer afterwards.
    """
    from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, fully_shard

    _check_model("shard", model)
    if isinstance(model, FSDPModule):
        raise GangError("This model is sharded already. Call shard() once for each model.")
    units: list[nn.Module] = [*_find_blocks(model, blocks), model]
    ensure_process_group(topology)
    if mesh is None:
        mesh = _make_mesh(topology, (topology.world_size,), None)
    data_mesh = _data_mesh(mesh)
    # Until 2.9, gloo silently gives the sum of the gradients where FSDP asks for their mean.
    cannot_average = not _uses_nccl(data_mesh) and torch_build.is_older_than(2, 9)
    if cannot_average and torch_build.is_older_than(2, 8):
        raise GangError(
            f"torch {torch.__version__} shards correctly only over NCCL. Give each rank a GPU of its own, "
            "or use torch 2.8 or newer."
        )
    for group in data_mesh.get_all_groups():
        _require_same_names(model, group)
    _copy_first_weights(topology, model, mesh, data_mesh)
    if cpu_offload:
        fsdp_kwargs.setdefault("offload_policy", CPUOffloadPolicy(pin_memory=topology.device != "cpu"))
    for unit in units:
        fully_shard(unit, mesh=data_mesh, **fsdp_kwargs)
        if cannot_average:
            cast(FSDPModule, unit).set_force_sum_reduction_for_comms(True)
    return model


def full_state_dict(topology: Topology, model: nn.Module, *, main_only: bool = False) -> dict[str, Any]:
    """A copy of the whole model's state on the CPU, under the names of the unwrapped model.

    For a sharded model all ranks must call this. With `main_only` all but rank 0 get {}, to spare memory.
    """
    from torch.distributed.checkpoint.state_dict import get_model_state_dict
    from torch.distributed.tensor import DTensor

    if not isinstance(model, nn.Module):
        raise GangError(f"full_state_dict() takes a torch.nn.Module, not {type(model).__name__}.")
    state: dict[str, Any] = {}
    for name, value in get_model_state_dict(model).items():
        if isinstance(value, DTensor):
            value = _whole(value)
        if topology.is_main or not main_only:
            state[name] = value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
    return state


def _whole(sharded: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    mesh = sharded.device_mesh
    groups = mesh.get_all_groups()
    if _uses_nccl(mesh):
        # An offloaded shard has to visit the GPU for NCCL to gather it.
        return cast(DTensor, sharded.to(mesh.device_type)).full_tensor()
    # gloo, which ranks that share a GPU use, crashes on DTensor's kind of all-gather of CUDA tensors.
    on_cpu = DeviceMesh.from_group(
        groups if mesh.ndim > 1 else groups[0], "cpu", mesh.mesh, mesh_dim_names=mesh.mesh_dim_names
    )
    layout = {"shape": sharded.shape, "stride": sharded.stride()}
    return DTensor.from_local(sharded.to_local().cpu(), on_cpu, sharded.placements, **layout).full_tensor()


def _uses_nccl(mesh: DeviceMesh) -> bool:
    return mesh.device_type != "cpu" and "nccl" in dist.get_backend_config(mesh.get_group(0))


def _check_model(helper: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise GangError(f"{helper}() takes an instance of torch.nn.Module, not {model!r}.")
    if isinstance(model, DistributedDataParallel):
        raise GangError(f"{helper}() got a model that DDP wraps already. Pass the plain model.")


def _require_same_names(
    model: nn.Module, group: dist.ProcessGroup | None, ignored: Collection[str] = ()
) -> None:
    """torch pairs the ranks' tensors by position, and would average unrelated ones of the same shape."""
    tensors = (("parameter", model.named_parameters()), ("buffer", model.named_buffers()))
    names = [f"{kind} {name!r}" for kind, named in tensors for name, _ in named if name not in ignored]

    def from_all(value: object) -> list[Any]:
        values = [None] * dist.get_world_size(group)
        dist.all_gather_object(values, value, group=group)
        return values

    if len(set(from_all(hashlib.sha256(repr(names).encode()).digest()))) == 1:
        return
    everyone = from_all((dist.get_rank(), tuple(names)))
    usual = statistics.mode(own for _, own in everyone)
    usual_rank = next(rank for rank, own in everyone if own == usual)
    odd_rank, odd = next((rank, own) for rank, own in everyone if own != usual)
    pairs = itertools.zip_longest(odd, usual, fillvalue="nothing more")
    found, expected = next(pair for pair in pairs if pair[0] != pair[1])
    raise GangError(
        f"The ranks' models differ in the names or the order of their tensors: rank {odd_rank} has {found} "
        f"where rank {usual_rank} has {expected}. Build the model alike on all ranks, and sort any set or "
        "file listing that it is built from."
    )


def _data_mesh(mesh: DeviceMesh) -> DeviceMesh:
    names = mesh.mesh_dim_names or ()
    if "dp" in names:
        return mesh["dp"]
    if "tp" in names or mesh.ndim > 2:
        raise GangError(f"shard() splits over a mesh's dp dimension, and {names} has none. Add dp=-1.")
    return mesh


def _find_blocks(model: nn.Module, blocks: Blocks | None) -> list[nn.Module]:
    """The modules to shard on their own, inner ones first."""
    if blocks is None:
        found = list(_container_members(model))
    else:
        found = [m for m in reversed(list(model.modules())) if isinstance(m, blocks) and m is not model]
        if not found:
            raise GangError(f"The model has no submodule of blocks={blocks!r}. Name a class of its layers.")
    # A weight tied across blocks must be sharded once, so such blocks are left to the root.
    everywhere = _parameter_uses(model)
    uses = {block: _parameter_uses(block) for block in found}
    return [block for block, own in uses.items() if own and all(everywhere[p] == own[p] for p in own)]


def _parameter_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _container_members(module: nn.Module) -> Iterator[nn.Module]:
    is_container = isinstance(module, nn.ModuleList | nn.Sequential)
    children = list(module.children())
    for child, following in zip(children, [*children[1:], None], strict=False):
        # FSDP hooks a block's forward and its output: the first must exist, the second stay unchanged.
        can_be_hooked = type(child).forward is not nn.Module.forward and not getattr(following, "inplace", 0)
        if is_container and can_be_hooked:
            yield child
        else:
            yield from _container_members(child)


@torch.no_grad()
def _copy_first_weights(topology: Topology, model: nn.Module, mesh: DeviceMesh, data: DeviceMesh) -> None:
    """Do what DDP does and FSDP does not, one tensor at a time so that the model need not fit the GPU."""
    from torch.distributed.tensor import DTensor

    data_groups = data.get_all_groups()
    tensor_groups = [mesh.get_group("tp")] if "tp" in (mesh.mesh_dim_names or ()) else []
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.is_meta:
            continue
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        moved = local.to(topology.device).contiguous()
        for group in data_groups if isinstance(tensor, DTensor) else data_groups + tensor_groups:
            dist.broadcast(moved, group=group, group_src=0)
        local.copy_(moved)
