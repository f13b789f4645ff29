"""Repairs to moto's interpreter. Each names what goes wrong without it."""

import functools
import json
import logging
import re
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from botocore.exceptions import ClientError
from moto.core.config import default_user_config
from moto.stepfunctions.exceptions import StateMachineDoesNotExist, StepFunctionsException
from moto.stepfunctions.parser.asl.component.common.error_name.custom_error_name import CustomErrorName
from moto.stepfunctions.parser.asl.component.common.error_name.error_name import ErrorName
from moto.stepfunctions.parser.asl.component.state.exec.state_map.iteration.itemprocessor import (
    distributed_item_processor_worker,
)
from moto.stepfunctions.parser.asl.component.state.exec.state_map.iteration.iteration_worker import (
    IterationWorker,
)
from moto.stepfunctions.parser.asl.component.state.exec.state_map.iteration.iterator import (
    distributed_iterator_worker,
)
from moto.stepfunctions.parser.asl.component.state.exec.state_map.result_writer.result_writer_decl import (
    ResultWriter,
)
from moto.stepfunctions.parser.asl.component.state.exec.state_task.service import (
    state_task_service_callback,
)
from moto.stepfunctions.parser.asl.component.state.exec.state_task.service.state_task_service_aws_sdk import (
    StateTaskServiceAwsSdk,
)
from moto.stepfunctions.parser.asl.component.state.exec.state_task.service.state_task_service_batch import (
    StateTaskServiceBatch,
)
from moto.stepfunctions.parser.asl.eval.environment import Environment
from moto.stepfunctions.parser.asl.parse.asl_parser import AmazonStateLanguageParser
from moto.stepfunctions.parser.asl.utils import boto_client, json_path
from moto.stepfunctions.parser.models import StepFunctionsParserBackend

from .. import account
from ..moto_infra import Method, wrap
from ..records import Json

# Takes a service, a region and a role.
Connect = Callable[[str, str, str], Any]

_POLL_SECONDS = 0.1
_STEP = re.compile(r"\.(?P<name>[\w-]+)|\.?\[(?P<index>\d+)\]|\.?\[(?P<keys>'[^']*'(?:, *'[^']*')*)\]")


class StateMachineAlreadyExists(StepFunctionsException):
    code = "StateMachineAlreadyExists"


def install(connect: Connect, has_ended: Callable[[str], bool]) -> None:
    """Patch moto in this process, once. The interpreter makes its calls through `connect`."""
    default_user_config["stepfunctions"] = {"execute_state_machine": True}
    # It logs the whole state machine with each failed task.
    logging.getLogger("moto.stepfunctions").setLevel(logging.CRITICAL)
    _set(state_task_service_callback, "_DELAY_SECONDS_SYNC_CONDITION_CHECK", _POLL_SECONDS)
    # Parsing takes seconds, and is repeated for each execution.
    _set(AmazonStateLanguageParser, "parse", staticmethod(functools.cache(AmazonStateLanguageParser.parse)))
    _replace_everywhere(json_path.extract_json, functools.partial(_extract_json, json_path.extract_json))
    _replace_everywhere(
        boto_client.boto_client_for,
        lambda region, service, state_credentials: connect(service, region, state_credentials.role_arn),
    )

    wrap(StepFunctionsParserBackend, "create_state_machine", _refuse_second_definition)
    wrap(StepFunctionsParserBackend, "start_execution", _start_named)
    wrap(Environment, "set_error", _keep_first_outcome)
    # Passing States.TaskFailed up from a branch trips a check on names, and loses the cause.
    _set(CustomErrorName, "__init__", ErrorName.__init__)
    for task in (StateTaskServiceBatch, StateTaskServiceAwsSdk):
        wrap(task, "_normalise_parameters", functools.partial(_to_api_case, connect))
        wrap(task, "_normalise_response", functools.partial(_to_pascal_case, connect))
    # Fields that moto does not know are dropped silently. An empty list of known ones keeps them all.
    _set(StateTaskServiceBatch, "_get_supported_parameters", lambda self: set())
    wrap(StateTaskServiceBatch, "_from_error", _name_batch_error)
    wrap(StateTaskServiceBatch, "_build_sync_resolver", functools.partial(_await_job, has_ended))
    wrap(StateTaskServiceBatch, "_eval_integration_pattern", functools.partial(_end_abandoned_job, connect))

    # A distributed map ignores failed items. An inline one fails at the first, as both do on AWS.
    _set(distributed_iterator_worker.DistributedIteratorWorker, "_eval_job", IterationWorker._eval_job)
    _set(
        distributed_item_processor_worker.DistributedItemProcessorWorker,
        "_eval_job",
        IterationWorker._eval_job,
    )
    wrap(ResultWriter, "_eval_body", functools.partial(_write_results, connect))


def _set(owner: object, name: str, value: object) -> None:
    assert hasattr(owner, name), f"This version of moto has no {name}."
    setattr(owner, name, value)


def _replace_everywhere(stock: Method, replacement: Method) -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith("moto.stepfunctions") and getattr(module, stock.__name__, None) is stock:
            setattr(module, stock.__name__, replacement)


def _refuse_second_definition(stock: Method, backend: Any, name: str, definition: str, **options: Any) -> Any:
    """moto keeps the old definition and reports success, so Metaflow never updates it."""
    arn = f"arn:aws:states:{backend.region_name}:{backend.account_id}:stateMachine:{name}"
    with suppress(StateMachineDoesNotExist):
        existing = backend.describe_state_machine(arn)
        if existing.definition != definition:
            raise StateMachineAlreadyExists(f"State Machine Already Exists: '{arn}'")
    return stock(backend, name, definition, **options)


def _start_named(stock: Method, backend: Any, arn: str, name: str | None, execution_input: str) -> Any:
    """An unnamed execution is called None, and one that has only just started cannot be stopped."""
    execution = stock(backend, arn, name or str(uuid.uuid4()), execution_input)
    while execution.exec_worker.env is None or execution.exec_worker.env.program_state() is None:
        time.sleep(0.01)
    return execution


def _keep_first_outcome(stock: Method, env: Any, error: Json) -> None:
    """A state that is cut short raises, which turns a stopped execution into a failed one."""
    if env.is_running():
        stock(env, error)


def _operation(connect: Connect, task: Any, action: str | None) -> Any:
    meta = connect(task._get_boto_service_name(), account.REGION, account.STEP_FUNCTIONS_ROLE).meta
    return meta.service_model.operation_model(
        meta.method_to_api_mapping[task._get_boto_service_action(action)]
    )


def _to_api_case(connect: Connect, stock: Method, task: Any, parameters: Json) -> None:
    """The hook that converts a task's PascalCase is empty."""
    task._to_boto_request(parameters, _operation(connect, task, None).input_shape)


def _to_pascal_case(
    connect: Connect, stock: Method, task: Any, response: Json, service_action_name: str | None = None
) -> None:
    task._from_boto_response(response, _operation(connect, task, service_action_name).output_shape)


def _name_batch_error(stock: Method, task: Any, env: Any, ex: Exception) -> Any:
    """AWS reports errors outside Batch's own model, throttling among them, under one name."""
    if isinstance(ex, ClientError) and ex.response["Error"]["Code"] not in (
        "ClientException",
        "ServerException",
    ):
        ex.response["Error"]["Code"] = "AWSBatchException"
    return stock(task, env, ex)


def _await_job(has_ended: Callable[[str], bool], stock: Method, task: Any, **options: Any) -> Method:
    """One throttled DescribeJobs fails the task, whose retry then submits a second job.

    Polling also takes time from the containers. Like AWS, this gets an event when the job ends.
    """
    job_id = options["env"].stack[-1]["JobId"]
    poll = stock(task, **options)

    def patiently() -> Any:
        with suppress(ClientError):
            return poll() if has_ended(job_id) else None

    return patiently


def _end_abandoned_job(connect: Connect, stock: Method, task: Any, env: Any, **options: Any) -> None:
    """A `.sync` job runs on after a stop, a timeout or the failure of a sibling."""
    job_id = env.stack[-1]["JobId"]
    batch = connect("batch", options["resource_runtime_part"].region, options["state_credentials"].role_arn)
    try:
        stock(task, env=env, **options)
    finally:
        if not env.is_running():
            # AWS, too, promises only to try.
            with suppress(ClientError):
                batch.terminate_job(jobId=job_id, reason="The Task state in AWS Step Functions was aborted.")


def _write_results(connect: Connect, stock: Method, writer: Any, env: Any) -> None:
    """A distributed map writes a manifest that lists no results."""
    writer.parargs.eval(env=env)
    place, outputs = env.stack.pop(), env.stack.pop()
    details = env.aws_execution_details
    s3 = connect("s3", details.region, details.role_arn)
    folder = f"{place['Prefix'].rstrip('/')}/{uuid.uuid4()}".lstrip("/")

    def put(name: str, content: object) -> str:
        s3.put_object(Bucket=place["Bucket"], Key=f"{folder}/{name}", Body=json.dumps(content))
        return f"{folder}/{name}"

    results = put(
        "SUCCEEDED_0.json", [{"Status": "SUCCEEDED", "Output": json.dumps(each)} for each in outputs]
    )
    files = {"FAILED": [], "PENDING": [], "SUCCEEDED": [{"Key": results}]}
    manifest = put("manifest.json", {"DestinationBucket": place["Bucket"], "ResultFiles": files})
    env.stack.append({"ResultWriterDetails": {"Bucket": place["Bucket"], "Key": manifest}})


def _extract_json(stock: Method, path: str, data: Any) -> Any:
    """Unlike in moto, names and indices give one value, and `['a', 'b']` an object of those present."""
    if _STEP.sub("", path) != "$":
        return stock(path, data)
    value = data
    try:
        for step in _STEP.finditer(path):
            keys = re.findall(r"'([^']*)'", step["keys"] or "") or [step["name"] or int(step["index"])]
            if not isinstance(value, list if step["index"] else dict):
                raise LookupError(step[0])
            value = value[keys[0]] if len(keys) == 1 else {key: value[key] for key in keys if key in value}
    except LookupError:
        raise json_path.NoSuchJsonPathError(json_path=path, data=data) from None
    return value
