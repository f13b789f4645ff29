"""What the launcher's loop relies on, in every scheduler. A new scheduler adds a line to SCHEDULERS.

With MULTINODE_TEST_SCHEDULER=package.module:Class, they run on that one alone, in your own environment.
"""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from gang_flow import gang_flow
from harness import Workspace

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.options import parse_options
from metaflow_extensions.multinode.schedulers.interface import (
    BY_DECORATOR,
    BY_NAME,
    Scheduler,
    scheduler_class,
    scheduler_name,
)

OWN = os.environ.get("MULTINODE_TEST_SCHEDULER")
# The fixture that gives a workspace, the step's decorators, and the flow's options.
SCHEDULERS = {
    "local": ("local", [], []),
    "batch": ("cloud", ["@metaflow.batch"], ["--datastore", "s3"]),
    "kubernetes": ("kubernetes", ["@metaflow.kubernetes"], []),
    "slurm": ("login", [], ["--with", "multinode:scheduler=slurm"]),
    "ssh": ("login", [], ["--with", "multinode:scheduler=ssh,hosts=node1,node2"]),
    "own": ("as_you_are", [], ["--with", f"multinode:scheduler={OWN}"]),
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
        own_path = filter(None, workspace.env.get("PYTHONPATH", "").split(os.pathsep) if OWN else ())
        env = {
            "PYTHONPATH": os.pathsep.join([str(site), *map(os.path.abspath, own_path)]),
            "SCENARIO": scenario,
        }
        run = workspace.run(
            gang_flow(workspace, body, top=top, above=above), *options, "run", env=env, ok=False
        )
        assert (workspace.folder / "seen.json").exists(), run.output
        return json.loads((workspace.folder / "seen.json").read_text())

    return drive


# The files with a cluster run the scenarios on it, so that it boots only once.
ELSEWHERE = [pytest.param(name, marks=pytest.mark.slow) for name in BY_DECORATOR if name != "kubernetes"]


@pytest.fixture
def as_you_are(tmp_path):
    workspace = Workspace(tmp_path / "flows", dict(os.environ))
    yield workspace
    assert workspace.survivors() == []


@pytest.fixture(params=["own"] if OWN else ["local", *ELSEWHERE])
def drive(request):
    return driver(request, request.param)


def test_every_scheduler_is_tested():
    assert set(SCHEDULERS) == {"own", *BY_NAME, *BY_DECORATOR}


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


def test_own_scheduler_beside_the_flow(local):
    (local.folder / "sub").mkdir()
    local.write(
        "sub/mine.py",
        """
        from metaflow_extensions.multinode.schedulers.ssh import SshScheduler

        class Here(SshScheduler):
            shell = classmethod(lambda cls, host: ["env", f"PLACE={host}", "sh"])
        """,
    )
    join = "report([each.place for each in inputs])"
    flow = gang_flow(local, "self.place = os.environ['PLACE']", scheduler="mine:Here", hosts="a b", join=join)
    (local.folder / flow).rename(local.folder / "sub" / flow)
    assert local.spawn(f"sub/{flow}", "run").finish().result == ["a", "b"]
    (past,) = json.loads(
        local.spawn(f"sub/{flow}", "--quiet", "multinode", "status", "--all", "--json").finish().output
    )
    assert (past["state"], past["nodes"]) == ("succeeded", 2) and past["node_hours"] > 0


@pytest.mark.parametrize(
    ("option", "setting", "compute", "expected"),
    [
        (None, "", None, "LocalScheduler"),
        (None, " Slurm", None, "SlurmScheduler"),
        ("local", "slurm", None, "LocalScheduler"),
        (None, "slurm", "batch", "BatchScheduler"),
        ("slurm", "", "batch", "both @batch and"),
        ("batch", "", None, "or use @batch"),
        ("nowhere:Mine", "", None, "cannot be imported"),
        ("json:JSONDecoder", "", None, "no subclass"),
        (f"{Scheduler.__module__}:Scheduler", "", None, "lacks end_of, observe"),
    ],
)
def test_which_scheduler_a_step_gets(monkeypatch, option, setting, compute, expected):
    monkeypatch.setenv("METAFLOW_MULTINODE_SCHEDULER", setting)
    gang = SimpleNamespace(name="multinode", options=parse_options({"scheduler": option}))
    try:
        found = scheduler_class(
            scheduler_name(SimpleNamespace(decorators=[gang, SimpleNamespace(name=compute)]))
        )
    except GangError as error:
        found = error
    assert expected in str(found)


SCENARIOS = [
    test_request_is_a_printable_value_and_gives_one_job_that_succeeds,
    test_stop_ends_a_running_job_and_leaves_a_retry_possible,
    test_node_that_ends_early_is_seen_and_described,
]
