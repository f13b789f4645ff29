"""Replies that AWS's documentation or its users describe, and that the sandbox never gives."""

from types import SimpleNamespace

import boto3
import pytest
from botocore.exceptions import ClientError
from botocore.stub import Stubber

from metaflow_extensions.multinode.gang.options import Options
from metaflow_extensions.multinode.gang.spec import GangSpec
from metaflow_extensions.multinode.schedulers.batch import api, endings, scheduler
from metaflow_extensions.multinode.schedulers.interface import Request
from metaflow_extensions.multinode.schedulers.interrupts import StopRequest
from metaflow_extensions.multinode.tasks.logs.console import Console

JOB = {"jobId": "j", "jobName": "n", "jobQueue": "q", "jobDefinition": "d", "startedAt": 0}
BY_QUEUE = "Canceled by JobStateTimeLimit action due to reason: "


@pytest.fixture
def stub(monkeypatch):
    def stub(module, service):
        keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
        client = boto3.client(service, "us-east-1", endpoint_url="http://127.0.0.1:9", **keys)
        monkeypatch.setattr(module, "connect", lambda *_, **__: client)
        stubber = Stubber(client)
        stubber.activate()
        return stubber

    return stub


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("User: u is not authorized to perform: iam:PassRole on resource: r", "iam:PassRole on resource: r"),
        (
            "u is not authorized to perform: ec2:X in a policy. Encoded authorization: xyz",
            "ec2:X in a policy",
        ),
        ("Forbidden", "batch:RegisterJobDefinition"),
    ],
)
def test_a_denial_names_the_action_that_aws_names(message, expected):
    with pytest.raises(api.AccessDenied) as denied, api.aws_errors("batch:RegisterJobDefinition"):
        raise ClientError({"Error": {"Code": "AccessDeniedException", "Message": message}}, "Any")
    assert str(denied.value).startswith(f"AWS denied {expected}. Allow")


@pytest.mark.parametrize(("main_status", "failed"), [("RUNNING", (1,)), ("SUCCEEDED", ())])
def test_a_child_that_the_main_nodes_success_stopped_has_not_failed(stub, main_status, failed):
    batch = stub(api, "batch")
    batch.add_response(
        "list_jobs", {"jobSummaryList": [{"jobId": "j#1", "jobName": "n", "status": "FAILED"}]}
    )
    batch.add_response("describe_jobs", {"jobs": [JOB | {"status": main_status}]}, {"jobs": ["j#0"]})
    assert api.BatchApi().failed_nodes("j") == failed


@pytest.mark.parametrize("status", ["STARTING", "RUNNING", "SUCCEEDED"])
def test_a_node_has_failed_only_if_its_own_status_says_so(stub, status):
    batch = stub(api, "batch")
    batch.add_response("list_jobs", {"jobSummaryList": [{"jobId": "j#1", "jobName": "n", "status": status}]})
    batch.add_response("describe_jobs", {"jobs": [JOB | {"status": status}]}, {"jobs": ["j#1"]})
    assert api.BatchApi().failed_nodes("j") == ()
    assert endings.node_failure(api.BatchApi(), JOB, 1) is None


def test_a_nodes_log_is_read_past_empty_and_short_pages(stub):
    logs = stub(endings, "logs")
    for token, lines in [("b/3", []), ("b/2", ["last"]), ("b/1", ["first"]), ("b/1", [])]:
        events = [{"message": line} for line in lines]
        logs.add_response("get_log_events", {"events": events, "nextBackwardToken": token})
    node = SimpleNamespace(describe=lambda _: {"status": "FAILED", "container": {"logStreamName": "s"}})
    assert endings.node_failure(node, JOB, 1).details.endswith("stream s:\nfirst\nlast")


def test_a_stream_that_may_not_be_read_is_named(stub):
    stub(endings, "logs").add_client_error("get_log_events", "AccessDeniedException")
    node = SimpleNamespace(describe=lambda _: {"status": "FAILED", "container": {"logStreamName": "s"}})
    expected = "CloudWatch stream s in /aws/batch/job, which could not be read: AWS denied logs:GetLogEvents"
    assert expected in endings.node_failure(node, JOB, 1).report()


def test_a_job_that_stays_queued_after_queue_timeout_does_not_hold_up_the_next_type(stub, monkeypatch):
    monkeypatch.setattr(scheduler, "WITHDRAWAL_SECONDS", 0)
    monkeypatch.setattr(scheduler, "Records", lambda _: {"job_0": "j"})
    monkeypatch.setattr(scheduler.JobTemplate, "from_json", lambda _: SimpleNamespace(choices=[]))
    batch, queued = stub(api, "batch"), JOB | {"status": "RUNNABLE", "createdAt": 0}
    batch.add_response("describe_jobs", {"jobs": [queued]})
    batch.add_response("terminate_job", {})
    batch.add_response("describe_jobs", {"jobs": [queued | {"isTerminated": True}]})
    watcher = scheduler.BatchScheduler(
        GangSpec(SimpleNamespace(options=Options()), "1", "2", "", 2),
        {"template": {}},
        Console(),
        StopRequest(),
    )
    watcher.submit(Request(0, "p3", {}))
    assert watcher.observe().state == "queued"
    watcher.stop("it has waited too long")
    status = watcher.observe()
    assert (status.state, status.may_retry) == ("failed", True)


@pytest.mark.parametrize(
    ("reason", "by_someone", "no_capacity", "kind"),
    [
        ("Job attempt duration exceeded timeout", False, False, "timeout"),
        (f"{BY_QUEUE}CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY", False, True, "setup"),
        (f"{BY_QUEUE}MISCONFIGURATION:JOB_RESOURCE_REQUIREMENT", False, False, "setup"),
        (f"{BY_QUEUE}MISCONFIGURATION:EC2_INSTANCE_CONFIGURATION_UNSUPPORTED", False, True, "setup"),
        ("metaflow-multinode: no capacity within queue_timeout, 5 s.", False, False, "setup"),
        ("stuck in an NCCL timeout", True, False, "stopped"),
        ("the data loader exceeded timeout", True, False, "stopped"),
        ("CAPACITY: needed for production", True, False, "stopped"),
        ("tired of CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY", True, False, "stopped"),
        ("MISCONFIGURATION: wrong shared memory", True, False, "stopped"),
        ("there is no capacity within queue_timeout anyway", True, False, "stopped"),
    ],
)
def test_a_persons_reason_is_not_taken_for_batchs(reason, by_someone, no_capacity, kind):
    job = JOB | {"status": "FAILED", "statusReason": reason, "isTerminated": True}
    assert (endings.was_ended_by_someone(job), endings.found_no_capacity(job)) == (by_someone, no_capacity)
    failure = endings.interruption(job)
    assert failure.kind == kind and "Hint" not in failure.report()


def test_a_child_that_the_jobs_timeout_ends_first_is_a_timeout():
    child = {"statusReason": "Job attempt duration exceeded timeout", "container": {"exitCode": 1}}
    job = JOB | {"status": "RUNNING", "timeout": {"attemptDurationSeconds": 60}}
    failure = endings.node_failure(SimpleNamespace(describe=lambda _: child), job, 1)
    assert (failure.kind, failure.node) == ("timeout", None)
    assert "timed out after 60 s" in failure.summary
