import pytest
from gang_flow import gang_flow

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.options import parse_options


def refusal(workspace, *arguments, env=None):
    output = " ".join(workspace.run("flow.py", *(arguments or ["run"]), env=env, ok=False).output.split())
    assert "Traceback" not in output and "BODY" not in output
    return output


def rewrite(workspace, old, new):
    path = workspace.folder / "flow.py"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.core
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (', foreach="items"', "", ["Step train", "right after a foreach", "foreach='nodes'"]),
        ('foreach="items"', "num_parallel=2", ["Step train", "not from num_parallel", "foreach='nodes'"]),
        (
            "self.next(self.join)",
            "self.next(self.more)\n\n    @step\n    def more(self):\n        self.next(self.join)",
            ["Step train", "followed directly by a join"],
        ),
        ("self.next(self.end)", 'self.next(self.end, foreach="items")', ["Step join is both a join step"]),
        ("@multinode(", "@metaflow.parallel\n    @multinode(", ["Step train", "together with @parallel"]),
        ("@multinode(", "@multinode(proc_per_node=2, ", ["Step train", "Did you mean 'procs_per_node'?"]),
    ],
    ids=["no foreach", "num_parallel", "no join", "join splits", "parallel", "unknown option"],
)
def test_misuse_is_refused_before_the_first_step(local, old, new, expected):
    gang_flow(local, start="print('BODY')")
    rewrite(local, old, new)
    output = refusal(local)
    assert all(part in output for part in expected), output


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"procs_per_node": 0}, "at least 1"),
        ({"procs_per_node": "2.5"}, "whole number"),
        ({"procs_per_node": True}, "whole number"),
        ({"max_restarts": -1}, "at least 0"),
        ({"hang_timeout": float("nan")}, "seconds above 0"),
        ({"start_timeout": 0}, "seconds above 0"),
        ({"instance_type": []}, "EC2 instance type"),
        ({"instance_type": "p4d; rm -rf"}, "EC2 instance type"),
        ({"pin_cores": "maybe"}, "True or False"),
        ({"hang_timeout": "1,800"}, "such as '10m'"),
        ({"hang_timeout": "10 months"}, "such as '10m'"),
        ({"hang_timeout": "1h30"}, "such as '10m'"),
        ({"start_timeout": "off"}, "seconds above 0"),
        ({"instance_type": {"p3.2xlarge", "p4d.24xlarge"}}, "or a list"),
        ({"gpu_memory": "lots"}, "gpu_memory"),
        ({"image": "x"}, r"@batch\(image="),
        ({"num_nodes": 2}, "one node for each item"),
    ],
)
def test_bad_option_names_what_is_expected(options, expected):
    with pytest.raises(GangError, match=expected):
        parse_options(options)


def test_bad_setting_is_refused_before_the_first_step(local):
    gang_flow(local, start="print('BODY')")
    assert "METAFLOW_MULTINODE_STOP_GRACE" in refusal(local, env={"METAFLOW_MULTINODE_STOP_GRACE": "soon"})


def test_more_local_ranks_than_the_limit_is_refused(local):
    gang_flow(local, "print('BODY')", procs_per_node=2)
    output = refusal(local, env={"METAFLOW_MULTINODE_MAX_LOCAL_RANKS": "3"})
    assert "Step train: 2 nodes make 4 ranks" in output and "METAFLOW_MULTINODE_MAX_LOCAL_RANKS" in output


def test_empty_foreach_is_refused(local):
    gang_flow(local, "print('BODY')", items="[]")
    assert "produced zero splits" in refusal(local)


@pytest.mark.parametrize(
    "command", [["argo-workflows", "create", "--only-json"], ["airflow", "create", "x.py"]]
)
def test_other_schedulers_are_refused(cloud, command):
    gang_flow(cloud)
    assert "Step train: a gang cannot be deployed to" in refusal(cloud, *command)


@pytest.mark.slow
def test_spin_refuses_a_gang_and_runs_its_join(local):
    flow = gang_flow(local, "self.rank = gang.rank", join="report(sorted(i.rank for i in inputs))")
    local.run(flow, "run")
    assert "@multinode decorator is not supported" in local.run(flow, "spin", "train", ok=False).output
    assert local.run(flow, "spin", "join").result == [0, 1]
