"""One run through the sandbox's Batch, on a bad day for AWS's API, and all that it shows."""

import json
import re

import pytest
from gang_flow import card_data
from harness import Workspace

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def finished(session_sandbox, tmp_path_factory):
    aws = session_sandbox
    aws.reset()
    workspace = Workspace(tmp_path_factory.mktemp("run"), aws.environ())
    source = workspace.folder / workspace.add("ddp_flow.py")
    # Only the gang goes to Batch, since ordinary steps there show nothing of ours.
    gang = """@batch
    @card(type="multinode")
    @multinode(procs_per_node=2, instance_type="p4d.24xlarge")"""
    text = source.read_text().replace("@step\n    def train(", f"{gang}\n    @step\n    def train(")
    source.write_text(text.replace("current, step", "batch, card, current, multinode, step"))
    aws.faults.throttle("batch:SubmitJob", times=2)
    aws.faults.lose_reply("batch:SubmitJob")
    aws.faults.throttle("batch:DescribeJobs", times=3)
    aws.faults.empty_describe_jobs(times=2)
    aws.faults.page_size(1)
    run = workspace.run("ddp_flow.py", "--datastore", "s3", "run", "--nodes", 3)
    run.workspace, run.jobs, run.blocked = workspace, aws.jobs(), aws.blocked_requests()
    run.submissions = len(aws.calls("batch:SubmitJob"))
    aws.reset()
    return run


@pytest.mark.core
def test_ddp_over_3x2_ends_with_the_weights_of_one_process(finished):
    assert finished.result["world_size"] == 6
    assert finished.result["synced"] < 1e-9 < 1e-3 < finished.result["unsynced"]


def test_gang_is_exactly_one_job_although_a_reply_was_lost(finished):
    (job,) = finished.jobs
    assert finished.submissions >= 3, "the faults did not fire"
    assert (job.multinode, job.status, job.request["jobQueue"]) == (True, "SUCCEEDED", "sandbox-p4d")
    assert job.request["nodeOverrides"]["numNodes"] == 3
    assert [entry["targetNodes"] for entry in job.definition["nodeProperties"]["nodeRangeProperties"]] == [
        "0:"
    ]


def test_main_node_outlives_its_children(finished):
    # Batch would have killed a child that was still running.
    assert [node.exit_code for node in finished.jobs[0].nodes] == [0, 0, 0]


def test_rehearsal_says_that_it_runs_on_the_cpu(finished):
    assert "asks for 8 GPUs a node, and runs on the CPU" in finished.output


def test_gangs_secret_is_not_in_the_request(finished, session_sandbox):
    s3 = session_sandbox.client("s3")
    listed = s3.get_paginator("list_objects_v2").paginate(Bucket="metaflow-sandbox").search("Contents[].Key")
    (key,) = (key for key in listed if finished.run_id in key and "invitation" in key)
    secret = json.load(s3.get_object(Bucket="metaflow-sandbox", Key=key)["Body"])["value"]["secret"]
    assert re.fullmatch("[0-9a-f]{64}", secret)
    assert secret not in json.dumps([finished.jobs[0].request, finished.jobs[0].definition]) + finished.raw


@pytest.mark.core
def test_client_reads_every_node_with_local_metadata(finished):
    tasks = finished.workspace.ask("""
        tasks = sorted(Flow("DdpFlow").latest_run["train"], key=lambda task: task.index)
        answer = [[t.successful, t.data.world_size, t.metadata_dict["aws-batch-job-id"]] for t in tasks]
    """)
    assert tasks == [[True, 6, f"{finished.jobs[0].id}#{node}"] for node in range(3)]


@pytest.mark.core
def test_every_node_has_a_card_with_local_metadata_and_the_run_keeps_its_own_record(finished):
    assert "Card render failed" not in finished.output
    is_original, pages = finished.workspace.ask("""
        from metaflow.cards import get_cards
        run = Flow("DdpFlow").latest_run
        pages = [card.get() for task in run["train"] for card in get_cards(task)]
        answer = run.created_at <= run["start"].created_at, pages
    """)
    assert is_original
    assert ["succeeded" in card_data(page).lower() for page in pages] == [True] * 3
