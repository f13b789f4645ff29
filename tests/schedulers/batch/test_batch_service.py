import json

import pytest
from gang_flow import card_data, card_pages, gang_flow
from harness import Workspace


@pytest.mark.slow
def test_gang_on_batch_with_a_metadata_service_secrets_and_a_card(aws, service_environ, tmp_path):
    workspace = Workspace(tmp_path, service_environ)
    aws.client("secretsmanager").create_secret(
        Name=tmp_path.name, SecretString=json.dumps({"TOKEN": "s3cret"})
    )
    body = """
        from metaflow.cards import Markdown
        current.card.append(Markdown(f"added by rank {gang.rank}"))
        print("hello from", gang.rank)
        self.seen = [self.input, os.environ["TOKEN"], os.environ["ODD"]]
        report([os.environ["PYTHONHASHSEED"], list({f"word{i}" for i in range(50)})])
    """
    above = [
        f"@metaflow.secrets(sources=[{{'type': 'aws-secrets-manager', 'id': {tmp_path.name!r}}}])",
        """@environment(vars={"ODD": "$(touch x) 'a' `b`", "PYTHONHASHSEED": "7"})""",
        "@card(type='blank')",
        "@metaflow.batch",
    ]
    flow = gang_flow(workspace, body, items="'ab'", above=above, join="self.seen = [i.seen for i in inputs]")
    tag = "nightly"
    first, second = workspace.run(flow, "run", "--tag", tag).reports()
    assert first == second and first[0] == "7"
    seen, tags, logs = workspace.ask("""
        run = Flow("GangFlow").latest_run
        answer = [run.data.seen, list(run.tags), {task.index: task.stdout for task in run["train"]}]
    """)
    assert seen == [[item, "s3cret", "$(touch x) 'a' `b`"] for item in "ab"]
    assert tag in tags
    assert [f"hello from {node}" in logs[str(node)] for node in range(2)] == [True, True]
    assert "added by rank 1" in card_data(card_pages(workspace)[1])
    assert [job.multinode for job in aws.jobs()] == [True]
    assert workspace.survivors() == []


@pytest.mark.slow
def test_a_root_cause_that_postgresql_could_not_hold_is_stored_escaped(service_environ, tmp_path):
    workspace = Workspace(tmp_path, service_environ | {"METAFLOW_DEFAULT_DATASTORE": "local"})
    flow = gang_flow(workspace, r"raise ValueError('bad row \0 in \udc80.csv, café')", nodes=1)
    run_id = workspace.run(flow, "run", ok=False).run_id
    cause = workspace.ask(
        f"answer = Step('GangFlow/{run_id}/train').task.metadata_dict['multinode-root-cause']"
    )
    assert r"bad row \x00 in \udc80.csv, café" in cause
    assert workspace.survivors() == []
