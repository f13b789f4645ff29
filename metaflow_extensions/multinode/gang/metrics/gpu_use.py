"""How busy each rank's GPU is, from nvidia-smi."""

import os
import subprocess
from collections.abc import Sequence

from ..machine.placement import Placement

QUERY = ["nvidia-smi", "--query-gpu=index,uuid,utilization.gpu,memory.used", "--format=csv,noheader,nounits"]


def measure(placements: Sequence[Placement]) -> list[dict[str, int]]:
    try:
        listing = subprocess.run(QUERY, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        listing = ""
    return [use_of(placement, listing) for placement in placements]


def use_of(placement: Placement, listing: str) -> dict[str, int]:
    """Empty where nvidia-smi does not say, as for a MIG slice."""
    selector = placement.device.partition(":")[2]
    if selector and (visible := (os.environ | placement.env).get("CUDA_VISIBLE_DEVICES")):
        selector = visible.split(",")[int(selector)].strip()
    for line in listing.splitlines() if selector else ():
        match [field.strip() for field in line.split(",")]:
            case [index, uuid, percent, mib] if percent.isdigit() and mib.isdigit():
                if selector == index or uuid.startswith(selector):
                    return {"gpu_percent": int(percent), "gpu_memory": int(mib) * 2**20}
    return {}
