"""What a pod runs: it waits until the launcher has seen enough pods, and then it is a machine's agent."""

import os
import sys
import time

from ...gang.processes.title import show_role
from ...tasks.logs.console import Console
from ...tasks.node_runner import LEFT_ITS_TASK, NodeRunner
from ...tasks.records import Records
from .. import containers, interrupts
from .pods import IP_VARIABLE, PLACED

METADATA_VARIABLES = {
    "kubernetes-pod-name": "METAFLOW_KUBERNETES_POD_NAME",
    "kubernetes-pod-namespace": "METAFLOW_KUBERNETES_POD_NAMESPACE",
    "kubernetes-pod-id": "METAFLOW_KUBERNETES_POD_ID",
    "kubernetes-pod-service-account-name": "METAFLOW_KUBERNETES_SERVICE_ACCOUNT_NAME",
    "kubernetes-node-ip": "METAFLOW_KUBERNETES_NODE_IP",
}
# GKE mounts the driver here, and leaves it to the image to look there.
DRIVER_PATHS = {"PATH": "/usr/local/nvidia/bin", "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}


def main() -> int:
    show_role("container")
    interrupts.on_signals(lambda reason: sys.exit(reason))
    instructions, console, env = containers.own_instructions(), Console(), os.environ
    for name, path in DRIVER_PATHS.items():
        if os.path.isdir(path):
            env[name] = os.pathsep.join(filter(None, (env.get(name), path)))
    spec, job = containers.own_spec(instructions), instructions["job"]
    records, started = Records(spec, job), time.monotonic()
    # Pods are placed one by one, and the wait for room is no part of start_timeout.
    while not records.get(f"{PLACED}_{job}"):
        time.sleep(min(0.3 + (time.monotonic() - started) / 20, 5.0))
    machine = records.enlist(int(env["JOB_COMPLETION_INDEX"]), env["METAFLOW_KUBERNETES_POD_ID"])
    if machine >= spec.num_machines and (not spec.has_substitutes or records.generation().is_over):
        return 0  # The gang has no use for it. So the Job finishes, and goes away with no launcher.
    site = containers.set_up_site(
        machine,
        METADATA_VARIABLES,
        launch_id=job,
        main_ip="",
        own_ip=env[IP_VARIABLE],
        bind_address="0.0.0.0",
    )
    runner = NodeRunner(spec, site, console)
    interrupts.on_signals(runner.request_stop)
    if runner.start().result():
        return 0
    containers.report_failure(runner, spec, console)
    return LEFT_ITS_TASK if runner.was_given_up else runner.exit_status


if __name__ == "__main__":
    sys.exit(main())
