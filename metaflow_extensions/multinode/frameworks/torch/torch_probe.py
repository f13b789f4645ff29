"""Times all-reduce over a gang, and finds out what carried it."""

import os
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from ...gang.machine.node_checks import count_efa_devices

WARM_UP = 3
LATENCY_ROUNDS = 50
BANDWIDTH_ROUNDS = 10


def measure(gang: Any, megabytes: int | None) -> dict[str, Any]:
    """Every rank calls this, before anything else has used NCCL."""
    import torch

    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "nccl.log")
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=str(log))
        gang.barrier()
        megabytes = megabytes or (256 if gang.device.type == "cuda" else 16)
        total = torch.ones(1, device=gang.device)
        torch.distributed.all_reduce(total)
        if total.item() != gang.world_size:
            raise RuntimeError(f"All-reduce summed {gang.world_size} ones to {total.item():g}.")
        latency = _median_seconds(gang, 1, LATENCY_ROUNDS)
        seconds = _median_seconds(gang, megabytes * 10**6 // 4, BANDWIDTH_ROUNDS)
        transport = transport_of(log.read_text(errors="replace") if log.exists() else "")
    return {
        "nodes": gang.num_nodes,
        "ranks": gang.world_size,
        "device": torch.cuda.get_device_name(gang.device) if gang.device.type == "cuda" else "CPU",
        "transports": sorted(set(gang.gather(transport))),
        "has_efa": gang.device.type == "cuda" and count_efa_devices() > 0,
        "latency_us": latency * 1e6,
        "megabytes": megabytes,
        "bus_gb_per_s": bus_bandwidth(megabytes * 10**6, seconds, gang.world_size) / 1e9,
    }


def bus_bandwidth(size_bytes: int, seconds: float, ranks: int) -> float:
    """As nccl-tests defines it: what each link carries, which does not grow with the number of ranks."""
    return size_bytes / seconds * 2 * (ranks - 1) / ranks


def transport_of(nccl_log: str) -> str:
    """An empty log means that NCCL never started."""
    if not nccl_log:
        return "gloo over TCP"
    # The plugin also names a provider when it then fails, so the network that NCCL settled on decides.
    if not (networks := re.findall(r"Using network (.+)", nccl_log)):
        return "NCCL over an unknown network"
    network = networks[-1].strip()
    provider = re.search(r"Selected provider is (\w+)", nccl_log, re.IGNORECASE)
    if provider and re.search("Libfabric|OFI", network):
        return "NCCL over EFA" if provider[1] == "efa" else f"NCCL over libfabric's {provider[1]} provider"
    return "NCCL over plain sockets" if network == "Socket" else f"NCCL over {network}"


def _median_seconds(gang: Any, floats: int, rounds: int) -> float:
    """That of the slowest rank."""
    import torch

    data, times = torch.zeros(floats, device=gang.device), []
    for _ in range(WARM_UP + rounds):
        started = time.perf_counter()
        torch.distributed.all_reduce(data)
        if gang.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return float(max(gang.gather(statistics.median(times[WARM_UP:]))))
