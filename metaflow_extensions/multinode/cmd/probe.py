"""`metaflow multinode probe`: writes a small flow, runs it as a user would, and reports its figures."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from metaflow import metaflow_config as config

from .. import settings
from ..gang.errors import GangError
from ..schedulers.batch.instances import is_too_new_for

FLOW = """\
import json

from metaflow import FlowSpec, batch, current, multinode, step


class MultinodeProbe(FlowSpec):
    @step
    def start(self):
        self.nodes = list(range({nodes!r}))
        self.next(self.measure, foreach="nodes")

    {batch}
    @multinode(**{options!r})
    @step
    def measure(self):
        from metaflow_extensions.multinode.frameworks.torch.torch_probe import measure

        self.figures = measure(current.multinode, {megabytes!r})
        self.next(self.join)

    @step
    def join(self, inputs):
        with open("figures.json", "w") as file:
            json.dump(inputs[0].figures, file)
        self.next(self.end)

    @step
    def end(self):
        pass


if __name__ == "__main__":
    MultinodeProbe()
"""
HANG_SECONDS = 300
# AWS's own images with torch, libfabric and aws-ofi-nccl.
IMAGE = "public.ecr.aws/deep-learning-containers/pytorch:2.13-cu133-amzn2023"
# The last with CUDA 12.6, which the V100 needs. AWS no longer patches it.
V100_IMAGE = "public.ecr.aws/deep-learning-containers/pytorch-training:2.6.0-gpu-py312-cu126-ubuntu22.04-ec2"


def default_instance_type(queue: str | None) -> str | None:
    """That of the given queue, or of the profile's first pool. p3 comes last, since EC2 is retiring it."""
    names = [name for name, queues in settings.queues().items() if queue in (None, *queues)]
    return min(names, key=lambda name: name.startswith("p3"), default=None)


def default_image(instance_type: str | None) -> str | None:
    """None leaves the choice to a profile that names an image, unless that cannot run on the type."""
    configured = settings.setting("IMAGE", config.BATCH_CONTAINER_IMAGE)
    if is_too_new_for(configured or IMAGE, instance_type):
        return V100_IMAGE
    return None if configured else IMAGE


def flow_source(
    nodes: int, megabytes: int | None, options: dict[str, Any], batch: dict[str, Any] | None
) -> str:
    """`batch` is None for a gang on this machine."""
    options = _given(options) | {"hang_timeout": HANG_SECONDS}
    decorator = "" if batch is None else f"@batch(**{_given(batch)!r})"
    return FLOW.format(nodes=nodes, megabytes=megabytes, options=options, batch=decorator)


def run(source: str, *, on_batch: bool) -> dict[str, Any]:
    if on_batch and not config.DATASTORE_SYSROOT_S3:
        raise GangError(
            "no S3 datastore is set. Set METAFLOW_PROFILE to your AWS profile for Metaflow, or add --local"
        )
    where = ["--datastore=s3"] if on_batch else ["--datastore=local", "--metadata=local"]
    # The flow has no packages of its own, and only its gang may go to Batch.
    env = os.environ | {"METAFLOW_DEFAULT_DECOSPECS": "", "METAFLOW_DEFAULT_ENVIRONMENT": "local"}
    with tempfile.TemporaryDirectory(prefix="multinode-probe-") as folder:
        Path(folder, ".metaflow").mkdir()
        Path(folder, "probe.py").write_text(source)
        command = [sys.executable, "probe.py", "--no-pylint", *where, "run"]
        # The flow must live to end its job, and Ctrl-C reaches it from the terminal. Set first: a script's
        # background job ignores SIGINT, which the flow would inherit.
        signal.signal(signal.SIGINT, lambda *_: None)
        with subprocess.Popen(command, cwd=folder, env=env, stdout=sys.stderr) as flow:
            signal.signal(signal.SIGTERM, lambda *_: flow.send_signal(signal.SIGINT))
        if flow.returncode:
            raise GangError("the probe's flow did not finish, for the reason above")
        return dict(json.loads(Path(folder, "figures.json").read_text()))


def report(figures: dict[str, Any]) -> str:
    return (
        f"Gang           {figures['ranks']} ranks on {figures['nodes']} nodes ({figures['device']})\n"
        f"Transport      {', '.join(figures['transports'])}\n"
        f"Latency        {figures['latency_us']:.0f} us for an all-reduce of 4 bytes\n"
        f"Bus bandwidth  {figures['bus_gb_per_s']:.3g} GB/s for an all-reduce of {figures['megabytes']} MB"
    )


def require_efa_in_use(figures: dict[str, Any]) -> None:
    is_slow = any("sockets" in each or "provider" in each for each in figures["transports"])
    if figures["has_efa"] and figures["nodes"] > 1 and is_slow:
        raise GangError(
            "the nodes have EFA, and NCCL did not use it. Use an image with libfabric and aws-ofi-nccl, "
            "and run `metaflow multinode doctor`"
        )


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
