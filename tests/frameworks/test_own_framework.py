"""`framework="package.module:Class"`."""

import pytest
from gang_flow import gang_flow

from metaflow_extensions.multinode.frameworks import get_framework
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.options import parse_options

MODULE = """
    from metaflow_extensions.multinode.api import Framework, Torch

    class Greeting:
        def environment(self, topology, **rest):
            return super().environment(topology, **rest) | {"GREETING": f"hello {topology.rank}"}

    class Plain(Greeting, Framework):
        pass

    class OnTorch(Greeting, Torch):
        pass
"""


def run_from_another_folder(local, body, *arguments, env=None, **options):
    local.write("Own.py", MODULE)
    gang_flow(local, body, **options)
    (local.folder / "project").mkdir()
    for name in ("Own.py", "flow.py"):
        (local.folder / name).rename(local.folder / "project" / name)
    return local.spawn("project/flow.py", "run", *arguments, env=env).finish()


@pytest.mark.slow
def test_subclass_of_torch_keeps_the_members_that_are_built_on_torch(local):
    body = "report(gang.gather(os.environ['GREETING']))"
    run = run_from_another_folder(local, body, framework=" Own:OnTorch ")
    assert run.reports() == [["hello 0", "hello 1"]] * 2
    assert "(CPU, gloo)" in run.output


@pytest.mark.parametrize("place", ["local", pytest.param("cloud", marks=pytest.mark.slow)])
def test_fresh_interpreters_find_the_module_beside_the_flow_file(request, place):
    run = run_from_another_folder(
        request.getfixturevalue(place),
        "report(os.environ['GREETING'])",
        env={"METAFLOW_MULTINODE_START_METHOD": "spawn"},
        above=["@metaflow.batch"] if place == "cloud" else [],
        framework="Own:Plain",
        nodes=1,
    )
    assert run.result == "hello 0"


def test_missing_module_is_refused_before_the_first_step(local):
    output = local.run(gang_flow(local, framework="absent:Own"), "run", ok=False).output
    assert "No module named 'absent'" in output and "Task is starting" not in output


def test_option_that_its_base_cannot_honour_is_refused(local):
    local.write("own.py", "from metaflow_extensions.multinode.frameworks.ray import Ray\nclass Own(Ray): ...")
    output = local.run(gang_flow(local, framework="own:Own", pin_cores=True), "run", ok=False).output
    assert "pin_cores cannot pin Ray's workers" in output


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("mxnet", "one of 'torch'.*'package.module:Class'"),
        ("json:Absent", "cannot be loaded.*Absent"),
        ("not a:name", "cannot be loaded"),
        ("json:JSONDecoder", "must be a subclass"),
        ("json:loads", "must be a subclass"),
        ("__main__:Own", "a module beside it"),
        (dict, "a name, such as 'builtins:dict'"),
    ],
)
def test_what_names_no_framework_is_refused(name, complaint):
    with pytest.raises(GangError, match=complaint):
        get_framework(parse_options({"framework": name}).framework)
