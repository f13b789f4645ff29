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
            assert "BREAK_START" not in os.environ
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
            places = [url.split("/")[-3:] for url in current.multinode._checkpoint_urls]
            print("CONTINUES", json.dumps([self.name_, [run for run, _, _ in places[1:]]]))
            print("PLACES", json.dumps([self.name_, list({gang for _, _, gang in places})]))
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
def test_each_gang_has_its_own_place_and_is_continued_only_if_it_did_not_finish_on_the_same_inputs(local):
    flow, records = local.write("sweep.py", FLOW), local.folder / ".metaflow/Sweep/multinode/checkpoints"

    def run(*arguments, fail="", **env):
        done = local.run(flow, *arguments, "--max-workers", 1, env={"FAIL": fail, **env}, ok=None)
        assert all(place == [f"gang-{'ab'.index(name)}"] for name, place in done.reports("PLACES"))
        return done.run_id, dict(done.reports("CONTINUES"))

    caught, _ = run("run", fail="b", CATCH="1")
    # This is how version 1 said that a run had resumed others.
    (records / caught).mkdir(parents=True)
    (records / caught / "origins.json").write_text(json.dumps({"version": 1, "origins": ["7", "3"]}))
    anew, _ = run("resume", "start", "--origin-run-id", caught, BREAK_START="1")
    assert json.loads((records / anew / "train/origins.json").read_text())["origins"] == {}
    again, continued = run("resume", "train", "--origin-run-id", caught)
    assert continued == {"a": [], "b": [caught, "7", "3"]}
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
