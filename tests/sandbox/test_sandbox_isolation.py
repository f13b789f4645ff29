"""Nothing leaves the sandbox, and a container has only what a real one would."""

import json
import shlex

import pytest
from botocore.exceptions import ClientError
from sandbox.jobs import ordinary, python

from metaflow_multinode_sandbox import account
from metaflow_multinode_sandbox.clients import ClientFactory


def run_python(jobs, code, **fields):
    job = jobs.run(ordinary(f"python -c {shlex.quote(code)}", **fields))
    assert job.status == "SUCCEEDED", job.nodes[0].output
    return json.loads(job.nodes[0].output)


def test_http_and_https_end_at_the_stub_whatever_proxy_the_job_sets(aws, jobs):
    code = """
import json, requests
status = requests.get("http://outside.invalid/page").status_code
try:
    requests.get("https://outside.invalid/")
except requests.exceptions.ProxyError:
    urls = ["http://169.254.169.254/latest/api/token", "https://s3.amazonaws.com/"]
    routes = [requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url)) for url in urls]
    print(json.dumps([status, routes]))
"""
    status, routes = run_python(jobs, code, environment=[{"name": "no_proxy", "value": "*"}])
    assert status == 403
    assert routes == [aws.endpoint, aws.endpoint]
    assert aws.blocked_requests() == ["GET http://outside.invalid/page", "CONNECT outside.invalid:443"]


def test_the_users_own_settings_are_left_out(aws, monkeypatch):
    theirs = ["AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "METAFLOW_PROFILE", "ALL_PROXY"]
    for name in [*theirs, "AWS_ACCESS_KEY_ID", "METAFLOW_BATCH_JOB_QUEUE", "METAFLOW_HOME"]:
        monkeypatch.setenv(name, "theirs")
    monkeypatch.setenv("EDITOR", "kept")
    environ = aws.environ()
    assert "theirs" not in environ.values()
    assert environ["EDITOR"] == "kept"
    client = ClientFactory(aws.endpoint).client("s3", environ["AWS_ACCESS_KEY_ID"])
    assert client.head_bucket(Bucket=account.BUCKET)


def test_credentials_from_elsewhere_are_refused(aws):
    with pytest.raises(ClientError, match="not this sandbox's"):
        ClientFactory(aws.endpoint).client("batch", "AKIAOTHER").describe_job_queues()


def test_the_endpoint_is_a_proxy_for_itself(aws, tmp_path):
    # S3 Control, which Terraform uses, puts the account id in front of the host.
    code = f"""
import boto3
tags = boto3.client("s3control").list_tags_for_resource
print(tags(AccountId="{account.ACCOUNT_ID}", ResourceArn="arn:aws:s3:::{account.BUCKET}")["Tags"])
"""
    assert python(aws.environ() | {"no_proxy": "", "NO_PROXY": ""}, tmp_path, "-c", code) == "[]\n"


FINDABLE = """
import importlib.metadata, importlib.util, json
names = ["boto3", "pytest", "metaflow", "metaflow_extensions"]
installed = {each.name for each in importlib.metadata.distributions()}
print(json.dumps([name for name in names if importlib.util.find_spec(name) or name in installed]))
"""


def test_an_image_has_the_hosts_packages_but_not_metaflow(aws, jobs):
    aws.define_image("slim", without=["pytest"])
    assert run_python(jobs, FINDABLE) == ["boto3", "pytest"]
    assert run_python(jobs, FINDABLE, image="slim") == ["boto3"]


def test_pip_installs_nothing(aws, jobs):
    job = jobs.run(ordinary("python -m pip install -qqq boto3 requests && echo had && pip install metaflow"))
    assert job.nodes[0].output.startswith("had\nERROR: metaflow is not in this image")
    assert job.status == "FAILED"
    assert aws.blocked_requests() == []


def test_a_container_inherits_no_environment(jobs):
    environ = run_python(jobs, "import json, os; print(json.dumps(dict(os.environ)))")
    assert "PYTEST_VERSION" not in environ
    assert {name for name in environ if name.startswith("METAFLOW")} == {
        "METAFLOW_MULTINODE_REHEARSAL",
        "METAFLOW_MULTINODE_BIND_ADDRESS",
        "METAFLOW_S3_WORKER_COUNT",
    }


def test_calls_are_logged_under_the_callers_role(aws, jobs):
    role = f"arn:aws:iam::{account.ACCOUNT_ID}:role/other"
    code = f"import boto3; boto3.client('s3').put_object(Bucket='{account.BUCKET}', Key='a/b'); print(1)"
    run_python(jobs, code, jobRoleArn=role)
    assert [(call.name, call.role, call.job_id, call.resource) for call in aws.calls()[1:]] == [
        ("batch:SubmitJob", None, None, account.CPU_QUEUE),
        ("s3:PutObject", role, aws.jobs()[0].id, f"arn:aws:s3:::{account.BUCKET}/a/b"),
    ]


def test_shared_bytecode_follows_a_files_content_and_keeps_its_path(jobs):
    code = """
import json, os, pathlib
pathlib.Path("module.py").write_text(f"def answer(): return {os.environ['ANSWER']}")
from module import answer
print(json.dumps([answer(), os.path.relpath(answer.__code__.co_filename)]))
"""
    for answer in (1, 1, 2):
        variables = [{"name": "ANSWER", "value": str(answer)}]
        assert run_python(jobs, code, environment=variables) == [answer, "module.py"]
