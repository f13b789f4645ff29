"""Nodes in network namespaces, each with `eth0`, a link-local `ecs-eth0` and a name that does not resolve."""

import re

import pytest
from gang_flow import gang_flow
from harness import PATIENCE, Workspace
from schedulers.batch.test_batch_spares import BODY, OPTIONS

from metaflow_multinode_sandbox import Sandbox

pytestmark = [pytest.mark.root, pytest.mark.slow]

MEETING = """
    import socket
    interfaces = [name for _, name in socket.if_nameindex()]
    chosen = [os.environ[name] for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")]
    report([gang.gather(gang.node_ips[gang.node_rank]), gang.main_ip, chosen, interfaces])
    wait_for_ever()
"""


@pytest.fixture(scope="module")
def isolated():
    with Sandbox(network_namespaces=True) as sandbox:
        yield sandbox


@pytest.fixture
def aws(isolated):
    yield isolated
    isolated.reset()


def test_gang_forms_across_hosts_and_both_sides_notice_a_partition(aws, tmp_path):
    workspace = Workspace(tmp_path, aws.environ() | {"METAFLOW_MULTINODE_SILENCE_LIMIT": "8"})
    flow = gang_flow(workspace, MEETING, framework="torch", above=["@metaflow.batch"])
    run = workspace.start(flow, "--datastore", "s3", "run")
    run.wait_for("RESULT", 2)
    (job,) = aws.jobs()
    addresses = [node.address for node in job.nodes]
    for *seen, interfaces in run.reports():
        assert seen == [addresses, addresses[0], ["eth0", "eth0"]]
        assert interfaces.index("ecs-eth0") < interfaces.index("eth0")
    aws.faults.partition(job.id, 1)
    cause = run.finish(ok=False).root_cause
    assert "node 1" in cause and "silent for 8 s" in cause
    assert aws.wait_for_job(job.id).status == "FAILED"


def test_node_that_comes_back_from_a_partition_writes_nothing(aws, tmp_path):
    workspace = Workspace(tmp_path / "flows", aws.environ() | {"METAFLOW_MULTINODE_SILENCE_LIMIT": "15"})
    above = [f"@environment(vars={{'GATE': {str(tmp_path)!r}}})", "@metaflow.batch"]
    run = workspace.start(gang_flow(workspace, BODY, above=above, **OPTIONS), "--datastore", "s3", "run")
    run.wait_for("UP in round 0", 2)
    (job,) = aws.jobs()
    (spare,) = map(int, run.wait_for(r"A spare is ready: machine (\d)"))
    lost = 3 - spare
    aws.faults.partition(job.id, lost)
    run.wait_for("UP in round 1", 2)

    def files_of_node_1():
        (bucket,) = re.findall("s3://([^/]+)", workspace.env["METAFLOW_DATASTORE_SYSROOT_S3"])
        listed = aws.client("s3").list_objects_v2(Bucket=bucket)["Contents"]
        return {each["Key"]: each["ETag"] for each in listed if "-node-1/" in each["Key"]}

    assert (before := files_of_node_1())
    aws.faults.partition(job.id, lost, cut=False)
    aws.wait_for_job(job.id, status="FAILED", node=lost, timeout=PATIENCE)
    assert files_of_node_1() == before
    (tmp_path / "open").touch()
    assert run.finish().result == [[0, "0"], [1, str(spare)]]
