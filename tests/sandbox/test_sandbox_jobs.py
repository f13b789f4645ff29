"""How jobs run, stop and are reported."""

import pytest
from sandbox.jobs import FOREVER, alive, multinode, ordinary

from metaflow_multinode_sandbox import SandboxError, account

TRAPS = "trap 'echo got SIGTERM; exit 0' TERM; echo up; sleep 600 & wait"


def all_up(aws, job_id, nodes):
    return [aws.wait_for_job(job_id, node=node, output="up") for node in range(nodes)][-1]


def test_each_node_gets_its_own_folder_variables_and_log_stream(aws, jobs):
    script = "env | grep ^AWS_BATCH_JOB | sort; echo $0 $GREETING; " + FOREVER
    overrides = {
        "command": ["bash", "-c", script, "Ref::word"],
        "environment": [{"name": "GREETING", "value": "there"}],
    }
    job_id = jobs.submit(
        multinode(main=1),
        parameters={"word": "hello"},
        nodeOverrides={
            "numNodes": 3,
            "nodePropertyOverrides": [{"targetNodes": "0:", "containerOverrides": overrides}],
        },
    )
    assert len({node.folder for node in all_up(aws, job_id, 3).nodes}) == 3
    main = jobs.describe(f"{job_id}#1")
    assert main["nodeDetails"] == {"nodeIndex": 1, "isMainNode": True}
    assert "container" not in jobs.describe(job_id)
    nodes = [jobs.describe(f"{job_id}#{index}") for index in range(3)]
    jobs.batch.terminate_job(jobId=job_id, reason="enough")
    aws.wait_for_job(job_id)
    for index, node in enumerate(nodes):
        stream = {"logGroupName": account.LOG_GROUP, "logStreamName": node["container"]["logStreamName"]}
        lines = [event["message"] for event in aws.client("logs").get_log_events(**stream)["events"]]
        assert set(lines) == {
            "AWS_BATCH_JOB_ATTEMPT=1",
            f"AWS_BATCH_JOB_ID={job_id}#{index}",
            "AWS_BATCH_JOB_MAIN_NODE_INDEX=1",
            *(["AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS=127.0.0.1"] if index != 1 else []),
            f"AWS_BATCH_JOB_NODE_INDEX={index}",
            "AWS_BATCH_JOB_NUM_NODES=3",
            "hello there",
            "up",
        }


def test_children_start_late_and_out_of_order(aws, jobs):
    job_id = jobs.submit(multinode(nodes=12, script=FOREVER))
    all_up(aws, job_id, 12)
    listed = jobs.batch.list_jobs(multiNodeJobId=job_id)["jobSummaryList"]
    main, *children = [node["startedAt"] for node in listed]
    assert min(children) >= main + 90
    assert children != sorted(children)


def test_the_main_node_alone_decides_and_its_exit_stops_the_children(aws, jobs, tmp_path):
    script = f"""
    case $AWS_BATCH_JOB_NODE_INDEX in
      0) until [ -e {tmp_path}/go ]; do sleep 0.02; done;;
      1) exit 3;;
      2) {TRAPS};;
    esac"""
    job_id = jobs.submit(multinode(nodes=3, script=script))
    aws.wait_for_job(job_id, "FAILED", node=1)
    assert aws.wait_for_job(job_id, node=2, output="up").status == "RUNNING"
    (tmp_path / "go").touch()
    job = aws.wait_for_job(job_id)
    assert job.status == "SUCCEEDED"
    assert job.description["attempts"][-1]["container"]["exitCode"] == 0
    assert job.nodes[1].exit_code == 3
    assert "got SIGTERM" in job.nodes[2].output


def test_nothing_outlives_the_first_process(jobs):
    script = "mkfifo pid; (setsid sh -c 'echo $$ > pid; exec sleep 600' &); cat pid"
    job = jobs.run(ordinary(script))
    assert job.status == "SUCCEEDED"
    assert not alive(int(job.nodes[0].output))


def test_a_stop_signals_the_first_process_only_then_kills_all(aws, jobs):
    aws.faults.stop_wait(1)
    script = f'trap "echo first was signalled" TERM; bash -c "{TRAPS}" & while :; do wait; done'
    job_id = jobs.submit(ordinary(script))
    aws.wait_for_job(job_id, output="up")
    jobs.batch.terminate_job(jobId=job_id, reason="enough")
    job = aws.wait_for_job(job_id)
    assert job.nodes[0].output == "up\nfirst was signalled\n"
    assert (job.status, job.reason, job.nodes[0].exit_code) == ("FAILED", "enough", 137)
    assert job.description["isTerminated"]


@pytest.mark.parametrize(("script", "exit_code"), [(FOREVER, 137), (TRAPS, 0)])
def test_pid_1_can_be_deaf_to_sigterm(aws, jobs, script, exit_code):
    aws.faults.ignore_unhandled_sigterm()
    aws.faults.stop_wait(0.2 if exit_code else 30)
    job_id = jobs.submit(ordinary(script))
    aws.wait_for_job(job_id, output="up")
    jobs.batch.terminate_job(jobId=job_id, reason="enough")
    job = aws.wait_for_job(job_id)
    assert (job.status, job.nodes[0].exit_code) == ("FAILED", exit_code)


@pytest.mark.parametrize("status", ["SUBMITTED", "PENDING", "RUNNABLE", "STARTING"])
def test_terminate_works_in_every_state(aws, jobs, status):
    aws.faults.hold(status)
    job_id = jobs.submit(multinode())
    assert aws.wait_for_job(job_id, status).status == status
    jobs.batch.terminate_job(jobId=job_id, reason="enough")
    job = aws.wait_for_job(job_id)
    assert (job.status, job.nodes) == ("FAILED", [])


@pytest.mark.parametrize(("status", "outcome"), [("RUNNABLE", "FAILED"), ("STARTING", "SUCCEEDED")])
def test_cancel_does_nothing_once_starting(aws, jobs, status, outcome):
    aws.faults.hold(status)
    job_id = jobs.submit(ordinary())
    aws.wait_for_job(job_id, status)
    jobs.batch.cancel_job(jobId=job_id, reason="enough")
    aws.faults.release()
    job = aws.wait_for_job(job_id)
    assert (job.status, "isCancelled" in job.description) == (outcome, outcome == "FAILED")


def test_a_timeout_is_not_retried(aws, jobs):
    limits = {"timeout": {"attemptDurationSeconds": 600}, "retryStrategy": {"attempts": 3}}
    job_id = jobs.submit(multinode(script=FOREVER), **limits)
    aws.wait_for_job(job_id, "RUNNING")
    aws.faults.fast_forward(job_id, 600)
    job = aws.wait_for_job(job_id)
    assert (job.reason, len(job.attempts)) == ("Job attempt duration exceeded timeout", 1)


def test_a_failed_main_node_retries_the_whole_job(jobs):
    job = jobs.run(multinode(script="[ $AWS_BATCH_JOB_ATTEMPT = 3 ]"), retryStrategy={"attempts": 5})
    assert job.status == "SUCCEEDED"
    assert [attempt["container"]["exitCode"] for attempt in job.description["attempts"]] == [1, 1, 0]


@pytest.mark.parametrize(("sigterm", "output"), [(False, "up\n"), (True, "up\ngot SIGTERM\n")])
def test_a_lost_host_is_retried_where_a_failure_is_not(aws, jobs, sigterm, output):
    rules = [{"onStatusReason": "Host EC2*", "action": "RETRY"}, {"onReason": "*", "action": "EXIT"}]
    script = f"[ $AWS_BATCH_JOB_ATTEMPT = 1 ] || exit 7; {TRAPS}"
    job_id = jobs.submit(ordinary(script), retryStrategy={"attempts": 5, "evaluateOnExit": rules})
    aws.wait_for_job(job_id, output="up")
    aws.faults.lose_host(job_id, sigterm=sigterm)
    job = aws.wait_for_job(job_id)
    lost, failed = job.description["attempts"]
    assert lost["statusReason"].startswith("Host EC2 (instance i-")
    assert "exitCode" not in lost["container"]
    assert job.attempts[0][0].output == output
    assert "isTerminated" not in job.description
    assert failed["container"]["exitCode"] == 7


def test_jobs_wait_for_room_in_their_compute_environment(aws, jobs):
    queue = jobs.queue(maxvCpus=2)
    first = jobs.submit(ordinary(FOREVER, vcpus=2), jobQueue=queue)
    aws.wait_for_job(first, "RUNNING")
    second = jobs.submit(ordinary(), jobQueue=queue)
    with pytest.raises(TimeoutError, match="is RUNNABLE"):
        aws.wait_for_job(aws.wait_for_job(second, "RUNNABLE").id, "STARTING", timeout=0.3)
    jobs.batch.terminate_job(jobId=first, reason="enough")
    assert aws.wait_for_job(second).status == "SUCCEEDED"


def test_listing_pages_filters_and_shows_only_running_jobs_by_default(aws, jobs):
    aws.faults.hold("SUBMITTED")
    aws.faults.page_size(1)
    ids = [jobs.submit(ordinary(), jobName=name) for name in ("Train-1", "train-2", "other")]

    def pages(**query):
        listing = jobs.batch.get_paginator("list_jobs").paginate(jobQueue=account.CPU_QUEUE, **query)
        return [[job["jobId"] for job in page["jobSummaryList"]] for page in listing]

    assert pages() == [[]]
    assert len(pages(jobStatus="SUBMITTED")) == 3
    assert pages(filters=[{"name": "JOB_NAME", "values": ["TRAIN*"]}]) == [[ids[1]], [ids[0]]]
    assert pages(filters=[{"name": "JOB_NAME", "values": ["train"]}]) == [[]]


def test_tags(jobs):
    arn = jobs.describe(jobs.submit(ordinary(), tags={"a": "1", "b": "2"}))["jobArn"]
    jobs.batch.tag_resource(resourceArn=arn, tags={"c": "3"})
    jobs.batch.untag_resource(resourceArn=arn, tagKeys=["a"])
    assert jobs.batch.list_tags_for_resource(resourceArn=arn)["tags"] == {"b": "2", "c": "3"}


def test_waiting_for_what_can_no_longer_happen_fails_at_once(aws, jobs):
    with pytest.raises(SandboxError, match="job is FAILED"):
        aws.wait_for_job(jobs.submit(ordinary("false")), "SUCCEEDED")


def test_reset_kills_and_forgets(aws, jobs):
    job = aws.wait_for_job(jobs.submit(ordinary(f"trap '' TERM; {FOREVER}")), output="up")
    aws.faults.deny("batch:*")
    aws.reset()
    assert not alive(job.nodes[0].pid)
    assert (aws.jobs(), aws.calls()) == ([], [])
    assert jobs.batch.describe_jobs(jobs=[job.id])["jobs"] == []
