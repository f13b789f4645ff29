"""The examples of Hugging Face and Lightning, with their own checkpoints on, against runs never killed."""

import json
import re
from collections import Counter

import pytest
from frameworks.support import QUIET
from gang_flow import card_data
from harness import EXAMPLES, PATIENCE, Workspace, local_environment

pytestmark = pytest.mark.slow

PROGRESS = {"METAFLOW_MULTINODE_PROGRESS_INTERVAL": "0.01"}
# Where each example gets the probe.
PROBES = {
    "hugging_face": ("eval_dataset=held_out", "callbacks=[probe.for_hugging_face()]"),
    "lightning_ddp": ("callbacks=[best, last", "probe.for_lightning()"),
}
PRELOADS = {"hugging_face": "HuggingFace", "lightning_ddp": "Lightning"}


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
    if faults:
        # Its ranks start three times. The run that is never killed imports the library in the step.
        workspace.add("preloading.py")
        source = source.replace("@multinode(", f"@multinode(framework='preloading:{PRELOADS[example]}', ")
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


def assert_same_end(run, reference):
    assert "node 1 was sent SIGTERM" in run.root_cause
    assert sorted(run.reports("WEIGHTS")) == sorted(reference.reports("WEIGHTS"))
    loaded, best = losses(run)
    assert (loaded, best) == losses(reference) and loaded == pytest.approx(best, abs=2e-4)


def test_hugging_face_is_killed_in_a_save_and_stopped_between_two_and_ends_alike(on_batch, hugging_face):
    on_batch.aws.faults.stop_wait(PATIENCE)
    run = on_batch.start(probed(on_batch.workspace, "hugging_face", faults="10:save 17:stop"))
    run.wait_for("FAULT .*stop")
    on_batch.aws.faults.lose_host(on_batch.aws.jobs(multinode=True)[0].id, 1, sigterm=True)
    assert sorted(set(run.finish().reports("START"))) == [0, 5, 18]
    assert_same_end(run, hugging_face)
    assert stored_files(on_batch.workspace) == stored_files(hugging_face.workspace)


def test_lightning_is_killed_and_stopped_between_checkpoints_and_ends_alike(local, lightning_ddp):
    run = local.start(probed(local, "lightning_ddp", faults="13:kill 35:stop"), "run")
    run.wait_for("FAULT .*stop")
    local.titled("node 1").terminate()
    assert sorted(set(run.finish().reports("START"))) == [0, 10, 36]
    assert_same_end(run, lightning_ddp)
    # Each local node has a path of its own, which Lightning must not take for another run's.
    assert "dirpath has changed" not in run.output and len(set(run.reports("WEIGHTS"))) == 1
