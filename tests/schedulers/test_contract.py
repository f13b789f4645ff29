"""What the launcher's loop relies on, in every scheduler. A new scheduler adds a line to SCHEDULERS.

With MULTINODE_TEST_SCHEDULER=package.module:Class, they run on that one alone, in your own environment.
"""

import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from gang_flow import gang_flow
from harness import PATIENCE, QUICK, Workspace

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
BODY = "wait_for_ever() if current.retry_count < 2 else None"
KILL_NODE_1_IN_ATTEMPT_1 = """
    if {("--split-index", "1"), ("--retry-count", "1")} <= {*zip(sys.argv, sys.argv[1:])}:
        os._exit(7)
"""


def check_contract(request, scheduler):
    """Three attempts of one gang: the first is stopped, the second loses a node, and the third succeeds."""
    fixture, above, options = SCHEDULERS[scheduler]
    workspace = request.getfixturevalue(fixture)
    site = shutil.copytree(QUICK, workspace.folder.parent / "site")
    sources = (QUICK / "sitecustomize.py", Path(__file__).with_name("contract_driver.py"))
    (site / "sitecustomize.py").write_text("\n".join(each.read_text() for each in sources))
    own_path = filter(None, workspace.env.get("PYTHONPATH", "").split(os.pathsep) if OWN else ())
    env = {"PYTHONPATH": os.pathsep.join([str(site), *map(os.path.abspath, own_path)])}
    above = ["@retry(times=2, minutes_between_retries=0)", *above]
    flow = gang_flow(workspace, BODY, top=KILL_NODE_1_IN_ATTEMPT_1, above=above)
    (notes := workspace.folder / "seen.jsonl").touch()
    notes.chmod(0o666)  # A cluster's flows run as another user.
    run = workspace.run(flow, *options, "run", env=env, ok=False)
    attempts = list(map(json.loads, notes.read_text().splitlines()))
    assert len(attempts) == 3, run.output
    for seen in attempts:
        request_is_a_printable_value_and_gives_one_job(seen)
    stop_ends_a_running_job_and_leaves_a_retry_possible(attempts[0])
    node_that_ends_early_is_seen_and_described(attempts[1])
    job_succeeds_with_its_gang(attempts[2])


def request_is_a_printable_value_and_gives_one_job(seen):
    first, second = seen["requests"]
    assert first == second and first[0]["body"] and first[0]["machines"]
    assert seen["ids"][0] == seen["ids"][1] != ""


def stop_ends_a_running_job_and_leaves_a_retry_possible(seen):
    assert (seen["status"]["state"], seen["later"]) == ("failed", "failed")
    assert seen["status"]["may_retry"] and not seen["status"]["found_no_capacity"]


def node_that_ends_early_is_seen_and_described(seen):
    assert (seen["failed"], seen["status"]["state"], seen["status"]["interruption"]) == ([1], "failed", None)
    assert (seen["end"]["kind"], seen["end"]["node"]) == ("lost", 1)


def job_succeeds_with_its_gang(seen):
    assert seen["status"]["state"] == seen["later"] == "succeeded"
    assert seen["status"]["failed_machines"] == []


# The files with a cluster check the contract on it, so that it boots only once.
ELSEWHERE = [pytest.param(name, marks=pytest.mark.slow) for name in BY_DECORATOR if name != "kubernetes"]


@pytest.fixture
def as_you_are(tmp_path):
    workspace = Workspace(tmp_path / "flows", dict(os.environ))
    yield workspace
    assert workspace.survivors() == []


def test_every_scheduler_is_tested():
    assert set(SCHEDULERS) == {"own", *BY_NAME, *BY_DECORATOR}


@pytest.mark.parametrize("scheduler", ["own"] if OWN else ["local", *ELSEWHERE])
def test_keeps_the_contract(request, scheduler):
    check_contract(request, scheduler)


def test_own_scheduler_beside_the_flow_leaves_a_working_folder_only_where_the_step_wrote(local):
    (local.folder / "sub").mkdir()
    local.write(
        "sub/mine.py",
        """
        from metaflow_extensions.multinode.schedulers.ssh import SshScheduler

        class Here(SshScheduler):
            shell = classmethod(lambda cls, host: ["env", f"PLACE={host}", "sh"])
        """,
    )
    body = """
        self.place = [os.environ["PLACE"], os.getcwd()]
        gang.is_main and open("model.txt", "w").write("trained")
    """
    join = "report([each.place for each in inputs])"
    flow = gang_flow(local, body, scheduler="mine:Here", hosts="a b", join=join)
    (local.folder / flow).rename(local.folder / "sub" / flow)
    run = local.spawn(f"sub/{flow}", "run").finish()
    places, (written, untouched) = zip(*run.result, strict=True)
    assert re.findall("the step wrote (.*), which exists only", run.output) == [f"'model.txt' to {written}"]
    assert places == ("a", "b") and local.survivors(PATIENCE) == []
    assert Path(written, "model.txt").read_text() == "trained" and not os.path.exists(untouched)
    shutil.rmtree(next(each for each in Path(written, "model.txt").parents if each.match("multinode-code-*")))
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
