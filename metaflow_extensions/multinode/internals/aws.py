"""Metaflow's code package, @batch and compiler for Step Functions."""

import atexit
import copy
import os
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import metaflow

from .commands import command_state
from .decorators import find_decorator

# Of a code package: on the path of every step that runs from it.
IMPORTED_FOLDER = Path(".mf_code")
UV_SETTINGS = ".multinode/uv.sh"


@dataclass(frozen=True)
class CodePackage:
    url: str
    sha: str
    metadata: str


def uploaded_package(decorator: Any) -> CodePackage:
    """`decorator` is @batch or @kubernetes."""
    return CodePackage(decorator.package_url, decorator.package_sha, decorator.package_metadata)


def upload_package() -> CodePackage:
    """That of the run, as @batch uploads it."""
    state = command_state()
    ((url, sha),) = state.flow_datastore.save_data([state.package.blob], len_hint=1)
    return CodePackage(url, sha, state.package.package_metadata)


def packaged_files() -> list[tuple[str, str]]:
    """The user's files in the run's code package, each as its path and its name there."""
    return list(command_state().package.user_tuples())


def variables_once_unpacked(package: CodePackage, directory: str) -> dict[str, str]:
    """A name that ends in a colon is set, and any other gets its value put in front."""
    from metaflow.package import MetaflowPackage

    return dict(MetaflowPackage.get_post_extract_env_vars(package.metadata, dest_dir=directory))


def aws_client(service: str, **config: Any) -> Any:
    from botocore.config import Config
    from metaflow.plugins.aws.aws_client import get_aws_client

    return get_aws_client(service, client_params={"config": Config(**config)})


def in_default_registry(image: str) -> str:
    """As @batch completes the name of an image."""
    from metaflow.metaflow_config import BATCH_CONTAINER_REGISTRY as registry
    from metaflow.plugins.aws.aws_utils import get_docker_registry

    return f"{registry.rstrip('/')}/{image}" if registry and not get_docker_registry(image) else image


def s3_client(connections: int = 10, **overrides: Any) -> Any:
    """`overrides` are options of its Config that go before the user's."""
    from metaflow.metaflow_config import DATATOOLS_CLIENT_PARAMS
    from metaflow.plugins.datatools.s3.s3util import get_s3_client

    # Metaflow turns the dictionary of `config` into an object, in place, when it first makes a client.
    given = DATATOOLS_CLIENT_PARAMS.get("config", {})
    options = given if isinstance(given, dict) else given._user_provided_options
    config = {"max_pool_connections": connections} | options | overrides
    return get_s3_client(s3_client_params=DATATOOLS_CLIENT_PARAMS | {"config": config})[0]


def is_packaged(name: Path) -> bool:
    """Whether Metaflow itself packs the file of that name, relative to the flow file's folder."""
    from metaflow.package import DEFAULT_SUFFIXES_LIST
    from metaflow.packaging_sys.utils import suffix_filter

    has_suffix = suffix_filter([*command_state().package_suffixes, *DEFAULT_SUFFIXES_LIST])
    return has_suffix(name.name) and not any(folder.startswith(".") for folder in name.parent.parts)


def add_to_code_package(more: Callable[[set[str]], Mapping[str, Path | bytes]]) -> None:
    """Given the names of the user's files in the package, `more` gives further files or contents by name."""
    from metaflow.package import MetaflowPackage

    stock_files, contents = MetaflowPackage._user_code_tuples, tempfile.TemporaryDirectory()
    atexit.register(contents.cleanup)

    def with_more(package: Any) -> list[tuple[str, str]]:
        files = list(stock_files(package))
        for name, source in more({name for _, name in files}).items():
            path = Path(contents.name, str(len(files))) if isinstance(source, bytes) else source
            if isinstance(source, bytes):
                path.write_bytes(source)
            files.append((str(path), name))
        return files

    MetaflowPackage._user_code_tuples = with_more


def uv_files() -> list[Path]:
    """Under --environment=uv, the project's pyproject.toml and uv.lock."""
    environment = command_state().environment
    found = environment.add_to_package() if environment.TYPE == "uv" else ()
    return sorted((Path(path) for path, *_ in found), key=lambda path: path.name)


def uv_project_at(folder: Path) -> dict[str, bytes]:
    """What to add to a code package, so that uv takes that folder of it for the project."""
    variables = f'UV_PROJECT="$PWD"/{shlex.quote(str(folder))} UV_PROJECT_ENVIRONMENT="$PWD"/.venv'
    return {UV_SETTINGS: os.fsencode(f"export {variables}\n")}


def heed_uv_project(environment: Any) -> None:
    """In every command, since `batch step` writes an ordinary step's set-up in a process of its own."""
    if environment.TYPE == "uv":
        stock, first = (
            type(environment).bootstrap_commands,
            f"if [ -f {UV_SETTINGS} ]; then . {UV_SETTINGS}; fi",
        )
        environment.bootstrap_commands = lambda *arguments: [first, *stock(environment, *arguments)]


def setup_commands(package: CodePackage, environment: Any = None, step_name: str | None = None) -> list[str]:
    """Shell commands that fetch the code package and, given a step, build its environment."""
    from metaflow.metaflow_environment import MetaflowEnvironment
    from metaflow.mflog import BASH_FLUSH_LOGS

    environment = environment or MetaflowEnvironment(None)
    commands = environment.get_package_commands(package.url, "s3", package.metadata)
    if step_name:
        commands += environment.bootstrap_commands(step_name, "s3")
    # Our entry point stores these logs. Metaflow writes its commands for the inside of double quotes.
    return [
        "flush_mflogs(){ :; }" if command == BASH_FLUSH_LOGS else shlex.split(f'"{command}"')[0]
        for command in commands
    ]


def put_on_batch(state: Any, step: Any) -> None:
    metaflow.batch(step)
    batch = find_decorator(step.decorators, "batch")
    batch.external_init()
    context = (state.environment, state.flow_datastore, state.logger)
    batch.step_init(state.flow, state.graph, step.__name__, step.decorators, *context)


def batch_decorator(compiler: Any, step_name: str, **attributes: Any) -> Any:
    """A @batch that is ready to be compiled, though no step carries it."""
    from metaflow.plugins.aws.batch.batch_decorator import BatchDecorator

    decorator = BatchDecorator(attributes, statically_defined=True)
    decorator.external_init()
    decorator.step_init(
        compiler.flow, compiler.graph, step_name, [], compiler.environment, compiler.flow_datastore, None
    )
    return decorator


def record_join_inputs(foreach_task_id: str, task_ids: Sequence[str]) -> None:
    """Replaces what is there: a redriven execution has a new launcher, and the old one's ids must go."""
    from metaflow.metaflow_config import SFN_DYNAMO_DB_TABLE

    aws_client("dynamodb").update_item(
        TableName=SFN_DYNAMO_DB_TABLE,
        Key={"pathspec": {"S": foreach_task_id}},
        UpdateExpression="SET parent_task_ids_for_foreach_join = :ids",
        # One element, because DynamoDB returns a set in any order. The join puts commas between them anyway.
        ExpressionAttributeValues={":ids": {"SS": [",".join(task_ids)]}},
    )


def compile_gangs_with(build_job: Callable[[Any, Any, Callable[[Any], Any]], Any]) -> None:
    """Have `build_job(compiler, node, stock_job)` make each step's Batch job for Step Functions.

    `stock_job(decorators)` is the job that Metaflow would make if the step had those decorators.
    A job's share and priority, which Metaflow would drop, reach its state.
    """
    from metaflow.plugins.aws.step_functions import step_functions, step_functions_cli
    from metaflow.plugins.aws.step_functions.step_functions import State, StepFunctions
    from metaflow.util import to_pascalcase

    class StateWithShare(State):
        def batch(self, job: Any) -> Any:
            fields = ("shareIdentifier", "schedulingPriorityOverride")
            share = {field: job.payload[field] for field in fields if field in job.payload}
            super().batch(job).payload["Parameters"].update(to_pascalcase(share))
            return self

    class StepFunctionsWithGangs(StepFunctions):
        def _batch(self, node: Any) -> Any:
            def stock_job(decorators: Any) -> Any:
                stand_in = copy.copy(node)
                stand_in.decorators = decorators
                return StepFunctions._batch(self, stand_in)

            return build_job(self, node, stock_job)

    step_functions.State = StateWithShare
    step_functions_cli.StepFunctions = StepFunctionsWithGangs


def compiled_package(compiler: Any) -> CodePackage:
    return CodePackage(compiler.code_package_url, compiler.code_package_sha, compiler.code_package_metadata)
