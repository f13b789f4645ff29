"""JAX: each rank is one process of `jax.distributed`, with one device."""

import importlib.util
import os
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..gang.errors import GangError
from ..gang.framework import CANNOT_RESIZE, Framework
from ..gang.machine.placement import Placement
from ..gang.topology import Topology

# JAX would abort every rank if one of them ended five minutes before another.
SHUTDOWN_SECONDS = 7 * 24 * 3600
INITIALISED_ALREADY = (
    "framework='jax' calls jax.distributed.initialize() before the step's body, and JAX allows one call. "
    "Remove yours, or put it under `if not jax.distributed.is_initialized():`."
)
USED_TOO_EARLY = (
    "JAX was used while the flow file was imported, which is before the ranks can join jax.distributed. "
    "Importing jax there is fine. Move what makes an array or asks for devices into the step."
)


class Jax(Framework):
    """JAX is not preloaded: it reads its variables on import, and a flow file may set them before that."""

    library = extra = "jax"
    refused_options = CANNOT_RESIZE

    def is_cpu_only(self) -> bool:
        return importlib.util.find_spec("jax_plugins") is None

    def check_device(self, topology: Topology) -> None:
        if topology.device != "cpu" and self.is_cpu_only():
            raise GangError("This JAX cannot use the node's GPUs. Install jax[cuda12] or jax[cuda13]")

    def device(self, topology: Topology) -> Any:
        import jax

        return jax.local_devices()[0]

    @contextmanager
    def around_body(self, topology: Topology, placement: Placement) -> Iterator[bool]:
        import jax

        if placement.gpu_memory_fraction:
            os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # JAX refuses to have both names.
            os.environ["XLA_CLIENT_MEM_FRACTION"] = str(placement.gpu_memory_fraction)
        _join(topology)
        yield True
        # Computations outlast their calls. Their errors and waits are the step's.
        jax.block_until_ready(jax.live_arrays())

    def explain(self, error: Exception, topology: Topology) -> Exception:
        calls = [
            (frame.f_globals.get("__name__"), frame.f_code.co_name)
            for frame, _ in traceback.walk_tb(error.__traceback__)
        ]
        if ("jax._src.distributed", "initialize") not in calls or (__name__, _join.__name__) in calls:
            return error
        return GangError(INITIALISED_ALREADY)


def _join(topology: Topology) -> None:
    import jax
    from jax._src import xla_bridge

    if xla_bridge.backends_are_initialized():
        raise GangError(USED_TOO_EARLY)
    is_cpu = topology.device == "cpu"
    # Left to choose, JAX falls back to the CPU when it cannot start CUDA.
    jax.config.update("jax_platforms", "cpu" if is_cpu else jax.config.jax_platforms or "cuda,cpu")
    address = f"{topology.main_ip}:{topology.main_port}"
    jax.distributed.initialize(
        address,
        topology.world_size,
        topology.rank,
        local_device_ids=None if is_cpu else [int(topology.device.removeprefix("cuda:"))],
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        shutdown_timeout_seconds=SHUTDOWN_SECONDS,
    )
    # JAX takes SIGTERM for a notice of preemption and carries on, which would delay every restart.
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    _use_gloo_at(topology.node_ips[topology.node_rank])


def _use_gloo_at(own_ip: str) -> None:
    """JAX gives peers whatever the host name resolves to, and has no setting for it."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def make_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=own_ip)
        return xla_bridge.make_cpu_client(gloo)

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
