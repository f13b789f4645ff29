"""Gangs whose S3 goes away."""

import pytest
from gang_flow import gang_flow

pytestmark = pytest.mark.slow
ON_BATCH = ["@metaflow.batch"]
NODES = "*sandbox-job*"


def test_a_gang_outlasts_an_outage_and_its_end_waits(aws, cloud):
    body = f"""
        (gang.folder() / f"early-{{gang.rank}}").touch()
        gang.save_folder()
        print("READY")
        wait_for_file({str(cloud.folder / "down")!r})
        (gang.folder() / f"late-{{gang.rank}}").touch()
        print("IN THE OUTAGE")
        self.rank = gang.rank
    """
    join = """
        from metaflow_extensions.multinode.api import download_folder
        report([[each.rank for each in inputs], sorted(os.listdir(download_folder(inputs[0])))])
    """
    flow = gang_flow(cloud, body, join=join, hang_timeout=2)
    run = cloud.start(flow, "--datastore", "s3", "run")
    run.wait_for("READY", 2)
    aws.faults.throttle("s3:*", times=None)
    (cloud.folder / "down").touch()
    run.wait_for(r"The datastore has not answered .* The last stored snapshot is \d+ s old")
    aws.faults.reset()
    assert run.finish().result == [[0, 1], ["early-0", "early-1", "late-0", "late-1"]]


def test_past_the_limit_the_gang_fails_and_blames_nobody(aws, cloud):
    body = f"""
        print("READY")
        wait_for_file({str(cloud.folder / "down")!r})
        gang.save_folder()
    """
    flow = gang_flow(cloud, body, above=ON_BATCH, max_restarts=1)
    run = cloud.start(flow, "--datastore", "s3", "run", env={"METAFLOW_MULTINODE_OUTAGE_LIMIT": "1"})
    run.wait_for("READY", 2)
    aws.faults.throttle("s3:*", times=None, role=NODES)
    (cloud.folder / "down").touch()
    assert run.finish(ok=False).root_cause.startswith("Root cause: the datastore did not answer")
    assert "Restarting" not in run.output
