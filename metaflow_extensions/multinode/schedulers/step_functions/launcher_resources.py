"""Where a deployed gang's launcher runs, and with how little."""

import platform
from collections.abc import Callable
from typing import Any

from metaflow import metaflow_config as config

from ... import internals, settings
from ...gang.errors import GangError
from ...internals import find_decorator
from ..batch.api import AccessDenied, Throttled
from ..batch.launcher_queue import CHOOSE_A_QUEUE, check_launcher_queue
from ..batch.queues import Catalogue


def launcher_decorator(compiler: Any, step: Any, warn: Callable[[str], None]) -> Any:
    """The @batch of the launcher. Of the step's own, it takes only the tags."""
    if not (queue := settings.setting("LAUNCHER_QUEUE", config.BATCH_JOB_QUEUE)):
        raise GangError(f"the gang's launcher has no queue. {CHOOSE_A_QUEUE}")
    if not (role := settings.setting("LAUNCHER_ROLE", config.ECS_S3_ACCESS_IAM_ROLE)):
        raise GangError("the gang's launcher has no role. Set METAFLOW_MULTINODE_LAUNCHER_ROLE")
    cpu = settings.launcher_cpu()
    try:
        check_launcher_queue(Catalogue(), queue, cpu, warn)
    except (AccessDenied, Throttled) as error:
        warn(f"The launcher's queue was not checked: {error}.")
    python = ".".join(platform.python_version_tuple()[:2])
    return internals.batch_decorator(
        compiler,
        step.__name__,
        queue=queue,
        image=settings.setting("LAUNCHER_IMAGE", f"python:{python}-slim"),
        iam_role=role,
        cpu=cpu,
        memory=settings.launcher_memory(),
        aws_batch_tags=find_decorator(step.decorators, "batch").attributes["aws_batch_tags"],
    )
