"""`gang.should_stop()`, and each thing that turns it true in a local run."""

import re
import signal

import pytest
from gang_flow import gang_flow

# Ranks call at paces of their own, and nothing else keeps them together.
COUNT_CALLS = """
    if current.retry_count or current.origin_run_id:
        self.found = sorted(os.listdir(gang.folder()))
    else:
        calls = 1
        while not gang.should_stop():
            calls += 1
            if calls == 3:
                print("UP")
            time.sleep(0.001 * (1 + gang.rank))
        report([calls, gang.should_stop()], "CALLS")
        (gang.folder() / f"saved-{gang.rank + gang.world_size * current.retry_count}").touch()
        gang.save_folder()
"""
JOIN = "report(inputs[0].found)"
RETRY = "@retry(times=1)"
SAVED = ["saved-0", "saved-1"]


def stopped_together(run, ranks=2):
    first, *others = run.reports("CALLS")
    return others == [first] * (ranks - 1) and first[1]


def test_person_stops_all_ranks_at_one_call_with_no_retry_and_resume_carries_on(local):
    flow = gang_flow(local, COUNT_CALLS, above=[RETRY], join=JOIN, procs_per_node=2, max_restarts=1)
    run = local.start(flow, "run")
    run.wait_for("UP", 4)
    assert "Asked gang" in local.run(flow, "multinode", "stop", run.run_id).output
    assert "tester asked the gang to stop" in run.finish(ok=False).root_cause
    assert stopped_together(run, 4) and run.reports() == [] and "`resume` carries on" in run.root_cause
    assert local.run(flow, "resume").result == [*SAVED, "saved-2", "saved-3"]


@pytest.mark.slow
def test_sigterm_to_any_node_lets_all_save_and_the_retry_carries_on(local):
    body = COUNT_CALLS.replace("if current.retry_count", "if current.retry_count == 2")
    run = local.start(gang_flow(local, body, above=["@retry(times=2)"], join=JOIN, max_restarts=1), "run")
    for node in (0, 1):
        run.wait_for("UP", 2 * node + 2)
        local.titled(f"node {node}").send_signal(signal.SIGTERM)
    assert run.finish().result == [*SAVED, "saved-2", "saved-3"]
    calls = run.reports("CALLS")
    assert calls == [[calls[0][0], True]] * 2 + [[calls[2][0], True]] * 2
    assert re.findall(r"Root cause: .*node (\d) was sent SIGTERM", run.output) == ["0", "1"]


@pytest.mark.slow
def test_it_turns_true_ahead_of_the_timeout(local):
    # The grace is a quarter of so short a limit, so the ranks have to be told at once.
    top = """
        from metaflow_extensions.multinode.gang.control import stopping
        stopping.SHARE_FOR_SAVING = 1
    """
    flow = gang_flow(local, COUNT_CALLS, top=top, above=[RETRY, "@timeout(seconds=200)"], join=JOIN)
    run = local.run(flow, "run", env={"METAFLOW_MULTINODE_SAVE_GRACE": "198"})
    assert run.result == SAVED and stopped_together(run)
    assert "would have timed out after 200 s" in run.root_cause


def test_code_that_never_asks_is_stopped_at_once(local):
    run = local.start(gang_flow(local, "print('UP')\nwait_for_ever()", above=[RETRY], max_restarts=1), "run")
    run.wait_for("UP", 2)
    local.run("flow.py", "multinode", "stop", run.run_id)
    assert "asked the gang to stop" in run.finish(ok=False).root_cause
    assert run.output.count("UP") == 2 and "save and stop" not in run.output


@pytest.mark.slow
def test_ranks_that_ask_and_do_not_return_are_ended_after_the_grace(local):
    body = "while not gang.should_stop():\n    print('UP')\n    time.sleep(0.2)\nwait_for_ever()"
    run = local.start(gang_flow(local, body), "run", env={"METAFLOW_MULTINODE_SAVE_GRACE": "1"})
    run.wait_for(r"\[rank 1\] UP", 2)
    local.titled("node 1").send_signal(signal.SIGTERM)
    assert "did not return within 1 s" in run.finish(ok=False).root_cause


@pytest.mark.slow
def test_resumed_training_ends_with_the_weights_of_a_run_that_was_never_stopped(local):
    local.add("steady_training.py")
    body = "self.found = steady_training.train(gang, until_stopped_at=int(os.environ.get('STOP_AT', -1)))"
    flow = gang_flow(local, body, top="import steady_training", join=JOIN, framework="torch")
    run = local.start(flow, "run", env={"STOP_AT": "7"})
    run.wait_for("ASKING")
    local.run(flow, "multinode", "stop", run.run_id)
    run.finish(ok=False)
    resumed = local.run(flow, "resume")
    weights, undisturbed = resumed.result
    assert resumed.reports("START") == [7, 7] and weights == undisturbed
