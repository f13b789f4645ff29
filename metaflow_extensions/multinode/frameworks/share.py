"""A rank's share of its machine, for libraries that would take all of it."""

import os
from collections.abc import Mapping

from ..gang.machine.devices import discover_machine, selector_of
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
    return {} if device == "cpu" else {"CUDA_VISIBLE_DEVICES": selector_of(device, environ)}
