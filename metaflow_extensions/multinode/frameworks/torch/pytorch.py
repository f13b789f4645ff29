"""PyTorch: torchrun's environment and store."""

import os
import re
import sys
import traceback
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ...gang.control.collectives import Trail
from ...gang.control.stalls import JOINING, Activity
from ...gang.framework import Framework
from ...gang.machine.placement import Placement
from ...gang.topology import Topology
from . import torch_build, torch_contents, torch_health, torch_store
from .torch_activity import C10D, CollectiveWatch, recorder_environment

NEVER_SYNCED = (
    "Warning: this gang of {} ranks never had a process group, so each rank worked alone and no gradients "
    "were shared. Use gang.ddp(model), or give your trainer its distributed settings (for Lightning: "
    "strategy='ddp', num_nodes=gang.num_nodes, devices=gang.local_world_size). If the ranks are meant to "
    "be independent, say @multinode(framework='none')."
)
TOO_LATE = (
    "Warning: {} may have had no effect, because torch was loaded before the step set it. "
    "Set it at the top of the flow file, before `import torch`, or with @environment."
)
# What torch and the libraries that come with it may read as they load. A rank's own variables are left out.
READ_AT_IMPORT = re.compile(
    r"(?!TORCHELASTIC_|TORCH_NCCL_|TORCH_FR_)"
    r"((PY)?TORCH|(AOT_?)?INDUCTOR_|TRITON_|CUTLASS_|CUTEDSL_|KINETO_|ATEN_|FX_|CXX$"
    r"|G?OMP_|MKL_|OPENBLAS_|NUMPY_|NPY_|SYMPY_)"
)
# Of those, the ones to warn of. Libraries set others for torch to read later, as does torch itself.
READ_ONLY_ONCE = re.compile(r"TORCHINDUCTOR_(?!CACHE_DIR)|TORCHDYNAMO_|TORCH_LOGS$|PYTORCH_\w*ALLOC_CONF$")
_groups_of_ddp: list[Any] = []


class Torch(Framework):
    """`framework="torch"`: torchrun's environment, the store, and the detection of hangs."""

    library = extra = "torch"
    # Optimizers and DDP import torch._dynamo on first use, which takes as long as torch itself.
    preload = ("torch", "torch._dynamo")
    main_service = f"{torch_store.__name__}:serve"
    # Without it, torch does not know when the GPU reaches a collective.
    card_environment: Mapping[str, str] = {"TORCH_NCCL_ENABLE_TIMING": "1"}

    def __init__(self) -> None:
        self._watch = CollectiveWatch()
        self._loaded_under = dict(os.environ) if "torch" in sys.modules else None

    def __getstate__(self) -> dict[str, Any]:
        """`current.multinode` may be stored as an artifact, and the environment has secrets."""
        return vars(self) | {"_loaded_under": None}

    def environment(
        self, topology: Topology, *, ports: Sequence[int], gang_id: str, max_restarts: int
    ) -> dict[str, str]:
        variables = {
            "MASTER_ADDR": topology.main_ip,
            "MASTER_PORT": topology.main_port,
            "RANK": topology.rank,
            "WORLD_SIZE": topology.world_size,
            "LOCAL_RANK": topology.local_rank,
            "LOCAL_WORLD_SIZE": topology.local_world_size,
            "GROUP_RANK": topology.node_rank,
            "GROUP_WORLD_SIZE": topology.num_nodes,
            "NODE_RANK": topology.node_rank,
            # DeepSpeed's launcher gives the node these names.
            "CROSS_RANK": topology.node_rank,
            "CROSS_SIZE": topology.num_nodes,
            "ROLE_NAME": "default",
            "ROLE_RANK": topology.rank,
            "ROLE_WORLD_SIZE": topology.world_size,
            "TORCHELASTIC_RUN_ID": gang_id,
            "TORCHELASTIC_RESTART_COUNT": topology.restart_count,
            "TORCHELASTIC_MAX_RESTARTS": max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        }
        if topology.device == "cpu" and topology.world_size > 1:
            # Without it, Accelerate and Hugging Face's Trainer ignore the other ranks on the CPU.
            variables["ACCELERATE_USE_CPU"] = os.environ.get("ACCELERATE_USE_CPU", "true")
        return {name: str(value) for name, value in variables.items()} | recorder_environment()

    def after_fork(self) -> bool:
        import torch

        # A rank has its supervisor's variables, and so those that the flow file sets.
        if torch.cuda._is_in_bad_fork() or _changed(READ_AT_IMPORT, self._loaded_under or {}):
            return False
        # Python reseeds `random` after a fork; torch and numpy would give every rank the same stream.
        torch.default_generator.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        threads = os.environ.get("OMP_NUM_THREADS", "")
        if threads.isdigit() and 0 < int(threads) != torch.get_num_threads():
            torch.set_num_threads(int(threads))
        # To unregister torch's own operators at the exit would copy 35 MB that the processes share.
        for finalizer in list(getattr(weakref.finalize, "_registry", ())):
            if (call := finalizer.peek()) and getattr(call[1], "__module__", "") == "torch.library":
                finalizer.atexit = False
        return True

    def is_cpu_only(self) -> bool:
        return torch_build.is_cpu_only()

    def check_device(self, topology: Topology) -> None:
        torch_health.check_device(topology)

    def device(self, topology: Topology) -> Any:
        import torch

        return torch.device(topology.device)

    @contextmanager
    def around_body(self, topology: Topology, placement: Placement) -> Iterator[bool]:
        import torch

        if topology.device != "cpu":
            torch.cuda.set_device(topology.device)
            if placement.gpu_memory_fraction:
                torch.cuda.set_per_process_memory_fraction(placement.gpu_memory_fraction, topology.device)
        loaded_under = self._loaded_under or dict(os.environ)
        torch.nn.modules.module.register_module_module_registration_hook(_watch_for_ddp)
        yield True
        for name in _changed(READ_ONLY_ONCE, loaded_under) if topology.is_main else ():
            print(TOO_LATE.format(name), file=sys.stderr)
        if topology.device != "cpu":
            # Kernels and NCCL's collectives outlast their calls. Their errors and waits are the step's.
            torch.cuda.synchronize(topology.device)
        if topology.is_main and topology.world_size > 1:
            # The store also knows of groups that a script made in a subprocess.
            has_joined = self._watch.activity(None).has_joined or torch_store.was_used(topology)
            if not has_joined:
                print(NEVER_SYNCED.format(topology.world_size), file=sys.stderr)

    @contextmanager
    def around_script(self, topology: Topology) -> Iterator[None]:
        """A script expects no process group at its start, and a store that nobody has used.

        One that makes no group leaves the step's alone, so one rank may run it while the others wait.
        """
        import torch.distributed as dist

        had_group, hook, tracer, must_give_way = dist.is_initialized(), sys.excepthook, sys.gettrace(), False

        def watch_calls(frame: FrameType, *_: object) -> None:
            nonlocal must_give_way
            called = frame.f_globals.get("__name__"), frame.f_code.co_name
            # Tracing slows Python down, and a script that has begun to train has its group.
            if called in ((C10D, JOINING), ("torch.autograd", "backward")):
                sys.settrace(tracer)
            if called == (C10D, JOINING):
                must_give_way = True
                self._start_afresh(topology)

        if had_group:
            sys.settrace(watch_calls)
        try:
            yield
        finally:
            sys.settrace(tracer)
            # The hook that init_process_group sets is all that is left of a destroyed group.
            has_joined = sys.excepthook is not hook and JOINING in getattr(sys.excepthook, "__qualname__", "")
            sys.excepthook = hook
        if has_joined or must_give_way or had_group != dist.is_initialized():
            self._start_afresh(topology)

    def _start_afresh(self, topology: Topology) -> None:
        self.shut_down()
        torch_store.renew(topology)

    def activity(self, frame: FrameType | None) -> Activity:
        return self._watch.activity(frame)

    def trails(self) -> list[Trail]:
        return self._watch.trails()

    def explain(self, error: Exception, topology: Topology) -> Exception:
        return torch_health.explain(error, topology)

    def shut_down(self) -> None:
        # A process that exits with its group alive can abort in C++.
        dist = sys.modules.get("torch.distributed")
        if dist and dist.is_available() and dist.is_initialized():
            backends = _backends(dist) if torch_build.is_older_than(2, 8) else []
            dist.destroy_process_group()
            backends.clear()
        _groups_of_ddp.clear()


def _changed(pattern: re.Pattern[str], before: Mapping[str, str]) -> list[str]:
    return [name for name, value in os.environ.items() if pattern.match(name) and value != before.get(name)]


def _watch_for_ddp(parent: Any, name: str, child: Any) -> None:
    """Called when any module is put into another."""
    import torch

    if isinstance(parent, torch.nn.parallel.DistributedDataParallel) and name == "module":
        # The wrapper has not yet taken note of its arguments.
        frames = (
            frame
            for frame, _ in traceback.walk_stack(sys._getframe())
            if frame.f_locals.get("self") is parent
        )
        arguments = next((frame.f_locals for frame in frames if "broadcast_buffers" in frame.f_locals), {})
        torch_contents.note_replica(child, arguments)
        _outlive_ddp()


def _outlive_ddp() -> None:
    """A DDP wrapper must not be the last to hold its gloo group.

    It would join gloo's threads while it holds the GIL, which they may need. So a function that trains and
    then calls destroy_process_group() can deadlock as it returns.
    """
    import torch.distributed as dist

    if dist.is_initialized() and "gloo" in dist.get_backend_config():
        backends = _backends(dist) if torch_build.is_older_than(2, 8) else []
        # A list frees its items from the end.
        _groups_of_ddp[:] = [*backends, *dist.distributed_c10d._world.pg_map]


def _backends(dist: Any) -> list[Any]:
    """Until 2.8, a group that frees its backend joins gloo's threads while it holds the GIL, which they
    may need. A backend that outlives its group releases the GIL first.
    """
    groups = dist.distributed_c10d._world.pg_map
    return [group._get_backend(device) for group in groups for device in group._device_types]
