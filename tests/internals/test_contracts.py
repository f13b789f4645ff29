"""What each patch in internals/ expects of Metaflow. A failure names what has moved."""

import inspect
import pkgutil
import re

import pytest
from metaflow.mflog import mflog

from metaflow_extensions.multinode import internals
from metaflow_extensions.multinode.tasks.logs import log_format

pytestmark = pytest.mark.core

TASK = "task:MetaflowTask"
STORE = "datastore.task_datastore:TaskDataStore"
LIST_TASKS = "datastore:FlowDataStore.get_task_datastores"
CARDS = "plugins.cards.component_serializer:CardComponent"
CARD = "plugins.cards.card_decorator:CardDecorator"
SFN = "plugins.aws.step_functions.step_functions"
KUBERNETES = "plugins.kubernetes.kubernetes"
BATCH = "plugins.aws.batch.batch_decorator:BatchDecorator"
# By function of ours: each definition in Metaflow, and the names that its code must have. A patch that
# Metaflow has stopped calling would do nothing in silence, so callers are listed too.
CONTRACTS = {
    "command_line": {"cli_components.utils": ["ctx.saved_args"]},
    "way_to_become_latest": {
        "cli_components.run_cmds": ["origin_run_id = get_latest_run_id(obj.echo, obj.flow.name)"],
        "util": ["def write_latest_run_id(obj, run_id)"],
    },
    "lint_first": {"lint:FlowLinter": ["self._checks", "def ensure_fundamentals", "def check(self, f)"]},
    "refuse_under_spin": {"runtime": ["deco.name in SPIN_DISALLOWED_DECORATORS"]},
    "user_defined": {"decorators:Decorator": ["_user_defined_attributes"]},
    "replace_task_command": {
        "runtime:Worker._launch": ["args.get_args()"],
        "runtime:CLIArgs": ["self.entrypoint", "self.top_level_options", "self.task", "self.env"],
        "runtime:Task": ["self.ubf_context", "self.retries", "self.user_code_retries", "self.clone_run_id"],
    },
    "before_internal_error": {"runtime:NativeRuntime.execute": ["raise MetaflowInternalError("]},
    "render_options": {
        "runtime:CLIArgs.get_args": ["self.commands", "self.command_args", "self.command_options"]
    },
    "top_level_options": {
        "decorators": ["def flow_decorators(", "def make_decorator_spec", "def get_top_level_options"],
        "flowspec:FlowSpec": ["def _get_parameters"],
        "user_configs.config_options:ConfigInput": ["def make_key_name"],
    },
    "put_on_batch": {
        "decorators:Decorator": ["def external_init"],
        BATCH: ["def step_init(self, flow, graph, step, decos, environment, flow_datastore, logger)"],
    },
    "merge_with_options": {
        "decorators:_attach_decorators": ["_attach_decorators_to_step(step, decospecs)"],
        "decorators:extract_step_decorator_from_decospec": ["decospec"],
    },
    "mute": {TASK: list(internals.TASK_HOOKS), "decorators:StepDecorator": list(internals.TASK_HOOKS)},
    "replace_s3_client": {
        "plugins.datastores.s3_storage:S3Storage": ["external_client=self.s3_client", "len_hint > 10"],
        "plugins.datatools.s3.s3:S3._one_boto_op": [
            "self._s3_client.client",
            "self._s3_client.error",
            "self._s3_client.reset_client()",
        ],
    },
    "load_artifacts_through": {
        f"{STORE}.__getitem__": ["self.load_artifacts([name])"],
        f"{STORE}.save_artifacts": ["self._info[", "self._objects[", '"size"'],
    },
    "replace_body": {
        "decorators:StepDecorator": ["def task_decorate(self, step_func"],
        TASK: ["task_decorate"],
    },
    "set_current": {"metaflow_current:Current": ["def _update_env(self, env)"]},
    "drop_user_decorators": {TASK: ["orig_step_func.wrappers"]},
    "timeout_seconds": {"plugins.timeout_decorator:TimeoutDecorator": ["self.secs"]},
    "start_one_control_task": {"runtime:NativeRuntime._queue_task_foreach": ["_unbounded_foreach"]},
    "report_one_split": {f"{SFN}_decorator": ["flow._foreach_num_splits"]},
    "leave_items_unread": {
        "runtime:NativeRuntime": [
            "def _queue_task_foreach(self, task, next_steps)",
            "self._queue_task_foreach",
        ],
        "runtime:NativeRuntime._queue_task_foreach": ["_foreach_var", "task.results"],
    },
    "keep_inputs_in_order": {LIST_TASKS: ["pathspecs"], "datastore.datastore_set": ["get_task_datastores"]},
    "control_artifacts": {"runtime": ["_control_mapper_tasks", "_control_task_is_mapper_zero"]},
    "transition_to": {"runtime:NativeRuntime": ["_transition"]},
    "clone_whole_gangs_only": {
        LIST_TASKS: ["(self, run_id"],
        "datastore.datastore_set": ["get_task_datastores(run_id"],
        "runtime:NativeRuntime": ["TaskDataStoreSet", "_task_ok"],
    },
    "steps_to_rerun": {"cli_components.run_cmds": ["step_to_rerun"]},
    "describe_without_input": {"flowspec:FlowSpec.__str__": ["self.input"]},
    "adopt": {STORE: ["self._objects", "self._info", "def ds_metadata"]},
    "before_persist": {STORE: ["def persist(self, flow)"], TASK: ["output.persist(self.flow)"]},
    "note_hiding_of_warnings": {"cli:main": ['warnings.filterwarnings("ignore")']},
    "load_values": {STORE: ["def load_artifacts(self, names)", 'data_metadata.get("objects"']},
    "open_task": {"client:DataArtifact": ['self._object["ds_type"]', 'location.startswith(":root:")']},
    "is_bookkeeping": {"flowspec:FlowSpec": ["_EPHEMERAL"]},
    "set_task_exception": {TASK: ["self.flow._exception"]},
    "task_artifacts": {
        TASK: ["_foreach_stack", "_foreach_values", "_iteration_stack", "_current_step", "_success"],
        "plugins.catch_decorator": ["_catch_exception"],
    },
    "flow_datastore_of": {STORE: ["def parent_datastore"]},
    "watch_artifacts": {"flowspec:FlowSpec.__getattr__": ["self._datastore[name]", "setattr(self, name"]},
    "open_metadata": {"datastore:FlowDataStore": ["self._storage_impl"]},
    "fill_in_local_metadata": {
        "plugins.metadata_providers.local": ["_create_and_get_metadir", "def _ensure_meta", "_self.json"]
    },
    "leave_no_trace": {
        STORE: ["def init_task", "def save_metadata", "def persist", "def done"],
        TASK: [
            "register_run_id",
            "register_task_id",
            "register_metadata",
            "start_task_heartbeat",
            "stop_heartbeat",
        ],
    },
    "share_cards": {
        f"{CARDS}Collector": ["self.create_uuid()"],
        "plugins.cards.card_creator:CardCreator": ["def create("],
    },
    "import_cards": {
        f"{CARDS}Collector": [
            "_cards_meta",
            "_card_component_store",
            "_get_latest_data(final=final, mode=mode",
        ],
        "plugins.cards.card_creator": ["current.card._serialize_components", "current.card._get_latest_data"],
    },
    "set_final_card_data": {f"{CARDS}Manager._get_latest_data": ["self._latest_user_data"]},
    "render_on_failure_too": {CARD: ["def task_finished(self, step_name, flow, graph, is_task_ok"]},
    "add_to_code_package": {
        "package:MetaflowPackage": ["def _user_code_tuples(self)", "self._user_code_tuples"]
    },
    "packaged_files": {"package:MetaflowPackage.user_tuples": ["yield path, arcname"]},
    "is_packaged": {
        "package": ["union(suffixes, DEFAULT_SUFFIXES_LIST)", "suffix_filter(self._suffixes)"],
        "packaging_sys.utils": ["def suffix_filter(suffixes", "exclude_hidden: bool = True"],
        "cli": ["ctx.obj.package_suffixes = package_suffixes.split"],
    },
    "uploaded_package": {
        each: ["package_url", "package_sha", "package_metadata"]
        for each in (BATCH, f"{KUBERNETES}_decorator:KubernetesDecorator")
    },
    "kubernetes_client": {f"{KUBERNETES}_client:KubernetesClient": ["def get(self)", "load_kube_config"]},
    "stock_kubernetes_job": {
        f"{KUBERNETES}:Kubernetes.create_job_object": [
            "flow_name, run_id, step_name, task_id, attempt, user",
            "KubernetesClient() .job(",
        ],
        f"{KUBERNETES}_job:KubernetesJob": [
            "def __init__(self, client, **kwargs)",
            "self._job = client.V1Job",
        ],
    },
    "is_done": {STORE: ["METADATA_DONE_SUFFIX"]},
    "setup_commands": {"metaflow_environment:MetaflowEnvironment.get_package_commands": ["BASH_FLUSH_LOGS"]},
    "record_join_inputs": {
        "plugins.aws.step_functions.dynamo_db_client": ["parent_task_ids_for_foreach_join"]
    },
    "in_default_registry": {BATCH: ["get_docker_registry(", "BATCH_CONTAINER_REGISTRY.rstrip"]},
    "compiled_package": {
        SFN: ["self.code_package_url", "self.code_package_sha", "self.code_package_metadata"]
    },
    "compile_gangs_with": {
        f"{SFN}:StepFunctions": ["def _batch(self, node)", "State(node.name)", "self._batch(node)"],
        f"{SFN}:State": ["def batch(self, job)", 'self.payload["Parameters"]'],
        f"{SFN}_cli:make_flow": ["return StepFunctions("],
    },
}
# By module of ours: what it expects of the objects that Metaflow hands it.
HANDED_OBJECTS = {
    "toplevel.step_task": {"client:Step": ["@property def task(self)", "for t in self: return t"]},
    "plugins.launch": {"runtime:Task": ["self.input_paths", "self.tags", "self.run_id", "self.task_id"]},
    "schedulers.conclusion": {
        STORE: [
            "def passdown_partial(self, origin, variables)",
            "def save_artifacts(self, artifacts_iter",
            "def load_logs(self, logsources, stream",
        ]
    },
    "tasks.records": {
        STORE: ["def save_metadata(self, contents", "def load_metadata(self, names"],
        "datastore:FlowDataStore.get_task_datastore": ["attempt=None, data_metadata=None, mode="],
    },
    "tasks.logs.node_log": {
        STORE: [
            "def save_logs(self, logsource, stream_data)",
            "def get_log_location(self, logprefix, stream)",
        ]
    },
}


def breaches(contract):
    for place, names in contract.items():
        try:
            source = inspect.getsource(pkgutil.resolve_name(f"metaflow.{place}"))
        except (ImportError, AttributeError):
            yield f"metaflow.{place} is gone"
            continue
        code = re.sub(r"\(\s+", "(", " ".join(re.sub(r"(?m)^\s*#.*", "", source).split()))
        for name in names:
            if not re.search(re.escape(name) + (r"\b" if name[-1].isalnum() else ""), code):
                yield f"metaflow.{place} has no `{name}`"


@pytest.mark.parametrize("function", CONTRACTS)
def test_metaflow_has_what_the_patch_relies_on(function):
    assert callable(getattr(internals, function))
    assert list(breaches(CONTRACTS[function])) == []


@pytest.mark.parametrize("module", HANDED_OBJECTS)
def test_metaflows_objects_have_what_the_module_relies_on(module):
    assert pkgutil.resolve_name(f"metaflow_extensions.multinode.{module}")
    assert list(breaches(HANDED_OBJECTS[module])) == []


def test_metaflow_reads_our_log_lines():
    (line,) = log_format.stamp([b"some [text]"])
    parsed = mflog.parse(line)
    assert (parsed.logsource, parsed.msg) == (b"task", b"some [text]")


def test_breach_names_what_has_moved():
    contract = {"runtime:Absent": [], "runtime:CLIArgs": ["def get_args", "def get_arg"]}
    assert list(breaches(contract)) == [
        "metaflow.runtime:Absent is gone",
        "metaflow.runtime:CLIArgs has no `def get_arg`",
    ]
