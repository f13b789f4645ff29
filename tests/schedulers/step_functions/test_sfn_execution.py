"""One execution, deployed with most options, whose gang waits for capacity and outlives two launchers."""

import json
from types import SimpleNamespace

import pytest
from harness import PATIENCE
from schedulers.step_functions.deployed import FLOWS, LAUNCHER, module_workspace, result, wait

from metaflow_multinode_sandbox import account

IMAGE = "small-python"
ROLE = f"arn:aws:iam::{account.ACCOUNT_ID}:role/launcher"
DEPLOY = """
deployer = Deployer("project_flow.py", branch="trial", config_value=[("settings", {{"word": "deployed"}})])
deployed = deployer.step_functions().create(compress_state_machine=True)
answer = deployed.trigger(nodes=2, gate={gate!r}).pathspec
"""


def leave_stale_join_input(aws):
    """As the failed launcher of a redriven execution would have. The join cannot read such a task."""
    (foreach,) = aws.jobs("SFN-*--start--")
    aws.client("dynamodb").update_item(
        TableName=account.TABLE,
        Key={"pathspec": {"S": foreach.id}},
        UpdateExpression="ADD parent_task_ids_for_foreach_join :ids",
        ExpressionAttributeValues={":ids": {"SS": ["stale"]}},
    )


@pytest.fixture(scope="module")
def run(session_sandbox, tmp_path_factory):
    aws = session_sandbox
    with module_workspace(aws, tmp_path_factory) as workspace:
        aws.define_image(IMAGE, without=["torch", "numpy"])
        aws.faults.ignore_unhandled_sigterm()
        aws.faults.dry_queue("sandbox-p4d")
        workspace.add(FLOWS / "project_flow.py")
        gate = workspace.folder / "gate"
        settings = {"METAFLOW_MULTINODE_LAUNCHER_IMAGE": IMAGE, "METAFLOW_MULTINODE_LAUNCHER_ROLE": ROLE}
        run_id = workspace.ask(DEPLOY.format(gate=str(gate)), env=settings).split("/")[1]

        launcher = aws.wait_for_job(LAUNCHER, output="Submitted Batch job", timeout=PATIENCE)
        gang = aws.wait_for_job(multinode=True, reason="CAPACITY")
        leave_stale_join_input(aws)
        aws.faults.lose_host(launcher.id)
        aws.wait_for_job(launcher.id, output=f"Found the gang's Batch job {gang.id}", timeout=PATIENCE)
        for job in (launcher, gang):
            aws.faults.fast_forward(job.id, 30 * 24 * 3600)
        aws.faults.release()
        aws.wait_for_job(gang.id, node=1, output="training", timeout=PATIENCE)
        aws.faults.lose_host(launcher.id, sigterm=True)
        gate.touch()

        wait(aws, run_id)
        (launcher,) = aws.jobs(LAUNCHER)
        yield SimpleNamespace(
            id=run_id,
            result=result(aws),
            launcher=launcher,
            gangs=aws.jobs(multinode=True),
            calls=aws.calls(),
        )


@pytest.mark.slow
def test_a_parameter_sets_the_node_count_and_the_join_gets_the_nodes_in_order(run):
    assert run.result["nodes_seen"] == [["a", 0, 4], ["b", 2, 4]]


def test_ranks_have_the_run_project_config_and_environment(run):
    assert run.result["inside"] == run.result["before"]
    run_id, name, _, word = run.result["inside"]
    assert (run_id, name, word) == (run.id, "gangs.test.trial.ProjectFlow", "deployed")
    assert run.result["greeting"] == "$.it's literal"


def test_the_launcher_is_small_and_the_gang_has_the_gpus(run):
    request, container = run.launcher.request, run.launcher.definition["containerProperties"]
    asked = {each["type"]: each["value"] for each in request["containerOverrides"]["resourceRequirements"]}
    assert asked == {"VCPU": "1", "MEMORY": "2048"}
    assert (request["jobQueue"], container["image"], container["jobRoleArn"]) == (
        account.CPU_QUEUE,
        IMAGE,
        ROLE,
    )
    assert "project_flow.py" not in json.dumps(request["containerOverrides"]["command"])
    (nodes,) = run.gangs[0].definition["nodeProperties"]["nodeRangeProperties"]
    assert {"type": "GPU", "value": "8"} in nodes["container"]["resourceRequirements"]


def test_a_month_in_the_queue_does_not_count_against_the_time_limit(run):
    assert run.gangs[0].request["timeout"] == {"attemptDurationSeconds": 1800}
    assert run.gangs[0].status == "SUCCEEDED"


def test_a_lost_launcher_finds_its_gang_and_spends_no_retry(run):
    (gang,) = run.gangs
    _, *later_lives = run.launcher.attempts
    assert [f"Found the gang's Batch job {gang.id}" in life.output for (life,) in later_lives] == [True, True]
    assert run.result["attempt"] == 0


def test_the_launcher_makes_only_the_documented_calls(run):
    assert {call.name for call in run.calls if call.role == ROLE and call.service != "s3"} == {
        "batch:SubmitJob",
        "batch:DescribeJobs",
        "batch:ListJobs",
        "dynamodb:UpdateItem",
    }
