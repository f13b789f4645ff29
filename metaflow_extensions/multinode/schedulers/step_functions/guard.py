"""A small job that ends a deployed gang in the queue, if its launcher ends with no chance to do so.

Between two of its starts a launcher runs no code, so an execution that is stopped then tells nobody.
Once the gang has started, its main node keeps this watch.
"""

import json
import os
import time
from typing import Any

from ...gang.plain import Json
from ...tasks.logs.console import Console
from ..batch import endings
from ..batch.api import QUEUED, BatchApi, Job
from ..batch.scheduler import BatchScheduler
from ..containers import INSTRUCTIONS_VARIABLE
from ..interface import Unavailable

GUARD_VARIABLE = "METAFLOW_MULTINODE_GUARD"
# Starts the names of the variables that a launcher only carries for its nodes.
FOR_NODES = "GANG_"
MAX_STARTS = 10
MAX_POLL_SECONDS = 15.0


class GuardedBatchScheduler(BatchScheduler):
    def before_sending(self, body: Json) -> None:
        """The guard comes before the gang, so that there is no moment at which that waits unguarded."""
        if not (launcher := self.api.describe(self.config["launcher_job_id"])):
            raise Unavailable(f"Batch does not know job {self.config['launcher_job_id']}")
        self.api.submit(guard_request(launcher, body))


def guard_request(launcher: Job, gang_request: dict[str, Any]) -> dict[str, Any]:
    """The launcher's own job once more, with a variable that makes it a guard."""
    container = launcher["container"]
    watched = {
        "launcher": launcher["jobId"],
        "queue": gang_request["jobQueue"],
        "name": gang_request["jobName"],
    }
    inherited = [
        variable
        for variable in container["environment"]
        if not variable["name"].startswith((INSTRUCTIONS_VARIABLE, FOR_NODES, "AWS_BATCH"))
    ]
    share = {
        "shareIdentifier": launcher.get("shareIdentifier"),
        "schedulingPriorityOverride": launcher.get("schedulingPriority", 0),
    }
    return {
        "jobName": f"guard-{gang_request['jobName'][-122:]}",
        **{field: launcher[field] for field in ("jobQueue", "jobDefinition", "timeout")},
        **{field: gang_request[field] for field in ("parameters", "tags") if field in gang_request},
        **(share if share["shareIdentifier"] else {}),
        "containerOverrides": {
            "command": container["command"],
            "resourceRequirements": container["resourceRequirements"],
            "environment": [*inherited, {"name": GUARD_VARIABLE, "value": json.dumps(watched)}],
        },
        "retryStrategy": {"attempts": MAX_STARTS},
    }


def stand_guard(console: Console) -> None:
    watched, api, started = json.loads(os.environ[GUARD_VARIABLE]), BatchApi(), time.monotonic()
    console.say(
        f"Guarding {watched['name']} while it waits, in case its launcher {watched['launcher']} ends."
    )
    while True:
        try:
            launcher, gangs = api.describe(watched["launcher"]), api.find(watched["queue"], watched["name"])
            queued = [gang["jobId"] for gang in gangs if gang["status"] in QUEUED]
            if launcher and endings.is_over(launcher):
                for job_id in queued:
                    api.terminate(job_id, f"its launcher, Batch job {watched['launcher']}, has ended")
                    console.say(f"Terminated the gang's Batch job {job_id}.")
                return
            if gangs and not queued:
                return
        except Unavailable as error:
            console.say(f"Trying again: {error}.")
        time.sleep(min(0.5 + (time.monotonic() - started) / 20, MAX_POLL_SECONDS))
