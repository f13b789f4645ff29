"""`multinode plan`: builds a gang's requests with the code that a run uses, and sends none."""

from collections.abc import Callable, Iterator
from typing import Any

from metaflow.util import get_username

from ... import internals
from ...gang.options import Options
from ...gang.plain import Json
from ..steps import STAND_IN_PACKAGE, stand_in_spec
from . import job_template
from .definition import job_definition
from .request import submit_request, usable_choices


def plan_step(step: Any, options: Options, nodes: int, warn: Callable[[str], None]) -> list[Json]:
    """The jobs that would be tried, in order."""
    if (state := internals.command_state()).flow_datastore.TYPE != "s3":
        return []
    return batch_choices(step, options, batch_candidates(state, step, options), nodes, warn)


def batch_candidates(state: Any, step: Any, options: Options) -> list[job_template.Candidate]:
    """As `run --with batch` would find them."""
    if not internals.find_decorator(step.decorators, "batch"):
        internals.put_on_batch(state, step)
    return job_template.candidates(step.decorators, options)


def batch_choices(
    step: Any, options: Options, wanted: list[job_template.Candidate], nodes: int, warn: Callable[[str], None]
) -> list[Json]:
    choices, containers = zip(*job_template.checked_choices(step, options, wanted, warn), strict=True)
    template = job_template.build_template(step, list(choices), STAND_IN_PACKAGE, user=get_username())
    spec = stand_in_spec(step, options, nodes)
    return [
        {
            "instance_type": (container := containers[index]).instance_type,
            "queue": choices[index].queue,
            "max_nodes": min((limit.nodes for limit in choices[index].limits), default=None),
            "image": container.image,
            "ranks": nodes * (options.procs_per_node or container.gpus or 1),
            "gpus_per_node": container.gpus,
            "vcpus_per_node": container.vcpus,
            "memory_mib": container.memory_mib,
            "shared_memory_mib": container.shared_memory_mib,
            "efa_devices": container.efa_devices,
            "price": choices[index].price,
            "job_definition": job_definition(container),
            "request": submit_request(template, spec, index),
        }
        for index in usable_choices(template, spec, warn)
    ]


def render(entry: Json) -> Iterator[str]:
    nodes, spares = entry["nodes"], entry["spare_nodes"]
    if not entry["choices"]:
        each = entry["procs_per_node"] or "one for each GPU, or one"
        yield (
            f"Step {entry['step']}: {nodes} nodes{_and_spares(spares)} on this machine. "
            f"Ranks a node: {each}.\n"
            "For its plan on Batch, use a Metaflow profile with an S3 datastore."
        )
    for position, choice in enumerate(entry["choices"]):
        title = f"Step {entry['step']}" + (", if there is no capacity for that" if position else "")
        rows = (f"  {label:<10} {text}" for label, text in _rows(nodes, spares, choice).items())
        yield "\n".join([f"{title}:", *rows])


def _and_spares(spares: int) -> str:
    return f" and {spares} spare" if spares else ""


def _rows(nodes: int, spares: int, choice: Json) -> dict[str, str]:
    gpus, efa, limit = choice["gpus_per_node"], choice["efa_devices"], choice["max_nodes"]
    share, priority = map(choice["request"].get, ("shareIdentifier", "schedulingPriorityOverride"))
    return {
        "Nodes": f"{nodes + spares} x {choice['instance_type'] or 'any instance type that fits'}",
        **({"Spares": f"{spares} of these nodes"} if spares else {}),
        "Ranks": f"{choice['ranks']} ({choice['ranks'] // nodes} a node)",
        "GPUs": f"{gpus * (nodes + spares)} ({gpus} a node)" if gpus else "none",
        "Each node": (
            f"{choice['vcpus_per_node']} vCPUs, {choice['memory_mib']} MiB, "
            f"{choice['shared_memory_mib']} MiB of /dev/shm"
        ),
        "EFA": f"{efa} devices a node" if efa else "none",
        "Queue": choice["queue"] + (f" (holds {limit} such nodes)" if limit else ""),
        **({"Share": f"{share}, with priority {priority}"} if share else {}),
        "Image": choice["image"],
    }
