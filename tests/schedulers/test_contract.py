"""What the launcher's loop relies on, in every scheduler. A new scheduler adds a line to SCHEDULERS."""

import json
import shutil
from pathlib import Path

import pytest
from gang_flow import gang_flow

from metaflow_extensions.multinode.schedulers.interface import BY_DECORATOR

# The fixture that gives a workspace, the step's decorators, and the flow's options.
SCHEDULERS = {
    "local": ("local", [], []),
    "batch": ("cloud", ["@metaflow.batch"], ["--datastore", "s3"]),
    "kubernetes": ("kubernetes", ["@metaflow.kubernetes"], []),
}
KILL_NODE_1 = """
    if "--split-index" in sys.argv and sys.argv[sys.argv.index("--split-index") + 1] == "1":
        os._exit(7)
"""


def driver(request, scheduler):
    fixture, above, options = SCHEDULERS[scheduler]
    workspace = request.getfixturevalue(fixture)

    def drive(scenario, body="", top=""):
        site = workspace.folder.parent / "site"
        site.mkdir()
        shutil.copy(Path(__file__).with_name("contract_driver.py"), site / "sitecustomize.py")
        env = {"PYTHONPATH": str(site), "SCENARIO": scenario}
        run = workspace.run(
            gang_flow(workspace, body, top=top, above=above), *options, "run", env=env, ok=False
        )
        assert (workspace.folder / "seen.json").exists(), run.output
        return json.loads((workspace.folder / "seen.json").read_text())

    return drive


# test_kubernetes_cluster.py runs the scenarios on its cluster, which then boots only once.
ELSEWHERE = [pytest.param(name, marks=pytest.mark.slow) for name in BY_DECORATOR if name != "kubernetes"]


@pytest.fixture(params=["local", *ELSEWHERE])
def drive(request):
    return driver(request, request.param)


def test_every_scheduler_is_tested():
    assert set(SCHEDULERS) == {"local", *BY_DECORATOR}


def test_request_is_a_printable_value_and_gives_one_job_that_succeeds(drive):
    seen = drive("succeeds")
    first, second = seen["requests"]
    assert first == second and first[0]["body"] and first[0]["machines"]
    assert seen["ids"][0] == seen["ids"][1] != ""
    assert seen["status"]["state"] == seen["later"] == "succeeded"
    assert seen["status"]["failed_machines"] == []


def test_stop_ends_a_running_job_and_leaves_a_retry_possible(drive):
    seen = drive("stopped", "wait_for_ever()")
    assert (seen["status"]["state"], seen["later"]) == ("failed", "failed")
    assert seen["status"]["may_retry"] and not seen["status"]["found_no_capacity"]


def test_node_that_ends_early_is_seen_and_described(drive):
    seen = drive("lost", "wait_for_ever()", KILL_NODE_1)
    assert (seen["failed"], seen["status"]["state"], seen["status"]["interruption"]) == ([1], "failed", None)
    assert (seen["end"]["kind"], seen["end"]["node"]) == ("lost", 1)


SCENARIOS = [
    test_request_is_a_printable_value_and_gives_one_job_that_succeeds,
    test_stop_ends_a_running_job_and_leaves_a_retry_possible,
    test_node_that_ends_early_is_seen_and_described,
]
