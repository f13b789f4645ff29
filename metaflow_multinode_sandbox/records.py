"""The values that pass between a `Sandbox` and its server."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]


class SandboxError(Exception):
    """The sandbox could not do what was asked of it."""


@dataclass(frozen=True)
class Call:
    """One request to an AWS API. `role` and `job_id` are None for the user's own."""

    service: str
    action: str
    role: str | None
    job_id: str | None
    resource: str | None

    @property
    def name(self) -> str:
        """As in `batch:SubmitJob`."""
        return f"{self.service}:{self.action}"


@dataclass(frozen=True)
class Node:
    """The container of one node in one attempt. `pid` is its first process."""

    index: int
    attempt: int
    status: str
    pid: int | None
    folder: Path | None
    address: str | None
    exit_code: int | None

    @property
    def output(self) -> str:
        """What the container has printed so far."""
        return (self.folder / "output.log").read_text(errors="replace") if self.folder else ""


@dataclass(frozen=True)
class Job:
    """A Batch job at one moment. An ordinary job has one node in each attempt."""

    id: str
    name: str
    status: str
    reason: str | None
    request: Json
    definition: Json
    description: Json
    attempts: list[list[Node]]

    @property
    def multinode(self) -> bool:
        """Whether this is a multi-node parallel job."""
        return bool(self.definition["type"] == "multinode")

    @property
    def nodes(self) -> list[Node]:
        """The nodes of the latest attempt."""
        return self.attempts[-1] if self.attempts else []

    @classmethod
    def from_json(cls, data: Json) -> "Job":
        """The job that the sandbox's server described as `data`."""
        attempts = [
            [Node(**node | {"folder": node["folder"] and Path(node["folder"])}) for node in nodes]
            for nodes in data["attempts"]
        ]
        fields: Json = data | {"attempts": attempts}
        return cls(**fields)


@dataclass(frozen=True)
class Execution:
    """A Step Functions execution that has ended. After a failed Batch task, `cause` describes the job."""

    arn: str
    name: str
    status: str
    output: Any
    error: str | None
    cause: str | None

    @property
    def run_id(self) -> str:
        """The id of its Metaflow run."""
        return f"sfn-{self.name}"
