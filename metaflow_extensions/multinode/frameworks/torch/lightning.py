"""Lightning needs nothing beyond torchrun's environment, but says little when its shape is not the gang's."""

import traceback
from types import FrameType
from typing import Any

from ...gang.errors import GangError
from ...gang.topology import Topology

PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


def explain(error: Exception, topology: Topology) -> Exception:
    """Name the disagreement, if it made Lightning itself raise `error`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or not _is_lightnings(frames[-1]):
        return error
    shapes = (_shape(frame.f_locals.get("self")) for frame in frames if _is_lightnings(frame))
    nodes, devices = next(filter(None, shapes), (topology.num_nodes, topology.local_world_size))
    # Where the product is right and each local rank has a device, Lightning works.
    if nodes * devices == topology.world_size and devices >= topology.local_world_size:
        return error
    explained = GangError(
        f"Lightning has num_nodes={nodes} and devices={devices}, but the gang is {topology.num_nodes} "
        f"node(s) x {topology.local_world_size} rank(s). "
        "Pass num_nodes=gang.num_nodes, devices=gang.local_world_size."
    )
    explained.__cause__ = error
    return explained


def _is_lightnings(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(PACKAGES))


def _shape(owner: Any) -> tuple[int, int] | None:
    """The nodes and devices of a parallel strategy, or of the Trainer or Fabric that holds one."""
    strategy = getattr(owner, "strategy", owner)
    nodes, devices = getattr(strategy, "num_nodes", None), getattr(strategy, "parallel_devices", None)
    return (nodes, len(devices)) if isinstance(nodes, int) and isinstance(devices, list) else None
