"""What turns `should_stop()` true on Batch, and the commands that look inside from afar."""

import time

import pytest
from gang.test_should_stop import COUNT_CALLS, stopped_together
from schedulers.preflight.pools import Pools
from schedulers.test_inside import status_of

from metaflow_extensions.multinode.gang.control.reporter import POLL_SECONDS

pytestmark = pytest.mark.slow

RETRY = "@retry(times=1, minutes_between_retries=0)"


def test_queued_gang_shows_as_waiting_and_can_be_stopped(aws, cloud, on_batch):
    aws.faults.dry_queue()
    run = on_batch(above=[RETRY])
    job = aws.wait_for_job(status="RUNNABLE")
    run.wait_for("run-id")
    # Earlier tests' gangs are in the same bucket.
    while not (gangs := [gang for gang in status_of(cloud) if gang["run_id"] == run.run_id]):
        assert run.process.poll() is None
    assert [(gang["state"], gang["nodes"]) for gang in gangs] == [("waiting", 2)]
    assert "still waiting" in cloud.run("flow.py", "multinode", "stacks", run.run_id, ok=False).output
    cloud.run("flow.py", "multinode", "stop", run.run_id)
    assert "asked the gang to stop" in run.finish(ok=False).root_cause
    assert aws.wait_for_job(job.id).status == "FAILED" and len(aws.jobs()) == 1


def test_gang_saves_before_its_capacity_block_ends(aws, on_batch):
    pools = Pools(aws)
    block = pools.ec2.create_capacity_reservation(
        InstanceType="p4d.24xlarge",
        InstancePlatform="Linux/UNIX",
        InstanceCount=4,
        EndDate=time.time() + 2000,
    )["CapacityReservation"]["CapacityReservationId"]
    template = {
        "InstanceMarketOptions": {"MarketType": "capacity-block"},
        "CapacityReservationSpecification": {"CapacityReservationTarget": {"CapacityReservationId": block}},
    }
    queue = pools.pool(template=template)
    run = on_batch(
        COUNT_CALLS, batch=f"queue={queue!r}", instance_type="p4d.24xlarge", nodes=1, procs_per_node=2
    )
    assert "the Capacity Block's instances are taken away at 20" in run.finish(ok=False).root_cause
    assert stopped_together(run)


def test_stacks_come_through_the_datastore_which_one_node_polls_and_ctrl_c_ends_the_job(aws, cloud, on_batch):
    def polls():
        return sum(str(call.resource).endswith("_stop.json") for call in aws.calls("s3:GetObject"))

    aws.faults.ignore_unhandled_sigterm()
    run = on_batch("print('UP')\nwait_for_ever()", nodes=3)
    run.wait_for("UP", 3)
    began, before = time.monotonic(), polls()
    # Each container of the sandbox has paths of its own, so their stacks are not grouped.
    assert cloud.run("flow.py", "multinode", "stacks", run.run_id).output.count("in train") == 3
    assert 0 < polls() - before <= (time.monotonic() - began) / POLL_SECONDS + 1
    run.interrupt()
    run.finish(ok=False)
    assert aws.calls("batch:TerminateJob")
    job = aws.wait_for_job()
    assert job.status == "FAILED" and "metaflow-multinode" in job.reason
    # 137 would mean that SIGTERM reached nobody.
    assert 137 not in [node.exit_code for node in job.nodes]
