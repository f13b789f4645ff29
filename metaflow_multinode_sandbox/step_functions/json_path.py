"""The JSONPath forms in Metaflow's state machines, which moto reads differently from AWS."""

import re
from typing import Any

from moto.stepfunctions.parser.asl.utils.json_path import NoSuchJsonPathError
from moto.stepfunctions.parser.asl.utils.json_path import extract_json as extract_with_moto

_STEP = re.compile(r"\.(?P<name>[\w-]+)|\.?\[(?P<index>\d+)\]|\.?\[(?P<keys>'[^']*'(?:, *'[^']*')*)\]")


def extract_json(path: str, data: Any) -> Any:
    """A path of names and indices gives one value; `['a', 'b']` gives an object of those present."""
    if _STEP.sub("", path) != "$":
        return extract_with_moto(path, data)
    value = data
    try:
        for step in _STEP.finditer(path):
            keys = re.findall(r"'([^']*)'", step["keys"] or "") or [step["name"] or int(step["index"])]
            if not isinstance(value, list if step["index"] else dict):
                raise LookupError(step[0])
            value = value[keys[0]] if len(keys) == 1 else {key: value[key] for key in keys if key in value}
    except LookupError:
        raise NoSuchJsonPathError(json_path=path, data=data) from None
    return value
