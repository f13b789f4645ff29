"""Flows that know nothing of this package run in the sandbox."""

import pytest
from sandbox.jobs import python


@pytest.mark.slow
def test_a_step_with_a_retry_on_batch(aws, tmp_path):
    output = python(aws.environ(), tmp_path, "batch_flow.py", "run")
    assert "made in attempt 1" in output
    assert f"Metaflow is at {aws.folder}/jobs/" in output
    assert [job.status for job in aws.jobs()] == ["FAILED", "SUCCEEDED"]
    assert "PUT http://169.254.169.254/latest/api/token" in aws.blocked_requests()


DEPLOYS = """
from metaflow import Deployer
deployed = Deployer("nightly_flow.py").step_functions(name="deployed").create()
run = deployed.trigger(count=1)
assert run.terminate()
"""


@pytest.mark.slow
def test_deploying_again_triggering_and_terminating(aws, tmp_path):
    aws.faults.dry_queue()
    python(aws.environ(), tmp_path, "nightly_flow.py", "step-functions", "--name", "deployed", "create")
    python(aws.environ(), tmp_path, "-c", DEPLOYS)
    assert len(aws.calls("states:UpdateStateMachine")) == 1
    execution = aws.wait_for_execution("deployed")
    assert execution.status == "ABORTED"
    assert aws.wait_for_job().description["isTerminated"]
    aws.client("events").disable_rule(Name="deployed")  # The sandbox keeps its rules for later tests.
