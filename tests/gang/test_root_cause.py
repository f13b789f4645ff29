import pytest
from gang_flow import failures_in_turn, gang_flow


@pytest.mark.core
@pytest.mark.slow
def test_exception_is_the_last_thing_said_and_is_in_the_metadata(local):
    body = "if gang.rank == 3:\n    raise ValueError('bad batch')\nwait_for_ever()"
    run = local.run(gang_flow(local, body, procs_per_node=2), "run", ok=False)
    assert "/join/" not in run.raw
    cause = run.root_cause
    assert cause.startswith("Root cause: node 1, rank 3, host ")
    assert "in train\nraise ValueError('bad batch')" in cause
    assert len(cause.splitlines()) < 15
    assert run.output.count("Traceback") == 1
    tasks = local.ask("""
        tasks = Flow("GangFlow").latest_run["train"]
        answer = [[task.metadata_dict["multinode-root-cause"], task.exception.type] for task in tasks]
    """)
    assert [["rank 3" in text, kind] for text, kind in tasks] == [[True, "builtins.ValueError"]] * 2


ENDS = {
    "segfault": ("import ctypes; ctypes.string_at(0)", "killed by SIGSEGV", "last Python stack", "in train"),
    "bus error": ("os.kill(os.getpid(), signal.SIGBUS)", "killed by SIGBUS", "Hint: /dev/shm"),
    "sys.exit": ("sys.exit(0)", "exited with status 0 before the step returned"),
    "os._exit": ("os._exit(0)", "exited with status 0 before the step returned"),
    "cuda": ("raise RuntimeError('CUDA out of memory. Tried')", "Hint: The GPU ran out of memory"),
    "subprocess": (
        "subprocess.run('echo no such file >&2; exit 4', shell=True, check=True)",
        "status 4",
        "no such file",
    ),
    "interrupt": ("raise KeyboardInterrupt", "raised KeyboardInterrupt"),
}
KILLED_AFTER_ITS_WORKER = """
    import multiprocessing
    multiprocessing.set_start_method("fork")
    is_up = multiprocessing.Event()

    def in_the_worker():
        is_up.set()
        wait_for_ever()

    if gang.rank:
        wait_for_ever()
    worker = multiprocessing.Process(target=in_the_worker)
    worker.start()
    is_up.wait()
    worker.terminate()
    worker.join()
    os.kill(os.getpid(), signal.SIGKILL)
"""


LONG_TRACEBACK = """
    def ping(depth):
        return pong(depth - 1) if depth else {}["the key" + "x" * 2000]

    def pong(depth):
        return ping(depth)

    print("chatter\\n" * 3000)
    if gang.rank:
        ping(20)
    wait_for_ever()
"""


@pytest.fixture(scope="module")
def ends(shared_local):
    bodies = {name: f"if gang.rank == 1:\n    {end}\nwait_for_ever()" for name, (end, *_) in ENDS.items()}
    bodies["late"] = "open('done', 'w').close() if gang.is_main else (wait_for_file('done'), 1 / 0)"
    bodies["forked"], bodies["long"] = KILLED_AFTER_ITS_WORKER, LONG_TRACEBACK
    return failures_in_turn(shared_local, bodies)


@pytest.mark.parametrize("name", ENDS)
@pytest.mark.slow
def test_any_end_of_a_rank_stops_ranks_that_are_in_no_collective(ends, name):
    (cause, output), (_, *expected) = ends[name], ENDS[name]
    assert cause.startswith("node 1, rank 1") and all(part in cause for part in expected), output


SLOW_CLEAN_UP = """
    import torch.distributed as dist
    gang.barrier()
    try:
        assert gang.rank != 1, "the true error"
        gang.barrier()
    finally:
        if gang.rank == 1:
            dist.destroy_process_group()
            wait_for_ever()
"""
FAILED_SAVE = """
    class State:
        def state_dict(self):
            assert gang.rank != 1, "the disk is full"
            return dict()
        def load_state_dict(self, state):
            pass
    try:
        gang.checkpoint(state=State())
    except Exception:
        if gang.rank != 1:
            raise
        {then}
    wait_for_ever()
"""
RETURNS = "if gang.rank != 1:\n    gang.barrier()"
FAILS_TO_LOAD = """
    place = [os.environ.get(name) for name in ("TORCHELASTIC_RESTART_COUNT", "RANK")]
    assert place != ["0", "1"], "not on this rank"
"""
# Rank 1 of three is at fault, and the others fail or wait because of it.
AMONG_PEERS = {
    "fails to load the flow file": ("gang.barrier()", "not on this rank"),
    "raises": ("gang.barrier()\nassert gang.rank != 1, 'bad batch'\ngang.barrier()", "bad batch"),
    "before the process group exists": ("assert gang.rank != 1, 'too early'\ngang.barrier()", "too early"),
    "killed": (
        "gang.barrier()\nif gang.rank == 1:\n    os.kill(os.getpid(), signal.SIGKILL)\ngang.barrier()",
        "killed by SIGKILL",
        "ran out of memory",
    ),
    "returns in a group": (f"gang.barrier()\n{RETURNS}", "returned from the step while"),
    "returns before any group": (RETURNS, "returned from the step while"),
    "cleans up slowly": (SLOW_CLEAN_UP, "the true error"),
    "fails to save and raises": (FAILED_SAVE.format(then="raise"), "the disk is full"),
    "fails to save and goes on": (FAILED_SAVE.format(then="pass"), "the disk is full"),
}


@pytest.fixture(scope="module")
def among_peers(shared_local):
    bodies = {name: body for name, (body, *_) in AMONG_PEERS.items()}
    bodies["all alike"] = "gang.barrier()\nraise ValueError('everywhere')"
    return failures_in_turn(shared_local, bodies, top=FAILS_TO_LOAD, framework="torch", nodes=3)


@pytest.mark.parametrize("name", AMONG_PEERS)
@pytest.mark.slow
def test_rank_at_fault_is_blamed_and_not_those_that_lost_it(among_peers, name):
    cause, (_, *expected) = among_peers[name].cause, AMONG_PEERS[name]
    assert cause.startswith("node 1, rank 1, host ") and all(part in cause for part in expected), cause


@pytest.mark.slow
def test_consequences_and_ranks_that_fail_alike_add_no_traceback(among_peers):
    assert "Traceback" not in among_peers["killed"].output
    assert [among_peers[name].output.count("Traceback") for name in ("raises", "all alike")] == [1, 1]
    assert "raised ValueError: everywhere" in among_peers["all alike"].cause


@pytest.mark.slow
def test_failure_after_the_main_node_has_returned_fails_the_step(ends):
    assert "node 1, rank 1" in ends["late"].cause


@pytest.mark.slow
def test_root_cause_stays_on_the_screen_under_a_long_traceback_and_much_output(ends):
    screen, output = ends["long"]
    assert "node 1, rank 1" in screen and "KeyError: 'the key" in screen and "pong(depth - 1)" in screen
    assert len(screen.splitlines()) < 24 and len(screen) < 2500 and "chatter" not in screen
    assert output.count("in pong") >= 20


@pytest.mark.slow
def test_node_that_never_finishes_storing_fails_the_gang(local):
    top = """
        class Stuck(metaflow.decorators.StepDecorator):
            name = "stuck"

            def task_post_step(self, step_name, flow, *_):
                if flow.index == 1:
                    wait_for_ever()

        def stuck(step):
            step.decorators.append(Stuck(statically_defined=True))
            return step
    """
    env = {"METAFLOW_MULTINODE_EXIT_GRACE": "1", "METAFLOW_MULTINODE_STORE_TIMEOUT": "1"}
    cause = local.run(gang_flow(local, top=top, above=["@stuck"]), "run", env=env, ok=False).root_cause
    assert cause.startswith("Root cause: node 1") and "did not finish storing within 2 s" in cause


@pytest.mark.slow
def test_stack_of_a_killed_rank_is_not_that_of_a_process_that_it_forked(ends):
    cause, output = ends["forked"]
    assert "node 0" in cause and "SIGKILL" in cause and "in in_the_worker" not in output


@pytest.mark.parametrize("method", ["coordinator.Coordinator._stop_round", "node_round.NodeRound.stop"])
@pytest.mark.slow
def test_error_in_the_gangs_own_work_fails_the_step_and_does_not_hang_it(local, method):
    top = f"""
        from metaflow_extensions.multinode.gang.control import coordinator
        from metaflow_extensions.multinode.gang.node import node_round
        {method} = lambda self: 1 / 0
    """
    flow = gang_flow(local, "assert gang.rank == 0\nwait_for_ever()", top=top)
    assert "ZeroDivisionError" in local.run(flow, "run", ok=False).root_cause
