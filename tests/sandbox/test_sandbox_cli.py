import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sandbox.jobs import alive, python

CLI = ["-m", "metaflow_multinode_sandbox"]

LEAVES_A_JOB = """
import boto3, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits "ignore".
batch = boto3.client("batch")
script = 'echo $$ $PPID $(cut -d" " -f4 /proc/$PPID/stat) > $0; exec sleep 600'
os.mkfifo("pids")
command = ["sh", "-c", script, os.path.abspath("pids")]
container = {"image": "any", "vcpus": 1, "memory": 4, "command": command}
batch.register_job_definition(jobDefinitionName="job", type="container", containerProperties=container)
batch.submit_job(jobName="job", jobDefinition="job", jobQueue=os.environ["METAFLOW_BATCH_JOB_QUEUE"])
pids = open("pids").read()
try:
    print(os.environ["METAFLOW_HOME"], pids, end="", flush=True)
    signal.pause()
except KeyboardInterrupt:
    sys.exit(40 + len(batch.describe_job_definitions()["jobDefinitions"]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_an_interrupt_reaches_the_command_and_nothing_is_left(tmp_path):
    command = [sys.executable, *CLI, "--", sys.executable, "-c", LEAVES_A_JOB]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as cli:
        home, *pids = cli.stdout.readline().decode().split()
        assert len(pids) == 3 and all(alive(int(pid)) for pid in pids)
        cli.send_signal(signal.SIGINT)
        assert cli.wait(60) == 41
    assert not any(alive(int(pid)) for pid in pids)
    assert not Path(home).parent.exists()


def test_without_moto_the_extra_is_named(tmp_path):
    code = f"import runpy, sys; sys.modules['moto'] = None; runpy.run_module({CLI[1]!r}, run_name='__main__')"
    output = python(os.environ, tmp_path, "-c", code, "true", status=1)
    assert output == "The sandbox needs moto: pip install 'metaflow-multinode[sandbox]'\n"
