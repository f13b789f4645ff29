"""Hides what may be a credential in a request that is printed. People paste plans into tickets and chats."""

import re
from typing import Any

from ..internals import find_decorator

MASK = "***"
# The variables whose values are shown. Any other may hold a secret, whatever it is called.
PLUMBING = re.compile(
    r"AWS_DEFAULT_REGION|METAFLOW_((CODE|DEFAULT|DEBUG|MULTINODE)_\w+|\w+ROOT(_\w+)?|\w+_REGION|USER|RUN_ID"
    r"|FLOW_FILENAME|RUNTIME_ENVIRONMENT|TEMPDIR|SERVICE_URL|S3_ENDPOINT_URL|S3_SERVER_SIDE_ENCRYPTION"
    r"|OTEL_SERVICE_NAME|KUBERNETES_(WORKLOAD|FETCH_EC2_METADATA)|CONDA_(DEPENDENCY_RESOLVER|USE_FAST_INIT))"
)
IN_A_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=[?&])[\w.-]+=[^&\s]+")


def masked(request: Any, step: Any) -> Any:
    """A copy of any JSON, in which variables are objects with a `name` and a `value`."""
    environment = find_decorator(step.decorators, "environment")
    declared = environment.attributes["vars"] if environment else {}

    def mask(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(mask, value))
        if not isinstance(value, dict):
            return IN_A_URL.sub(MASK, value) if isinstance(value, str) else value
        is_set_variable = value.keys() == {"name", "value"} and value["value"] not in ("", "{}")
        if is_set_variable and (value["name"] in declared or not PLUMBING.fullmatch(value["name"])):
            return value | {"value": MASK}
        if "logDriver" in value and "options" in value:  # such as Splunk's token
            return value | {"options": dict.fromkeys(value["options"], MASK)}
        return {key: mask(each) for key, each in value.items()}

    return mask(request)
