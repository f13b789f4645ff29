"""What ranks find on Batch, in one run of a script that is restarted once."""

import pytest
from gang_flow import card_data, gang_flow
from schedulers.step_functions.deployed import module_workspace

from metaflow_multinode_sandbox import account

pytestmark = pytest.mark.slow

SCRIPT = """
    import json, os, pathlib, sys
    settings = json.loads(pathlib.Path(__file__).with_name("settings.json").read_text())
    rows = sorted(path.read_text() for path in pathlib.Path(sys.argv[1]).iterdir())
    print("SCRIPT", json.dumps([settings, rows, os.path.exists("vocabulary.bin")]))
"""
BODY = """
    data = gang.download("s3://{bucket}/corpus/")
    report([gang.node_rank, str(data), data.stat().st_mtime_ns])
    assert gang.restart_count or gang.rank != 3, "restart"
    if not gang.restart_count:
        wait_for_ever()
    report([current.tempdir, os.path.exists(current.spot_termination_notice)], "CURRENT")
    report([os.environ["NCCL_DEBUG"], os.environ["PYTHONHASHSEED"], sys.flags.hash_randomization], "DEFAULTS")
    gang.run_script("code/train.py", data)
    current.card.append(metaflow.cards.Markdown(f"card of node {{gang.node_rank}}"))
"""


@pytest.fixture(scope="module")
def run(session_sandbox, tmp_path_factory):
    aws = session_sandbox
    with module_workspace(aws, tmp_path_factory) as cloud:
        for name in "ab":
            aws.client("s3").put_object(Bucket=account.BUCKET, Key=f"corpus/{name}", Body=name)
        (cloud.folder / "code").mkdir()
        cloud.write("code/train.py", SCRIPT)
        cloud.write("code/settings.json", '{"lr": 3}')
        cloud.write("vocabulary.bin", "")
        above = [
            '@card(type="blank")',
            "@metaflow.batch(use_tmpfs=True, tmpfs_tempdir=False, tmpfs_path='/fast')",
        ]
        body = BODY.format(bucket=account.BUCKET)
        flow = gang_flow(cloud, body, above=above, procs_per_node=2, max_restarts=1, files="code")
        run = cloud.run(flow, "--datastore", "s3", "run", env={"PYTHONHASHSEED": None})
        run.workspace, run.jobs = cloud, aws.jobs()
        yield run


def test_script_gets_its_files_and_its_data_and_a_file_left_behind_is_named(run):
    before_submitting = run.output.partition("Submitted Batch job")[0]
    assert "will not get vocabulary.bin" in before_submitting
    assert "files=['code', 'vocabulary.bin']" in before_submitting
    assert run.reports("SCRIPT") == [[{"lr": 3}, ["a", "b"], False]] * 4


def test_a_restart_keeps_the_job_and_each_nodes_one_download(run):
    assert "AssertionError: restart" in run.output and len(run.jobs) == 1
    copies = set(map(tuple, run.reports()))
    assert sorted(node for node, *_ in copies) == [0, 1]


def test_ranks_get_what_batch_adds_to_current_a_quiet_nccl_and_one_order_for_sets(run):
    assert run.reports("CURRENT") == [["/fast", False]] * 4
    assert run.reports("DEFAULTS") == [["WARN", "0", 0]] * 4


def test_node_0_is_the_steps_task(run):
    cloud = run.workspace
    assert cloud.ask('answer = Flow("GangFlow").latest_run["train"].task.index') == 0
    cloud.run("flow.py", "--datastore", "s3", "card", "get", "train", "card.html")
    assert "card of node 0" in card_data((cloud.folder / "card.html").read_text())
