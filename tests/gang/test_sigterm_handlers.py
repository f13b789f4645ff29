"""Code that saves on SIGTERM, as it would under Slurm, and never calls `gang.should_stop()`."""

import signal

import pytest
from gang.played import BAD_ROW, play, training
from gang_flow import gang_flow
from schedulers.test_inside import status_of

from metaflow_extensions.multinode.gang.control import messages as m
from metaflow_extensions.multinode.gang.control import stopping
from metaflow_extensions.multinode.gang.failure import Failure
from metaflow_extensions.multinode.gang.node.stop_switch import StopSwitch
from metaflow_extensions.multinode.gang.spec import Tuning

EVICTED = Failure("stopped", "the node was sent SIGTERM", node=1)
SCRIPT = """
    import pathlib, signal, sys, time
    saved, told = pathlib.Path(sys.argv[1]), []
    if not saved.exists():
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))
        print("UP")
        while not told:
            time.sleep(0.01)
        time.sleep(0.5)  # A save that outlasts STOP_GRACE.
        saved.write_text(f"after {len(told)} signal")
        sys.exit(int(sys.argv[2]))
"""
RUN_SCRIPT = """
    saved = f"saved-{{gang.rank}}"
    gang.run_script("train.py", saved, {status})
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    print("WENT ON")
    self.saved = open(saved).read()
"""
JOIN, HASTY = "report(inputs[0].saved)", {"METAFLOW_MULTINODE_STOP_GRACE": "0.01"}


def script_flow(local, status):
    local.write("train.py", SCRIPT)
    body = RUN_SCRIPT.format(status=status)
    return gang_flow(local, body, above=["@retry(times=1)"], join=JOIN, max_restarts=1)


def test_person_stops_a_script_which_saves_and_it_reads_as_a_stop(local):
    run = local.start(flow := script_flow(local, status=0), "run", env=HASTY)
    run.wait_for("UP", 2)
    local.run(flow, "multinode", "stop", run.run_id)
    output = run.finish(ok=False).output
    assert "The gang of step train stopped." in output and "Run stopped" in output
    assert "Internal error" not in output and "WENT ON" not in output and output.count("UP") == 2
    assert [gang["state"] for gang in status_of(local)] == ["stopped"]
    assert local.run(flow, "resume").result == "after 1 signal"


@pytest.mark.slow
def test_eviction_of_one_node_lets_all_save_and_the_retry_carries_on(local):
    run = local.start(script_flow(local, status=143), "run", env=HASTY)
    run.wait_for("UP", 2)
    local.titled("node 0").send_signal(signal.SIGTERM)
    assert run.finish().result == "after 1 signal" and "was sent SIGTERM" in run.root_cause


async def stopped(gang):
    await gang.hear(m.Stop, m.Stopped([], []))
    return await gang.failed()


def test_ranks_that_save_and_return_ahead_of_the_timeout_have_not_succeeded(monkeypatch):
    monkeypatch.setattr(stopping, "SHARE_FOR_SAVING", 1)

    async def script(gang):
        await training(gang)
        await gang.hear(m.SignalHandlers, m.Saving([0]))
        for node in gang.nodes:
            node.send(m.Saving([]))
            node.send(m.Finished([], False, []))
        return await stopped(gang)

    assert "would have timed out" in play(script, timeout=200, max_restarts=1).summary


def test_ranks_without_a_handler_go_on_until_the_timeout(monkeypatch):
    monkeypatch.setattr(stopping, "SHARE_FOR_SAVING", 1)

    async def script(gang):
        await training(gang)
        await gang.hear(m.SignalHandlers, m.Saving([]))
        await gang.finish_round()
        gang.nodes[1].send(m.Stored())
        return await gang.result

    assert play(script, timeout=200) is None


def test_handler_that_never_ends_is_named_after_the_grace():
    async def script(gang):
        await training(gang)
        gang.nodes[1].send(m.Signalled(EVICTED))
        await gang.hear(m.SignalHandlers, m.Saving([3]))
        await gang.says("still running 1 s after SIGTERM")
        return await stopped(gang)

    assert play(script, tuning=Tuning(save_grace=1)) == EVICTED


def test_crash_gives_no_time_to_save():
    async def script(gang):
        await training(gang)
        gang.nodes[1].send(m.Failed(BAD_ROW))
        return await stopped(gang)

    assert play(script) == BAD_ROW


@pytest.mark.parametrize(
    ("events", "is_signalled"),
    [("", False), ("set", True), ("ignore", False), ("set ask", False), ("ask set", True)],
)
def test_only_a_handler_newer_than_the_last_should_stop_is_signalled(events, is_signalled):
    switch, before = StopSwitch(lambda: None), signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        for event in events.split():
            if event == "ask":
                switch.is_on()
            else:
                signal.signal(signal.SIGTERM, print if event == "set" else signal.SIG_IGN)
        assert switch.has_handler == is_signalled
    finally:
        signal.signal(signal.SIGTERM, before)
