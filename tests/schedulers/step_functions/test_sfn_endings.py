"""However an execution or its launcher ends, no gang is left."""

import pytest
from harness import PATIENCE
from schedulers.step_functions.deployed import FLOWS, LAUNCHER, module_workspace, trigger, wait

from metaflow_extensions.multinode.schedulers.step_functions.launcher_job import MAX_STARTS
from metaflow_multinode_sandbox import account

pytestmark = pytest.mark.slow

FLOW = FLOWS / "endless_flow.py"
ROLE = f"arn:aws:iam::{account.ACCOUNT_ID}:role/launcher"
KILLED = 137


@pytest.fixture(scope="module")
def deployed(session_sandbox, tmp_path_factory):
    with module_workspace(session_sandbox, tmp_path_factory) as workspace:
        role = {"METAFLOW_MULTINODE_LAUNCHER_ROLE": ROLE}
        workspace.run(FLOW, "step-functions", "create", "--workflow-timeout", 86400, env=role)
        yield workspace


@pytest.fixture(scope="module")
def launcher_request(deployed, session_sandbox):
    """What an execution submits as its launcher. Sending it again, as a redrive does, saves a first step."""
    aws = session_sandbox
    aws.faults.hold("RUNNABLE", name=LAUNCHER)
    trigger(deployed, FLOW)
    request = aws.wait_for_job(LAUNCHER, "RUNNABLE", timeout=PATIENCE).request
    aws.reset()
    return request


@pytest.fixture(autouse=True)
def first_process_is_pid_1(aws):
    aws.faults.ignore_unhandled_sigterm()


@pytest.fixture
def no_capacity(aws):
    aws.faults.dry_queue("sandbox-p4d")


@pytest.fixture
def launch(launcher_request, aws):
    """Starts a launcher, and returns its job's id."""
    return lambda: aws.client("batch").submit_job(**launcher_request)["jobId"]


def terminate(aws, job_id, reason="The Task state in AWS Step Functions was aborted."):
    aws.client("batch").terminate_job(jobId=job_id, reason=reason)


def running_gang(aws):
    return aws.wait_for_job(multinode=True, node=1, output="training", timeout=PATIENCE)


def ended(aws):
    """The launcher and the only gang, once both have ended."""
    launcher = aws.wait_for_job(LAUNCHER, timeout=PATIENCE)
    (gang,) = aws.jobs(multinode=True)
    return launcher, aws.wait_for_job(gang.id)


def assert_ended_by_its_launcher(aws):
    """A launcher that was not killed has done its work within the 30 s that follow SIGTERM."""
    launcher, gang = ended(aws)
    assert launcher.nodes[0].exit_code != KILLED
    assert (gang.status, gang.reason) == ("FAILED", "metaflow-multinode: its execution was stopped")
    return gang


def test_terminate_ends_a_running_gang(deployed, aws):
    run_id = trigger(deployed, FLOW)
    running_gang(aws)
    assert aws.wait_for_job("guard-*", timeout=PATIENCE).status == "SUCCEEDED"
    deployed.run(FLOW, "step-functions", "terminate", run_id)
    wait(aws, run_id, "ABORTED")
    gang = assert_ended_by_its_launcher(aws)
    assert KILLED not in [node.exit_code for node in gang.nodes]


def test_the_executions_timeout_ends_a_queued_gang(deployed, aws, no_capacity):
    run_id = trigger(deployed, FLOW)
    aws.wait_for_job(multinode=True, reason="CAPACITY", timeout=PATIENCE)
    aws.faults.time_out(run_id)
    wait(aws, run_id, "TIMED_OUT")
    assert assert_ended_by_its_launcher(aws).attempts == []


def test_a_gang_stops_by_itself_once_its_launcher_has_ended(launch, aws):
    aws.faults.deny("batch:TerminateJob", role=ROLE)
    launcher_id = launch()
    running_gang(aws)
    terminate(aws, launcher_id)
    # This waits for the gang for two minutes.
    launcher, gang = ended(aws)
    assert "AWS denied batch:TerminateJob" in launcher.nodes[0].output
    assert f"its launcher, Batch job {launcher.id}, has ended" in gang.nodes[0].output
    assert not gang.description.get("isTerminated")


def test_a_queued_gang_ends_with_a_launcher_that_is_stopped_between_two_lives(launch, aws, no_capacity):
    launcher = aws.wait_for_job(launch(), output="Submitted Batch job", timeout=PATIENCE)
    aws.faults.hold("STARTING", name=LAUNCHER)
    aws.faults.lose_host(launcher.id)
    aws.wait_for_job(launcher.id, node=0, status="FAILED", timeout=PATIENCE)
    terminate(aws, launcher.id)
    launcher, gang = ended(aws)
    assert len(launcher.attempts) == 1 and gang.attempts == []
    assert gang.reason == f"metaflow-multinode: its launcher, Batch job {launcher.id}, has ended"
    assert aws.wait_for_job("guard-*").status == "SUCCEEDED"


def test_a_launcher_takes_its_gang_along_only_in_its_last_start(launch, aws, no_capacity):
    launcher = aws.wait_for_job(launch(), output="Submitted Batch job", timeout=PATIENCE)
    aws.faults.lose_host(launcher.id, sigterm=True)
    for life in range(2, MAX_STARTS + 1):
        aws.wait_for_job(launcher.id, output=f"start {life} of {MAX_STARTS}", timeout=PATIENCE)
        assert aws.jobs(multinode=True)[0].status != "FAILED"
        aws.faults.lose_host(launcher.id, sigterm=True)
    launcher, gang = ended(aws)
    assert launcher.status == "FAILED"
    assert gang.reason == "metaflow-multinode: its launcher will not be started again"


def test_queue_timeout_counts_the_wait_before_the_launcher_was_lost(launch, aws, no_capacity):
    launcher = aws.wait_for_job(launch(), output="Submitted Batch job", timeout=PATIENCE)
    (gang,) = aws.jobs(multinode=True)
    aws.faults.fast_forward(gang.id, 3600)
    aws.faults.lose_host(launcher.id)
    assert "no capacity within queue_timeout" in aws.wait_for_job(gang.id, timeout=PATIENCE).reason


def test_a_gang_that_someone_terminates_is_not_retried(launch, aws, no_capacity):
    launch()
    gang = aws.wait_for_job(multinode=True, reason="CAPACITY", timeout=PATIENCE)
    terminate(aws, gang.id, "stuck in a timeout")
    launcher, _ = ended(aws)
    assert launcher.status == "FAILED"
    ((only_life,),) = launcher.attempts
    assert "terminated from outside: stuck in a timeout" in only_life.output


@pytest.mark.parametrize(
    "permission",
    ["batch:SubmitJob", "batch:ListJobs", "batch:DescribeJobs", "dynamodb:UpdateItem", "s3:PutObject"],
)
def test_a_missing_permission_is_named_before_any_gang_starts(launch, aws, permission):
    aws.faults.deny(permission, role=ROLE)
    launcher = aws.wait_for_job(launch(), timeout=PATIENCE)
    assert launcher.status == "FAILED"
    ((only_life,),) = launcher.attempts
    assert permission in only_life.output.splitlines()[-1]
    assert aws.jobs(multinode=True) == []
