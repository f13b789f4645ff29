"""What `plan` prints holds no credential."""

import importlib.util
from types import SimpleNamespace

import pytest
from gang_flow import gang_flow

from metaflow_extensions.multinode.schedulers.masking import masked


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("METAFLOW_DATATOOLS_S3ROOT", "s3://bucket/data", "s3://bucket/data"),
        ("METAFLOW_SERVICE_HEADERS", "{}", "{}"),
        ("METAFLOW_SERVICE_HEADERS", '{"x-api-key": "secret"}', "***"),
        ("METAFLOW_OF_A_LATER_RELEASE", "secret", "***"),
        ("METAFLOW_USER", "set by @environment", "***"),
        ("METAFLOW_SERVICE_URL", "https://me:p@ss@host/a?key=secret&b=c", "https://***@host/a?***&***"),
    ],
)
def test_only_plumbing_is_shown(name, value, shown):
    environment = SimpleNamespace(name="environment", attributes={"vars": {"METAFLOW_USER": ""}})
    request = {"env": [{"name": name, "value": value}]}
    assert masked(request, SimpleNamespace(decorators=[environment])) == {
        "env": [{"name": name, "value": shown}]
    }


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["batch", "kubernetes"])
def test_plan_names_each_variable_and_shows_no_secret(cloud, scheduler):
    if scheduler == "kubernetes" and not importlib.util.find_spec("kubernetes"):
        pytest.skip("pip install kubernetes")
    options = "log_driver='splunk', log_options=['splunk-token:MADEUP']" if scheduler == "batch" else ""
    above = ["@environment(vars={'HARMLESS_NAME': 'MADEUP'})", f"@metaflow.{scheduler}({options})"]
    env = {
        "METAFLOW_SERVICE_AUTH_KEY": "MADEUP",
        "METAFLOW_SERVICE_INTERNAL_URL": "http://me:MADEUP@service.invalid",
        "METAFLOW_KUBERNETES_SANDBOX_INIT_SCRIPT": "login MADEUP",
        "KUBECONFIG": "/dev/null",
    }
    arguments = ["--json"] if scheduler == "batch" else []
    output = cloud.run(gang_flow(cloud, above=above), "multinode", "plan", *arguments, env=env).output
    assert "HARMLESS_NAME" in output and "METAFLOW_SERVICE_HEADERS" in output and "MADEUP" not in output
