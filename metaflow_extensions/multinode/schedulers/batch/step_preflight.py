"""Refuses a gang step that could never run on Batch, before the flow starts and at `create`."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ... import internals, settings
from ...frameworks import get_framework
from ...gang.errors import GangError
from ...gang.options import Options
from ..interface import Unavailable
from .api import AccessDenied, StaleCredentials, aws_errors, connect
from .definition import Container
from .instances import is_too_new_for
from .preflight import Preflight
from .request import Limit

PYTHON_IMAGE = re.compile(r"(?P<registry>.*/)?python:[\d.]+(-(slim|alpine|bookworm|bullseye|trixie))*")
# Under any other registry, an image of that name may be the user's own.
OFFICIAL_REGISTRIES = (None, "docker.io/", "docker.io/library/", "public.ecr.aws/docker/library/")
# Each is also the name of an `--environment`.
PACKAGE_DECORATORS = ("pypi", "conda")


def before_batch_command(command: Sequence[str]) -> None:
    if list(command[1:2]) in (["list"], ["kill"]):
        require_aws(command)


def require_aws(command: Sequence[str]) -> None:
    """Ahead of Metaflow's own AWS commands, which show missing credentials or region as a traceback."""
    if "--help" in command:
        return
    try:
        with aws_errors("batch:DescribeJobQueues"):
            connect("batch", tries=1).describe_job_queues(maxResults=1)
    except StaleCredentials:
        raise
    except (AccessDenied, Unavailable):
        pass  # The command may need neither this permission nor Batch.


def check_step(
    step: Any, options: Options, wanted: Sequence[tuple[str, Container]], warn: Callable[[str], None]
) -> list[list[Limit] | None]:
    """`wanted` has a queue and a container for each choice. Returns what `Preflight.limits` does."""
    limits = Preflight(warn, is_rehearsal=settings.is_rehearsal()).limits(wanted)
    if not _installs_packages(step, internals.command_state().environment.TYPE):
        check_image(wanted[0][1], options, warn)
        for container in {each.instance_type: each for _, each in wanted}.values():
            check_cuda(container, warn)
    return limits


def _installs_packages(step: Any, environment_type: str) -> bool:
    """Any package may bring the framework, as lightning brings torch."""
    if environment_type not in PACKAGE_DECORATORS:
        return environment_type != "local"
    # By now these include what @pypi_base and @conda_base say.
    given = [each.attributes for each in step.decorators if each.name in PACKAGE_DECORATORS]
    is_disabled = any(str(each["disabled"]).lower() == "true" for each in given)
    return not is_disabled and any(each["packages"] for each in given)


def check_image(container: Container, options: Options, warn: Callable[[str], None]) -> None:
    library, bare = get_framework(options.framework).library, PYTHON_IMAGE.fullmatch(container.image)
    if not library or not bare:
        return
    fix = f"Give @batch(image=...) an image that has {library}, or add it with @pypi or @conda"
    if bare["registry"] in OFFICIAL_REGISTRIES and not (container.host_volumes or container.efs_volumes):
        raise GangError(f"the image {container.image} is plain Python, without {library}. {fix}")
    warn(f"The image {container.image} looks like plain Python. If it is: {fix}.")


def check_cuda(container: Container, warn: Callable[[str], None]) -> None:
    if is_too_new_for(container.image, container.instance_type):
        warn(
            f"The image {container.image} looks like CUDA 13, which does not run on the V100s of "
            f"{container.instance_type}. Give @batch(image=...) a CUDA 12.6 image."
        )
