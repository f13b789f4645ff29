"""@pypi and @conda, with real environments. Building them needs micromamba and the package indexes."""

import json
import os
import shutil
import subprocess

import pytest
from gang_flow import gang_flow
from harness import Command
from schedulers.step_functions import deployed

pytestmark = pytest.mark.slow

# The oldest Python that we support, and a release that nothing else here installs.
PYTHON, TOMLI = "3.10.0", "2.0.1"
NEEDS = f"python={PYTHON!r}, packages={{'tomli': {TOMLI!r}}}"
BODY = """
    import tomli
    report([gang.rank, sys.version_info[:2], tomli.__version__], "RANK")
    if gang.local_rank == 0:
        self.rank = gang.rank
"""
JOIN = "report([i.rank for i in inputs])"
# The laptop resolves packages over HTTPS. Containers get them from S3, and keep the sandbox's proxy.
ONLINE = {name: os.environ.get(name) for name in ("https_proxy", "HTTPS_PROXY")}


def fetch(micromamba, *arguments, env=None):
    create = [micromamba, "create", "--yes", "--override-channels", "--channel=conda-forge", *arguments]
    patient = os.environ | {"MAMBA_REMOTE_MAX_RETRIES": "5", "MAMBA_NO_LOW_SPEED_LIMIT": "1"}
    subprocess.run(create, check=True, env=patient | (env or {}))


@pytest.fixture(scope="module")
def mamba(tmp_path_factory):
    """The micromamba that Metaflow would download (its @pypi cannot read the output of 2.9), with a
    full package cache: Metaflow downloads with no locks, and drops the reason when a download fails.
    """
    if shutil.which("micromamba") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("micromamba is not on PATH")
    folder = tmp_path_factory.mktemp("mamba")
    tool = f"{folder}/tool/bin/micromamba"
    env = {"METAFLOW_PATH_TO_MICROMAMBA": tool, "MAMBA_ROOT_PREFIX": f"{folder}/root"}
    fetch("micromamba", f"--prefix={folder}/tool", "micromamba=1.5.7")
    # Metaflow adds boto3 and requests to an environment that uses S3.
    packages = [f"python=={PYTHON}", f"tomli=={TOMLI}", "pip", "boto3", "requests"]
    fetch(tool, f"--prefix={folder}/unused", "--download-only", *packages, env=env)
    return env


def flow_with(decorator, workspace, *, above=(), below=(), nodes):
    """All steps share one environment, because Metaflow would build two at once from one cache."""
    base = f"@metaflow.{decorator}_base({NEEDS})"
    options = {"nodes": nodes, "procs_per_node": 2, "above": above, "below": below}
    return gang_flow(workspace, BODY, top=base, join=JOIN, **options)


def check(run, nodes):
    assert sorted(run.reports("RANK")) == [[rank, [3, 10], TOMLI] for rank in range(2 * nodes)]
    assert run.result == [0, 2][:nodes]


def test_every_local_rank_runs_in_the_steps_environment(local, mamba):
    flow = flow_with("pypi", local, nodes=2, above=[f"@metaflow.pypi({NEEDS})"])
    check(local.run(flow, "--environment=pypi", "run", env=mamba), nodes=2)


def test_every_rank_on_batch_runs_in_the_steps_environment(cloud, mamba):
    flow = flow_with("conda", cloud, nodes=1, below=[f"@metaflow.conda({NEEDS})", "@metaflow.batch"])
    check(cloud.run(flow, "--environment=conda", "run", env=mamba | ONLINE), nodes=1)


def test_every_rank_on_step_functions_runs_in_the_steps_environment(aws, cloud, mamba):
    flow = flow_with("conda", cloud, nodes=1)
    cloud.run(flow, "--environment=conda", "step-functions", "create", env=mamba | ONLINE)
    trigger = cloud.run(flow, "--environment=conda", "step-functions", "trigger", env=mamba | ONLINE)
    deployed.wait(aws, trigger.run_id)
    (launcher,) = aws.jobs(deployed.LAUNCHER)
    for rank in range(2):
        assert f"RANK {json.dumps([rank, [3, 10], TOMLI])}" in launcher.nodes[0].output


def test_an_older_python_can_load_the_code_package_and_is_told_what_a_gang_needs(local, mamba, tmp_path):
    tool = mamba["METAFLOW_PATH_TO_MICROMAMBA"]
    fetch(tool, f"--prefix={tmp_path}/old", "python=3.9", "requests", env=mamba)
    local.run(gang_flow(local), "package", "save", "package.tar.gz")
    subprocess.run(["tar", "xf", local.folder / "package.tar.gz"], cwd=tmp_path, check=True)
    env = local.env | {"PYTHONPATH": f"{tmp_path}/.mf_code", "METAFLOW_EXTRACTED_ROOT": str(tmp_path)}

    def old_python(*arguments):
        return Command([tmp_path / "old/bin/python", *arguments], tmp_path, env)

    old_python("-c", "from metaflow import multinode").finish()
    output = old_python("flow.py", "check").finish(ok=False).output
    assert "needs Python 3.10 or newer" in output and "Traceback" not in output
