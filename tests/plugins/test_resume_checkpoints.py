"""Whose checkpoints a resumed gang gets."""

import json

import pytest
from gang_flow import gang_flow

# The places are what decides, and reading them needs no torch.
FLOW = """
    import json, os
    from metaflow import FlowSpec, catch, current, multinode, step

    class Sweep(FlowSpec):
        @step
        def start(self):
            self.trials = ["a", "b"]
            self.next(self.trial, foreach="trials")

        @step
        def trial(self):
            self.name_, self.nodes = self.input, [0]
            self.next(self.train, foreach="nodes")

        @(catch if "CATCH" in os.environ else lambda step: step)
        @multinode(framework="none")
        @step
        def train(self):
            runs = [url.split("/")[-3] for url in current.multinode._checkpoint_urls[1:]]
            print("CONTINUES", json.dumps([self.name_, runs]))
            assert self.name_ not in os.environ.get("FAIL", "")
            self.next(self.join)

        @step
        def join(self, inputs):
            self.next(self.end_sweep)

        @step
        def end_sweep(self, inputs):
            self.next(self.end)

        @step
        def end(self):
            pass

    Sweep()
"""


@pytest.mark.core
@pytest.mark.slow
def test_only_a_gang_that_did_not_finish_on_the_same_inputs_is_continued(local):
    flow = local.write("sweep.py", FLOW)

    def run(*arguments, fail="", **env):
        done = local.run(flow, *arguments, "--max-workers", 1, env={"FAIL": fail, **env}, ok=None)
        return done.run_id, dict(done.reports("CONTINUES"))

    caught, _ = run("run", fail="b", CATCH="1")
    assert run("resume", "start", "--origin-run-id", caught)[1] == {"a": [], "b": []}
    again, continued = run("resume", "train", "--origin-run-id", caught)
    assert continued == {"a": [], "b": [caught]}
    # One gang fails, and the other does not start. Neither goes back to the run in which it finished.
    failed, continued = run("resume", "train", "--origin-run-id", again, fail="ab")
    assert list(continued.values()) == [[]]
    assert run("resume", "--origin-run-id", failed)[1] == {"a": [failed], "b": [failed]}


@pytest.mark.core
@pytest.mark.slow
def test_a_bare_resume_continues_the_last_run_that_started_a_gang(local):
    body = """
        report([url.split("/")[-3] for url in gang._checkpoint_urls[1:]], "CONTINUES")
        note = gang.folder() / "runs"
        note.write_text((note.read_text() if note.exists() else "") + f" {current.run_id}")
        gang.save_folder()
        self.runs = note.read_text().split()
        assert "FAIL" not in os.environ
    """
    flow = gang_flow(local, body, nodes=1, join="report(inputs[0].runs)")
    first, second = (local.run(flow, each, env={"FAIL": "1"}, ok=False).run_id for each in ("run", "resume"))
    refused = local.run(flow, "resume", env={"METAFLOW_MULTINODE_KEEP_CHECKPOINTS": "some"}, ok=False)
    assert not refused.reports("CONTINUES")
    third = local.run(flow, "resume")
    assert third.reports("CONTINUES") == [[second, first]]
    assert third.result == [first, second, third.run_id]


@pytest.mark.slow
def test_finished_step_trains_again_and_a_cloned_one_keeps_its_checkpoint(local):
    body = """
        found = gang.restore().get("run")
        gang.checkpoint(run=current.run_id)
        report(found, "FOUND")
        assert "FAIL" not in os.environ
    """
    join = "from metaflow_extensions.multinode.api import load_checkpoint\nreport(load_checkpoint(inputs[0]))"
    flow = gang_flow(local, body, nodes=1, join=join, framework="torch")
    failed = local.run(flow, "run", env={"FAIL": "1"}, ok=False)
    finished = local.run(flow, "resume")
    assert finished.reports("FOUND") == [failed.run_id]
    origin = ["--origin-run-id", finished.run_id]
    assert local.run(flow, "resume", "join", *origin).result == {"run": finished.run_id}
    assert local.run(flow, "resume", "train", *origin).reports("FOUND") == [None]


@pytest.mark.slow
def test_origins_of_version_1_are_followed(local):
    flow = local.write("sweep.py", FLOW)
    failed = local.run(flow, "run", env={"FAIL": "ab"}, ok=False).run_id
    folder = local.folder / ".metaflow/Sweep/multinode/checkpoints" / failed
    folder.mkdir(parents=True)
    (folder / "origins.json").write_text(json.dumps({"version": 1, "origins": ["7", "3"]}))
    assert dict(local.run(flow, "resume").reports("CONTINUES")) == {name: [failed, "7", "3"] for name in "ab"}
