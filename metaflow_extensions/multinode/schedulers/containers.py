"""What remote schedulers share: how a node's container is started, told what to do, and ends."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import internals, settings
from ..gang.plain import revive
from ..gang.spec import GangSpec
from ..storage.s3 import split_s3_url
from ..tasks.logs.console import Console
from ..tasks.node_runner import NodeRunner, Site
from . import file_tree

INSTRUCTIONS_VARIABLE = "METAFLOW_MULTINODE_ORDER"
INSTRUCTIONS_TO_COME = "s3://DATASTORE/INSTRUCTIONS"
SETUP_LOG_VARIABLE = "MFLOG_STDOUT"
START_VARIABLE = "MULTINODE_START"


def container_command(setup: Sequence[str], python: str, module: str) -> list[str]:
    """Ends in `exec`: bash would not pass SIGTERM on. Nothing in it comes from a run or a parameter."""
    variables = f'PYTHONUNBUFFERED=x {SETUP_LOG_VARIABLE}="$PWD/.setup.log" {START_VARIABLE}=$(date +%s)'
    start = ["trap 'exit 143' TERM", f"export {variables}"]
    # An entry point that is `eval "$@"`, as in AWS's own images, gives `bash -c` the first word alone.
    return ["bash", "-c", " && ".join(["true", *start, *setup, f"exec {python} -m {module}"])]


def store_instructions(flow_datastore: Any, instructions: dict[str, Any]) -> str:
    """What a container needs to know travels through the datastore, and its job has only the URL."""
    url: str = flow_datastore.save_data([json.dumps(instructions).encode()], len_hint=1)[0][0]
    return url


def own_instructions() -> dict[str, Any]:
    bucket, key = split_s3_url(os.environ.pop(INSTRUCTIONS_VARIABLE))
    return dict(json.load(internals.s3_client().get_object(Bucket=bucket, Key=key)["Body"]))


def own_spec(instructions: dict[str, Any]) -> GangSpec:
    """Call once: it moves to the working directory that the flow was started in."""
    spec = revive(GangSpec, instructions["spec"])
    script, *options = spec.step.flow_command
    spec = replace(spec, step=replace(spec.step, flow_command=[str(file_tree.enter() / script), *options]))
    return replace(spec, hardware=None) if settings.is_rehearsal() else spec


def set_up_site(machine: int, metadata_variables: dict[str, str], **place: Any) -> Site:
    """Call once. `metadata_variables` has the variable behind each field of the task's metadata."""
    # AWS's images say INFO in /etc/nccl.conf, which a variable overrides. That is pages for each rank.
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    env, setup_log = os.environ, Path(os.environ.pop(SETUP_LOG_VARIABLE))
    return Site(
        machines=[machine],
        in_container=True,
        ignore_gpus=settings.is_rehearsal(),
        task_metadata={field: env[name] for field, name in metadata_variables.items() if name in env},
        log_beginning=setup_log.read_bytes() if setup_log.exists() else b"",
        **place,
    )


def report_failure(runner: NodeRunner, spec: GangSpec, console: Console) -> None:
    """How the container's node ended, for its log and for the launcher."""
    (machine,) = runner.site.machines
    if runner.stop_reason:
        console.say(f"The node stopped: {runner.stop_reason}.")
    elif end := runner.ends.get(machine):
        if end.kind == "setup":
            console.say(end.report("The node could not start"))
        if end.kind != "outage" and (node := runner.nodes.get(machine, machine)) < spec.num_nodes:
            runner.records.record_end(node, end, machine)
