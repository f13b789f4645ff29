"""A launcher's last duty to a gang: name the root cause."""

from collections.abc import Callable

from .. import internals
from ..gang.control.culprit import Evidence, root_cause
from ..gang.failure import Failure
from ..tasks.logs.console import Console
from ..tasks.records import ROOT_CAUSE_FIELD, Records
from ..tasks.stand_ins import UNEXPLAINED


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
