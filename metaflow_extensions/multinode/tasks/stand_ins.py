"""Tasks of a gang that no node writes."""

import json
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from metaflow.unbounded_foreach import CONTROL_TASK_TAG

from .. import internals
from ..gang.failure import Failure
from ..gang.spec import GangSpec
from .checkpoint_places import METADATA_FIELD, checkpoint_urls
from .logs.console import Console
from .logs.node_log import STREAM_NAMES
from .records import DATASTORE_THREADS, ROOT_CAUSE_FIELD, Records

UNEXPLAINED = Failure("lost", "the gang ended without a result, and left no record of why")
# For a node: the task whose artifacts it takes, further ones, and its metadata.
Describe = Callable[[int], tuple[Any, dict[str, Any], dict[str, Any]]]


def write_absent_tasks(
    records: Records, size: int, metadata: dict[str, Any], changed: Collection[str]
) -> None:
    """The join gets an input for each item. Those beyond the last node have no artifacts of the step.

    Nor do they have the old values of those that it has `changed`, which would pass for its results.
    """
    spec = records.spec
    parent = records.datastore.get_task_datastore(*spec.input_path.split("/"))
    artifacts_of = internals.task_artifacts(parent, spec.step.name)
    caught = {spec.step.catch["var"]: None} if spec.step.catch and spec.step.catch["var"] else {}

    def describe(node: int) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        artifacts = artifacts_of(node) | internals.transition_to(spec.step.next_step) | caught
        return parent, artifacts, metadata | {"parallel-node-index": node}

    _write_tasks(records, records, describe, range(size, spec.num_nodes), left_out=changed)


def write_caught_tasks(spec: GangSpec, console: Console) -> None:
    """@catch's fallback attempt. The gang may have lost nodes, so one process writes every node's task."""
    records, step = Records(spec), spec.step
    assert step.catch is not None
    last_try = Records(replace(spec, attempt=step.retries))
    failure = last_try.root_cause() or UNEXPLAINED
    exception = internals.wrapped_exception(failure.exception_type, failure.text, failure.report())
    parent = records.datastore.get_task_datastore(*spec.input_path.split("/"))
    artifacts_of = internals.task_artifacts(parent, step.name, exception)
    caught = {step.catch["var"]: exception} if step.catch["var"] else {}

    def describe(node: int) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        artifacts = artifacts_of(node) | internals.transition_to(step.next_step) | caught
        return parent, artifacts, {ROOT_CAUSE_FIELD: failure.report()}

    _write_all(records, last_try, describe)
    if step.catch["print_exception"]:
        console.say(f"@catch caught the failure of the gang: {failure.summary}")


def copy_tasks(origin: Records, records: Records) -> None:
    """Those of a gang that has succeeded become another attempt's, as `resume` would clone them."""
    spec = records.spec
    position = internals.foreach_position(records.datastore, spec.input_path)
    places = checkpoint_urls(records.datastore, origin.spec.run_id, spec.step.name, position)

    def describe(node: int) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        run_id, _, task_id = ids = origin.spec.task_paths[node].split("/")
        fields: dict[str, Any] = {"parallel-node-index": node, "parallel-world-size": spec.num_nodes}
        fields[METADATA_FIELD] = json.dumps(places)
        if run_id == spec.origin_run_id:  # Metaflow's client looks for the task in that run, and no other.
            fields |= {"origin-run-id": run_id, "origin-task-id": task_id}
        if node == 0:
            fields["internal_task_type"] = CONTROL_TASK_TAG
        return origin.datastore.get_task_datastore(*ids, attempt=origin.spec.attempt), {}, fields

    _write_all(records, origin, describe)


def _write_all(records: Records, logged: Records, describe: Describe) -> None:
    records.begin_attempt()
    _write_tasks(records, logged, describe, range(1, records.spec.num_nodes))
    _write_tasks(records, logged, describe, [0])


def _write_tasks(
    records: Records,
    logged: Records,
    describe: Describe,
    nodes: Sequence[int],
    left_out: Collection[str] = (),
) -> None:
    spec, step, metadata = records.spec, records.spec.step, records.metadata
    datastore = internals.open_datastore(step.flow_name, step.datastore_type, step.datastore_root, metadata)

    def write(node: int) -> None:
        ids, (source, artifacts, fields) = (spec.run_id, step.name, spec.task_id(node)), describe(node)
        metadata.register_task_id(*ids, spec.attempt)
        task = datastore.get_task_datastore(*ids, attempt=spec.attempt, mode="w")
        task.init_task()
        task.passdown_partial(source, [name for name in source if name not in left_out])
        if node == 0:
            artifacts |= internals.control_artifacts(spec.task_paths)
        task.save_artifacts(iter(artifacts.items()))
        # `logs` shows the last attempt, and should show what the ranks printed.
        for stream in STREAM_NAMES.values():
            task.save_logs("task", {stream: logged.task(node, "r").load_logs(["task"], stream)[0][1]})
        fields |= {
            "attempt": spec.attempt,
            "ds-type": step.datastore_type,
            "ds-root": step.datastore_root,
            "attempt_ok": True,
            **spec.task_metadata,
        }
        internals.register_metadata(metadata, "/".join(ids), spec.attempt, fields)
        task.done()

    with ThreadPoolExecutor(DATASTORE_THREADS) as pool:
        list(pool.map(write, nodes))
