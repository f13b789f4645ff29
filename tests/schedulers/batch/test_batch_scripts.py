import pytest
from gang_flow import card_data

from metaflow_multinode_sandbox import account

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
    gang.run_script("code/train.py", data)
    current.card.append(metaflow.cards.Markdown(f"card of node {{gang.node_rank}}"))
"""


@pytest.mark.slow
def test_script_gets_its_files_and_its_data_and_node_0_is_the_steps_task(on_batch, cloud, aws):
    for name in "ab":
        aws.client("s3").put_object(Bucket=account.BUCKET, Key=f"corpus/{name}", Body=name)
    (cloud.folder / "code").mkdir()
    cloud.write("code/train.py", SCRIPT)
    cloud.write("code/settings.json", '{"lr": 3}')
    cloud.write("vocabulary.bin", "")
    body = BODY.format(bucket=account.BUCKET)
    run = on_batch(
        body, above=['@card(type="blank")'], procs_per_node=2, max_restarts=1, files="code"
    ).finish()

    before_submitting = run.output.partition("Submitted Batch job")[0]
    assert "will not get vocabulary.bin" in before_submitting
    assert "files=['code', 'vocabulary.bin']" in before_submitting
    assert run.reports("SCRIPT") == [[{"lr": 3}, ["a", "b"], False]] * 4

    assert "AssertionError: restart" in run.output and len(aws.jobs()) == 1
    copies = set(map(tuple, run.reports()))
    assert sorted(node for node, *_ in copies) == [0, 1]

    assert cloud.ask('answer = Flow("GangFlow").latest_run["train"].task.index') == 0
    cloud.run("flow.py", "--datastore", "s3", "card", "get", "train", "card.html")
    assert "card of node 0" in card_data((cloud.folder / "card.html").read_text())
