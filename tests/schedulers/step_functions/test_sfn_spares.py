"""Scheduled gangs that lose nodes."""

import re

import pytest
from gang.test_min_nodes import FOUR_TO_TWO, TRAINING
from gang_flow import gang_flow
from harness import PATIENCE
from schedulers.step_functions.deployed import LAUNCHER, trigger, wait
from schedulers.test_inside import status_of

BODY = """
    gang.should_stop()
    print("UP in round", gang.restart_count)
    while not gang.should_stop():
        time.sleep(0.05)
    print("SAVING")
"""


@pytest.mark.slow
def test_spare_steps_in_and_a_person_stops_the_gang_for_good(aws, cloud):
    retry = "@retry(times=1, minutes_between_retries=0)"
    flow = gang_flow(cloud, BODY, above=[retry], spare_nodes=1, max_restarts=1)
    cloud.run(flow, "step-functions", "create", env={"METAFLOW_MULTINODE_SILENCE_LIMIT": "300"})
    run_id = trigger(cloud, flow)
    job = aws.wait_for_job(multinode=True, node=1, output="UP in round 0", timeout=PATIENCE)
    aws.faults.lose_host(job.id, 1)
    aws.wait_for_job(job.id, node=2, output="UP in round 1", timeout=PATIENCE)
    assert cloud.run(flow, "multinode", "stacks", run_id).output.count("in train") == 2
    cloud.run(flow, "multinode", "stop", run_id.removeprefix("sfn-"))
    wait(aws, run_id, "FAILED")
    (job,), (gang,) = aws.jobs(multinode=True), status_of(cloud, run_id)
    assert ["SAVING" in node.output for node in job.nodes] == [True, False, True]
    assert "asked the gang to stop" in aws.jobs(LAUNCHER)[0].nodes[0].output
    assert (gang["state"], gang["restarts"], len(gang["replacements"])) == ("stopped", 1, 1)


@pytest.mark.slow
def test_four_nodes_become_two_within_the_job_and_end_as_one_process_does(aws, cloud):
    cloud.add("elastic_training.py")
    flow = gang_flow(cloud, TRAINING.format(0), **FOUR_TO_TWO)
    cloud.run(flow, "step-functions", "create", env={"METAFLOW_MULTINODE_SILENCE_LIMIT": "300"})
    run_id = trigger(cloud, flow)
    for size, machine in ((4, 1), (3, 2)):
        job = aws.wait_for_job(multinode=True, node=0, output=f"PAUSED with {size}", timeout=PATIENCE)
        aws.faults.lose_host(job.id, machine)
    wait(aws, run_id, "SUCCEEDED")
    (job,) = aws.jobs(multinode=True)
    assert re.findall(r"START (.*)", job.nodes[0].output) == ["[4, 0]", "[3, 3]", "[2, 6]"]
    assert any("RESULT [true, true, null, null]" in each.nodes[0].output for each in aws.jobs())
