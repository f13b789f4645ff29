"""Whether a queue suits a deployed gang's launcher."""

from collections.abc import Callable

from ...gang.errors import GangError
from ..interface import Unavailable
from .api import AccessDenied
from .queues import Catalogue, Queue

CHOOSE_A_QUEUE = "Set METAFLOW_MULTINODE_LAUNCHER_QUEUE to a queue of ordinary instances"


def check_launcher_queue(catalogue: Catalogue, name: str, cpu: float, warn: Callable[[str], None]) -> None:
    queue = _open_queue(catalogue, name)
    if any(each.kind.startswith("FARGATE") for each in queue.environments):
        return
    if cpu % 1:
        raise GangError(
            f"only Fargate gives a job part of a vCPU, and the launcher's queue {name!r} is not on it. "
            "Set METAFLOW_MULTINODE_LAUNCHER_CPU to a whole number"
        )
    types = catalogue.instance_types([pattern for each in queue.environments for pattern in each.patterns])
    if not (with_gpus := [each.name for each in types if each.gpus]):
        return
    if len(with_gpus) == len(types) and not any(each.has_alias for each in queue.environments):
        raise GangError(
            f"queue {name!r} has only GPU instances, and the gang's launcher would hold one for as long as "
            f"the gang waits and runs. {CHOOSE_A_QUEUE}"
        )
    warn(f"On queue {name!r}, the gang's launcher may hold a {min(with_gpus)}. {CHOOSE_A_QUEUE}.")


def _open_queue(catalogue: Catalogue, name: str) -> Queue:
    try:
        queue = catalogue.queue(name)
        queue.require_open()
        if queue.described.get("schedulingPolicyArn"):
            raise GangError(f"queue {name!r} is a fair-share queue, and Metaflow's jobs name no share")
    except (AccessDenied, Unavailable):
        raise
    except GangError as error:
        raise GangError(
            f"the gang's launcher cannot run: {error}. METAFLOW_MULTINODE_LAUNCHER_QUEUE sets its queue"
        ) from None
    return queue
