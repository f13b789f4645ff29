"""What is known of a gang's job before a run, and the SubmitJob request that it becomes. Pure."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...gang.errors import GangError
from ...gang.spec import GangSpec, Hardware
from ..containers import INSTRUCTIONS_TO_COME, INSTRUCTIONS_VARIABLE

MAX_NODES = 1000
MAX_REQUEST_BYTES = 30 * 1024
# Batch accepts a job whose overrides are longer, and fails it once it has found the instances.
MAX_OVERRIDES_CHARACTERS = 8192
# ECS counts the variables that Batch adds too: a job of 7,765 characters is reported to have failed.
MAX_GANG_OVERRIDES_CHARACTERS = 7400
MAX_TAGS = 50


@dataclass(frozen=True)
class Limit:
    """A number of vCPUs that a gang's instances cannot exceed together."""

    name: str
    fix: str  # how to raise it
    vcpus: int
    vcpus_per_node: int

    @property
    def nodes(self) -> int:
        return self.vcpus // self.vcpus_per_node


def excess(limits: Sequence[Limit], num_nodes: int) -> str:
    """The limits that a gang exceeds, each with the number to ask for. Empty if it fits."""
    return ", and ".join(
        f"{limit.name} holds {limit.nodes} of these nodes "
        f"({limit.fix} from {limit.vcpus} to at least {num_nodes * limit.vcpus_per_node} vCPUs)"
        for limit in limits
        if num_nodes > limit.nodes
    )


@dataclass(frozen=True)
class Choice:
    """One instance type in one queue, and so in one zone: where and as what to ask for the nodes."""

    queue: str
    definition: str
    instance_type: str | None
    hardware: Hardware
    limits: list[Limit] = field(default_factory=list)  # those that could be read
    share: dict[str, Any] = field(default_factory=dict)  # SubmitJob's fields for a fair-share queue
    capacity_block: str | None = None
    price: float | None = None  # dollars a node-hour

    @property
    def machines(self) -> str:
        return f"{self.instance_type or 'any instance type'} on queue {self.queue}"


@dataclass(frozen=True)
class JobTemplate:
    choices: list[Choice]
    command: list[str]
    environment: dict[str, str]
    user: str
    metaflow_version: str
    timeout: int
    tags: dict[str, str]
    tags_name_the_run: bool

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "JobTemplate":
        choices: list[dict[str, Any]] = [
            {**c, "hardware": Hardware(**c["hardware"]), "limits": [Limit(**each) for each in c["limits"]]}
            for c in data["choices"]
        ]
        fields: dict[str, Any] = {**data, "choices": [Choice(**choice) for choice in choices]}
        return cls(**fields)


def job_name_prefix(template: JobTemplate, spec: GangSpec) -> str:
    """Shared by all of a gang's jobs, and by no other. `batch list` looks for the user and the flow in it."""
    step = spec.step
    readable = f"{template.user}-{step.flow_name}-{spec.run_id}-{step.name}-{spec.control_task_id}"
    digest = hashlib.sha256(f"{step.datastore_root} {readable}".encode()).hexdigest()[:12]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', readable).lstrip('_-')[:106]}-{digest}-"


def job_name(template: JobTemplate, spec: GangSpec, choice_index: int) -> str:
    return f"{job_name_prefix(template, spec)}{spec.attempt}-{choice_index}"


def usable_choices(
    template: JobTemplate, spec: GangSpec, warn: Callable[[str], None] = lambda _: None
) -> list[int]:
    """The indexes of the choices that can hold the gang."""
    machines, spares = spec.num_machines, spec.step.options.spare_nodes
    size = f"the foreach has {spec.num_nodes} items" + (f" and spare_nodes is {spares}" if spares else "")
    if machines > MAX_NODES:
        raise GangError(
            f"{size}, and a Batch job has at most {MAX_NODES} nodes. Give each item more of the work"
        )
    reasons = [excess(choice.limits, machines) for choice in template.choices]
    if all(reasons):
        raise GangError(
            f"{size}, which would wait for ever: {'; '.join(dict.fromkeys(reasons))}. "
            "Raise that, or use fewer items"
        )
    for choice, reason in zip(template.choices, reasons, strict=True):
        if reason:
            warn(f"{choice.machines} is passed over for {machines} nodes, because {reason}.")
    return [index for index, reason in enumerate(reasons) if not reason]


def submit_request(
    template: JobTemplate, spec: GangSpec, choice_index: int, instructions_url: str = INSTRUCTIONS_TO_COME
) -> dict[str, Any]:
    """The rest of what nodes need is at `instructions_url`, so that any gang's request is of one size."""
    choice = template.choices[choice_index]
    run_id = spec.run_id.removeprefix("sfn-")
    environment = template.environment | {"METAFLOW_RUN_ID": run_id, INSTRUCTIONS_VARIABLE: instructions_url}
    overrides = {
        "command": template.command,
        "environment": [{"name": name, "value": value} for name, value in environment.items()],
    }
    names = {
        "metaflow.flow_name": spec.step.flow_name,
        "metaflow.run_id": run_id,
        "metaflow.step_name": spec.step.name,
        "metaflow.user": template.user,
        "metaflow.version": template.metaflow_version,
    }
    tags = (
        {"app": "metaflow"} | {k: _tag_value(v) for k, v in names.items()}
        if template.tags_name_the_run
        else {}
    )
    tags |= template.tags
    request = {
        "jobName": job_name(template, spec, choice_index),
        "jobQueue": choice.queue,
        "jobDefinition": choice.definition,
        "parameters": names
        | {"metaflow.task_id": spec.control_task_id, "metaflow.retry_count": str(spec.attempt)},
        "nodeOverrides": {
            "numNodes": spec.num_machines,
            "nodePropertyOverrides": [{"targetNodes": "0:", "containerOverrides": overrides}],
        },
        "timeout": {"attemptDurationSeconds": template.timeout},
        **({"tags": tags} if tags else {}),
        **choice.share,
    }
    fix = "Move large values out of @environment, into a Config or @secrets"
    check_overrides(overrides, fix, MAX_GANG_OVERRIDES_CHARACTERS)
    _check_request(request, environment)
    return request


def size_of(overrides: dict[str, Any]) -> int:
    return len(json.dumps(overrides, separators=(",", ":")))


def check_overrides(overrides: dict[str, Any], fix: str, limit: int = MAX_OVERRIDES_CHARACTERS) -> None:
    if (size := size_of(overrides)) > limit:
        raise GangError(
            f"the job's command and environment take {size} characters, and Batch allows {limit}. {fix}"
        )


def _check_request(request: dict[str, Any], environment: dict[str, str]) -> None:
    if reserved := [name for name in environment if name.startswith("AWS_BATCH")]:
        raise GangError(f"Batch keeps the variable {reserved[0]} for itself. Remove it from @environment")
    if (count := len(request.get("tags", {}))) > MAX_TAGS:
        raise GangError(f"the job has {count} tags, and Batch allows {MAX_TAGS}. Give fewer aws_batch_tags")
    if (size := len(json.dumps(request))) > MAX_REQUEST_BYTES:
        raise GangError(
            f"the job's request takes {size} bytes, and Batch allows {MAX_REQUEST_BYTES}. "
            "Shorten aws_batch_tags or @environment"
        )


def _tag_value(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9 +\-=._:/@]", "_", text)[:256]
