"""A small job that ends a deployed gang in the queue, if its launcher ends with no chance to do so.

Between two of its lives a launcher runs no code, so an execution that is stopped then tells nobody.
Once the gang has started, its main node keeps this watch.
"""

import json
import os
import time
from typing import Any

from ...tasks.logs.console import Console
from ..batch import endings
from ..batch.api import QUEUED, BatchApi, Job, Unavailable
from ..batch.request import INSTRUCTIONS_VARIABLE

GUARD_VARIABLE = "METAFLOW_MULTINODE_GUARD"
LIVES = 10
MAX_POLL_SECONDS = 15.0


def guard_request(launcher: Job, gang_request: dict[str, Any]) -> dict[str, Any]:
    """The launcher's own job once more, with a variable that makes it a guard."""
    container = launcher["container"]
    order = {
        "launcher": launcher["jobId"],
        "queue": gang_request["jobQueue"],
        "name": gang_request["jobName"],
    }
    inherited = [
        variable
        for variable in container["environment"]
        if variable["name"] != INSTRUCTIONS_VARIABLE and not variable["name"].startswith("AWS_BATCH")
    ]
    return {
        "jobName": f"guard-{gang_request['jobName'][-122:]}",
        **{field: launcher[field] for field in ("jobQueue", "jobDefinition", "timeout")},
        **{field: gang_request[field] for field in ("parameters", "tags") if field in gang_request},
        "containerOverrides": {
            "command": container["command"],
            "resourceRequirements": container["resourceRequirements"],
            "environment": [*inherited, {"name": GUARD_VARIABLE, "value": json.dumps(order)}],
        },
        "retryStrategy": {"attempts": LIVES},
    }


def stand_guard(console: Console) -> None:
    order, api, started = json.loads(os.environ[GUARD_VARIABLE]), BatchApi(), time.monotonic()
    console.say(f"Guarding {order['name']} while it waits, in case its launcher {order['launcher']} ends.")
    while True:
        try:
            launcher, gangs = api.describe(order["launcher"]), api.find(order["queue"], order["name"])
            queued = [gang["jobId"] for gang in gangs if gang["status"] in QUEUED]
            if launcher and endings.is_over(launcher):
                for job_id in queued:
                    api.terminate(job_id, f"its launcher, Batch job {order['launcher']}, has ended")
                    console.say(f"Terminated the gang's Batch job {job_id}.")
                return
            if gangs and not queued:
                return
        except Unavailable as error:
            console.say(f"Trying again: {error}.")
        time.sleep(min(0.5 + (time.monotonic() - started) / 20, MAX_POLL_SECONDS))
