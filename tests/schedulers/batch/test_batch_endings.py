"""However a gang on Batch ends, the run says why and no job lives on."""

import os
import signal

import pytest
from harness import PATIENCE

from metaflow_extensions.multinode.gang.control.coordinator import CHECK_IN_NEWS_SECONDS

UP_FOR_EVER = "print('UP')\nwait_for_ever()"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def first_process_is_pid_1(aws):
    aws.faults.ignore_unhandled_sigterm()


@pytest.mark.parametrize("status", ["SUBMITTED", "STARTING"])
@pytest.mark.slow
def test_ctrl_c_terminates_the_job(aws, on_batch, status):
    """test_batch_stopping.py has a job that runs."""
    aws.faults.hold(status)
    run = on_batch(UP_FOR_EVER)
    job = aws.wait_for_job(status=status)
    run.interrupt()
    run.finish(ok=False)
    assert aws.calls("batch:TerminateJob")
    aws.faults.release()
    job = aws.wait_for_job(job.id)
    assert job.status == "FAILED" and "metaflow-multinode" in job.reason
    assert 137 not in [node.exit_code for node in job.nodes]


def test_killed_run_terminates_the_job_even_while_the_datastore_is_down(aws, cloud, on_batch):
    aws.faults.dry_queue()
    run = on_batch()
    job = aws.wait_for_job(status="RUNNABLE")
    run.wait_for("Waiting for instances")
    aws.faults.throttle("s3:*", times=None)
    run.process.kill()
    assert "the run has ended" in aws.wait_for_job(job.id).reason
    aws.faults.reset()
    assert cloud.survivors(PATIENCE) == []  # boto3 first finishes its retries.


@pytest.mark.slow
def test_batch_list_and_batch_kill_see_the_job(aws, cloud, on_batch):
    aws.faults.dry_queue()
    run = on_batch(above=["@retry(times=2, minutes_between_retries=0)"])
    job = aws.wait_for_job(status="RUNNABLE")
    assert job.id in cloud.run("flow.py", "--datastore", "s3", "batch", "list").output
    cloud.run("flow.py", "--datastore", "s3", "batch", "kill")
    assert "terminated from outside" in run.finish(ok=False).root_cause
    assert len(aws.jobs()) == 1


@pytest.mark.slow
def test_node_that_cannot_place_its_ranks_gives_a_report(aws, cloud, on_batch):
    run = on_batch(nodes=1, procs_per_node=1000, pin_cores=True).finish(ok=False)
    assert "pin_cores needs a core" in run.root_cause and "Traceback" not in run.output
    stored = cloud.ask('answer = [t.metadata_dict for t in Flow("GangFlow").latest_run["train"]]')
    assert any("pin_cores needs a core" in fields.get("multinode-root-cause", "") for fields in stored)


@slow
def test_missing_nodes_are_counted_and_at_start_timeout_listed(aws, on_batch):
    for node in (1, 2):
        aws.faults.never_start(node)
    run = on_batch(nodes=3, start_timeout=3 * CHECK_IN_NEWS_SECONDS).finish(ok=False)
    assert "1 of 3 nodes have checked in (" in run.output
    assert "nodes 1-2 did not check in" in run.root_cause


@slow
@pytest.mark.parametrize(("node", "sigterm"), [(0, False), (1, True)])
def test_lost_host_is_named_with_batchs_reason(aws, on_batch, node, sigterm):
    """test_batch_spares.py has a child that goes without a SIGTERM."""
    run = on_batch(UP_FOR_EVER, max_restarts=1)
    run.wait_for(r"\[rank \d\] UP", 2)
    aws.faults.lose_host(aws.jobs()[0].id, node, sigterm=sigterm)
    assert f"Root cause: node {node}" in run.finish(ok=False).root_cause
    assert "Host EC2" in run.root_cause
    assert aws.wait_for_job().status == "FAILED"


@slow
def test_failing_child_is_the_root_cause_of_each_attempts_job_and_the_join_gets_it(aws, cloud, on_batch):
    body = """
        print("from", gang.rank)
        assert gang.rank != 1, f"shard {current.retry_count}" + "\\nrow" * 500
        wait_for_ever()
    """
    above = ["@catch(var='error')", "@retry(times=1, minutes_between_retries=0)"]
    join = "report([[i.input, i.error.type, i.error.exception[:7]] for i in inputs])"
    run = on_batch(body, above=above, join=join, arguments=["--tag", "it's $(odd) `text`"]).finish()
    assert run.result == [[node, "builtins.AssertionError", "shard 1"] for node in range(2)]
    assert run.output.count("Root cause: node 1, rank 1") == run.output.count("Traceback") == 2
    assert [job.status for job in aws.jobs()] == ["FAILED", "FAILED"]
    logs = cloud.ask('answer = {t.index: t.stdout for t in Flow("GangFlow").latest_run["train"]}')
    assert "[rank 1] from 1" in logs["1"]


@slow
def test_catch_does_not_leave_the_job_of_a_killed_launcher_running(aws, cloud, on_batch):
    aws.faults.dry_queue()
    run = on_batch(above=["@catch"], join="print('JOINING')\nwait_for_file('checked')")
    job = aws.wait_for_job(status="RUNNABLE")
    os.kill(int(run.wait_for(r"\(pid (\d+)\)\] Submitted Batch job")[0]), signal.SIGKILL)
    run.wait_for("JOINING")
    assert aws.calls("batch:TerminateJob")
    (cloud.folder / "checked").touch()
    run.finish()
    assert aws.wait_for_job(job.id).status == "FAILED"
