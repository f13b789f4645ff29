"""Reads @batch, @resources, @environment and the Metaflow configuration into a template of the gang's job."""

import json
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from metaflow import metaflow_config as config

from ... import internals, settings
from ...gang.errors import GangError
from ...gang.options import Options
from ...gang.spec import Hardware
from ...internals import find_decorator
from ..containers import container_command
from ..instance_types import InstanceType
from . import instances, step_preflight
from .api import BatchApi
from .definition import SCRATCH, Container, job_definition
from .prices import price_of
from .queues import Catalogue
from .request import Choice, JobTemplate

CONTAINER_MODULE = "metaflow_extensions.multinode.schedulers.batch.container"


@dataclass(frozen=True)
class Candidate:
    """What one entry of `instance_type` asks of one of its queues."""

    queue: str
    container: Container


def candidates(decorators: list[Any], options: Options) -> list[Candidate]:
    """In order of preference: all the queues of one type come before the next type."""
    batch = find_decorator(decorators, "batch")
    chosen = internals.user_defined(batch)
    if resources := find_decorator(decorators, "resources"):
        chosen |= internals.user_defined(resources)
    types: list[InstanceType | None] = [instances.look_up(name) for name in options.instance_type]
    return [
        Candidate(queue, _container(batch.attributes, chosen, instance))
        for instance in types or [None]
        for queue in _queues(batch.attributes, chosen, instance)
    ]


def checked_choices(
    step: Any, options: Options, wanted: list[Candidate], warn: Callable[[str], None]
) -> list[tuple[Choice, Container]]:
    """Leaves out what could never run. Each choice names a job definition that is not yet registered."""
    names = [job_definition(candidate.container)["jobDefinitionName"] for candidate in wanted]
    all_limits = step_preflight.check_step(step, options, [(c.queue, c.container) for c in wanted], warn)
    catalogue, choices = Catalogue(), []
    for candidate, name, limits in zip(wanted, names, all_limits, strict=True):
        queue, asked = candidate.queue, candidate.container
        if limits is not None:
            scratch = SCRATCH if asked.gets_scratch else None
            hardware = Hardware(asked.gpus, asked.efa_devices, asked.shared_memory_mib, scratch)
            share, block = catalogue.share(queue), catalogue.capacity_block(queue, asked.instance_type)
            choice = Choice(queue, name, asked.instance_type, hardware, limits, share, block)
            choices.append((replace(choice, price=price_of(asked.instance_type)), asked))
    return choices


def register_choices(
    step: Any, options: Options, wanted: list[Candidate], warn: Callable[[str], None]
) -> list[Choice]:
    choices, api = checked_choices(step, options, wanted, warn), BatchApi()
    return [replace(choice, definition=api.register(job_definition(asked))) for choice, asked in choices]


def build_template(
    step: Any,
    choices: list[Choice],
    package: internals.CodePackage,
    *,
    user: str,
    extra_environment: dict[str, str] | None = None,
    extra_tags: dict[str, str] | None = None,
) -> JobTemplate:
    environment, batch = internals.command_state().environment, find_decorator(step.decorators, "batch")
    python = environment.executable(step.__name__, batch.attributes["executable"])
    variables = _metaflow_environment(package, user, batch.attributes) | (extra_environment or {})
    if declared := find_decorator(step.decorators, "environment"):
        variables |= declared.attributes["vars"]
    return JobTemplate(
        choices=choices,
        command=container_command(
            internals.setup_commands(package, environment, step.__name__), python, CONTAINER_MODULE
        ),
        environment={name: str(value) for name, value in variables.items() if value is not None},
        user=user,
        metaflow_version=environment.get_environment_info()["metaflow_version"],
        timeout=int(batch.run_time_limit),
        tags=(extra_tags or {}) | batch.attributes["aws_batch_tags"],
        tags_name_the_run=bool(config.BATCH_EMIT_TAGS),
    )


def _queues(batch: dict[str, Any], chosen: set[str], instance: InstanceType | None) -> list[str]:
    by_type = settings.queues().get(instance.name) if instance and "queue" not in chosen else None
    if not (by_type or batch["queue"]):
        raise GangError(
            "no Batch queue is set. Give @batch(queue=...), or map the instance type to a queue in "
            "METAFLOW_MULTINODE_QUEUES"
        )
    return by_type or [str(batch["queue"])]


def _container(batch: dict[str, Any], chosen: set[str], instance: InstanceType | None) -> Container:
    """A node has its instance to itself, so it gets all of it except where the user said otherwise."""
    if not batch["iam_role"]:
        raise GangError("no job role is set. Set METAFLOW_ECS_S3_ACCESS_IAM_ROLE, or @batch(iam_role=...)")
    if batch["ephemeral_storage"]:
        raise GangError("ephemeral_storage is for Fargate. Set the disk's size in the pool's launch template")

    def amount(name: str, of_instance: str = "", least: int = 0) -> int | None:
        is_users = name in chosen and batch[name] is not None
        value = getattr(instance, of_instance) if instance and of_instance and not is_users else batch[name]
        try:
            if value is not None and math.ceil(float(value)) < least:
                raise ValueError
            return None if value is None else math.ceil(float(value))
        except (TypeError, ValueError, OverflowError):
            raise GangError(
                f"@batch({name}=...) must be a number of at least {least}, not {value!r}"
            ) from None

    memory = amount("memory", "usable_memory_mib", least=1) or 0
    has_tmpfs = batch["use_tmpfs"] or batch["tmpfs_size"]
    default_image = None if "image" in chosen else settings.setting("IMAGE")
    return Container(
        image=internals.in_default_registry(default_image) if default_image else batch["image"],
        job_role=batch["iam_role"],
        vcpus=amount("cpu", "vcpus", least=1) or 0,
        memory_mib=memory,
        # Docker's 64 MiB kills data loader workers. This is a ceiling, not a reservation.
        shared_memory_mib=amount("shared_memory", least=1) or memory // 2,
        gpus=amount("gpu", "gpus") or 0,
        instance_type=instance.name if instance else None,
        efa_devices=amount("efa", "efa_interfaces") or 0,
        neuron_devices=amount("inferentia") or 0,
        execution_role=batch["execution_role"] if "execution_role" in chosen else None,
        privileged=batch.get("privileged") in (True, "True"),  # Metaflow 2.19.0 lacks it
        max_swap_mib=amount("max_swap"),
        swappiness=amount("swappiness"),
        tmpfs_mib={batch["tmpfs_path"]: amount("tmpfs_size", least=1) or memory // 2} if has_tmpfs else {},
        host_volumes=[(source, path or source) for source, path in _pairs(batch["host_volumes"])],
        efs_volumes=[(source, path or f"/mnt/{source}") for source, path in _pairs(batch["efs_volumes"])],
        log_driver=batch["log_driver"],
        log_options=dict(_pairs(batch["log_options"])),
    )


def _pairs(given: str | list[str] | None) -> list[tuple[str, str]]:
    """@batch takes "left:right", or a list of them."""
    return [item.partition(":")[::2] for item in ([given] if isinstance(given, str) else given or [])]


def _metaflow_environment(package: internals.CodePackage, user: str, batch: dict[str, Any]) -> dict[str, Any]:
    """What Metaflow gives any task on Batch."""
    passed_on = (
        "DATASTORE_SYSROOT_S3",
        "DATATOOLS_S3ROOT",
        "CARD_S3ROOT",
        "DEFAULT_METADATA",
        "OTEL_ENDPOINT",
        "OTEL_SERVICE_NAME",
        "DEFAULT_SECRETS_BACKEND_TYPE",
        "AWS_SECRETS_MANAGER_DEFAULT_REGION",
        "S3_SERVER_SIDE_ENCRYPTION",
        "S3_ENDPOINT_URL",
    )
    has_tmpfs = batch["use_tmpfs"] or batch["tmpfs_size"]
    return {
        **{f"METAFLOW_{name}": getattr(config, name, None) for name in passed_on},
        **internals.configuration_for_containers(),
        "AWS_DEFAULT_REGION": BatchApi().client.meta.region_name,
        "METAFLOW_CODE_METADATA": package.metadata,
        "METAFLOW_CODE_SHA": package.sha,
        "METAFLOW_CODE_URL": package.url,
        "METAFLOW_CODE_DS": "s3",
        "METAFLOW_DEFAULT_DATASTORE": "s3",
        "METAFLOW_FLOW_FILENAME": os.path.basename(sys.argv[0]),
        "METAFLOW_RUNTIME_ENVIRONMENT": "aws-batch",
        "METAFLOW_SERVICE_URL": config.SERVICE_INTERNAL_URL,
        "METAFLOW_SERVICE_HEADERS": json.dumps(config.SERVICE_HEADERS),
        "METAFLOW_TEMPDIR": batch["tmpfs_path"] if has_tmpfs and batch["tmpfs_tempdir"] else None,
        "METAFLOW_USER": user,
    }
