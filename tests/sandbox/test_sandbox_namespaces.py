import json
import shlex
import shutil
import socket
import subprocess

import pytest
from sandbox.jobs import Jobs, multinode

from metaflow_multinode_sandbox import Sandbox, account

pytestmark = pytest.mark.root

NODE = f"""
import boto3, json, os, socket, subprocess, time
boto3.client("s3").head_bucket(Bucket="{account.BUCKET}")
routes = subprocess.check_output(["ip", "route"], text=True)
interfaces = [name for _, name in socket.if_nameindex() if "eth" in name]
in_sysfs = "ecs-eth0" in os.listdir("/sys/class/net")
print(json.dumps([interfaces, in_sysfs, "default" in routes, socket.gethostname()]))
main = os.environ.get("AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS")
link = socket.socket(type=socket.SOCK_DGRAM)
link.bind(("", 5000))
link.settimeout(0.05)
while True:
    try:
        if main:
            link.sendto(b"ping", (main, 5000))
            link.recv(4)
        else:
            link.sendto(b"pong", link.recvfrom(4)[1])
        print("heard after", *sorted(os.listdir()), flush=True)
        time.sleep(0.05 if main else 0)
    except TimeoutError:
        print("silence after", *sorted(os.listdir()), flush=True)
"""


@pytest.fixture
def isolated():
    if not all(map(shutil.which, ["ip", "unshare"])) or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("needs `ip` and the privilege to make network namespaces")
    with Sandbox(network_namespaces=True) as sandbox:
        yield sandbox


def test_nodes_meet_over_eth0_until_one_is_cut_off(isolated):
    host = socket.if_nameindex(), socket.gethostname()
    job_id = Jobs(isolated).submit(multinode(script=f"python -c {shlex.quote(NODE)}"))
    isolated.wait_for_job(job_id, node=0, output="heard")
    job = isolated.wait_for_job(job_id, node=1, output="heard")
    assert job.nodes[0].address != job.nodes[1].address
    for node in job.nodes:
        name = "ip-" + node.address.replace(".", "-")
        assert json.loads(node.output.splitlines()[0]) == [["ecs-eth0", "eth0"], True, False, name]
    assert (socket.if_nameindex(), socket.gethostname()) == host

    work = job.nodes[1].folder / "work"
    isolated.faults.partition(job_id, 1)
    (work / "cut").touch()
    isolated.wait_for_job(job_id, node=1, output="silence after cut\n" * 10)
    isolated.faults.partition(job_id, 1, cut=False)
    (work / "healed").touch()
    isolated.wait_for_job(job_id, node=1, output="heard after cut healed")
