"""A container's stream in CloudWatch Logs."""

import threading

from moto.logs.models import logs_backends

from .. import account
from ..records import Json
from .job import now_ms

_lock = threading.Lock()


class LogStream:
    def __init__(self, region: str, container: Json, name: str) -> None:
        options = container.get("logConfiguration", {}).get("options", {})
        self._group = options.get("awslogs-group", account.LOG_GROUP)
        self._name = name
        with _lock:
            self._backend = logs_backends[account.ACCOUNT_ID][region]
            self._backend.ensure_log_group(self._group)
            self._backend.create_log_stream(self._group, name)

    def write(self, lines: list[str]) -> None:
        if events := [{"timestamp": now_ms(), "message": line} for line in lines if line]:
            with _lock:
                self._backend.put_log_events(self._group, self._name, events)
