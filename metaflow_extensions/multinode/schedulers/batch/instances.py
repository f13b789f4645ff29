"""Asks EC2 about an instance type, and knows its quota."""

import re
from collections.abc import Iterable
from typing import Any

from ...gang.errors import GangError
from ..instance_types import KNOWN, InstanceType
from .api import ask, connect

# EC2's quotas for running on-demand instances, by the letters that start a type's name.
QUOTAS = {
    "p": "L-417A185B",
    "trn": "L-2C3B7624",
    "inf": "L-1945791B",
    **dict.fromkeys(("g", "gr", "vt"), "L-DB2E81BA"),
    **dict.fromkeys("acdhimrtz", "L-1216C47A"),
}


def quota_code(names: Iterable[str]) -> str | None:
    """None unless one known quota covers all these types."""
    codes = {QUOTAS.get(re.split(r"[\d-]", name)[0]) for name in names}
    return codes.pop() if len(codes) == 1 else None


def is_too_new_for(image: str, instance_type: str | None) -> bool:
    """Whether the image's tag names CUDA 13, which has dropped the V100 of p3."""
    return (instance_type or "").startswith("p3") and bool(re.search(r":.*\bcu(da)?13", image))


def look_up(name: str) -> InstanceType:
    ec2 = connect("ec2", tries=3)
    try:
        if not (found := ask(ec2, "describe_instance_types", "InstanceTypes", InstanceTypes=[name])):
            raise GangError("EC2 does not know it in this region. Check its spelling")
    except GangError as error:
        if name in KNOWN:
            return KNOWN[name]
        raise GangError(f"cannot size instance_type {name!r}: {error}") from None
    return from_description(found[0])


def from_description(described: dict[str, Any]) -> InstanceType:
    return InstanceType(
        name=described["InstanceType"],
        vcpus=described["VCpuInfo"]["DefaultVCpus"],
        memory_mib=described["MemoryInfo"]["SizeInMiB"],
        gpus=sum(gpu["Count"] for gpu in described.get("GpuInfo", {}).get("Gpus", [])),
        efa_interfaces=described.get("NetworkInfo", {}).get("EfaInfo", {}).get("MaximumEfaInterfaces", 0),
    )
