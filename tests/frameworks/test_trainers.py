"""The examples of Hugging Face and Lightning, with their own checkpoints on, against runs never killed."""

import json
import re
from collections import Counter

import pytest
from frameworks.support import QUIET
from gang_flow import card_data
from harness import EXAMPLES, Workspace, local_environment

pytestmark = pytest.mark.slow

PROGRESS = {"METAFLOW_MULTINODE_PROGRESS_INTERVAL": "0.01"}
# Where each example gets the probe.
PROBES = {
    "hugging_face": ("eval_dataset=held_out", "callbacks=[probe.for_hugging_face()]"),
    "lightning_ddp": ("callbacks=[best, last", "probe.for_lightning()"),
}


def probed(workspace, example, faults=""):
    place, probe = PROBES[example]
    source = (EXAMPLES / f"{example}.py").read_text()
    for old, new in {
        place: f"{place}, {probe}",
        "from metaflow import ": "import trainer_probe as probe\nfrom metaflow import environment, ",
        # A container would get more threads than a local node, and add in another order.
        "    @card": f"    @environment(vars={{'FAULTS': {faults!r}, 'OMP_NUM_THREADS': 1}})\n    @card",
    }.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    workspace.add("trainer_probe.py")
    return workspace.write("flow.py", source)


def never_killed(example, tmp_path_factory):
    folder = tmp_path_factory.mktemp(example)
    workspace = Workspace(folder / "flows", local_environment(folder) | QUIET | PROGRESS)
    run = workspace.run(probed(workspace, example), "run")
    run.workspace = workspace
    assert workspace.survivors() == []
    return run


@pytest.fixture(scope="module")
def hugging_face(tmp_path_factory):
    return never_killed("hugging_face", tmp_path_factory)


@pytest.fixture(scope="module")
def lightning_ddp(tmp_path_factory):
    return never_killed("lightning_ddp", tmp_path_factory)


def losses(run):
    """That of the model which the join has loaded, and the best that training saw."""
    return tuple(map(float, re.search(r"loss: (\S+), and the best in training: (\S+)", run.output).groups()))


def stored_files(workspace):
    return workspace.ask("""
        from metaflow_extensions.multinode.api import download_folder
        (flow,) = Metaflow()
        root = download_folder(flow.latest_run["train"], to="fetched")
        answer = sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())
    """)


def test_every_rank_of_hugging_face_ends_with_the_best_model(hugging_face):
    (best, last), _ = hugging_face.reports("BEST")
    assert best < last
    # Each rank reports its last weights, and then those of the best checkpoint.
    assert sorted(Counter(hugging_face.reports("WEIGHTS")).values()) == [2, 2]
    checkpoints = {path.split("/")[0] for path in stored_files(hugging_face.workspace)}
    assert checkpoints == {f"checkpoint-{best}", f"checkpoint-{last}", "final"}


@pytest.mark.parametrize(("example", "name"), [("hugging_face", "eval_loss"), ("lightning_ddp", "val_loss")])
def test_losses_reach_the_progress_line_and_the_card(request, example, name):
    run = request.getfixturevalue(example)
    assert re.search(r"Step \d+.* loss \d", run.output)
    page = run.workspace.ask("""
        from metaflow.cards import get_cards
        (flow,) = Metaflow()
        answer = get_cards(flow.latest_run["train"].task)[0].get()
    """)
    parts = {part["id"]: part for part in json.loads(card_data(page))["components"][0]["contents"]}
    points = Counter(point["metric"] for point in parts["curves"]["spec"]["data"]["values"])
    assert points["loss"] > points[name] >= 5
    assert not re.search(r"\[(rank|node) \d\] Warning: ", run.output)


@pytest.mark.parametrize(
    ("example", "faults", "starts"),
    [("hugging_face", "10:save 17:wait", [0, 5, 15]), ("lightning_ddp", "13:kill 35:wait", [0, 10, 30])],
)
def test_killed_twice_it_ends_as_if_never_killed(request, on_batch, example, faults, starts):
    reference = request.getfixturevalue(example)
    run = on_batch.start(probed(on_batch.workspace, example, faults=faults))
    run.wait_for("FAULT .*wait")
    on_batch.aws.faults.lose_host(on_batch.aws.jobs(multinode=True)[0].id, 0)
    run.finish()

    assert run.reports("FAULT") == faults.split()
    assert sorted(set(run.reports("START"))) == starts
    assert sorted(run.reports("WEIGHTS")) == sorted(reference.reports("WEIGHTS"))
    loaded, best = losses(run)
    assert (loaded, best) == losses(reference) and loaded == pytest.approx(best, abs=2e-4)

    def without_logs(workspace):
        return [path for path in stored_files(workspace) if not path.startswith("logs/")]

    assert without_logs(on_batch.workspace) == without_logs(reference.workspace)


@pytest.mark.parametrize(("example", "step"), [("hugging_face", 7), ("lightning_ddp", 13)])
def test_stopped_between_checkpoints_it_saves_and_ends_as_if_never_stopped(request, local, example, step):
    reference = request.getfixturevalue(example)
    run = local.start(probed(local, example, faults=f"{step}:stop"), "run")
    run.wait_for("FAULT .*stop")
    local.titled("node 1").terminate()
    run.finish()

    assert "node 1 was sent SIGTERM" in run.root_cause
    assert sorted(set(run.reports("START"))) == [0, step + 1]
    assert sorted(run.reports("WEIGHTS")) == sorted(reference.reports("WEIGHTS"))
    if example == "lightning_ddp":
        # Each local node has a path of its own, which Lightning must not take for another run's.
        assert "dirpath has changed" not in run.output and losses(run) == losses(reference)
        assert len(set(run.reports("WEIGHTS"))) == 1
