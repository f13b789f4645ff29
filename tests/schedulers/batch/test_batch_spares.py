"""Spares on Batch. test_batch_namespaces.py has a node that was given up and lives on."""

import pytest
from gang_flow import gang_flow

pytestmark = pytest.mark.slow

BODY = """
    print("UP in round", gang.restart_count)
    if not gang.restart_count:
        wait_for_ever()
    if os.path.isdir(os.environ.get("GATE", "")):
        wait_for_file(os.environ["GATE"] + "/open")
    self.made = [self.input, os.environ["AWS_BATCH_JOB_NODE_INDEX"]]
"""
OPTIONS = {"join": "report([each.made for each in inputs])", "spare_nodes": 1, "max_restarts": 1}
PATIENT = {"METAFLOW_MULTINODE_SILENCE_LIMIT": "300"}  # or a spare may take a slow machine's node


def test_lost_host_is_replaced_within_the_job(aws, cloud, on_batch):
    """test_sfn_spares.py has a host that goes without a SIGTERM."""
    run = on_batch(BODY, env=PATIENT, **OPTIONS)
    run.wait_for("UP in round 0", 2)
    aws.faults.lose_host(aws.jobs()[0].id, 1, sigterm=True)
    assert run.finish().result == [[0, "0"], [1, "2"]]
    (job,) = aws.jobs()
    assert (job.status, len(job.nodes)) == ("SUCCEEDED", 3)
    assert run.output.count("[rank 1] UP in round") == 2
    replaced, log = cloud.ask("""
        (task,) = (task for task in Flow("GangFlow").latest_run["train"] if task.index == 1)
        answer = [task.metadata_dict, task.stdout]
    """)
    assert replaced["aws-batch-job-id"] == f"{job.id}#2" and "machine 2" in replaced["multinode-replacement"]
    assert "UP in round 0" in log and "UP in round 1" in log


def test_host_that_dies_in_bootstrap_is_replaced_and_a_late_spare_is_not_waited_for(aws, on_batch):
    aws.faults.fail_bootstrap(1)
    aws.faults.never_start(3)
    body = "self.made = os.environ['AWS_BATCH_JOB_NODE_INDEX']"
    run = on_batch(body, env={"METAFLOW_MULTINODE_SILENCE_LIMIT": "8"}, **OPTIONS | {"spare_nodes": 2})
    assert run.finish().result == ["0", "2"]


def test_with_no_spare_left_the_job_ends_with_batchs_reason(aws, on_batch):
    run = on_batch(BODY, env=PATIENT, **OPTIONS)
    run.wait_for("UP in round 0", 2)
    run.wait_for("A spare is ready")
    aws.faults.lose_host(aws.jobs()[0].id, 2)
    run.wait_for("Warning: a spare")
    aws.faults.lose_host(aws.jobs()[0].id, 1)
    assert run.finish(ok=False).root_cause.startswith("Root cause: node 1") and "Host EC2" in run.root_cause
    assert aws.wait_for_job().status == "FAILED"


def test_plan_counts_the_spares(cloud):
    flow = gang_flow(cloud, above=["@metaflow.batch"], spare_nodes=2, max_restarts=1)
    assert '"numNodes": 5' in cloud.run(flow, "multinode", "plan", "--nodes", "3", "--json").output


def test_with_min_nodes_it_starts_without_a_host_that_does_not_come(aws, cloud, on_batch):
    aws.faults.never_start(1)
    join = "report([getattr(each, 'covered', None) for each in inputs])"
    options = {"nodes": 3, "min_nodes": 2, "max_restarts": 1, "join": join}
    run = on_batch("self.covered = gang.items", env={"METAFLOW_MULTINODE_LATE_LIMIT": "1"}, **options)
    assert run.finish().result == [[0, 2], [1], None]
    assert "from 3 to 2 nodes: node 1 did not come within 1 s" in run.output
    assert (
        cloud.ask('answer = [task.successful for task in Flow("GangFlow").latest_run["train"]]') == [True] * 3
    )
