"""Copied as `sitecustomize`, it takes the launcher's place and calls the run's scheduler directly.

Each attempt of the gang plays the next scenario, and adds a line to seen.jsonl.
"""

import json
import os
import sys
import traceback
from dataclasses import asdict
from pathlib import Path


def drive(instructions):
    from metaflow_extensions.multinode.gang.plain import revive
    from metaflow_extensions.multinode.gang.spec import GangSpec
    from metaflow_extensions.multinode.schedulers.interface import scheduler_class
    from metaflow_extensions.multinode.schedulers.interrupts import StopRequest
    from metaflow_extensions.multinode.tasks.logs.console import Console

    sys.path.append(instructions["flow_directory"])
    spec, stop = revive(GangSpec, instructions["spec"]), StopRequest()
    scheduler = scheduler_class(instructions["scheduler"])(spec, instructions["config"], Console(), stop)

    def wait_until(condition):
        while not condition(status := scheduler.observe()):
            stop.sleep(0.2)
        return status

    scenario = ["stopped", "lost", "succeeds"][spec.attempt]
    seen = {"requests": [[asdict(request) for request in scheduler.requests()] for _ in range(2)]}
    scheduler.stop("there is no job yet")
    seen["ids"] = [scheduler.submit(scheduler.requests()[0]) for _ in range(2)]
    if scenario == "stopped":
        wait_until(lambda status: status.state == "running")
    elif scenario == "lost":
        seen["failed"] = wait_until(lambda status: status.failed_machines).failed_machines
    if scenario != "succeeds":
        scheduler.stop("the test says so")
    seen["status"] = asdict(wait_until(lambda status: status.has_ended))
    scheduler.stop("it has ended already")
    seen["later"] = scheduler.observe().state
    seen["end"] = asdict(scheduler.end_of(1)) if scenario == "lost" else None
    return seen


if sys.orig_argv[-2:-1] == ["metaflow_extensions.multinode.schedulers.launcher"]:
    try:
        result = drive(json.loads(Path(sys.orig_argv[-1]).read_text()))
        with open("seen.jsonl", "a") as file:
            print(json.dumps(result), file=file)
    except BaseException:
        traceback.print_exc()
    os._exit(1)
