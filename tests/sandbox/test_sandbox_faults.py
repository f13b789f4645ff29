import pytest
from botocore.exceptions import ClientError, ConnectionClosedError
from sandbox.jobs import FOREVER, multinode, ordinary

from metaflow_multinode_sandbox import account


def test_throttling_ends_after_its_times(aws, jobs):
    aws.faults.throttle("batch:DescribeJobQueues", times=2)
    for _ in range(2):
        with pytest.raises(ClientError, match="TooManyRequestsException") as caught:
            jobs.batch.describe_job_queues()
        assert caught.value.response["ResponseMetadata"]["HTTPStatusCode"] == 429
    assert len(jobs.batch.describe_job_queues(jobQueues=[account.CPU_QUEUE])["jobQueues"]) == 1


@pytest.mark.parametrize(
    ("service", "method", "action", "code"),
    [
        ("batch", "describe_job_queues", "batch:DescribeJobQueues", "AccessDeniedException"),
        ("ec2", "describe_vpcs", "ec2:DescribeVpcs", "UnauthorizedOperation"),
        ("s3", "list_buckets", "s3:ListBuckets", "AccessDenied"),
        ("iam", "list_roles", "iam:ListRoles", "AccessDenied"),
        ("dynamodb", "list_tables", "dynamodb:ListTables", "AccessDeniedException"),
    ],
)
def test_denial_speaks_each_services_protocol(aws, service, method, action, code):
    call = getattr(aws.client(service), method)
    aws.faults.deny(action, role=account.JOB_ROLE)
    call()
    aws.faults.deny(action)
    with pytest.raises(ClientError, match=rf"\({code}\).*not authorized to perform: {action}"):
        call()


def test_a_lost_reply_hides_a_job_that_exists(aws, jobs):
    aws.faults.lose_reply("batch:SubmitJob")
    with pytest.raises(ConnectionClosedError):
        jobs.submit(ordinary())
    assert len(aws.jobs()) == 1


def test_describe_jobs_can_come_back_empty(aws, jobs):
    job_id = jobs.submit(ordinary())
    aws.faults.empty_describe_jobs()
    assert [len(jobs.batch.describe_jobs(jobs=[job_id])["jobs"]) for _ in range(2)] == [0, 1]


def test_a_dry_queue_holds_its_own_jobs_until_released(aws, jobs):
    queue = account.GPU_QUEUES["p3dn.24xlarge"]
    aws.faults.dry_queue(queue)
    job_id = jobs.submit(multinode(), jobQueue=queue)
    job = aws.wait_for_job(job_id, reason="CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY")
    assert job.reason.endswith("[p3dn.24xlarge]")
    assert jobs.run(ordinary()).status == "SUCCEEDED"
    assert jobs.describe(job_id)["status"] == "RUNNABLE"
    aws.faults.release()
    assert aws.wait_for_job(job_id).status == "SUCCEEDED"


def test_children_that_never_start_or_die_leave_the_job_running(aws, jobs):
    aws.faults.never_start(1)
    aws.faults.fail_bootstrap(2)
    job_id = jobs.submit(multinode(nodes=4, script=FOREVER))
    # Past every child's delay.
    aws.faults.fast_forward(aws.wait_for_job(job_id, "RUNNING").id, 10)
    aws.wait_for_job(job_id, "RUNNING", node=3)
    aws.faults.lose_host(job_id, 3)
    aws.wait_for_job(job_id, node=3)
    job = aws.wait_for_job(job_id, node=2)
    assert [node.status for node in job.nodes] == ["RUNNING", "SUBMITTED", "FAILED", "FAILED"]
    assert (job.status, job.nodes[2].exit_code) == ("RUNNING", 1)
    aws.faults.release()
    aws.wait_for_job(job_id, node=1, output="up")


def test_dynamodb_sets_lose_their_order(aws):
    dynamodb, key = aws.client("dynamodb"), {"pathspec": {"S": "sets"}}
    dynamodb.put_item(TableName=account.TABLE, Item=key | {"ids": {"SS": ["a", "b", "c"]}})
    assert dynamodb.get_item(TableName=account.TABLE, Key=key)["Item"]["ids"]["SS"] == ["c", "b", "a"]
