"""The state of a job and of its nodes. Guarded by the scheduler's lock."""

import secrets
import threading
import time
import uuid
from dataclasses import dataclass, field

from moto.logs.models import logs_backends

from .. import account
from ..containers.container import Container
from ..records import Json

WAITING = ("SUBMITTED", "PENDING", "RUNNABLE")
ENDED = ("SUCCEEDED", "FAILED")
_logs_lock = threading.Lock()


def now_ms() -> int:
    return int(time.time() * 1000)


@dataclass(kw_only=True, eq=False)
class Progress:
    history: list[str] = field(default_factory=lambda: ["SUBMITTED"])
    reason: str | None = None
    created_at: int = field(default_factory=now_ms)
    started_at: int | None = None
    stopped_at: int | None = None

    @property
    def status(self) -> str:
        return self.history[-1]

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    def move(self, status: str, reason: str | None = None) -> None:
        self.history.append(status)
        self.reason = reason
        if status == "RUNNING":
            self.started_at = now_ms()
        elif status in ENDED:
            self.stopped_at = now_ms()


@dataclass(kw_only=True, eq=False)
class BatchNode(Progress):
    """One container in one attempt."""

    index: int
    attempt: int
    properties: Json
    log_stream: str
    instance_id: str = field(default_factory=lambda: f"i-0{secrets.token_hex(8)}")
    container: Container | None = None
    exit_code: int | None = None
    host_lost: bool = False


@dataclass(frozen=True)
class Placement:
    """`vcpus` is what the job takes of its compute environment's `maxvCpus`."""

    environment: str
    vcpus: float


@dataclass(kw_only=True, eq=False)
class BatchJob(Progress):
    """`containers` has each node's properties, overrides applied; an ordinary job has one."""

    region: str
    request: Json
    definition: Json
    queue: Json
    containers: list[Json]
    node_properties: Json | None
    tags: dict[str, str]
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    attempts: list[list[BatchNode]] = field(default_factory=list)
    placement: Placement | None = None
    stop_reason: str | None = None
    terminated: bool = False
    cancelled: bool = False
    kill_now: bool = False
    clock_offset: float = 0

    @property
    def name(self) -> str:
        return str(self.request["jobName"])

    @property
    def arn(self) -> str:
        return f"arn:aws:batch:{self.region}:{account.ACCOUNT_ID}:job/{self.id}"

    @property
    def multinode(self) -> bool:
        return self.node_properties is not None

    @property
    def main_index(self) -> int:
        return int(self.node_properties["mainNode"]) if self.node_properties else 0

    @property
    def nodes(self) -> list[BatchNode]:
        return self.attempts[-1] if self.attempts else []

    @property
    def parameters(self) -> dict[str, str]:
        return {**self.definition["parameters"], **self.request.get("parameters", {})}

    def setting(self, name: str) -> Json:
        """`timeout` or `retryStrategy`: the request's, else the definition's."""
        return self.request.get(name) or self.definition.get(name) or {}

    def clock(self) -> float:
        return time.monotonic() + self.clock_offset


class LogStream:
    """A container's stream in CloudWatch Logs."""

    def __init__(self, region: str, container: Json, name: str) -> None:
        options = container.get("logConfiguration", {}).get("options", {})
        self._group = options.get("awslogs-group", account.LOG_GROUP)
        self._name = name
        with _logs_lock:
            self._backend = logs_backends[account.ACCOUNT_ID][region]
            self._backend.ensure_log_group(self._group)
            self._backend.create_log_stream(self._group, name)

    def write(self, lines: list[str]) -> None:
        if events := [{"timestamp": now_ms(), "message": line} for line in lines if line]:
            with _logs_lock:
                self._backend.put_log_events(self._group, self._name, events)
