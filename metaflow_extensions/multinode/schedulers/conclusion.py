"""A launcher's last duties to a gang: name the root cause, and write the tasks that no node does."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from metaflow.unbounded_foreach import CONTROL_TASK_TAG

from .. import internals
from ..gang.control.culprit import Evidence, root_cause
from ..gang.failure import Failure
from ..gang.spec import GangSpec
from ..tasks.checkpoint_places import METADATA_FIELD, checkpoint_urls
from ..tasks.logs.console import Console
from ..tasks.logs.node_log import STREAM_NAMES
from ..tasks.records import DATASTORE_THREADS, ROOT_CAUSE_FIELD, Records

UNEXPLAINED = Failure("lost", "the gang ended without a result, and left no record of why")


def find_root_cause(
    records: Records,
    end_of: Callable[[int], Failure | None],
    first_end: int | None,
    interruption: Failure | None,
) -> Failure:
    """Gather what is known of the few nodes that matter, however many the gang has."""
    verdict = records.failure()
    nodes = {node for node in (0, first_end, verdict.node if verdict else None) if node is not None}
    evidence = Evidence(
        records={node: record for node in nodes if (record := records.failure(node))},
        ends={node: end for node in nodes if (end := end_of(node))},
        first_end=first_end,
        interruption=interruption,
    )
    return root_cause(evidence) or UNEXPLAINED


def announce(records: Records, failure: Failure, ending: str, console: Console) -> None:
    spec = records.spec
    is_in_task = failure == records.failure()
    try:
        records.record_root_cause(failure)
        if not is_in_task:
            records.metadata.register_run_id(spec.run_id)
            records.metadata.register_task_id(spec.run_id, spec.step.name, spec.control_task_id, spec.attempt)
            fields = {ROOT_CAUSE_FIELD: failure.report()}
            internals.register_metadata(records.metadata, spec.task_paths[0], spec.attempt, fields)
    finally:
        console.flush()  # The runtime reads the two streams in any order.
        report = f"The gang of step {spec.step.name} {ending}.\n{failure.report()}"
        (console.repeat if is_in_task else console.say)(report)


def write_caught_tasks(spec: GangSpec, console: Console) -> None:
    """@catch's fallback attempt. The gang may have lost nodes, so one process writes every node's task."""
    records, step = Records(spec), spec.step
    assert step.catch is not None
    last_try = Records(replace(spec, attempt=step.retries))
    failure = last_try.root_cause() or UNEXPLAINED
    exception = internals.wrapped_exception(failure.exception_type, failure.text, failure.report())
    parent = records.datastore.get_task_datastore(*spec.input_path.split("/"))
    artifacts_of = internals.caught_task_artifacts(parent, step.name, exception)
    caught = {step.catch["var"]: exception} if step.catch["var"] else {}

    def describe(node: int) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        artifacts = artifacts_of(node) | internals.transition_to(step.next_step) | caught
        return parent, artifacts, {ROOT_CAUSE_FIELD: failure.report()}

    _write_tasks(records, last_try, describe)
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

    _write_tasks(records, origin, describe)


def _write_tasks(
    records: Records, logged: Records, describe: Callable[[int], tuple[Any, dict[str, Any], dict[str, Any]]]
) -> None:
    """`describe` gives the task whose artifacts a node takes, further ones, and its metadata."""
    spec, step, metadata = records.spec, records.spec.step, records.metadata
    records.begin_attempt()
    datastore = internals.open_datastore(step.flow_name, step.datastore_type, step.datastore_root, metadata)

    def write(node: int) -> None:
        ids, (source, artifacts, fields) = (spec.run_id, step.name, spec.task_id(node)), describe(node)
        metadata.register_task_id(*ids, spec.attempt)
        task = datastore.get_task_datastore(*ids, attempt=spec.attempt, mode="w")
        task.init_task()
        task.passdown_partial(source, list(source))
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
        list(pool.map(write, range(1, spec.num_nodes)))
    write(0)
