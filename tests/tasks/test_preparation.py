import asyncio
import functools
import threading

import pytest
from gang_flow import gang_flow

from metaflow_extensions.multinode.gang.control import pauses
from metaflow_extensions.multinode.tasks.preparation import fingerprint

TOP = """
    import concurrent.futures, glob

    def prepare(name):
        os.mkdir("only one at a time")
        report([name, current.multinode.node_rank], "CALL")
        time.sleep(0.05)
        os.rmdir("only one at a time")
        return {"name": name, "pid": os.getpid()}
"""


@pytest.mark.slow
def test_function_runs_once_a_node_and_not_again_after_a_restart(local, tmp_path):
    body = """
        same = gang.once_per_node(lambda: prepare(self.input))
        changed = gang.once_per_node(prepare, f"round {gang.restart_count}")
        for _ in range(2):
            gang.once_per_node(prepare, name="again")
        try:
            gang.once_per_node(lambda: 1 / 0)
        except Exception as error:
            assert "division by zero" in str(error)
        assert gang.once_per_node(lambda: gang.once_per_node(int, "7")) == 7
        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert "no common order" in str(pool.submit(gang.once_per_node, int).exception())
        if gang.restart_count == 0:
            assert gang.rank != 3, "restart"
            wait_for_ever()
        if gang.rank == 3:
            gang.once_per_node(prepare, "alone")
        report([gang.rank, same, changed["name"], len(glob.glob("../fast disk/*/data/*/"))])
        self.gang = gang
    """
    scratch = tmp_path / "fast disk"
    flow = gang_flow(local, body, top=TOP, items=["a", "b"], procs_per_node=2, max_restarts=1)
    run = local.run(flow, "run", env={"METAFLOW_MULTINODE_SCRATCH_DIRECTORY": f"{scratch}/"})
    assert "AssertionError: restart" in run.output
    each = [[name, node] for name in ("round 0", "round 1", *["again"] * 4) for node in (0, 1)]
    assert sorted(run.reports("CALL")) == sorted([["a", 0], ["b", 1], ["alone", 1], *each])
    _, same, changed, folders = zip(*sorted(run.reports()), strict=True)
    assert same[0] == same[1] != same[2] == same[3] and same[2]["name"] == "b"
    assert set(changed) == {"round 1"} and set(folders) == {2}
    assert list(scratch.glob("*/*")) == []


@pytest.mark.slow
def test_failure_of_the_function_is_the_root_cause(local):
    top = """
        def unpack(restarts):
            if current.multinode.node_rank == 0:
                return None
            if restarts == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            if restarts == 1:
                return threading.Lock()
            raise OSError("bad archive")
    """
    body = "gang.once_per_node(unpack, gang.restart_count)\nprint('WENT ON')"
    run = local.run(gang_flow(local, body, top=top, procs_per_node=2, max_restarts=2), "run", ok=False)
    killed, unpicklable, _ = run.output.split("Restarting all ranks")
    assert "killed by SIGKILL" in killed and "cannot be pickled" in unpicklable
    assert "node 1" in run.root_cause and "raised OSError: bad archive" in run.root_cause
    assert "in unpack" in run.output and "WENT ON" not in run.output


@pytest.mark.parametrize(
    ("other_node", "ends"), [("paused", True), ("returned", True), ("busy", True), ("preparing", False)]
)
def test_pause_outlasts_any_preparation_but_not_a_rank_that_never_comes(monkeypatch, other_node, ends):
    monkeypatch.setitem(pauses.PATIENCE, "busy", 0.01)

    async def has_ended():
        ended = asyncio.Event()
        pause = pauses.Pauses(2, ended.set)
        pause.take(0, ["paused"])
        pause.take(1, ["busy"])
        pause.take(1, [other_node])
        await asyncio.sleep(0.02)  # Timers of one loop fire in order.
        return ended.is_set()

    assert asyncio.run(has_ended()) == ends


def test_fingerprint_follows_a_calls_inputs():
    def closure(value):
        def recurse():
            return value or recurse()

        return recurse

    calls = [closure(1), closure(2), lambda: 1, functools.partial(closure, 1), functools.partial(closure, 2)]
    assert len(set(map(fingerprint, calls)) - {None}) == len(calls)
    assert fingerprint(closure(1)) == fingerprint(calls[0])
    assert fingerprint(closure(threading.Lock())) is None
