import pytest
from gang_flow import gang_flow

from metaflow_extensions.multinode.frameworks import refuse_what_has_no_effect
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.options import parse_options


@pytest.mark.parametrize(
    ("framework", "module"), [("tensorflow", "tensorflow"), ("ray", "ray"), ("dask", "distributed")]
)
def test_a_missing_library_names_its_extra_before_any_step_runs(local, framework, module):
    flow = gang_flow(local, framework=framework, top=f"sys.modules[{module!r}] = None")
    run = local.run(flow, "run", ok=False)
    assert f"metaflow-multinode[{framework}]" in run.output
    assert "Task is starting" not in run.output


@pytest.mark.slow
def test_a_missing_library_that_the_body_imports_names_its_extra(local):
    body = "sys.modules['transformers'] = None; from transformers import Trainer"
    run = local.run(gang_flow(local, body, nodes=1, framework="torch"), "run", ok=False)
    assert "metaflow-multinode[huggingface]" in run.root_cause.splitlines()[0]


@pytest.mark.parametrize(
    ("framework", "option", "value"),
    [("ray", "gpu_memory", 0.5), ("dask", "gpu_memory", "1GiB"), ("ray", "pin_cores", True)],
)
def test_an_option_that_cannot_reach_a_clusters_workers_is_refused(framework, option, value):
    with pytest.raises(GangError, match=f"{option} cannot .* Remove it"):
        refuse_what_has_no_effect(parse_options({"framework": framework, option: value}))
