"""Under `step-functions create`: a gang's state runs a small launcher job. The rest is Metaflow's own."""

import os
import platform
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from metaflow import metaflow_config as config

from ... import internals, settings
from ...gang.errors import GangError
from ...gang.options import Options
from ...gang.spec import GangSpec
from ...internals import find_decorator
from ..batch import job_template
from ..batch.api import AccessDenied, Throttled
from ..batch.preflight import CHOOSE_A_QUEUE, check_launcher_queue
from ..batch.queues import Catalogue
from ..batch.request import (
    MAX_GANG_OVERRIDES_CHARACTERS,
    MAX_NODES,
    JobTemplate,
    check_overrides,
    size_of,
    submit_request,
)
from ..batch.step_preflight import require_aws
from ..containers import INSTRUCTIONS_VARIABLE, container_command, store_instructions
from ..steps import blaming, describe_step, gang_options
from . import launcher_job as launcher
from .guard import FOR_NODES

# No execution lasts longer, so the gang's wait for capacity can never run into it.
LAUNCHER_TIMEOUT = 366 * 24 * 3600
# What Metaflow tells a deployed task about its deployment.
INHERITED_VARIABLES = (
    "METAFLOW_FLOW_NAME",
    "METAFLOW_STEP_NAME",
    "METAFLOW_PRODUCTION_TOKEN",
    "METAFLOW_OWNER",
    "METAFLOW_RUNTIME_NAME",
    "METAFLOW_VERSION",
    "SFN_STATE_MACHINE",
    "USER",
)
# Leaves room for the instructions' URL, and for the values that an execution fills in.
MAX_CARRYING_CHARACTERS = MAX_GANG_OVERRIDES_CHARACTERS - 300
LONGEST_RUN_ID = "sfn-" + "x" * 80
LONGEST_JOB_ID = "x" * 36


def before_command(command: list[str]) -> None:
    require_aws(command)
    if "create" in command:
        internals.compile_gangs_with(compile_job)


def compile_job(compiler: Any, node: Any, stock_job: Callable[[list[Any]], Any]) -> Any:
    """The Batch job of any step in a flow that has a gang."""
    with blaming(node.name):
        if options := gang_options(getattr(compiler.flow, node.name)):
            return _launcher_job(compiler, node, options, stock_job)
        job = stock_job(node.decorators)
        # Batch would say so only at run time, which for a later step is after the training.
        fix = "Move large values out of @environment and the parameters' defaults"
        if not compiler.compress_state_machine:
            fix = f"Deploy with --compress-state-machine. If that is not enough: {fix.lower()}"
        check_overrides(job.payload["containerOverrides"], fix)
        return job


def _launcher_job(compiler: Any, node: Any, options: Options, stock_job: Callable[[list[Any]], Any]) -> Any:
    step = getattr(compiler.flow, node.name)
    choices = job_template.register_choices(
        step, options, job_template.candidates(step.decorators, options), internals.warn
    )
    decorator = _launcher_decorator(compiler, step)
    job = stock_job([decorator])
    job.payload.update(Catalogue().share(decorator.attributes["queue"]))
    overrides = job.payload["containerOverrides"]
    package = internals.compiled_package(compiler)
    inherited = {v["name"]: v["value"] for v in overrides["environment"] if v["name"] in INHERITED_VARIABLES}
    template = job_template.build_template(
        step, choices, package, user="SFN", extra_environment=inherited, extra_tags=compiler.aws_batch_tags
    )

    overrides["command"] = container_command(internals.setup_commands(package), "python", launcher.__name__)
    carried = _carry_variables(job.payload, template.environment)
    job.environment_variable(
        INSTRUCTIONS_VARIABLE, _store_instructions(compiler, node, options, template, carried)
    )
    check_overrides(overrides, "Shorten the flow's name, its tags or METAFLOW_SERVICE_HEADERS")
    job.payload["timeout"] = {"attemptDurationSeconds": LAUNCHER_TIMEOUT}
    job.payload["retryStrategy"] = {
        "attempts": launcher.MAX_STARTS,
        "evaluateOnExit": [{"onExitCode": str(launcher.EXIT_FOR_GOOD), "action": "EXIT"}],
    }
    return job


def _carry_variables(payload: dict[str, Any], variables: dict[str, str]) -> list[str]:
    """Put the nodes' variables into the launcher's job, and return the names of those in its environment.

    Any of them may hold a credential, which all readers of the datastore would see in the instructions. The
    largest may have to be parameters of the job, which do not count towards the size of its environment.
    """
    overrides = payload["containerOverrides"]
    own, carried = {each["name"]: each.get("value") for each in overrides["environment"]}, []
    for name, value in sorted(variables.items(), key=lambda item: len(item[1])):
        if own.get(name) != value:
            entry = {"name": FOR_NODES + name, "value": value}
            if size_of(overrides) + size_of(entry) > MAX_CARRYING_CHARACTERS:
                payload["parameters"][FOR_NODES + name] = value
                continue
            overrides["environment"].append(entry)
        carried.append(name)
    return carried


def _store_instructions(
    compiler: Any, node: Any, options: Options, template: JobTemplate, carried: list[str]
) -> str:
    """All that the launcher knows of the flow. Returns its URL."""
    step = getattr(compiler.flow, node.name)
    spec = describe_step(
        step,
        node.out_funcs[0],
        options,
        script=os.path.basename(sys.argv[0]),
        top_level_options=internals.top_level_options(internals.command_state(), step),
        tags=compiler.tags or (),
        namespace=compiler.namespace,
    )
    (parent_step,) = node.in_funcs
    instructions = {
        "step": asdict(spec),
        "plan": asdict(replace(template, environment={})),
        "carried": carried,
        "in_parameters": [name for name in template.environment if name not in carried],
        "parent_step": parent_step,
    }
    url = store_instructions(compiler.flow_datastore, instructions)
    # Build the largest request that any execution can lead to, so that it is refused now and not then.
    submit_request(template, GangSpec(spec, LONGEST_RUN_ID, LONGEST_JOB_ID, "", num_nodes=MAX_NODES), 0, url)
    return url


def _launcher_decorator(compiler: Any, step: Any) -> Any:
    """The @batch of the launcher. Of the step's own, it takes only the tags."""
    if not (queue := settings.setting("LAUNCHER_QUEUE", config.BATCH_JOB_QUEUE)):
        raise GangError(f"the gang's launcher has no queue. {CHOOSE_A_QUEUE}")
    if not (role := settings.setting("LAUNCHER_ROLE", config.ECS_S3_ACCESS_IAM_ROLE)):
        raise GangError("the gang's launcher has no role. Set METAFLOW_MULTINODE_LAUNCHER_ROLE")
    cpu = settings.launcher_cpu()
    try:
        check_launcher_queue(Catalogue(), queue, cpu, internals.warn)
    except (AccessDenied, Throttled) as error:
        internals.warn(f"The launcher's queue was not checked: {error}.")
    python = ".".join(platform.python_version_tuple()[:2])
    return internals.batch_decorator(
        compiler,
        step.__name__,
        queue=queue,
        image=settings.setting("LAUNCHER_IMAGE", f"python:{python}-slim"),
        iam_role=role,
        cpu=cpu,
        memory=settings.launcher_memory(),
        aws_batch_tags=find_decorator(step.decorators, "batch").attributes["aws_batch_tags"],
    )
