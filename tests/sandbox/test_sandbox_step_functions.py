"""State machines run against the sandbox's Batch."""

import json
import os
import shlex
import uuid

import pytest
from botocore.exceptions import ClientError
from sandbox.jobs import FOREVER, ordinary, python

from metaflow_multinode_sandbox import SandboxError, account

CLI = ["-m", "metaflow_multinode_sandbox"]


def task(jobs, script, name="job", **fields):
    parameters = {
        "JobName": name,
        "JobQueue": account.CPU_QUEUE,
        "JobDefinition": jobs.register(ordinary(script)),
    }
    return {
        "Type": "Task",
        "Resource": "arn:aws:states:::batch:submitJob.sync",
        "Parameters": parameters | fields,
    }


def machine(state, name="only", **fields):
    return {"StartAt": name, "States": {name: state | {"End": True}}, **fields}


def create(aws, definition, name=None):
    return aws.client("stepfunctions").create_state_machine(
        name=name or uuid.uuid4().hex, definition=json.dumps(definition), roleArn=account.STEP_FUNCTIONS_ROLE
    )["stateMachineArn"]


def start(aws, definition, payload=None):
    request = {"stateMachineArn": create(aws, definition), "input": json.dumps(payload or {})}
    return aws.client("stepfunctions").start_execution(**request)["executionArn"]


def test_a_task_runs_under_the_machines_role_and_survives_throttling(aws, jobs):
    state = task(jobs, "echo $MANAGED_BY_AWS", Parameters={"a.b.$": "$.[0].list[1]"}, PropagateTags=True) | {
        "OutputPath": "$.['JobId', 'Parameters', 'Absent']",
        "Retry": [{"ErrorEquals": ["Batch.AWSBatchException"], "IntervalSeconds": 1}],
    }
    aws.faults.throttle("batch:SubmitJob")
    aws.faults.throttle("batch:DescribeJobs")
    execution = aws.wait_for_execution(start(aws, machine(state), [{"list": ["x", "y"]}]))
    (job,) = aws.jobs()
    assert execution.output == {"JobId": job.id, "Parameters": {"a.b": "y"}}
    assert job.request["propagateTags"]
    assert job.nodes[0].output == "STARTED_BY_STEP_FUNCTIONS\n"
    assert {call.role for call in aws.calls("batch:SubmitJob")} == {account.STEP_FUNCTIONS_ROLE}


@pytest.mark.parametrize("fields", [{"JobName.$": "$.absent"}, {"Unheard": "of"}])
def test_a_bad_path_or_field_fails_the_execution(aws, jobs, fields):
    execution = aws.wait_for_execution(start(aws, machine(task(jobs, "true", **fields))))
    assert (execution.status, execution.error, aws.jobs()) == ("FAILED", "States.Runtime", [])


def test_stopping_terminates_the_job(aws, jobs):
    arn = start(aws, machine(task(jobs, FOREVER)))
    aws.wait_for_job(output="up")
    aws.client("stepfunctions").stop_execution(executionArn=arn)
    assert aws.wait_for_execution(arn).status == "ABORTED"
    assert aws.wait_for_job().description["isTerminated"]


def test_a_timeout_terminates_the_job(aws, jobs):
    arn = start(aws, machine(task(jobs, FOREVER), TimeoutSeconds=3600))
    aws.wait_for_job(output="up")
    aws.faults.time_out(arn)
    assert aws.wait_for_execution(arn).status == "TIMED_OUT"
    assert aws.wait_for_job().description["isTerminated"]


def test_a_time_limit_expires_by_itself_and_only_one_that_is_set_can_be_hurried(aws):
    waiting = {"Type": "Wait", "Seconds": 3600}
    assert aws.wait_for_execution(start(aws, machine(waiting, TimeoutSeconds=1))).status == "TIMED_OUT"
    with pytest.raises(SandboxError, match="not a running execution with a time limit"):
        aws.faults.time_out(start(aws, machine(waiting)))


@pytest.mark.parametrize("kind", ["Parallel", "INLINE", "DISTRIBUTED"])
def test_a_failing_sibling_terminates_the_job(aws, jobs, kind):
    if kind == "Parallel":
        state = {"Type": kind, "Branches": [machine(task(jobs, FOREVER, name), name) for name in "ab"]}
    else:
        each = task(jobs, FOREVER, **{"JobName.$": "$"})
        del each["Parameters"]["JobName"]
        config = {"Mode": kind} | ({"ExecutionType": "STANDARD"} if kind == "DISTRIBUTED" else {})
        state = {"Type": "Map", "Iterator": machine(each, "each", ProcessorConfig=config)}
    arn = start(aws, machine(state), ["a", "b"])
    lost, other = (aws.wait_for_job(name, "RUNNING") for name in "ab")
    aws.faults.lose_host(lost.id)
    execution = aws.wait_for_execution(arn)
    assert execution.status == "FAILED"
    assert lost.id in execution.cause
    assert aws.wait_for_job(other.id).description["isTerminated"]


def test_a_second_definition_needs_an_update(aws):
    arn = create(aws, machine({"Type": "Pass"}), "twice")
    with pytest.raises(ClientError, match=f"StateMachineAlreadyExists.*'{arn}'"):
        create(aws, machine({"Type": "Pass", "Result": 1}), "twice")


def test_a_schedule_fires_with_its_payload_and_a_failure_is_explained(aws, jobs, tmp_path):
    overrides = {"Environment": [{"Name": "WORD", "Value.$": "$.word"}]}
    arn = create(aws, machine(task(jobs, "echo it said $WORD; false", ContainerOverrides=overrides)))
    events = aws.client("events")
    events.put_rule(Name="nightly", ScheduleExpression="cron(0 0 * * ? *)")
    target = {"Id": "1", "Arn": arn, "Input": '{"word": "no"}', "RoleArn": account.EVENTS_ROLE}
    events.put_targets(Rule="nightly", Targets=[target])

    output = python(aws.environ(), tmp_path, *CLI, "--fire", "nightly", "--wait", status=1)
    assert "it said no\nJob job failed" in output
    assert output.endswith(f"{aws.wait_for_execution().run_id} FAILED\n")
    assert [call.role for call in aws.calls("states:StartExecution")] == [account.EVENTS_ROLE]
    events.disable_rule(Name="nightly")
    with pytest.raises(SandboxError, match="matches 0 schedules"):
        aws.fire_schedule("nightly")


def test_waiting_outside_a_sandbox_says_how_to_start_one(tmp_path):
    assert "work inside a sandbox" in python(os.environ, tmp_path, *CLI, "--wait", status=1)


RECORD_CARDINALITY = f"""
import boto3, os
item = {{"pathspec": {{"S": os.environ["AWS_BATCH_JOB_ID"]}}, "for_each_cardinality": {{"NS": ["0", "1"]}}}}
boto3.client("dynamodb").put_item(TableName="{account.TABLE}", Item=item)
"""


def with_quick_commands(value):
    if "ContainerOverrides" in value:
        splits = value["Parameters"]["step_name"] in ("outer", "middle")
        script = f"python -c {shlex.quote(RECORD_CARDINALITY)}" if splits else "true"
        value["ContainerOverrides"]["Command"] = ["sh", "-c", script]
    return value


@pytest.mark.parametrize(
    "options",
    [[], pytest.param(["--use-distributed-map"], marks=pytest.mark.slow)],
    ids=["inline", "distributed"],
)
@pytest.mark.slow
def test_metaflows_definition_of_branches_and_nested_foreach(aws, tmp_path, options):
    command = ["nested_flow.py", "--quiet", "step-functions", "create", "--only-json", *options]
    output = python(aws.environ(), tmp_path, *command)
    definition = json.loads(output[output.index("{") :], object_hook=with_quick_commands)
    execution = aws.wait_for_execution(start(aws, definition))
    assert execution.status == "SUCCEEDED", execution.cause

    def ids(step):
        return [job.id for job in aws.jobs(f"*-{step}-*")]

    def seen_by(step, variable):
        environments = [job.request["containerOverrides"]["environment"] for job in aws.jobs(f"*-{step}-*")]
        return sorted(each["value"] for listed in environments for each in listed if each["name"] == variable)

    assert seen_by("inner", "METAFLOW_SPLIT_INDEX") == ["0", "0", "1", "1"]
    assert seen_by("join_inner", "METAFLOW_SPLIT_PARENT_TASK_ID") == sorted(ids("middle"))
    assert seen_by("join_outer", "METAFLOW_SPLIT_PARENT_TASK_ID") == ids("outer")
    parents = [seen_by("meet", f"METAFLOW_PARENT_{index}_TASK_ID")[0] for index in (0, 1)]
    assert sorted(parents) == sorted(ids("aside") + ids("join_outer"))
    assert seen_by("end", "METAFLOW_RUN_ID") == [execution.name]
