"""A node's container, and the job definition that asks for it. Pure."""

import hashlib
import json
import posixpath
import re
from dataclasses import dataclass, field
from typing import Any

from ...gang.errors import GangError

MAX_DEFINITION_BYTES = 24 * 1024
# What AWS's own GPU samples set. EFA pins memory, and NCCL opens many files.
ULIMITS = {"memlock": -1, "stack": 64 * 1024 * 1024, "nofile": 1024000}
# Where a pool's instances mount their NVMe disks. On any other host, Docker makes an empty folder.
SCRATCH = "/scratch"


@dataclass(frozen=True)
class Container:
    image: str
    job_role: str
    vcpus: int
    memory_mib: int
    shared_memory_mib: int
    gpus: int = 0
    instance_type: str | None = None
    efa_devices: int = 0
    neuron_devices: int = 0
    execution_role: str | None = None
    privileged: bool = False
    max_swap_mib: int | None = None
    swappiness: int | None = None
    tmpfs_mib: dict[str, int] = field(default_factory=dict)  # by path
    host_volumes: list[tuple[str, str]] = field(default_factory=list)  # source, and path in the container
    efs_volumes: list[tuple[str, str]] = field(default_factory=list)
    log_driver: str | None = None
    log_options: dict[str, str] = field(default_factory=dict)

    @property
    def gets_scratch(self) -> bool:
        """Docker refuses two mounts at one path, so the user's own wins."""
        paths = [*self.tmpfs_mib, *(path for _, path in self.host_volumes + self.efs_volumes)]
        return SCRATCH not in map(posixpath.normpath, paths)


def job_definition(container: Container) -> dict[str, Any]:
    """One open range, so that a request may set any number of nodes."""
    content = {
        "type": "multinode",
        "propagateTags": True,
        "nodeProperties": {
            "numNodes": 1,
            "mainNode": 0,
            "nodeRangeProperties": [{"targetNodes": "0:", "container": _container_properties(container)}],
        },
    }
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    definition = {"jobDefinitionName": f"metaflow_multinode_{hashlib.sha224(text.encode()).hexdigest()}"}
    if (size := len(text) + len(json.dumps(definition))) > MAX_DEFINITION_BYTES:
        raise GangError(
            f"the job definition takes {size} bytes, and Batch allows {MAX_DEFINITION_BYTES}. "
            "Give @batch fewer volumes, devices or log options"
        )
    return definition | content


def _container_properties(container: Container) -> dict[str, Any]:
    resources = {"VCPU": container.vcpus, "MEMORY": container.memory_mib, "GPU": container.gpus}
    host_volumes = container.host_volumes + [(SCRATCH, SCRATCH)] * container.gets_scratch
    mounts = [({"host": {"sourcePath": source}}, source, path) for source, path in host_volumes] + [
        ({"efsVolumeConfiguration": {"fileSystemId": source, "transitEncryption": "ENABLED"}}, source, path)
        for source, path in container.efs_volumes
    ]
    names = [f"{re.sub(r'[^A-Za-z0-9_-]', '_', mount[1])[:200]}_{i}" for i, mount in enumerate(mounts)]
    logs = {"logDriver": container.log_driver or "awslogs", "options": container.log_options}
    return _without_blanks(
        image=container.image,
        jobRoleArn=container.job_role,
        executionRoleArn=container.execution_role,
        instanceType=container.instance_type,
        # Every request brings its own command.
        command=["false"],
        resourceRequirements=[{"type": kind, "value": str(n)} for kind, n in resources.items() if n],
        ulimits=[{"name": name, "softLimit": n, "hardLimit": n} for name, n in ULIMITS.items()],
        privileged=container.privileged or None,
        linuxParameters=_linux_parameters(container),
        volumes=[{"name": name, **mount[0]} for name, mount in zip(names, mounts, strict=True)],
        mountPoints=[
            {"sourceVolume": name, "containerPath": mount[2]}
            for name, mount in zip(names, mounts, strict=True)
        ],
        logConfiguration=_without_blanks(**logs) if container.log_driver or container.log_options else None,
    )


def _linux_parameters(container: Container) -> dict[str, Any]:
    efa = [f"/dev/infiniband/uverbs{i}" for i in range(container.efa_devices)]
    if efa and (container.instance_type or "").startswith("p6"):
        # Other RDMA devices are numbered among the EFAs there. A folder stands for every device in it.
        efa = ["/dev/infiniband"]
    devices = [(f"/dev/neuron{i}", ["READ", "WRITE"]) for i in range(container.neuron_devices)]
    devices += [(path, ["READ", "WRITE", "MKNOD"]) for path in efa]
    return _without_blanks(
        sharedMemorySize=container.shared_memory_mib,
        maxSwap=container.max_swap_mib,
        swappiness=container.swappiness,
        devices=[{"hostPath": path, "containerPath": path, "permissions": modes} for path, modes in devices],
        tmpfs=[
            {"containerPath": path, "size": size, "mountOptions": ["defaults"]}
            for path, size in container.tmpfs_mib.items()
        ],
    )


def _without_blanks(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}
