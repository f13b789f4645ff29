"""Nodes in network namespaces, each with `eth0`, a link-local `ecs-eth0` and a name that does not resolve."""

import pytest
from gang_flow import gang_flow
from harness import Workspace

from metaflow_multinode_sandbox import Sandbox

pytestmark = [pytest.mark.root, pytest.mark.slow]

BODY = """
    import socket
    interfaces = [name for _, name in socket.if_nameindex()]
    chosen = [os.environ[name] for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")]
    report([gang.gather(gang.node_ips[gang.node_rank]), gang.main_ip, chosen, interfaces])
    wait_for_ever()
"""


def test_gang_forms_across_hosts_and_both_sides_notice_a_partition(tmp_path):
    with Sandbox(network_namespaces=True) as aws:
        workspace = Workspace(tmp_path, aws.environ() | {"METAFLOW_MULTINODE_SILENCE_LIMIT": "8"})
        flow = gang_flow(workspace, BODY, framework="torch", above=["@metaflow.batch"])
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
