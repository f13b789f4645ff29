"""What a supervisor checks of its node before any rank starts."""

import importlib.metadata
import os
import platform
import sys
from pathlib import Path

from ..frameworks import get_framework, require_library
from ..gang.machine import node_checks
from ..gang.machine.placement import NodePlacement
from ..gang.spec import GangSpec

NO_PLUGIN = (
    "the nodes have EFA, but the image has no aws-ofi-nccl plugin on its library path, so NCCL will use "
    "plain sockets, which are many times slower. Use an image with libfabric and aws-ofi-nccl, or give "
    "the step efa=0. A plugin named libnccl-net-ofi.so needs NCCL_NET_PLUGIN=ofi."
)


def inspect_node(
    spec: GangSpec, placement: NodePlacement, root: Path = Path("/"), *, warns: bool = True
) -> dict[str, str]:
    """Raises GangError if the node cannot run the step. Returns the facts that all nodes must share."""
    require_library(spec.step.options.framework)
    facts = {"Python version": platform.python_version()}
    if library := get_framework(spec.step.options.framework).library:
        facts[f"{library} version"] = _version(library)
    facts |= {"number of GPUs": str(placement.gpu_count), "number of ranks": str(len(placement.ranks))}
    warnings = node_checks.check_shared_memory(node_checks.shared_memory_mib(root), spec.hardware, placement)
    if asked := spec.hardware:
        node_checks.require_gpus(asked, placement, os.environ)
        node_checks.require_efa_devices(asked, root)
        backend = spec.step.tuning.backend or placement.ranks[0].backend
        if asked.efa_devices and spec.num_nodes > 1 and backend == "nccl":
            has_plugin = node_checks.has_nccl_plugin(os.environ, root)
            facts["NCCL network plugin"] = "present" if has_plugin else "missing"
            warnings += [] if has_plugin else [NO_PLUGIN]
    for warning in warnings if warns else ():
        print(f"Warning: {warning}", file=sys.stderr, flush=True)
    return facts


def _version(library: str) -> str:
    """From the package's records, since importing it would take seconds."""
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
