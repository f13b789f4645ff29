"""A gang that waits for capacity, or loses a node before that node has a log."""

import json
import re
from itertools import pairwise

import pytest
from schedulers.preflight.asking import start_on_batch
from schedulers.preflight.pools import P4D

pytestmark = pytest.mark.slow

P3DN = "p3dn.24xlarge"
ONE_NODE = {"NODES": "1"}


def test_queue_timeout_moves_to_the_next_zone_and_then_the_next_type(cloud, aws, pools):
    zones = ["sandbox-p4d", pools.fair_share(pools.environment(pools.network(zone="us-east-1b")))]
    for queue in zones:
        aws.faults.dry_queue(queue)
    queues = json.dumps({P4D: zones, P3DN: "sandbox-p3dn"})
    env = ONE_NODE | {"METAFLOW_MULTINODE_QUEUES": queues, "METAFLOW_MULTINODE_SHARE": "vision"}
    run = start_on_batch(cloud, env=env, instance_type=[P4D, P3DN], queue_timeout=4).finish()
    assert run.result == [0, "sandbox-p3dn"]
    assert "No capacity for p4d.24xlarge on queue sandbox-p4d. Trying the next choice." in run.output
    jobs = aws.jobs()
    assert [(job.request["jobQueue"], job.request.get("shareIdentifier"), job.status) for job in jobs] == [
        (zones[0], None, "FAILED"),
        (zones[1], "vision", "FAILED"),
        ("sandbox-p3dn", None, "SUCCEEDED"),
    ]
    assert all(a.description["stoppedAt"] <= b.description["createdAt"] for a, b in pairwise(jobs))


def test_queue_timeout_on_the_last_type_fails_with_the_reason(cloud, aws):
    aws.faults.dry_queue()
    run = start_on_batch(cloud, instance_type=[P4D, P3DN], queue_timeout=1).finish(ok=False)
    assert re.match(r"Root cause: no capacity was found for p3dn.24xlarge .*queue_timeout", run.root_cause)
    assert [job.status for job in aws.jobs()] == ["FAILED", "FAILED"]


def test_a_wait_is_explained_and_the_queues_own_time_limit_moves_on(cloud, aws, pools):
    reason = "CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY"
    limit = {"reason": reason, "state": "RUNNABLE", "maxTimeSeconds": 600, "action": "CANCEL"}
    queue = pools.queue(pools.environment(instanceTypes=[P4D, P3DN]), jobStateTimeLimitActions=[limit])
    aws.faults.dry_queue()
    run = start_on_batch(cloud, f"batch(queue={queue!r})", instance_type=[P4D, P3DN])
    run.wait_for(r"Waiting for instances \(RUNNABLE, .*, 0 of 2 nodes have checked in\): EC2 has no such")
    for index in (0, 1):
        aws.faults.fast_forward(aws.wait_for_job(f"*-0-{index}", reason="CAPACITY").id, 600)
    cause = run.finish(ok=False).root_cause
    assert "no capacity was found for p3dn.24xlarge" in cause and reason in cause
    assert "EC2 has no such instances right now" in cause
    assert "will not be retried" not in cause


@pytest.mark.parametrize("node", [0, 1])
def test_a_node_that_dies_early_shows_its_cloudwatch_stream(cloud, aws, node):
    aws.faults.fail_bootstrap(node)
    cause = start_on_batch(cloud).finish(ok=False).root_cause
    (job,) = aws.jobs()
    assert cause.startswith(f"Root cause: node {node}") and "exit code 1" in cause
    last_words = job.nodes[node].output.splitlines()[-1]
    assert re.search(f"The end of its CloudWatch stream .*\n{re.escape(last_words)}", cause)
    assert aws.wait_for_job().status == "FAILED"


def test_a_node_without_its_gpus_never_runs_user_code(cloud, aws):
    env = {"NODE_VARIABLES": '{"METAFLOW_MULTINODE_REHEARSAL": "0"}'} | ONE_NODE
    run = start_on_batch(cloud, env=env, instance_type=P4D).finish(ok=False)
    assert re.match(
        r"Root cause: node 0, host \S+: the job asked for \d (GPUs|EFA devices) a node", run.root_cause
    )
    assert run.reports() == []
