import pytest
from gang_flow import gang_flow

RECOVERED = {"first_step": 8, "stale": False, "loaded": [{"step": 12}, True]}


@pytest.mark.slow
def test_killed_twice_and_restarted_in_place(local):
    run = local.run(
        "killed_flow.py", "run", "--nodes", 2, "--with", "multinode:max_restarts=2,procs_per_node=2"
    )
    assert run.result == RECOVERED | {"lives": [2, 0], "distance": pytest.approx(0, abs=1e-9)}
    assert "(restart 2 of 2)" in run.output and run.output.count("Starting a gang") == 1


@pytest.mark.slow
def test_killed_and_retried_then_killed_and_resumed_and_then_loaded_in_a_notebook(local):
    first = local.run("killed_flow.py", "run", "--with", "multinode", "--with", "retry:times=1", ok=False)
    assert first.reports("START") == [0, 0, 4, 4]
    run = local.run("killed_flow.py", "resume", "--with", "multinode", env={"EARLIER_LIVES": "2"})
    assert run.result == RECOVERED | {"lives": [0, 0], "distance": 0}
    assert local.ask("""
        import killed_flow
        from metaflow_extensions.multinode.api import load_checkpoint
        model, step = killed_flow.build(), Flow("KilledFlow").latest_run["train"]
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
def test_each_gang_of_a_sweep_has_its_own_checkpoints(local):
    local.write(
        "sweep.py",
        """
        import json
        from metaflow import FlowSpec, current, multinode, step

        class SweepFlow(FlowSpec):
            @step
            def start(self):
                self.trials = ["a", "b"]
                self.next(self.trial, foreach="trials")

            @step
            def trial(self):
                self.name_of_trial, self.items = self.input, [0]
                self.next(self.train, foreach="items")

            @multinode(max_restarts=1)
            @step
            def train(self):
                gang = current.multinode
                print("RESULT", json.dumps([self.name_of_trial, gang.restore()]))
                gang.checkpoint(trial=self.name_of_trial)
                assert gang.restart_count == 1
                self.next(self.join)

            @step
            def join(self, inputs):
                self.next(self.outer_join)

            @step
            def outer_join(self, inputs):
                self.next(self.end)

            @step
            def end(self):
                pass

        SweepFlow()
        """,
    )
    assert sorted(local.run("sweep.py", "run", "--max-workers", 1).reports(), key=str) == [
        ["a", {"trial": "a"}],
        ["a", {}],
        ["b", {"trial": "b"}],
        ["b", {}],
    ]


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
