"""The sandbox's metadata service. Where Metaflow's own is installed, that must answer alike."""

import metadata_service
import pytest
import requests
from sandbox.jobs import python

READS = """
from metaflow import Flow, Run, Task
resumed, failed = Flow("FlakyFlow").runs()
assert (resumed.successful, failed.successful) == (True, False)
start = resumed["start"].task
assert start.data.attempt == 1 and start.origin_pathspec == failed["start"].task.pathspec
assert failed["start"].task.stdout == "attempt 1\\n"
assert Task(failed["start"].task.pathspec, attempt=0).data.attempt == 0
assert [task.pathspec for task in resumed["end"].task.parent_tasks] == [start.pathspec]
resumed.replace_tag("first", "second")
assert Run(resumed.pathspec)["end"].task.user_tags == {"second"}
assert [run.id for run in Flow("FlakyFlow").runs("second")] == [resumed.id]
"""


@pytest.fixture(
    params=["stand-in", *[pytest.param("real", marks=pytest.mark.slow)] * metadata_service.IS_INSTALLED]
)
def environ(request, aws):
    found = request.getfixturevalue("service_environ") if request.param == "real" else aws.environ("service")
    return found | {"METAFLOW_DEFAULT_DATASTORE": "local"}


@pytest.fixture
def flow(environ):
    """The URL of a flow that has a run, a step and a task."""
    flow = f"{environ['METAFLOW_SERVICE_URL']}/flows/Strict"
    tags = {"tags": [], "system_tags": ["user:me"]}
    requests.post(flow, json=tags)
    requests.post(f"{flow}/run", json={"run_number": "named"} | tags)
    requests.post(f"{flow}/runs/named/steps/start/step", json=tags)
    requests.post(f"{flow}/runs/named/steps/start/task", json={"task_id": "only"} | tags)
    return flow


@pytest.mark.slow
def test_a_run_can_be_resumed_read_and_tagged(environ, tmp_path):
    python(environ, tmp_path, "flaky_flow.py", "run", status=1)
    python(environ | {"MENDED": "1"}, tmp_path, "flaky_flow.py", "resume", "--tag", "first")
    python(environ, tmp_path, "-c", READS)
    runs = requests.get(f"{environ['METAFLOW_SERVICE_URL']}/flows/FlakyFlow/runs").json()
    assert any(run.get("last_heartbeat_ts") for run in runs)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("run", {"run_number": "named"}, 409),
        ("run", {"run_number": "7"}, 500),
        ("runs/named/steps/start/task", {"task_id": "7"}, 500),
        ("runs/named/steps/unknown/task", {}, 404),
        ("runs/named/steps/start/tasks/unknown/metadata", [{"field_name": "a", "value": "b"}], 400),
        ("runs/named/tag/mutate", {"tags_to_add": [], "tags_to_remove": ["user:me"]}, 422),
    ],
)
def test_bad_writes_are_refused(flow, path, body, status):
    method = "PATCH" if path.endswith("mutate") else "POST"
    assert requests.request(method, f"{flow}/{path}", json=body).status_code == status


def test_text_that_postgresql_refuses_is_dropped_in_silence(flow):
    url = f"{flow}/runs/named/steps/start/tasks/only/metadata"
    data = [{"field_name": "a", "value": value, "type": "a"} for value in ("x\0", "x\udc80", "café")]
    assert requests.post(url, json=data).status_code == 200
    assert [each["value"] for each in requests.get(url).json()] == ["café"]
