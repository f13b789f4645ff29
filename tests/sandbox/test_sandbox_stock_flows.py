"""Flows that know nothing of this package run in the sandbox."""

import pytest
from sandbox.jobs import python


@pytest.mark.slow
def test_foreach_with_a_retry_on_batch(aws, tmp_path):
    output = python(aws.environ(), tmp_path, "foreach_flow.py", "run", "--with", "batch")
    assert "results [(4, 0), (9, 1)]" in output
    assert f"Metaflow is at {aws.folder}/jobs/" in output
    assert sorted(job.status for job in aws.jobs("*-square-*")) == ["FAILED", "SUCCEEDED", "SUCCEEDED"]
    assert "PUT http://169.254.169.254/latest/api/token" in aws.blocked_requests()


DEPLOYS = """
from metaflow import Deployer
deployed = Deployer("nightly_flow.py").step_functions(name="deployed").create()
run = deployed.trigger(count=1)
assert run.terminate()
"""


@pytest.mark.slow
def test_deploying_again_triggering_terminating_and_deleting(aws, tmp_path):
    aws.faults.dry_queue()
    command = [aws.environ(), tmp_path, "nightly_flow.py", "step-functions", "--name", "deployed"]
    python(*command, "create")
    python(aws.environ(), tmp_path, "-c", DEPLOYS)
    assert len(aws.calls("states:UpdateStateMachine")) == 1
    execution = aws.wait_for_execution("deployed")
    assert execution.status == "ABORTED"
    assert aws.wait_for_job().description["isTerminated"]
    assert execution.name in python(*command, "list-runs", "--aborted")
    python(*command, "delete")
    machines = aws.client("stepfunctions").list_state_machines()["stateMachines"]
    assert "deployed" not in [machine["name"] for machine in machines]
