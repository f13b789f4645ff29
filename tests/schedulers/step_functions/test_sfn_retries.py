"""@retry, @timeout and @catch on one gang, whose launcher is lost during the retry."""

from types import SimpleNamespace

import pytest
from harness import PATIENCE
from schedulers.step_functions.deployed import FLOWS, LAUNCHER, module_workspace, result, trigger, wait

pytestmark = pytest.mark.slow

FLOW = FLOWS / "caught_flow.py"


@pytest.fixture(scope="module")
def run(session_sandbox, tmp_path_factory):
    aws = session_sandbox
    with module_workspace(aws, tmp_path_factory) as workspace:
        aws.faults.ignore_unhandled_sigterm()
        # The replies for the first guard and the first gang.
        aws.faults.lose_reply("batch:SubmitJob", times=2, role="*/sandbox-job")
        workspace.run(FLOW, "step-functions", "create")
        run_id = trigger(workspace, FLOW)
        second = aws.wait_for_job(multinode=True, node=1, output="in attempt 1", timeout=PATIENCE)
        (launcher,) = aws.jobs(LAUNCHER)
        aws.faults.lose_host(launcher.id)
        aws.faults.fast_forward(second.id, 3600)
        wait(aws, run_id)
        yield SimpleNamespace(
            result=result(aws), gangs=aws.jobs(multinode=True), launcher=aws.jobs(LAUNCHER)[0]
        )


def test_each_attempt_is_one_job_despite_a_lost_reply_and_a_lost_launcher(run):
    assert [job.request["parameters"]["metaflow.retry_count"] for job in run.gangs] == ["0", "1"]
    assert "Attempt 0 has failed already" in run.launcher.nodes[0].output


def test_the_timeout_ends_the_whole_gang(run):
    assert run.gangs[1].reason == "Job attempt duration exceeded timeout"
    assert "timed out after 3600 s" in run.launcher.nodes[0].output


def test_catch_gives_the_join_the_last_failure_for_every_node(run):
    timed_out = "metaflow.plugins.timeout_decorator.TimeoutException"
    assert run.result == [["a", timed_out], ["b", timed_out]]
