"""A repository under @conda, @pypi and uv. Building their environments needs micromamba and the indexes."""

import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from gang_flow import gang_flow
from harness import Command, Workspace
from plugins.test_files import track, write
from schedulers.step_functions import deployed

from metaflow_multinode_sandbox import Sandbox, account

pytestmark = pytest.mark.slow

# The oldest Python that we support, and a release that nothing else here installs.
PYTHON, TOMLI = "3.10.0", "2.0.1"
NEEDS = f"python={PYTHON!r}, packages={{'tomli': {TOMLI!r}}}"
REPOSITORY = {
    ".gitignore": ".metaflow\n.venv\n__pycache__\n",
    ".rate": "3",
    "src/mine/__init__.py": "RATE = open(__file__.replace('src/mine/__init__.py', '.rate')).read()",
    "pyproject.toml": f"""
        [project]
        name = "mine"
        version = "1"
        description = ""
        requires-python = ">={sys.version_info.major}.{sys.version_info.minor}"
        dependencies = ["tomli=={TOMLI}", "boto3", "requests"]
        [build-system]
        requires = ["flit_core==3.12.0"]
        build-backend = "flit_core.buildapi"
    """,
}
BODY = """
    import tomli
    report([gang.rank, sys.version_info[:2], tomli.__version__, mine.RATE, open(".rate").read()], "RANK")
"""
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
    packages = [f"python=={PYTHON}", f"tomli=={TOMLI}", "pip", "requests"]  # Metaflow adds the last two.
    fetch(tool, f"--prefix={folder}/unused", "--download-only", *packages, env=env)
    return env


def repository(workspace, **options):
    """Every step imports a package under src/, which is on the path here alone."""
    root = write(workspace.folder, REPOSITORY | {"flows/flow.py": ""})
    flow = gang_flow(workspace, BODY, top="import mine", procs_per_node=2, files="..", **options)
    (root / flow).rename(root / "flows/flow.py")
    author = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *author, "commit", "--quiet", "--message=First"], cwd=track(root), check=True)
    workspace.env["PYTHONPATH"] += f"{os.pathsep}{root / 'src'}"
    return "flows/flow.py"


def check(output, ranks, python=(3, 10)):
    found = sorted(map(json.loads, re.findall(r"\bRANK (.*)", output)))
    assert found == [[rank, [*python], TOMLI, "3", "3"] for rank in range(ranks)]


def check_commit(workspace, nodes, has_changes):
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=workspace.folder, text=True).strip()
    recorded = workspace.ask("""
        found = [json.loads(task.metadata_dict["git-info"]) for task in Flow("GangFlow").latest_run["train"]]
        answer = [[each["commit_sha"], each.get("has_uncommitted_changes", False)] for each in found]
    """)
    assert recorded == [[commit, has_changes]] * nodes


def only_the_gang_has_an_environment(path):
    path.write_text(
        re.sub(r"(    @step\n    def (?!train))", r"    @metaflow.conda(disabled=True)\n\1", path.read_text())
    )


def test_local_gang_under_conda(local, mamba):
    flow = repository(local, above=[f"@metaflow.conda({NEEDS})"])
    only_the_gang_has_an_environment(local.folder / flow)
    check(local.spawn(flow, "--environment=conda", "run", env=mamba).finish().output, ranks=4)
    check_commit(local, nodes=2, has_changes=True)


@pytest.fixture(scope="module")
def under_pypi(session_sandbox, service_environ, tmp_path_factory, mamba):
    """A deployed flow that has run. Its environment is dear to build, so it serves both tests."""
    with deployed.module_workspace(session_sandbox, tmp_path_factory, service_environ) as cloud:
        flow = repository(cloud, nodes=1, below=[f"@metaflow.pypi({NEEDS})"])
        only_the_gang_has_an_environment(cloud.folder / flow)
        command = [flow, "--environment=pypi", "step-functions"]
        cloud.spawn(*command, "create", env=mamba | ONLINE).finish()
        deployed.wait(session_sandbox, cloud.spawn(*command, "trigger", env=mamba).finish().run_id)
        (launcher,) = session_sandbox.jobs(deployed.LAUNCHER)
        yield SimpleNamespace(cloud=cloud, flow=flow, output=launcher.nodes[0].output)


def test_gang_on_step_functions_under_pypi(under_pypi):
    check(under_pypi.output, ranks=2)
    check_commit(under_pypi.cloud, nodes=1, has_changes=True)


def test_gang_on_hosts_with_s3_under_pypi(under_pypi, session_sandbox, mamba):
    cloud = Workspace(under_pypi.cloud.folder, session_sandbox.environ())
    cloud.env["PYTHONPATH"] = under_pypi.cloud.env["PYTHONPATH"]
    shells = """
        from metaflow_extensions.multinode.schedulers.ssh import SshScheduler
        class Here(SshScheduler):
            shell = staticmethod(lambda host: ["sh"])
    """
    flow = (cloud.folder / under_pypi.flow).read_text().replace("range(1)", "range(2)")
    write(cloud.folder, {"flows/shells.py": shells, "flows/on_hosts.py": flow})
    options = [
        "--datastore=s3",
        "--environment=pypi",
        "--with",
        "multinode:scheduler=shells:Here,hosts=a,b",
    ]
    run = cloud.spawn("flows/on_hosts.py", *options, "run", env=mamba | ONLINE)
    check(run.finish().output, ranks=4)
    assert cloud.survivors() == []


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    """Apart from the tests' own packages, since Hydra needs an older ANTLR than moto would get."""
    folder = tmp_path_factory.mktemp("tools")
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-compile",
        "--no-deps",
        "--target",
        folder,
    ]
    subprocess.run([*install, "uv==0.14.0", "antlr4-python3-runtime==4.9.3"], check=True)
    return folder


def test_gang_on_batch_under_uv(tools, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tools}/bin{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    with Sandbox() as aws:
        cloud = Workspace(tmp_path / "flows", aws.environ())
        flow = repository(cloud, nodes=1, below=["@metaflow.batch"])
        subprocess.run(["uv", "sync", "--quiet", "--python", sys.executable], cwd=cloud.folder, check=True)
        run = cloud.spawn(flow, "--environment=uv", "run").finish()
        check(run.output, ranks=2, python=sys.version_info[:2])
        check_commit(cloud, nodes=1, has_changes=False)


def test_step_functions_run_under_the_antlr_that_hydra_installs(tools, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tools), prepend=os.pathsep)
    state = {"Type": "Pass", "Parameters": {"text.$": "States.Format('é {}', $.n)"}, "End": True}
    with Sandbox(provision=False) as aws:
        client = aws.client("stepfunctions")
        machine = client.create_state_machine(
            name="m",
            definition=json.dumps({"StartAt": "a", "States": {"a": state}}, ensure_ascii=False),
            roleArn=account.STEP_FUNCTIONS_ROLE,
        )
        execution = client.start_execution(stateMachineArn=machine["stateMachineArn"], input='{"n": 1}')
        assert aws.wait_for_execution(execution["executionArn"]).output == {"text": "é 1"}


def test_an_older_python_can_load_the_code_package_and_is_told_what_a_gang_needs(local, mamba, tmp_path):
    tool = mamba["METAFLOW_PATH_TO_MICROMAMBA"]
    fetch(tool, f"--prefix={tmp_path}/old", "--no-pyc", "python=3.9", "requests", env=mamba)
    local.run(gang_flow(local), "package", "save", "package.tar.gz")
    subprocess.run(["tar", "xf", local.folder / "package.tar.gz"], cwd=tmp_path, check=True)
    env = local.env | {"PYTHONPATH": f"{tmp_path}/.mf_code", "METAFLOW_EXTRACTED_ROOT": str(tmp_path)}

    def old_python(*arguments):
        return Command([tmp_path / "old/bin/python", *arguments], tmp_path, env)

    old_python("-c", "from metaflow import multinode").finish()
    output = old_python("flow.py", "check").finish(ok=False).output
    assert "needs Python 3.10 or newer" in output and "Traceback" not in output
