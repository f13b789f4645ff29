"""What Batch refuses in both a job definition and a submitted job."""

import json
import re

from ..records import Json
from ..wire import AwsError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}")
_TAG_TEXT = re.compile(r"[\w +\-=.:/@]*")
MAX_TAGS = 50


def refusal(message: str) -> AwsError:
    return AwsError("ClientException", f"Error executing request, Exception : {message}")


def require(condition: object, message: str) -> None:
    if not condition:
        raise refusal(message)


def size_of(value: object) -> int:
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


def check_name(kind: str, name: str) -> None:
    require(_NAME.fullmatch(name), f"{kind} name should match valid pattern: {name}")


def check_supported(request: Json, *fields: str) -> None:
    for field in fields:
        require(not request.get(field), f"The sandbox does not support {field}.")


def check_tags(tags: dict[str, str]) -> None:
    require(1 <= len(tags) <= MAX_TAGS, f"There must be between 1 and {MAX_TAGS} tags.")
    for key, value in tags.items():
        require(
            1 <= len(key) <= 128 and len(value) <= 256, f"Tag {key} has a key or value of invalid length."
        )
        require(not key.lower().startswith("aws:"), f"Tag {key} uses the reserved prefix aws:.")
        require(_TAG_TEXT.fullmatch(key + value), f"Tag {key} has invalid characters.")


def check_shared_fields(request: Json) -> None:
    if "tags" in request:
        check_tags(request["tags"])
    timeout = request.get("timeout", {}).get("attemptDurationSeconds", 60)
    require(timeout >= 60, "AttemptDurationSeconds in timeout must be at least 60 seconds.")
    retries = request.get("retryStrategy", {})
    require(1 <= retries.get("attempts", 1) <= 10, "RetryAttempts must be between 1 and 10.")
    conditions = retries.get("evaluateOnExit", [])
    require(len(conditions) <= 5, "Up to 5 evaluateOnExit conditions can be specified.")
    require(not conditions or "attempts" in retries, "evaluateOnExit needs attempts to be specified.")
    for condition in conditions:
        require(condition["action"].upper() in ("RETRY", "EXIT"), "An action must be RETRY or EXIT.")
        for field in ("onStatusReason", "onReason", "onExitCode"):
            require(
                "*" not in condition.get(field, "")[:-1], f"{field} can have an asterisk only at its end."
            )


def check_container(container: Json) -> None:
    """Check a definition's container, or the overrides for one."""
    require(all(container.get("command", [])), "Command cannot contain empty strings.")
    for variable in container.get("environment", []):
        name = variable.get("name", "")
        require(name and "=" not in name, f"Environment variable name is not valid: {name!r}")
        require(not name.startswith("AWS_BATCH"), f"Environment variable {name} is reserved for AWS Batch.")
    requirements = container.get("resourceRequirements", [])
    kinds = [requirement["type"] for requirement in requirements]
    require(len(kinds) == len(set(kinds)), "A resource type can be required only once.")
    patterns = {"VCPU": r"[1-9]\d*|0?\.\d+", "MEMORY": r"[4-9]|[1-9]\d+", "GPU": r"\d+"}
    for kind, requirement in zip(kinds, requirements, strict=True):
        require(kind in patterns, f"Resource type {kind} is not valid.")
        value = requirement["value"]
        require(re.fullmatch(patterns[kind], value), f"Value {value} for type {kind} is not valid.")


def resources_of(container: Json) -> dict[str, float]:
    """A container's VCPU, MEMORY and GPU, from either way of writing them."""
    older = {"VCPU": container.get("vcpus"), "MEMORY": container.get("memory")}
    newer = {each["type"]: float(each["value"]) for each in container.get("resourceRequirements", [])}
    return {kind: value for kind, value in older.items() if value} | newer


def matches(text: str, pattern: str) -> bool:
    """Batch's patterns know one wildcard: an asterisk at the end."""
    return text.startswith(pattern[:-1]) if pattern.endswith("*") else text == pattern
