"""Every use of a name that Metaflow does not make public, so that an upgrade has one place to break."""

import copy
import io
import json
import os
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import metaflow
from metaflow import current
from metaflow._vendor import click as click
from metaflow.datastore import FlowDataStore
from metaflow.decorators import StepDecorator
from metaflow.exception import MetaflowExceptionWrapper
from metaflow.metadata_provider import MetaDatum
from metaflow.metaflow_config_funcs import from_conf
from metaflow.metaflow_current import Parallel
from metaflow.tuple_util import ForeachFrame

# Here because all else imports this first. A container gets this package without pip's check.
if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(
        "Every step of a flow with @multinode needs Python 3.10 or newer, and this one has "
        f"{sys.version.split()[0]}. Choose another image, or another python in @pypi or @conda."
    )

METAFLOW_DIRECTORY = os.path.dirname(metaflow.__file__) + os.sep
TASK_HOOKS = ("task_pre_step", "task_decorate", "task_post_step", "task_exception", "task_finished")
COMPUTE_DECORATORS = ("batch",)
CONTEXT_HOOKS = ("task_pre_step_ctx", "task_decorate_ctx", "task_step_completed_ctx", "task_finished_ctx")

# Configuration and the command line


def configured(name: str, default: Any) -> Any:
    return from_conf(name, default)


def configuration_for_containers() -> dict[str, str]:
    from metaflow.metaflow_config_funcs import config_values

    return {k: v for k, v in config_values() if k.startswith(("METAFLOW_CONDA_", "METAFLOW_DEBUG_"))}


def command_line() -> list[str]:
    """The flow's command and what follows it, such as ["step-functions", "create"]."""
    context = click.get_current_context(silent=True)
    return list(getattr(context.find_root(), "saved_args", ())) if context else []


def command_state() -> Any:
    """The flow, graph, datastore, metadata provider and environment of the running command."""
    return click.get_current_context().obj


def planted_in_main() -> dict[str, Any]:
    """On import, Metaflow puts its named tuples into `__main__`, where pickle then looks for them."""
    members = vars(sys.modules["__main__"]).items()
    return {name: value for name, value in members if isinstance(value, type) and issubclass(value, tuple)}


def lint_first(check: Callable[[Any], None]) -> None:
    """Add a check of the graph ahead of Metaflow's own."""
    from metaflow.lint import linter

    if check not in linter._checks:
        linter.ensure_fundamentals(linter.check(check))
        linter._checks.insert(0, linter._checks.pop())


def refuse_under_spin(decorator_name: str) -> None:
    """As Metaflow does for @parallel. It would otherwise run the body as if the decorator were not there."""
    from metaflow.metaflow_config import SPIN_DISALLOWED_DECORATORS

    if decorator_name not in SPIN_DISALLOWED_DECORATORS:
        SPIN_DISALLOWED_DECORATORS.append(decorator_name)


def user_defined(decorator: Any) -> set[str]:
    """Only the process that parsed `--with` knows: it hands defaults on as if the user had set them."""
    return set(decorator._user_defined_attributes)


def replace_task_command(cli_args: Any, build: Callable[[list[str], dict[str, Any]], list[str]]) -> None:
    """Call `build(entrypoint, top_level_options)` for the task's command, after every decorator's turn."""
    cli_args.get_args = lambda: build(list(cli_args.entrypoint), dict(cli_args.top_level_options))


def render_options(options: Mapping[str, Any]) -> list[str]:
    """Options as arguments, unquoted, in the way that the runtime passes them to a task."""
    from metaflow.runtime import CLIArgs

    blank = CLIArgs.__new__(CLIArgs)
    blank.entrypoint = blank.commands = blank.command_args = []
    blank.top_level_options, blank.command_options = options, {}
    return [str(argument) for argument in blank.get_args()]


def top_level_options(state: Any, step: Any) -> dict[str, Any]:
    """The options that a step's task needs in a deployed flow."""
    from metaflow.decorators import flow_decorators
    from metaflow.user_configs.config_options import ConfigInput

    decorators = [*step.decorators, *step.wrappers, *step.config_decorators]
    options = {
        "quiet": True,
        "no-pylint": True,
        "metadata": state.metadata.TYPE,
        "environment": state.environment.TYPE,
        "datastore": state.flow_datastore.TYPE,
        "datastore-root": state.flow_datastore.datastore_root,
        "event-logger": state.event_logger.TYPE,
        "monitor": state.monitor.TYPE,
        "with": [d.make_decorator_spec() for d in decorators if not (d.statically_defined or d.inserted_by)],
        "config-value": [
            (parameter.name, ConfigInput.make_key_name(parameter.name))
            for _, parameter in state.flow._get_parameters()
            if parameter.IS_CONFIG_PARAMETER
        ],
    }
    for decorator in flow_decorators(state.flow):
        options.update(decorator.get_top_level_options())
    return options


# Decorators


def find_decorator(decorators: Any, name: str) -> Any:
    return next((decorator for decorator in decorators if decorator.name == name), None)


def merge_with_options(decorator_name: str) -> None:
    """Metaflow drops a `--with` decorator from a step that has one of that name. Have its options win."""
    from metaflow import decorators

    attach = decorators._attach_decorators_to_step

    def attach_or_merge(step: Any, specs: Iterable[str]) -> None:
        for spec in specs:
            present = [decorator for decorator in step.decorators if decorator.name == decorator_name]
            if present and spec.partition(":")[0] == decorator_name:
                given, _ = decorators.extract_step_decorator_from_decospec(spec)
                present[0].override({name: given.attributes[name] for name in user_defined(given)})
            else:
                attach(step, [spec])

    decorators._attach_decorators_to_step = attach_or_merge


def mute(decorator: Any, hooks: Collection[str] = TASK_HOOKS) -> None:
    """Make some of a decorator's task hooks do nothing."""
    for hook in hooks:
        setattr(decorator, hook, getattr(StepDecorator, hook).__get__(decorator))
    if hooks == TASK_HOOKS:
        for hook in CONTEXT_HOOKS:
            setattr(decorator, hook, None)


def replace_body(decorators: Sequence[Any], body: Callable[[], None]) -> None:
    """Have the step's decorators wrap `body` in place of the step's own."""
    first = decorators[0]
    decorate, decorate_in_context = first.task_decorate, getattr(first, "task_decorate_ctx", None)
    first.task_decorate = lambda _, *arguments: decorate(body, *arguments)
    if decorate_in_context:
        first.task_decorate_ctx = lambda step_name, _: decorate_in_context(step_name, body)


def set_current(**members: Any) -> None:
    current._update_env(members)


def set_current_as_compute_decorator_does(decorators: Sequence[Any]) -> None:
    if not (batch := find_decorator(decorators, "batch")):
        return
    attributes = batch.attributes
    # A gang is never on Spot, so the notice never appears.
    set_current(spot_termination_notice="/tmp/spot_termination_notice")
    if not attributes["tmpfs_tempdir"]:
        set_current(tempdir=attributes["tmpfs_path"])


def set_current_parallel(main_ip: str, num_nodes: int, node_index: int, control_task_id: str) -> None:
    set_current(parallel=Parallel(main_ip, num_nodes, node_index, control_task_id), is_parallel=True)


# A foreach as a gang


def start_one_control_task(flow: Any) -> None:
    """Called at the end of a foreach step: the runtime then starts one task, and leaves the rest to it."""
    flow._unbounded_foreach = True


def report_one_split(flow: Any) -> None:
    """Called once the foreach step is stored, for the hook that tells Step Functions how wide to map."""
    flow._foreach_num_splits = 1


def leave_items_unread(step_name: str) -> None:
    """The runtime would unpickle the items for a control task, where their libraries may be missing."""
    from metaflow.runtime import NativeRuntime

    queue = NativeRuntime._queue_task_foreach

    def queue_without_items(runtime: Any, parent: Any, next_steps: list[str]) -> None:
        if next_steps == [step_name]:
            get, items = parent.results.get, parent.results["_foreach_var"]
            parent.results.get = lambda name, default=None: default if name == items else get(name, default)
        queue(runtime, parent, next_steps)

    NativeRuntime._queue_task_foreach = queue_without_items


def keep_inputs_in_order(flow_datastore: Any) -> None:
    """Before 2.19.23, Metaflow hands a join more than four inputs in any order."""
    list_tasks = flow_datastore.get_task_datastores

    def list_in_order(*args: Any, **kwargs: Any) -> list[Any]:
        places = {path.split("/")[2]: i for i, path in enumerate(kwargs.get("pathspecs") or ())}
        return sorted(list_tasks(*args, **kwargs), key=lambda task: places.get(task.task_id, 0))

    flow_datastore.get_task_datastores = list_in_order


def foreach_size(flow_datastore: Any, path: str) -> int:
    return int(flow_datastore.get_task_datastore(*path.split("/"))["_foreach_num_splits"])


def control_artifacts(task_paths: list[str]) -> dict[str, Any]:
    return {"_control_mapper_tasks": task_paths, "_control_task_is_mapper_zero": True}


def transition_to(step_name: str) -> dict[str, Any]:
    return {"_transition": ([step_name], None)}


def clone_whole_gangs_only(
    flow_datastore: Any, step_name: str, on_origin: Callable[[str, list[Any]], None]
) -> None:
    """Have `resume` see a gang as finished only if all its nodes are, also after an earlier `resume`.

    No hook tells a decorator which run is being resumed, so `on_origin` gets its id and its tasks.
    """
    list_tasks = flow_datastore.get_task_datastores

    def list_with_whole_gangs(run_id: str, *args: Any, **kwargs: Any) -> list[Any]:
        tasks = list(list_tasks(run_id, *args, **kwargs))
        nodes = {task.task_id: task for task in tasks if task.step_name == step_name}
        for control in [task for task in nodes.values() if "_control_mapper_tasks" in task]:
            listed = control["_control_mapper_tasks"]
            members: list[Any] = [control, *(nodes.get(path.split("/")[2]) for path in listed[1:])]
            if not all(member is not None and member["_task_ok"] for member in members):
                tasks.remove(control)
            elif listed[0] != control.pathspec:
                # A cloned control task still lists the tasks of the run that it came from.
                paths = [member.pathspec for member in members]
                adopt(control, store_values(flow_datastore, control_artifacts(paths).items()))
        on_origin(run_id, tasks)
        return tasks

    flow_datastore.get_task_datastores = list_with_whole_gangs


def steps_to_rerun(graph: Any) -> set[str]:
    """Those that `resume STEP` runs again although they have finished."""
    steps = {click.get_current_context().params["step_to_rerun"]} - {None}
    while following := {name for step in steps for name in graph[step].out_funcs} - steps:
        steps |= following
    return steps


def finished_foreaches(tasks: Iterable[Any], step_name: str) -> set[tuple[int, ...]]:
    """The positions, as `gang_position` gives them, of the gangs that the step's finished tasks lead to."""
    finished = (task for task in tasks if task.step_name == step_name and task["_task_ok"])
    return {tuple(frame.index for frame in task["_foreach_stack"]) for task in finished}


def finished_gangs(tasks: Iterable[Any], step_name: str) -> set[tuple[int, ...]]:
    """Their positions. A gang whose failure @catch has handled did not finish."""
    controls = (task for task in tasks if task.step_name == step_name and "_control_mapper_tasks" in task)
    finished = (task for task in controls if task["_success"])
    return {tuple(frame.index for frame in task["_foreach_stack"][:-1]) for task in finished}


# Artifacts


def store_values(flow_datastore: Any, values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Serialise values into the flow's content store, where they belong to no task until `adopt`."""
    scratch = flow_datastore.get_task_datastore("-", "-", "-", attempt=0, mode="w")
    scratch.save_artifacts(iter(values))
    return dict(scratch.ds_metadata)


def adopt(task_datastore: Any, stored: Mapping[str, Any]) -> None:
    task_datastore._objects.update(stored["objects"])
    task_datastore._info.update(stored["info"])


def adopt_into_flow(flow: Any, stored: Mapping[str, Any]) -> None:
    """A task stores what its parent has, overlaid with its own attributes."""
    adopt(flow._datastore, stored)
    for name in stored["objects"]:
        vars(flow).pop(name, None)


def before_persist(task_datastore: Any, callback: Callable[[], None]) -> None:
    persist = task_datastore.persist

    def persist_after_callback(flow: Any) -> None:
        callback()
        persist(flow)

    task_datastore.persist = persist_after_callback


def is_bookkeeping(flow: Any, name: str) -> bool:
    return name in flow._EPHEMERAL or name == "_transition" or name.startswith("__")


def task_datastore_of(join_input: Any) -> Any:
    return join_input._datastore


def in_any_namespace(client_class: Any, pathspec: str) -> Any:
    return client_class(pathspec, _namespace_check=False)


def gang_position(flow: Any) -> list[int]:
    """The gang's index in each foreach around it."""
    return [frame.index for frame in flow._foreach_stack[:-1]]


def wrapped_exception(type_name: str, text: str, stacktrace: str) -> Any:
    wrapper = MetaflowExceptionWrapper()
    wrapper.type, wrapper.exception, wrapper.stacktrace = type_name, text, stacktrace
    return wrapper


def set_task_exception(flow: Any, exception: Any) -> None:
    flow._exception = exception


def caught_task_artifacts(parent: Any, step_name: str, exception: Any) -> Callable[[int], dict[str, Any]]:
    """For each index of a foreach, what Metaflow stores for a task whose failure @catch has handled."""
    stack, variable, size = (parent[f"_foreach_{name}"] for name in ("stack", "var", "num_splits"))
    values = parent.get("_foreach_values")
    return lambda index: {
        "_foreach_stack": [*stack, ForeachFrame(step_name, variable, size, index, values and values[index])],
        "_foreach_var": None,
        "_foreach_num_splits": None,
        "_iteration_stack": [],
        "_current_step": step_name,
        "_task_ok": True,
        "_success": False,
        "_exception": None,
        "_catch_exception": exception,
    }


# Datastore and metadata, in processes that have no flow


def open_datastore(flow_name: str, type_: str, root: str, metadata: Any = None) -> Any:
    from metaflow.plugins import DATASTORES

    storage = next(storage for storage in DATASTORES if type_ == storage.TYPE)
    return FlowDataStore(flow_name, metadata=metadata, storage_impl=storage, ds_root=root)


def datastore_url(flow_datastore: Any, path: str) -> str:
    """`path` starts below the flow's own folder, here and in the two functions that follow."""
    return str(flow_datastore._storage_impl.full_uri(f"{flow_datastore.flow_name}/{path}"))


def put_json(flow_datastore: Any, path: str, value: Any) -> None:
    content = io.BytesIO(json.dumps(value).encode())
    flow_datastore._storage_impl.save_bytes([(f"{flow_datastore.flow_name}/{path}", content)], overwrite=True)


def get_json(flow_datastore: Any, path: str) -> Any:
    with flow_datastore._storage_impl.load_bytes([f"{flow_datastore.flow_name}/{path}"]) as loaded:
        _, file_name, _ = next(iter(loaded))
        return json.loads(Path(file_name).read_bytes()) if file_name else None


def has_begun(task_datastore: Any) -> bool:
    return bool(task_datastore.has_metadata(task_datastore.METADATA_ATTEMPT_SUFFIX))


def open_metadata(flow_name: str, type_: str, flow_datastore: Any) -> Any:
    from metaflow.metaflow_environment import MetaflowEnvironment
    from metaflow.monitor import NullMonitor
    from metaflow.plugins import METADATA_PROVIDERS

    # Local metadata lies in the local datastore, whose root it reads from the class.
    type(flow_datastore._storage_impl).datastore_root = flow_datastore.datastore_root
    flow = SimpleNamespace(name=flow_name)
    provider = next(provider for provider in METADATA_PROVIDERS if type_ == provider.TYPE)
    return provider(MetaflowEnvironment(flow), flow, None, NullMonitor())


def register_metadata(metadata: Any, task_path: str, attempt: int, fields: Mapping[str, Any]) -> None:
    tags = [f"attempt_id:{attempt}"]
    types = {"attempt_ok": "internal_attempt_status"}
    entries = [MetaDatum(name, str(value), types.get(name, name), tags) for name, value in fields.items()]
    metadata.register_metadata(*task_path.split("/"), entries)


def fill_in_local_metadata(metadata: Any, task_path: str) -> None:
    """A container's local metadata lacks the run and the task, without which no card can be drawn."""
    if metadata.TYPE != "local":
        return
    ids = task_path.split("/")
    for depth, kind in enumerate(("flow", "run", "step", "task")):
        place = [*ids[:depth], *[None] * (len(ids) - depth)]
        record = Path(metadata._create_and_get_metadir(metadata._flow_name, *place), "_self.json")
        if not record.exists():
            metadata._ensure_meta(kind, *place)
            # At home the newer record wins, and that must be the real one, whose tags may have changed.
            os.utime(record, (0, 0))


def upload_local_metadata(task_datastore: Any) -> None:
    from metaflow.metadata_provider.util import sync_local_metadata_to_datastore
    from metaflow.metaflow_config import DATASTORE_LOCAL_DIR

    sync_local_metadata_to_datastore(DATASTORE_LOCAL_DIR, task_datastore)


def download_local_metadata(task_datastore: Any) -> None:
    from metaflow.metadata_provider.util import sync_local_metadata_from_datastore
    from metaflow.metaflow_config import DATASTORE_LOCAL_DIR

    if task_datastore.has_metadata("local_metadata"):
        sync_local_metadata_from_datastore(DATASTORE_LOCAL_DIR, task_datastore)


class _Overlay:
    """An object with some of its members replaced."""

    def __init__(self, original: Any, **members: Any) -> None:
        self._original = original
        vars(self).update(members)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def leave_no_trace(state: Any) -> None:
    """Let a rank run Metaflow's `step` command, which sets up the task, without recording a second task."""

    def nothing(*args: Any, **kwargs: Any) -> None:
        pass

    writes = ("register_run_id", "register_task_id", "register_metadata")
    beats = ("start_task_heartbeat", "stop_heartbeat")
    state.metadata = _Overlay(state.metadata, **dict.fromkeys(writes + beats, nothing))
    open_task = state.flow_datastore.get_task_datastore

    def open_for_reading(*args: Any, **kwargs: Any) -> Any:
        task = open_task(*args, **kwargs)
        silenced = dict.fromkeys(("init_task", "save_metadata", "persist", "done"), nothing)
        return _Overlay(task, **silenced) if kwargs.get("mode") == "w" else task

    state.flow_datastore = _Overlay(state.flow_datastore, get_task_datastore=open_for_reading)


# Cards


def card_ids() -> list[str]:
    return list(current.card._cards_meta) if "card" in current else []


def share_cards(ids: Sequence[str], *, may_render: bool) -> None:
    """Called before @card's hooks in a rank: its cards are the supervisor's, and one rank refreshes them."""
    from metaflow.plugins.cards.card_creator import CardCreator
    from metaflow.plugins.cards.component_serializer import CardComponentCollector

    CardComponentCollector.create_uuid = staticmethod(iter(ids).__next__)
    if not may_render:
        CardCreator.create = lambda *args, **kwargs: None


def export_cards() -> dict[str, Any]:
    return {
        card: {
            "components": current.card._serialize_components(card),
            "data": current.card._get_latest_data(card, final=True),
        }
        for card in card_ids()
    }


def import_cards(cards: Mapping[str, Any], except_type: str) -> None:
    if not cards:
        return
    current.card._serialize_components = lambda card: cards[card]["components"]
    for card, content in cards.items():
        if current.card._cards_meta[card]["type"] != except_type:
            manager = current.card._card_component_store[card]
            manager._get_latest_data = lambda final, mode, data=content["data"]: data | {"mode": mode}


def set_final_card_data(card_type: str, data: Any) -> None:
    """`refresh` would start a live rendering, which the final one would have to wait for."""
    for manager in current.card.get(type=card_type):
        manager._latest_user_data = data


# AWS


@dataclass(frozen=True)
class CodePackage:
    url: str
    sha: str
    metadata: str


def uploaded_package(batch_decorator: Any) -> CodePackage:
    return CodePackage(
        batch_decorator.package_url, batch_decorator.package_sha, batch_decorator.package_metadata
    )


def aws_client(service: str, **config: Any) -> Any:
    from botocore.config import Config
    from metaflow.plugins.aws.aws_client import get_aws_client

    return get_aws_client(service, client_params={"config": Config(**config)})


def s3_client() -> Any:
    from metaflow.plugins.datatools.s3.s3util import get_s3_client

    return get_s3_client()[0]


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
    """
    from metaflow.plugins.aws.step_functions import step_functions_cli
    from metaflow.plugins.aws.step_functions.step_functions import StepFunctions

    class StepFunctionsWithGangs(StepFunctions):
        def _batch(self, node: Any) -> Any:
            def stock_job(decorators: Any) -> Any:
                stand_in = copy.copy(node)
                stand_in.decorators = decorators
                return StepFunctions._batch(self, stand_in)

            return build_job(self, node, stock_job)

    step_functions_cli.StepFunctions = StepFunctionsWithGangs
