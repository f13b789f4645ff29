"""Stands in for ECS's agent: gives a container its folder, image, network and credentials."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from .. import environment
from ..clients import Identities
from .container import Container
from .image import Images
from .network import Network

TASK_METADATA_PATH = "/_sandbox/task/"

# This machine's Python and GPUs may depend on these.
_FROM_HOST = ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES")
# Metaflow's compressed state machines put every step's script at this one path, and /tmp is shared here.
_STEP_SCRIPT = "/tmp/step_command.sh"


@dataclass(frozen=True)
class ContainerSpec:
    name: str
    image: str
    command: list[str]
    variables: dict[str, str]
    role: str | None
    job_id: str
    region: str
    log_stream: str


class Agent:
    def __init__(self, folder: Path, images: Images, network: Network, identities: Identities) -> None:
        self.endpoint = "http://{}:{}".format(*network.listener.getsockname())
        self._folder = folder
        self._images = images
        self._network = network
        self._identities = identities

    def launch(self, spec: ContainerSpec) -> Container:
        folder = self._folder / spec.name
        for part in ("work", "home", "tmp"):
            (folder / part).mkdir(parents=True)
        command = [word.replace(_STEP_SCRIPT, f"{folder}{_STEP_SCRIPT}") for word in spec.command]
        return Container(command, self._environ(spec, folder), folder, self._network.attach())

    def _environ(self, spec: ContainerSpec, folder: Path) -> dict[str, str]:
        shell = os.path.dirname(shutil.which("bash") or "/bin/bash")
        path = [str(self._images.bin_folder(spec.image)), "/usr/local/bin", "/usr/bin", "/bin", shell]
        key = self._identities.issue(spec.role, spec.job_id)
        task_metadata = f"{self.endpoint}{TASK_METADATA_PATH}{spec.region}/{spec.log_stream}"
        return {
            **{name: os.environ[name] for name in _FROM_HOST if name in os.environ},
            "PATH": os.pathsep.join(dict.fromkeys([*path, "/usr/sbin", "/sbin"])),
            "HOME": str(folder / "home"),
            "TMPDIR": str(folder / "tmp"),
            "LANG": "C.UTF-8",
            "AWS_EXECUTION_ENV": "AWS_ECS_EC2",
            "METAFLOW_MULTINODE_REHEARSAL": "1",
            **self._network.variables,
            **self._images.variables,
            **spec.variables,
            # Last, so that no job's own proxy or credentials lead out of the sandbox.
            **environment.aws_variables(self.endpoint, key, spec.region, self._network.direct),
            "ECS_CONTAINER_METADATA_URI_V4": task_metadata,
        }
