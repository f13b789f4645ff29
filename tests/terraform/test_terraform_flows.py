"""Flows and the doctor run on nothing but the applied stack and the profile that it outputs."""

import json
import pickle
import re
from dataclasses import dataclass

import numpy as np
import pytest
from harness import EXAMPLES, ROOT, Workspace, local_environment
from schedulers.preflight.asking import metaflow, start
from terraform import harness
from terraform.permissions import allows, needs, role_statements

from metaflow_multinode_sandbox import Call, Job, Sandbox

pytestmark = [pytest.mark.slow, pytest.mark.terraform]

NIGHTLY = EXAMPLES / "nightly_training.py"


@dataclass(frozen=True)
class Applied:
    """An otherwise empty account, the stack's outputs, and a folder whose environment has its profile."""

    aws: Sandbox
    outputs: harness.Json
    workspace: Workspace


@dataclass(frozen=True)
class Training:
    artifacts: dict
    jobs: list[Job]
    calls: list[Call]


@pytest.fixture(scope="module")
def applied(tmp_path_factory):
    harness.tools()
    folder = tmp_path_factory.mktemp("applied")
    with Sandbox(provision=False) as aws:
        outputs = harness.apply_stack(aws.endpoint, folder, access_key=aws.env["AWS_ACCESS_KEY_ID"])
        profile = harness.save_profile(outputs, folder / "home")
        workspace = Workspace(folder / "flows", aws.environ() | profile)
        yield Applied(aws, outputs, workspace)
        assert workspace.survivors() == []


def final_artifacts(workspace, run_id):
    """From the datastore, since the stack has no metadata service."""
    workspace.run(NIGHTLY, "dump", f"{run_id}/end", "--max-value-size", 10**6, "--file", "end.pickle")
    (artifacts,) = pickle.loads((workspace.folder / "end.pickle").read_bytes()).values()
    return artifacts


@pytest.fixture(scope="module")
def trained_locally(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    workspace = Workspace(folder / "flows", local_environment(folder))
    return final_artifacts(workspace, workspace.run(NIGHTLY, "run").run_id)


@pytest.fixture(scope="module")
def training(applied):
    aws, workspace = applied.aws, applied.workspace
    aws.reset()
    workspace.run(NIGHTLY, "step-functions", "create")
    execution = aws.wait_for_execution(aws.fire_schedule(), timeout=600)
    assert execution.status == "SUCCEEDED", aws.jobs()[-1].nodes[0].output
    return Training(final_artifacts(workspace, execution.run_id), aws.jobs(), aws.calls())


def test_the_example_gives_the_artifacts_of_a_local_run(training, trained_locally):
    assert training.artifacts.keys() == trained_locally.keys()
    assert training.artifacts["nodes"] == trained_locally["nodes"] == 2
    assert training.artifacts["accuracy"] == trained_locally["accuracy"] > 0.85
    for name, local in trained_locally["weights"].items():
        np.testing.assert_allclose(training.artifacts["weights"][name], local, atol=1e-4)


def test_only_the_gang_runs_on_the_pool(training, applied):
    pool = applied.outputs["pools"]["p4d"]["queue"]
    assert [job.multinode for job in training.jobs if job.request["jobQueue"].endswith(pool)] == [True]


def callers_within_their_rights(applied, calls, jobs):
    roles, iam = applied.outputs["role_arns"], applied.aws.client("iam")
    statements = {role: role_statements(iam, role) for role in roles.values()}
    # The user's calls have no role.
    user_policy = iam.get_policy_version(PolicyArn=applied.outputs["user_policy_arn"], VersionId="v1")
    statements[None] = user_policy["PolicyVersion"]["Document"]["Statement"]
    needed = {(call.role, *need) for call in calls for need in needs(call, jobs)}
    assert {need for need in needed if not allows(statements[need[0]], *need[1:])} == set()
    return {call.role for call in calls}


def test_every_call_is_allowed_by_the_role_that_made_it(training, applied):
    callers = callers_within_their_rights(applied, training.calls, training.jobs)
    assert callers == {None, *applied.outputs["role_arns"].values()}


def test_the_first_flow_of_the_set_up_guide_runs(applied):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "aws-setup.md").read_text(), re.DOTALL)[1]
    applied.aws.reset()
    run = applied.workspace.run(applied.workspace.write("first_gang.py", source), "run")
    # A rehearsal has no GPUs, so one rank on each node.
    assert "[0, 1]\n" in run.output
    assert [len(job.nodes) for job in applied.aws.jobs()] == [2]
    callers = callers_within_their_rights(applied, applied.aws.calls(), applied.aws.jobs())
    assert callers == {None, applied.outputs["role_arns"]["task"]}


ONE_GPU = """
from metaflow import FlowSpec, batch, step

class OneGpu(FlowSpec):
    @batch(gpu=1, queue={queue!r})
    @step
    def start(self):
        self.next(self.end)

    @step
    def end(self):
        pass

OneGpu()
"""


def test_an_ordinary_step_with_one_gpu_runs_on_a_pool(applied):
    queue = applied.outputs["pools"]["p3"]["queue"]
    applied.aws.reset()
    applied.workspace.run(applied.workspace.write("one_gpu.py", ONE_GPU.format(queue=queue)), "run")
    (job,) = applied.aws.jobs()
    assert (job.request["jobQueue"], job.multinode, job.status) == (queue, False, "SUCCEEDED")
    assert None in callers_within_their_rights(applied, applied.aws.calls(), [job])


@pytest.fixture
def examined(applied, tmp_path):
    """A rehearsal would excuse some faults."""
    applied.aws.reset()
    env = {k: v for k, v in applied.workspace.env.items() if k != "METAFLOW_MULTINODE_REHEARSAL"}
    return Workspace(tmp_path, env)


def test_the_doctor_passes_with_the_permissions_that_the_stack_gives_a_user(applied, examined):
    output = metaflow(examined, "doctor", "--nodes", 4).finish().output
    assert re.search(r"\d+ passed, 0 failed, 0 in doubt, 0 not checked", output), output
    assert output.count("\nQueue ") == len(applied.outputs["pools"])
    assert re.search(r"ok +launcher role", output)

    granted = [s | {"Resource": ["*"]} for s in json.loads(applied.outputs["policies"]["user"])["Statement"]]
    called = {call.name for call in applied.aws.calls()} - {"sts:GetCallerIdentity"}  # needs no permission
    assert {action for action in called if not allows(granted, action, "*")} == set()


def test_the_doctor_doubts_only_the_default_image_on_p3(examined):
    run = start(examined, "multinode", "doctor", instance_type=["p4d.24xlarge", "p3dn.24xlarge"]).finish()
    assert "0 failed, 1 in doubt, 0 not checked" in run.output, run.output
    assert "looks like CUDA 13, which does not run on the V100s of p3dn.24xlarge" in run.output
