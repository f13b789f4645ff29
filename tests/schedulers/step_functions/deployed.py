"""Deploys flows to the sandbox's Step Functions, and follows their executions."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

from harness import PATIENCE, Workspace

FLOWS = Path(__file__).with_name("flows")
# Job names end in what tells them apart. Metaflow leaves the run and task out of a state's.
LAUNCHER = "SFN-*--train--"


@contextmanager
def module_workspace(aws, tmp_path_factory, environ=None):
    """For a fixture whose execution serves a whole module."""
    aws.reset()
    workspace = Workspace(tmp_path_factory.mktemp("flows"), environ or aws.environ())
    try:
        yield workspace
    finally:
        aws.reset()
    assert workspace.survivors() == []


def trigger(workspace, flow, *parameters):
    return workspace.run(flow, "step-functions", "trigger", *parameters).run_id


def definition(workspace, flow, *options, env=None):
    output = workspace.run(flow, "--quiet", "step-functions", "create", "--only-json", *options, env=env).raw
    return json.loads(output[output.index("{") :])


def wait(aws, run_id, status="SUCCEEDED"):
    execution = aws.wait_for_execution(run_id, timeout=3 * PATIENCE)
    failed = [job.nodes[0].output for job in aws.jobs() if job.status == "FAILED" and job.nodes]
    assert execution.status == status, "\n".join([str(execution.cause), *failed])
    return execution


def result(aws):
    """The value that a step printed as `print("RESULT", json.dumps(value))`."""
    (text,) = re.findall(r"\bRESULT (.*)", "".join(job.nodes[0].output for job in aws.jobs(multinode=False)))
    return json.loads(text)
