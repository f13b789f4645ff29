"""However a run ends, nothing is left. The `local` fixture checks that too, after every test."""

import os
import signal

import psutil
import pytest
from gang_flow import gang_flow

pytestmark = pytest.mark.slow

UNRULY = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "1000"])
    subprocess.run("setsid sleep 1000 &", shell=True)
    if os.fork() == 0:
        wait_for_ever()
    print("UP", os.getppid())
    wait_for_ever()
"""


@pytest.fixture
def run(local):
    run = local.start(gang_flow(local, UNRULY, procs_per_node=2), "run")
    run.server_pid = int(run.wait_for(r"UP (\d+)", 4)[0])
    assert sum(process.name() == "sleep" for process in local.processes()) >= 4
    return run


def test_ctrl_c(local, run):
    run.interrupt()
    run.finish(ok=False)
    assert local.survivors() == []


def test_run_is_killed(local, run):
    run.process.kill()
    assert local.survivors() == []


def test_runs_whole_group_is_killed(local, run):
    os.killpg(run.process.pid, signal.SIGKILL)
    assert local.survivors() == []


@pytest.mark.parametrize("node", [0, 1])
def test_supervisor_is_killed(local, run, node):
    local.titled(f"node {node}").kill()
    cause = run.finish(ok=False).root_cause
    assert f"node {node}" in cause and "SIGKILL" in cause
    assert local.survivors() == []


@pytest.mark.parametrize("generations", [0, 1], ids=["fork server", "control task"])
def test_process_above_the_supervisors_is_killed(local, run, generations):
    server = psutil.Process(run.server_pid)
    [server, *server.parents()][generations].kill()
    run.finish(ok=False)
    assert local.survivors() == []


def test_sigterm_handler_has_the_grace_and_its_loaders_workers_which_end_with_their_ranks(local):
    body = """
        import torch
        told = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: told.set())
        batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=2))
        next(batches)
        gang.barrier()
        if gang.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        told.wait()
        time.sleep(2)  # work that the default grace would cut short
        report([int(next(batches)) for _ in range(200)][-1])
        os._exit(0)  # and leave the workers behind
    """
    flow = gang_flow(local, body, framework="torch")
    run = local.run(flow, "run", env={"METAFLOW_MULTINODE_STOP_GRACE": "60"}, ok=False)
    assert run.result == 200 and "node 1, rank 1" in run.root_cause
