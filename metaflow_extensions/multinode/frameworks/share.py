"""A rank's share of its machine, for libraries that would take all of it."""

import os
from collections.abc import Mapping

from ..gang.machine.devices import discover_machine
from ..gang.machine.placement import Placement
from ..gang.topology import Topology


def own_ip(topology: Topology) -> str:
    return topology.node_ips[topology.node_rank]


def core_count(topology: Topology, placement: Placement) -> int:
    if placement.cores:
        return len(placement.cores)
    usable = len(discover_machine(os.environ, ignore_gpus=True).usable_cores)
    return max(1, usable // (topology.node_ips.count(own_ip(topology)) * topology.local_world_size))


def only_own_gpu(device: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables under which `device`, as numbered under `environ`, is the only GPU."""
    if device == "cpu":
        return {}
    index = int(device.removeprefix("cuda:"))
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[index].strip() if visible else str(index)}
