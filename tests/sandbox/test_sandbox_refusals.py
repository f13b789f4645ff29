"""The sandbox's Batch refuses what AWS's does."""

import pytest
from botocore.exceptions import ClientError
from sandbox.jobs import container, multinode, ordinary

from metaflow_multinode_sandbox import account


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def on_nodes(target="0:", **overrides):
    return {"nodePropertyOverrides": [{"targetNodes": target, "containerOverrides": overrides}]}


TWO_TYPES = multinode("0:0", "1:", instanceType="c5.large")
TWO_TYPES["nodeProperties"]["nodeRangeProperties"][1]["container"] = container(instanceType="m5.large")

BAD_DEFINITIONS = {
    "valid pattern": ordinary() | {"jobDefinitionName": "a.b"},
    "cover every node": multinode("0:0"),
    "out of range": multinode("0:2"),
    "not a valid range": multinode("0-1"),
    "Main node index": multinode(main=2),
    "between 1 and 1000": multinode(nodes=1001),
    "between 1 and 5 node ranges": multinode(*"012345", nodes=6),
    "same instance type": TWO_TYPES,
    "vCPU and memory": multinode(memory=0),
    "not supported on Fargate": multinode() | {"platformCapabilities": ["FARGATE"]},
    "only applicable to Fargate": multinode(ephemeralStorage={"sizeInGiB": 30}),
    "24 KiB": ordinary("x" * 25_000),
    "reserved": ordinary(environment=variables(AWS_BATCH_JOB_ID="1")),
}

BAD_REQUESTS = {
    "valid pattern": (ordinary(), {"jobName": "-job"}),
    "JobQueue nowhere not found": (ordinary(), {"jobQueue": "nowhere"}),
    "JobDefinition nothing does not exist": (ordinary(), {"jobDefinition": "nothing"}),
    "30 KiB": (ordinary(), {"parameters": {"a": "x" * 31_000}}),
    "at least 60": (ordinary(), {"timeout": {"attemptDurationSeconds": 59}}),
    "between 1 and 10": (ordinary(), {"retryStrategy": {"attempts": 11}}),
    "invalid characters": (ordinary(), {"tags": {"node": "a#1"}}),
    "prefix aws:": (ordinary(), {"tags": {"aws:a": "b"}}),
    "between 1 and 50 tags": (ordinary(), {"tags": {str(n): "" for n in range(51)}}),
    "FIFO queue": (ordinary(), {"shareIdentifier": "team"}),
    "empty strings": (ordinary(), {"containerOverrides": {"command": ["echo", ""]}}),
    "only applicable to multi-node": (ordinary(), {"nodeOverrides": {"numNodes": 2}}),
    "mutually exclusive": (multinode(), {"nodeOverrides": {}, "containerOverrides": {}}),
    "do not match": (multinode(), {"nodeOverrides": on_nodes("0:1")}),
    "open upper boundary": (multinode("0:1"), {"nodeOverrides": {"numNodes": 2}}),
    "out of range": (multinode("0:0", "1:"), {"nodeOverrides": {"numNodes": 1}}),
    "reserved": (multinode(), {"nodeOverrides": on_nodes(environment=variables(AWS_BATCH_X="1"))}),
}


@pytest.mark.parametrize("message", BAD_DEFINITIONS)
def test_definition_is_refused(jobs, message):
    with pytest.raises(ClientError, match=f"ClientException.*{message}"):
        jobs.register(BAD_DEFINITIONS[message])


@pytest.mark.parametrize("message", BAD_REQUESTS)
def test_request_is_refused(aws, jobs, message):
    definition, request = BAD_REQUESTS[message]
    with pytest.raises(ClientError, match=f"ClientException.*{message}"):
        jobs.submit(definition, **request)
    assert aws.jobs() == []


@pytest.mark.parametrize("kind", ["SPOT", "FARGATE"])
def test_multinode_needs_on_demand_instances(jobs, kind):
    with pytest.raises(ClientError, match=f"not supported on {kind}"):
        jobs.submit(multinode(), jobQueue=jobs.queue(type=kind))


def test_fair_share_queue_needs_a_share(jobs):
    queue = jobs.queue(policy=jobs.batch.create_scheduling_policy(name="fair")["arn"])
    with pytest.raises(ClientError, match="shareIdentifier is required"):
        jobs.submit(ordinary(), jobQueue=queue)
    with pytest.raises(ClientError, match="schedulingPriorityOverride is required"):
        jobs.submit(ordinary(), jobQueue=queue, shareIdentifier="team")
    job = jobs.run(ordinary(), jobQueue=queue, shareIdentifier="team", schedulingPriorityOverride=3)
    assert (job.status, job.description["schedulingPriority"]) == ("SUCCEEDED", 3)


def test_an_invalid_environment_and_then_a_quota_keep_a_job_waiting(aws, jobs):
    aws.faults.invalidate(queue := jobs.queue())
    waiting = jobs.submit(multinode(), jobQueue=queue)
    aws.wait_for_job(waiting, reason="ACTION_REQUIRED")
    aws.faults.reset()
    assert aws.wait_for_job(waiting).status == "SUCCEEDED"
    aws.faults.vcpu_quota(3, "L-1216C47A")
    too_large = jobs.submit(multinode())
    assert jobs.run(multinode(nodes=1)).status == "SUCCEEDED"
    assert not aws.wait_for_job(too_large, "RUNNABLE").attempts


def test_long_overrides_fail_the_job_after_it_is_accepted(jobs):
    job = jobs.run(multinode(), nodeOverrides=on_nodes(environment=variables(A="x" * 8192)))
    assert (job.status, job.reason) == ("FAILED", "Container Overrides length must be at most 8192")
    assert job.nodes == []


def test_only_active_revisions_run(jobs):
    first, second = (jobs.register(ordinary(f"echo {n}") | {"jobDefinitionName": "two"}) for n in (1, 2))
    assert jobs.run(ordinary(), jobDefinition="two").definition["jobDefinitionArn"] == second
    jobs.batch.deregister_job_definition(jobDefinition=second)
    assert jobs.run(ordinary(), jobDefinition="two").definition["jobDefinitionArn"] == first
    with pytest.raises(ClientError, match="ACTIVE"):
        jobs.submit(ordinary(), jobDefinition="two:2")


@pytest.mark.parametrize(
    ("definition", "reason"),
    [
        (multinode(memory=1179648), "JOB_RESOURCE_REQUIREMENT"),
        (multinode(gpus=9), "JOB_RESOURCE_REQUIREMENT"),
        (multinode(instanceType="p5.48xlarge"), "JOB_RESOURCE_REQUIREMENT"),
        (multinode(nodes=17), "COMPUTE_ENVIRONMENT_MAX_RESOURCE"),
    ],
)
def test_a_job_that_cannot_be_placed_stays_runnable(aws, jobs, definition, reason):
    job_id = jobs.submit(definition, jobQueue=account.GPU_QUEUES["p4d.24xlarge"])
    assert aws.wait_for_job(job_id, reason=f"MISCONFIGURATION:{reason} - ").status == "RUNNABLE"


def test_a_whole_gpu_instance_is_placed(jobs):
    definition = multinode(instanceType="p4d.24xlarge", vcpus=96, gpus=8, memory=int(1179648 * 0.96))
    assert jobs.run(definition, jobQueue=account.GPU_QUEUES["p4d.24xlarge"]).status == "SUCCEEDED"


def test_a_queues_time_limit_cancels_a_stuck_job(aws, jobs):
    reason = "MISCONFIGURATION:COMPUTE_ENVIRONMENT_MAX_RESOURCE"
    limit = {"state": "RUNNABLE", "action": "CANCEL", "reason": reason, "maxTimeSeconds": 600}
    job_id = jobs.submit(multinode(), jobQueue=jobs.queue(maxvCpus=1, limits=[limit]))
    job = aws.wait_for_job(job_id, reason=reason)
    assert job.status == "RUNNABLE"
    aws.faults.fast_forward(job_id, 600)
    job = aws.wait_for_job(job_id)
    assert job.reason.endswith(f"due to reason: {reason}")
    assert job.description["isCancelled"]
