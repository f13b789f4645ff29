"""Spares on Batch, where a node that was given up may live on."""

import re

import pytest
from gang_flow import gang_flow
from harness import PATIENCE, Workspace

from metaflow_multinode_sandbox import Sandbox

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


@pytest.mark.root
def test_node_that_comes_back_from_a_partition_writes_nothing(tmp_path):
    with Sandbox(network_namespaces=True) as aws:
        workspace = Workspace(tmp_path / "flows", aws.environ() | {"METAFLOW_MULTINODE_SILENCE_LIMIT": "15"})
        above = [f"@environment(vars={{'GATE': {str(tmp_path)!r}}})", "@metaflow.batch"]
        run = workspace.start(gang_flow(workspace, BODY, above=above, **OPTIONS), "--datastore", "s3", "run")
        run.wait_for("UP in round 0", 2)
        (job,) = aws.jobs()
        (spare,) = map(int, run.wait_for(r"A spare is ready: machine (\d)"))
        lost = 3 - spare
        aws.faults.partition(job.id, lost)
        run.wait_for("UP in round 1", 2)

        def files_of_node_1():
            (bucket,) = re.findall("s3://([^/]+)", workspace.env["METAFLOW_DATASTORE_SYSROOT_S3"])
            listed = aws.client("s3").list_objects_v2(Bucket=bucket)["Contents"]
            return {each["Key"]: each["ETag"] for each in listed if "-node-1/" in each["Key"]}

        assert (before := files_of_node_1())
        aws.faults.partition(job.id, lost, cut=False)
        aws.wait_for_job(job.id, status="FAILED", node=lost, timeout=PATIENCE)
        assert files_of_node_1() == before
        (tmp_path / "open").touch()
        assert run.finish().result == [[0, "0"], [1, str(spare)]]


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
