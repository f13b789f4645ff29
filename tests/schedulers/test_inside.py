"""`multinode status` and `stacks`, and what they and `stop` say to bad input."""

import fcntl
import json
import os
from types import SimpleNamespace

import pytest
from gang_flow import gang_flow

pytestmark = pytest.mark.slow

BODY = """
    assert gang.restart_count or gang.rank != 1, "a bad row"
    if not gang.restart_count:
        wait_for_ever()
    gang.checkpoint(step=0)
    for step in range(1, 4):
        gang.log(step, loss=0.5)
        time.sleep(0.01)
    print("UP")
    (odd_one_out if gang.rank == 2 else wait)()
"""
TOP = """
    import fcntl

    def wait():
        fcntl.flock(os.open("gate", os.O_RDONLY), fcntl.LOCK_SH)

    def odd_one_out():
        wait()
"""


def status_of(workspace, *arguments, flow="flow.py"):
    raw = workspace.run(flow, "--quiet", "multinode", "status", "--json", *arguments).raw
    return json.loads(raw[raw.index("[") :])


@pytest.fixture(scope="module")
def seen(shared_local):
    local = shared_local
    flow = gang_flow(local, BODY, top=TOP, nodes=3, max_restarts=1, framework="torch")
    before = local.run(flow, "multinode", "status").output
    gate = os.open(local.folder / "gate", os.O_CREAT)
    fcntl.flock(gate, fcntl.LOCK_EX)
    run = local.start(flow, "run")
    run.wait_for("UP", 3)
    stacks = local.run(flow, "multinode", "stacks", f" GangFlow/{run.run_id} ").output
    while (running := status_of(local))[0]["step"] != 3 and run.process.poll() is None:
        pass  # The main node posts every two seconds.
    text = local.run(flow, "multinode", "status", run.run_id).output
    os.close(gate)
    return SimpleNamespace(before=before, run=run.finish(), stacks=stacks, running=running, text=text)


def test_status_shows_a_running_gang(seen):
    (gang,) = seen.running
    expected = {
        "run_id": seen.run.run_id,
        "step_name": "train",
        "state": "running",
        "nodes": 3,
        "restarts": 1,
    }
    assert gang | expected == gang
    assert all(gang[name] > 0 for name in ("steps_per_second", "checkpoint_age_seconds", "node_hours"))
    for words in ("running, training, since 20", "Step        3, ", "Restarts    1", " s ago", "Node-hours"):
        assert words in seen.text


def test_stacks_are_grouped_and_training_goes_on(seen):
    assert "Ranks 0-1" in seen.stacks and "Rank 2" in seen.stacks
    assert seen.stacks.count("in odd_one_out") == 1
    assert seen.run.output.count("Restarting") == 1


def test_status_before_the_first_run_and_after_the_last(seen, shared_local):
    assert "No run of this flow has started a gang" in seen.before
    assert [gang["state"] for gang in status_of(shared_local)] == ["succeeded"]


@pytest.mark.parametrize("command", ["stacks", "stop"])
def test_finished_gang_is_refused(seen, shared_local, command):
    refusal = shared_local.run("flow.py", "multinode", command, seen.run.run_id, ok=False).output
    assert "it has finished" in refusal and "has succeeded" in refusal


@pytest.mark.parametrize("command", ["status", "stop"])
def test_unknown_run_is_named(seen, shared_local, command):
    refusal = shared_local.run("flow.py", "multinode", command, "../42", ok=False).output
    assert "No gang has been started by run '../42' of GangFlow in the local datastore" in refusal
    assert "Traceback" not in refusal
