"""What a pod runs: it waits for a lineup, runs the node, and waits again if the gang regroups."""

import os
import sys
import time
from concurrent import futures
from contextlib import suppress
from dataclasses import replace

from ...gang.processes.title import show_role
from ...tasks.logs.console import Console
from ...tasks.node_runner import NodeRunner
from ...tasks.records import Records
from .. import containers, interrupts
from .lineup import Lineup, current_lineup, report_waiting

# All pods together read the lineup about this often while they train, however many they are.
READS_A_SECOND = 1.0
METADATA_VARIABLES = {
    "kubernetes-pod-name": "METAFLOW_KUBERNETES_POD_NAME",
    "kubernetes-pod-namespace": "METAFLOW_KUBERNETES_POD_NAMESPACE",
    "kubernetes-pod-id": "METAFLOW_KUBERNETES_POD_ID",
    "kubernetes-pod-service-account-name": "METAFLOW_KUBERNETES_SERVICE_ACCOUNT_NAME",
    "kubernetes-node-ip": "METAFLOW_KUBERNETES_NODE_IP",
}


def wait_for_lineup(records: Records, machine: int, uid: str, last: Lineup | None) -> Lineup:
    report_waiting(records, uid, last)
    started = time.monotonic()
    while True:
        lineup = current_lineup(records)
        if lineup and (last is None or lineup.launch_id != last.launch_id):
            if lineup.has(machine, uid) and not lineup.is_over:
                return lineup
            report_waiting(records, uid, last := lineup)
        time.sleep(min(0.3 + (time.monotonic() - started) / 20, 5.0))


def run_node(runner: NodeRunner, records: Records) -> bool:
    succeeded, spec = runner.start(), records.spec
    pause = spec.num_machines / READS_A_SECOND if spec.may_regroup else None
    while futures.wait([succeeded], pause).not_done:
        with suppress(Exception):  # Training can outlast an outage of the datastore.
            lineup = current_lineup(records)
            if lineup and lineup.launch_id != runner.site.launch_id:
                os._exit(1)  # This pod was given up. Its ranks end with it, before they save anything more.
            if lineup and lineup.is_over:
                runner.request_stop("one of the gang's pods is gone")
    return succeeded.result()


def main() -> int:
    show_role("container")
    signals: list[str] = []
    runner: NodeRunner | None = None

    def stop(reason: str) -> None:
        signals.append(reason)
        if runner is None:
            sys.exit(reason)
        runner.request_stop(reason)

    interrupts.on_signals(stop)
    spec, console = containers.own_spec(containers.own_instructions()), Console()
    machine, uid = int(os.environ["JOB_COMPLETION_INDEX"]), os.environ["METAFLOW_KUBERNETES_POD_ID"]
    records, lineup = Records(spec), None
    site = containers.set_up_site(
        machine, METADATA_VARIABLES, launch_id="", main_ip="", bind_address="0.0.0.0"
    )
    while not signals:
        lineup = wait_for_lineup(records, machine, uid, lineup)
        site = replace(site, launch_id=lineup.launch_id, main_ip=lineup.main_ip)
        spec = replace(
            spec, first_restart=lineup.restarts, began_at=lineup.began_at, replacements=lineup.replacements
        )
        runner = NodeRunner(spec, site, console)
        has_succeeded = run_node(runner, records)
        if not (spec.may_regroup and runner.has_left_its_task):
            if not has_succeeded:
                containers.report_failure(runner, spec, console)
            return int(not has_succeeded)
        runner, site = None, replace(site, log_beginning=b"")
    return 1


if __name__ == "__main__":
    sys.exit(main())
