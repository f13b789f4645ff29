"""One execution, deployed with most options, whose gang waits for capacity and outlives two launchers."""

import json
from types import SimpleNamespace

import pytest
from harness import PATIENCE
from sandbox.jobs import Jobs
from schedulers.step_functions.deployed import FLOWS, LAUNCHER, module_workspace, result, wait

from metaflow_multinode_sandbox import account

IMAGE = "small-python"
ROLE = f"arn:aws:iam::{account.ACCOUNT_ID}:role/launcher"
KEY = "key-of-the-service"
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
        policy = aws.client("batch").create_scheduling_policy(name="launchers", fairsharePolicy={})["arn"]
        settings = {
            "METAFLOW_MULTINODE_LAUNCHER_IMAGE": IMAGE,
            "METAFLOW_MULTINODE_LAUNCHER_ROLE": ROLE,
            "METAFLOW_MULTINODE_LAUNCHER_QUEUE": (queue := Jobs(aws).queue(policy=policy)),
            "METAFLOW_MULTINODE_SHARE": "vision",
            "METAFLOW_MULTINODE_PRIORITY": "7",
            "METAFLOW_SERVICE_AUTH_KEY": KEY,
        }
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
            launcher_queue=queue,
            guards=aws.jobs("guard-*"),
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
        run.launcher_queue,
        IMAGE,
        ROLE,
    )
    assert "project_flow.py" not in json.dumps(request["containerOverrides"]["command"])
    (nodes,) = run.gangs[0].definition["nodeProperties"]["nodeRangeProperties"]
    assert {"type": "GPU", "value": "8"} in nodes["container"]["resourceRequirements"]


def test_the_share_goes_to_the_jobs_on_a_fair_share_queue_and_no_other(run):
    requests = [job.request for job in (run.launcher, *run.guards, *run.gangs)]
    shares = [(each.get("shareIdentifier"), each.get("schedulingPriorityOverride")) for each in requests]
    assert shares == [("vision", 7), ("vision", 7), (None, None)]


def test_variables_reach_the_nodes_and_stay_out_of_the_stored_plan(run, session_sandbox):
    (nodes,) = run.gangs[0].request["nodeOverrides"]["nodePropertyOverrides"]
    of_nodes, of_launcher = (
        {each["name"]: each["value"] for each in job["containerOverrides"]["environment"]}
        for job in (nodes, run.launcher.request)
    )
    assert json.loads(of_nodes["METAFLOW_SERVICE_HEADERS"]) == {"x-api-key": KEY}
    for url in (of_launcher["METAFLOW_MULTINODE_ORDER"], of_nodes["METAFLOW_MULTINODE_ORDER"]):
        key = url.removeprefix(f"s3://{account.BUCKET}/")
        stored = (
            session_sandbox.client("s3").get_object(Bucket=account.BUCKET, Key=key)["Body"].read().decode()
        )
        assert "ProjectFlow" in stored
        assert [
            text for text in (KEY, "s literal", of_nodes["METAFLOW_PRODUCTION_TOKEN"]) if text in stored
        ] == []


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
