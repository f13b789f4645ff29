"""Scheduled gangs that lose nodes."""

import pytest
from gang_flow import gang_flow
from harness import PATIENCE
from schedulers.step_functions.deployed import LAUNCHER, result, trigger, wait
from schedulers.test_inside import status_of
from tasks.test_folder_flows import TOP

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
def test_three_nodes_become_two_within_the_job_and_keep_what_a_background_snapshot_had(aws, cloud):
    body = """
        out = gang.folder()
        if not gang.restart_count:
            (out / f"part-{gang.rank}").write_text("whole")
            wait_for_snapshot(["part-0", "part-1", "part-2"])
            print("ready to be lost")
            wait_for_ever()
        self.found = gang.items, files_in(out)
    """
    join = "report([[getattr(each, 'found', None) for each in inputs], files_in(download_folder(inputs[0]))])"
    flow = gang_flow(cloud, body, top=TOP, join=join, nodes=3, min_nodes=2, max_restarts=1)
    settings = {"SILENCE_LIMIT": "300", "FOLDER_SETTLE": "1"}
    cloud.run(
        flow, "step-functions", "create", env={f"METAFLOW_MULTINODE_{k}": v for k, v in settings.items()}
    )
    run_id = trigger(cloud, flow)
    job = aws.wait_for_job(multinode=True, node=1, output="ready to be lost", timeout=PATIENCE)
    aws.faults.lose_host(job.id, 1)
    wait(aws, run_id)
    files = {f"part-{rank}": "whole" for rank in range(3)}
    assert result(aws) == [[[[0, 2], files], [[1], files], None], files]
    assert len(aws.jobs(multinode=True)) == 1
