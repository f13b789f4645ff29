"""Process 1 of a node's container: it runs the node, passes signals on, and stores its log before it ends."""

import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from ... import settings
from ...gang.errors import GangError
from ...gang.machine.network import LOOPBACK
from ...gang.processes.title import show_role
from ...tasks.logs.console import Console
from ...tasks.node_runner import NodeRunner, Site
from .. import containers, interrupts
from ..interface import Unavailable
from .api import BatchApi
from .endings import is_over

LAUNCHER_POLL_SECONDS = 15.0
METADATA_VARIABLES = {
    "aws-batch-job-id": "AWS_BATCH_JOB_ID",
    "aws-batch-job-attempt": "AWS_BATCH_JOB_ATTEMPT",
    "aws-batch-ce-name": "AWS_BATCH_CE_NAME",
    "aws-batch-jq-name": "AWS_BATCH_JQ_NAME",
    "aws-batch-execution-env": "AWS_EXECUTION_ENV",
}


def describe_site() -> Site:
    env = os.environ
    bind_address = settings.setting("BIND_ADDRESS", "0.0.0.0")
    own_address = LOOPBACK if bind_address == "0.0.0.0" else bind_address
    return containers.set_up_site(
        int(env["AWS_BATCH_JOB_NODE_INDEX"]),
        METADATA_VARIABLES,
        launch_id=env["AWS_BATCH_JOB_ID"].partition("#")[0],
        main_ip=env.get("AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS", own_address),
        bind_address=bind_address,
    )


def watch_launcher(job_id: str, stop: Callable[[str], None], console: Console) -> None:
    """Nobody would read the result of a gang whose launcher has ended for good."""
    api, has_said = BatchApi(), False
    while True:
        try:
            if (job := api.describe(job_id)) and is_over(job):
                stop(f"its launcher, Batch job {job_id}, has ended")
                return
        except Unavailable:
            pass
        except GangError as error:
            if not has_said:
                console.say(f"Warning: this gang cannot tell whether its launcher still runs: {error}.")
            has_said = True
        time.sleep(LAUNCHER_POLL_SECONDS)


def scratch_directory(chosen: str | None, host_disk: str | None, console: Console) -> str | None:
    """Where folders and downloads go: where the user said, else on the host's disk unless that is smaller."""
    chosen = settings.setting("SCRATCH_DIRECTORY") or chosen
    if chosen or not host_disk:
        return chosen
    try:
        tempfile.TemporaryFile(dir=host_disk).close()
    except OSError as error:
        console.say(f"Warning: folders and downloads stay on the container's own disk: {error}.")
        return None
    return host_disk if shutil.disk_usage(host_disk).total >= shutil.disk_usage("/").total else None


def main() -> int:
    show_role("container")
    # Process 1 ignores a signal that it has no handler for.
    interrupts.on_signals(lambda reason: sys.exit(reason))
    instructions, site, console = containers.own_instructions(), describe_site(), Console()
    (machine,) = site.machines
    spec = containers.own_spec(instructions)
    # The job begins to time out when its main node's container starts.
    spec = replace(
        spec, job_time_limit=(float(os.environ.pop(containers.START_VARIABLE)), instructions["time_limit"])
    )
    tuning, host_disk = spec.step.tuning, spec.hardware.scratch if spec.hardware else None
    if directory := scratch_directory(tuning.scratch_directory, host_disk, console):
        spec = replace(spec, step=replace(spec.step, tuning=replace(tuning, scratch_directory=directory)))
        os.environ["METAFLOW_MULTINODE_SCRATCH_DIRECTORY"] = directory  # for download_folder
    runner = NodeRunner(spec, site, console)
    interrupts.on_signals(runner.request_stop)
    if machine == 0 and instructions["launcher_job_id"]:
        arguments = (instructions["launcher_job_id"], runner.request_stop, console)
        threading.Thread(target=watch_launcher, args=arguments, daemon=True).start()
    if runner.start().result():
        return 0
    containers.report_failure(runner, spec, console)
    return runner.exit_status


if __name__ == "__main__":
    sys.exit(main())
