import pytest
from gang_flow import gang_flow


@pytest.fixture(scope="module")
def killed(shared_local):
    """It is killed and resumed, then killed and restarted in place. A last `resume` only clones the gang."""

    def run(command, restarts, *arguments, ok=False, **env):
        attached = f"multinode:procs_per_node=2,max_restarts={restarts}"
        return shared_local.run("killed_flow.py", command, "--with", attached, *arguments, env=env, ok=ok)

    first = run("run", 0)
    resumed = run("resume", 1, EARLIER_LIVES="1", BREAK_JOIN="1")
    return first, resumed, run("resume", 1, "--origin-run-id", resumed.run_id, ok=True)


@pytest.mark.slow
def test_training_that_is_resumed_and_restarted_ends_with_the_weights_of_an_undisturbed_one(killed):
    first, resumed, joined = killed
    assert [run.reports("START") for run in killed] == [[0] * 4, [4] * 4 + [8] * 4, []]
    assert "Restarting" not in first.output
    assert "(restart 1 of 1)" in resumed.output and resumed.output.count("Starting a gang") == 1
    expected = {"first_step": 8, "stale": False, "distance": pytest.approx(0, abs=1e-9)}
    assert {name: joined.result[name] for name in expected} == expected


@pytest.mark.slow
def test_join_of_a_cloned_gang_and_a_notebook_load_its_checkpoint(killed, shared_local):
    _, resumed, joined = killed
    assert joined.result["loaded"] == [{"step": 12}, True]
    assert shared_local.ask(f"""
        import killed_flow
        from metaflow_extensions.multinode.api import load_checkpoint
        model, step = killed_flow.build(), Step("KilledFlow/{resumed.run_id}/train")
        answer = [load_checkpoint(step, model=model), killed_flow.weights(model) == step.task.data.weights]
    """) == [{"step": 12}, True]


def test_failure_to_store_uses_up_no_restart(local):
    body = "print('TRAINED')\nself.lock = threading.Lock() if gang.rank else None"
    run = local.run(gang_flow(local, body, max_restarts=3), "run", ok=False)
    assert run.output.count("] TRAINED") == 2 and "Restarting" not in run.output
    assert "node 1, rank 1" in run.root_cause and "could not store its artifacts" in run.root_cause
    assert "not restarted" in run.root_cause and "lock" in run.root_cause
    assert local.ask('answer = [t.successful for t in Flow("GangFlow").latest_run["train"]]') == [False] * 2


@pytest.mark.slow
def test_a_restart_waits_until_the_ranks_descendants_are_gone(local):
    """Forked workers hold a rank's GPU as these hold the lock. They die in turn, being in own sessions."""
    top = """
        import fcntl
        if "multinode rank" in open("/proc/self/cmdline").read():
            LOCK = open("gpu", "w")
            fcntl.flock(LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB)
    """
    body = """
        if gang.restart_count == 0:
            subprocess.Popen(["sh", "descend.sh", "200"], pass_fds=[LOCK.fileno()])
            wait_for_file("deepest")
            os._exit(1)
        report(LOCK.name)
    """
    local.write("descend.sh", "[ $1 = 0 ] && touch deepest && sleep 600\nsetsid sh $0 $(($1 - 1))\nexit")
    assert local.run(gang_flow(local, body, top=top, nodes=1, max_restarts=1), "run").result == "gpu"
