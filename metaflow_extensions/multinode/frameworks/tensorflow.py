"""TensorFlow: each rank is one worker of TF_CONFIG, with one device."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from ipaddress import ip_address

from ..gang.errors import GangError
from ..gang.framework import CANNOT_RESIZE, Framework
from ..gang.machine.devices import discover_machine
from ..gang.machine.placement import Placement
from ..gang.topology import Topology
from . import share
from .loopback import only_on_loopback


class TensorFlow(Framework):
    library = extra = "tensorflow"
    refused_options = CANNOT_RESIZE
    ports_per_rank = 1

    def environment(
        self, topology: Topology, *, ports: Sequence[int], gang_id: str, max_restarts: int
    ) -> dict[str, str]:
        ranks_a_node = topology.local_world_size
        workers = [f"{topology.node_ips[rank // ranks_a_node]}:{port}" for rank, port in enumerate(ports)]
        config = {"cluster": {"worker": workers}, "task": {"type": "worker", "index": topology.rank}}
        return {"TF_CONFIG": json.dumps(config)}

    def device(self, topology: Topology) -> str:
        return "/CPU:0" if topology.device == "cpu" else "/GPU:0"

    @contextmanager
    def around_body(self, topology: Topology, placement: Placement) -> Iterator[bool]:
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(share.core_count(topology, placement)))
        if topology.device != "cpu":
            # A strategy mirrors over every GPU that it sees, and the first rank would take all memory.
            os.environ.update(share.only_own_gpu(topology.device, os.environ))
            os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        if placement.gpu_memory_fraction:
            _cap_gpu_memory(placement.gpu_memory_fraction)
        # TensorFlow's server binds every address, whatever TF_CONFIG says, and runs any caller's graph.
        workers = json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"]
        is_local = all(ip_address(ip).is_loopback for ip in topology.node_ips)
        with only_on_loopback(int(workers[topology.rank].rpartition(":")[2])) if is_local else nullcontext():
            yield True


def _cap_gpu_memory(fraction: float) -> None:
    import tensorflow as tf

    gpus, sizes = tf.config.list_physical_devices("GPU"), discover_machine(os.environ).gpus
    if not gpus:
        raise GangError("This TensorFlow cannot use the node's GPUs. Install tensorflow[and-cuda]")
    if not sizes or sizes[0].memory_bytes is None:
        raise GangError(
            "nvidia-smi does not tell this GPU's memory, so it cannot be capped. Remove gpu_memory"
        )
    limit = tf.config.LogicalDeviceConfiguration(memory_limit=int(sizes[0].memory_bytes * fraction) >> 20)
    tf.config.set_logical_device_configuration(gpus[0], [limit])
