import re

import pytest
from gang_flow import failures_in_turn, gang_flow

EARLY_WARNING = {"METAFLOW_MULTINODE_HANG_WARNING": "4"}
SHORT_SILENCE = {"METAFLOW_MULTINODE_SILENCE_LIMIT": "5"}
DDP_WITH_ONE_ABSENT = """
    import torch
    model = gang.ddp(torch.nn.Linear(2, 2))
    for _ in range(3):
        model(torch.ones(2)).sum().backward()
    if gang.rank == 2:
        {absence}
    model(torch.ones(2)).sum().backward()
"""
# Like NCCL's first collective, this blocks before the flight recorder counts anything.
UNRECORDED_WAIT = """
    import torch
    gang.barrier()
    if gang.rank == 2:
        wait_for_ever()
    torch.distributed.new_group()
"""


@pytest.mark.slow
def test_warning_names_the_absent_rank_and_the_gang_goes_on(local):
    body = DDP_WITH_ONE_ABSENT.format(absence="wait_for_file('go-on')")
    run = local.start(gang_flow(local, body, framework="torch", procs_per_node=2), "run", env=EARLY_WARNING)
    run.wait_for("Rank 2: running at")
    (local.folder / "go-on").touch()
    output = run.finish().output
    warning = output.rpartition("Possible hang: ")[2]
    assert warning.startswith("node 1, rank 2") and "ranks 0-1, 3 waited in all_reduce" in warning
    # Long stacks come before that line, and only their end after it.
    assert "Ranks 0-1, 3: waiting at" in output
    assert "in wait_for_file" in output.partition("Rank 2: running at")[2]


AFTER_ANOTHER_GROUP = """
    import torch, torch.distributed as dist
    gang.barrier()
    dist.destroy_process_group()
    gang.new_rendezvous()
    dist.init_process_group("gloo")
    if gang.rank == 2:
        wait_for_ever()
    dist.all_reduce(torch.ones(1))
"""
ABSENCES = {
    "never joins": (
        "if gang.rank == 2:\n    wait_for_ever()\ngang.barrier()",
        "waited in init_process_group",
    ),
    "unrecorded wait": (UNRECORDED_WAIT, "waited in new_group"),
    "checkpoint": (
        "gang.restore()\nif gang.rank == 2:\n    wait_for_ever()\ngang.checkpoint(step=1)",
        "waited in checkpoint(step)",
    ),
    "calls in a group since destroyed are not compared": (AFTER_ANOTHER_GROUP, "rank 2 has not arrived"),
    "stopped": (
        DDP_WITH_ONE_ABSENT.format(absence="os.kill(os.getpid(), signal.SIGSTOP)"),
        "Rank 2: no answer",
    ),
}


# Each outlasts hang_timeout in a way that is no hang, and then hangs.
LOGS = """
    gang.barrier()
    print("BEGAN")
    for _ in range(70 * gang.is_main):
        gang.log(evaluated=1)
        time.sleep(0.1)
    gang.barrier()
    print("PASSED")
    if gang.is_main:
        threading.Thread(target=lambda: [gang.log(load=time.sleep(0.1)) for _ in iter(int, 1)]).start()
        wait_for_ever()
    gang.barrier()
"""
WAITED_ITSELF = """
    import torch.distributed as dist
    gang.barrier()
    pair = dist.new_group([0, 1])
    for _ in range(70 * gang.is_main):
        gang.log(evaluated=1)
        time.sleep(0.1)
    if gang.rank < 2:
        dist.barrier(pair)
    if gang.rank == 1:
        time.sleep(2)  # work, while rank 2 has waited for longer than hang_timeout
    gang.barrier()
    print("PASSED")
    if gang.rank == 1:
        wait_for_ever()
    gang.barrier()
"""
PREPARES = """
    import ctypes, torch.distributed as dist

    def prepare(seconds):
        ctypes.PyDLL(None).sleep(seconds)  # This holds the GIL.
        open(f"ready {gang.node_rank}", "w").close()

    gang.once_per_node(prepare, gang.node_rank % 2)
    # So no rank spent that time in a collective, where torch's timeouts run.
    assert all(os.path.exists(f"ready {node}") for node in range(3))
    dist.init_process_group("gloo")
    if gang.is_main:
        gang.once_per_node(prepare, 7)
    dist.barrier()
    print("PASSED")
    if gang.rank == 2:
        wait_for_ever()
    dist.barrier()
"""


@pytest.fixture(scope="module")
def absences(shared_local):
    bodies = {name: body for name, (body, _) in ABSENCES.items()}
    bodies |= {"logs": LOGS, "waited itself": WAITED_ITSELF, "prepares": PREPARES}
    # Only a rank that is stuck for good can be behind by this much.
    return failures_in_turn(shared_local, bodies, EARLY_WARNING, framework="torch", nodes=3, hang_timeout=5)


@pytest.mark.parametrize("name", ABSENCES)
@pytest.mark.slow
def test_hang_timeout_stops_the_ranks_with_the_report(absences, name):
    cause, output = absences[name]
    assert cause.startswith("node 2, rank 2") and "has not arrived" in cause and ABSENCES[name][1] in output


@pytest.mark.slow
def test_rank_that_logs_while_the_others_wait_is_no_hang_until_it_stops(absences):
    cause, output = absences["logs"]
    assert "PASSED" in output.rpartition("BEGAN")[2].partition("Possible hang")[0]
    assert cause.startswith("node 0, rank 0") and "has not arrived" in cause


@pytest.mark.slow
def test_rank_is_not_late_for_the_time_in_which_it_waited_itself(absences):
    cause, output = absences["waited itself"]
    assert output.count("] PASSED") == 3 and "rank 1 has not arrived; ranks 0, 2 waited in barrier" in cause


@pytest.mark.slow
def test_node_that_prepares_slowly_trips_no_timeout_and_a_stuck_rank_still_does(absences):
    cause, output = absences["prepares"]
    assert output.count("] PASSED") == 3 and "rank 2 has not arrived; ranks 0-1 waited in barrier" in cause


@pytest.mark.slow
def test_long_work_a_slow_artifact_and_a_blocked_shutdown_are_neither_a_hang_nor_a_death(local):
    top = """
        import ctypes

        class Slow:
            def __reduce__(self):
                ctypes.PyDLL(None).sleep(7)
                return str, ("saved",)
    """
    body = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group = wait_for_ever  # as NCCL's can
        # PyDLL keeps the GIL, here for longer than the silence limit and hang_timeout.
        (ctypes.PyDLL(None) if gang.rank else ctypes.CDLL(None)).sleep(7)
        self.x = Slow() if gang.is_main else "quick"
    """
    join = "report([i.x for i in inputs])"
    flow = gang_flow(local, body, top=top, join=join, framework="torch", hang_timeout=4)
    env = {"METAFLOW_MULTINODE_BACKEND": "nccl", "METAFLOW_MULTINODE_EXIT_GRACE": "12"}
    run = local.run(flow, "run", env=env | EARLY_WARNING | SHORT_SILENCE)
    assert run.result == ["saved", "quick"] and "hang" not in run.output


@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.slow
def test_frozen_node_is_named(local, node):
    run = local.start(gang_flow(local, "print('UP')\nwait_for_ever()"), "run", env=SHORT_SILENCE)
    run.wait_for("UP", 2)
    local.titled(f"node {node}").suspend()
    assert f"node {node}" in run.finish(ok=False).root_cause
    assert "silent for 5 s" in run.root_cause


TORCHS_TIMEOUT = """
    import datetime, torch.distributed as dist
    gang.barrier()
    impatient = dist.new_group(timeout=datetime.timedelta(seconds=5))
    if gang.rank == 1:
        wait_for_ever()
    try:
        dist.barrier(impatient)
    finally:
        time.sleep(1)  # cleaning up, and reporting that it no longer waits
"""
BARRIER_IN_FINALLY = """
    import torch
    gang.barrier()
    try:
        assert gang.rank == 0, "bad shard"
        torch.distributed.all_reduce(torch.ones(100))
    finally:
        torch.distributed.barrier()
"""


@pytest.fixture(scope="module")
def of_two(shared_local):
    bodies = {
        "timeout": TORCHS_TIMEOUT,
        "finally": BARRIER_IN_FINALLY,
        "no majority": "gang.gather(1) if gang.rank else gang.barrier()",
    }
    return failures_in_turn(shared_local, bodies, framework="torch")


@pytest.mark.slow
def test_absent_rank_is_blamed_when_torchs_own_timeout_ends_the_wait(of_two):
    cause, output = of_two["timeout"]
    assert "node 1, rank 1" in cause and "has not arrived" in cause
    assert "in wait_for_ever" in output and "Timed out" in output


@pytest.mark.slow
def test_exception_is_not_hidden_by_a_barrier_in_finally(of_two):
    cause = of_two["finally"].cause
    assert "node 1, rank 1" in cause and "AssertionError: bad shard" in cause


@pytest.mark.slow
def test_of_two_ranks_in_different_calls_neither_is_blamed(of_two):
    # Releases of torch differ in their name for it: all_gather, or _all_gather_base.
    expected = "no side has a majority: rank 0 called barrier, while rank 1 called _?all_gather"
    assert re.match(expected, of_two["no majority"].cause), of_two["no majority"].cause


LATE_RECORDER = """
    from metaflow_extensions.multinode.api import Framework
    from metaflow_extensions.multinode.gang.control.stalls import Activity

    class LateRecorder(Framework):
        def activity(self, frame):
            return Activity(waits_in="all_reduce" if frame is None else None)
"""


def test_rank_that_returns_before_its_last_collective_is_marked_as_done_is_heard(local):
    local.write("late.py", LATE_RECORDER)
    run = local.run(gang_flow(local, framework="late:LateRecorder", join="report(len([*inputs]))"), "run")
    assert run.result == 2


def test_supervisor_that_cannot_follow_its_rank_fails_the_gang(local):
    body = "gang._link._socket.sendall(b'garbled' + bytes([10]))\nwait_for_ever()"
    assert "JSONDecodeError" in local.run(gang_flow(local, body, nodes=1), "run", ok=False).root_cause
