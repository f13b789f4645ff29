"""Node ranges, and the container that each node gets from a definition and its overrides."""

import re

from ..records import Json
from .rules import check_container, refusal, require

MAX_NODES = 1000


def targets(text: str, num_nodes: int) -> range:
    """The nodes meant by `2`, `0:3`, `:3` or `1:`."""
    match = re.fullmatch(r"(\d+)|(\d*):(\d*)", text)
    if not match:
        raise refusal(f"Target nodes {text} is not a valid range.")
    first = int(match[1] or match[2] or 0)
    last = int(match[1] or match[3] or num_nodes - 1)
    require(first <= last < num_nodes, f"Target nodes {text} is out of range for {num_nodes} nodes.")
    return range(first, last + 1)


def ranges_by_node(properties: Json) -> list[Json]:
    """The innermost range around each node. Refuses properties that Batch would."""
    num_nodes, ranges = properties["numNodes"], properties["nodeRangeProperties"]
    require(1 <= num_nodes <= MAX_NODES, f"Number of nodes must be between 1 and {MAX_NODES}.")
    require(0 <= properties["mainNode"] < num_nodes, "Main node index must be less than the number of nodes.")
    require(1 <= len(ranges) <= 5, "There must be between 1 and 5 node ranges.")
    by_node = {}
    for each in sorted(ranges, key=lambda each: -len(targets(each["targetNodes"], num_nodes))):
        by_node.update(dict.fromkeys(targets(each["targetNodes"], num_nodes), each))
    require(len(by_node) == num_nodes, "Node ranges must cover every node.")
    types = {instance_type_of(each) for each in ranges} - {None}
    require(len(types) <= 1, "All node ranges must use the same instance type.")
    return [by_node[index] for index in range(num_nodes)]


def instance_type_of(node_range: Json) -> str | None:
    listed = node_range.get("instanceTypes", [])
    require(len(listed) <= 1, "A node range can have only one instance type.")
    return node_range["container"].get("instanceType") or next(iter(listed), None)


def override_nodes(properties: Json, overrides: Json) -> Json:
    """A definition's `nodeProperties` with a request's `nodeOverrides` applied."""
    ranges = {each["targetNodes"]: each for each in properties["nodeRangeProperties"]}
    if "numNodes" in overrides:
        open_ended = any(text.endswith(":") for text in ranges)
        require(open_ended, "Overriding numNodes needs a node range with an open upper boundary.")
    for override in overrides.get("nodePropertyOverrides", []):
        text = override["targetNodes"]
        require(text in ranges, f"Target nodes {text} in the overrides do not match the job definition.")
        changes = override.get("containerOverrides", {})
        ranges[text] = ranges[text] | {"container": override_container(ranges[text]["container"], changes)}
        if "instanceTypes" in override:
            ranges[text]["instanceTypes"] = override["instanceTypes"]
    num_nodes = overrides.get("numNodes", properties["numNodes"])
    return properties | {"numNodes": num_nodes, "nodeRangeProperties": list(ranges.values())}


def override_container(container: Json, overrides: Json) -> Json:
    check_container(overrides)
    merged = container | overrides
    for field, key in (("environment", "name"), ("resourceRequirements", "type")):
        entries = [*container.get(field, []), *overrides.get(field, [])]
        merged[field] = list({entry[key]: entry for entry in entries}.values())
    return merged
