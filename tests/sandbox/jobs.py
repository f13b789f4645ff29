"""Small Batch jobs and Metaflow runs for the sandbox's tests."""

import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

from metaflow_multinode_sandbox import Job, Sandbox, account

FLOWS = Path(__file__).with_name("flows")
FOREVER = "echo up; exec sleep 600"


def container(script="true", *, vcpus=1, memory=512, gpus=0, **fields):
    amounts = {"VCPU": vcpus, "MEMORY": memory, "GPU": gpus}
    return {
        "image": account.IMAGE,
        "jobRoleArn": account.JOB_ROLE,
        "command": ["bash", "-c", script],
        "resourceRequirements": [{"type": kind, "value": str(n)} for kind, n in amounts.items() if n],
        **fields,
    }


def multinode(*ranges, nodes=2, main=0, **fields):
    ranges = [{"targetNodes": each, "container": container(**fields)} for each in ranges or ["0:"]]
    properties = {"numNodes": nodes, "mainNode": main, "nodeRangeProperties": ranges}
    return {"type": "multinode", "nodeProperties": properties}


def ordinary(script="true", **fields):
    return {"type": "container", "containerProperties": container(script, **fields)}


def alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


class Jobs:
    def __init__(self, sandbox: Sandbox):
        self.sandbox = sandbox
        self.batch = sandbox.client("batch")

    def register(self, definition) -> str:
        request = {"jobDefinitionName": uuid.uuid4().hex} | definition
        return self.batch.register_job_definition(**request)["jobDefinitionArn"]

    def submit(self, definition, **request) -> str:
        defaults = {
            "jobName": "job",
            "jobQueue": account.CPU_QUEUE,
            "jobDefinition": self.register(definition),
        }
        return self.batch.submit_job(**defaults | request)["jobId"]

    def run(self, definition, **request) -> Job:
        return self.sandbox.wait_for_job(self.submit(definition, **request))

    def describe(self, job_id):
        (job,) = self.batch.describe_jobs(jobs=[job_id])["jobs"]
        return job

    def queue(self, *, policy=None, limits=(), **resources) -> str:
        """A new queue, on a compute environment like the CPU one but for `resources`."""
        name = uuid.uuid4().hex
        found = self.batch.describe_compute_environments(computeEnvironments=[account.CPU_QUEUE])
        (model,) = found["computeEnvironments"]
        arn = self.batch.create_compute_environment(
            computeEnvironmentName=name,
            type="MANAGED",
            state="ENABLED",
            serviceRole=model["serviceRole"],
            computeResources=model["computeResources"] | resources,
        )["computeEnvironmentArn"]
        self.batch.create_job_queue(
            jobQueueName=name,
            state="ENABLED",
            priority=1,
            computeEnvironmentOrder=[{"order": 1, "computeEnvironment": arn}],
            jobStateTimeLimitActions=list(limits),
            **({"schedulingPolicyArn": policy} if policy else {}),
        )
        return name


def python(environ, folder, *arguments, status=0) -> str:
    """Run Python in `folder`, with a copy of any flow that the arguments name, and return its output."""
    for argument in arguments:
        if argument.endswith("_flow.py"):
            shutil.copy(FLOWS / argument, folder)
    done = subprocess.run(
        [sys.executable, *arguments],
        env=environ,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert done.returncode == status, done.stdout
    return done.stdout
