"""Starts executions as a schedule would, waits for them, and stops them."""

import datetime
import functools
import json
import threading
import time
import uuid
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from .. import account
from ..clients import ClientFactory, Identities
from ..records import Json, SandboxError

_POLL_SECONDS = 0.05


class Executions:
    def __init__(
        self, clients: ClientFactory, identities: Identities, has_ended: Callable[[str], bool]
    ) -> None:
        self._has_ended = has_ended
        self._connect = functools.cache(
            lambda service, region, role: clients.client(service, identities.issue(role), region)
        )
        self._lock = threading.Lock()
        self._backends: Any = None

    def load(self) -> None:
        """Import and repair the interpreter, which is too slow to do for sandboxes that never use it."""
        with self._lock:
            if self._backends is None:
                from . import old_antlr

                old_antlr.install()

                from moto.stepfunctions.parser.models import stepfunctions_parser_backends

                from . import repairs

                repairs.install(self._connect, self._has_ended)
                self._backends = stepfunctions_parser_backends[account.ACCOUNT_ID]

    def fire_schedule(self, rule: str) -> str:
        """Start the target of the one enabled rule that matches, and return the execution's ARN."""
        from moto.events.models import events_backends

        rules = [
            each
            for backend in events_backends[account.ACCOUNT_ID].values()
            for each in backend.event_buses["default"].rules.values()
            if each.scheduled_expression and each.state == "ENABLED" and each.targets
        ]
        found = [each for each in rules if fnmatchcase(each.name, rule)]
        if len(found) != 1:
            names = ", ".join(each.name for each in rules) or "none"
            raise SandboxError(f"{rule} matches {len(found)} schedules, not one. Enabled schedules: {names}.")
        target = found[0].targets[0]
        event = {
            "source": "aws.events",
            "detail-type": "Scheduled Event",
            "resources": [found[0].arn],
            "detail": {},
        }
        client = self._connect("stepfunctions", found[0].region_name, target.get("RoleArn"))
        started = client.start_execution(
            stateMachineArn=target["Arn"],
            # EventBridge's names are this long, and end up in Metaflow's run id.
            name=f"{uuid.uuid4()}_{uuid.uuid4()}",
            input=target.get("Input", json.dumps(event)),
        )
        return str(started["executionArn"])

    def wait(self, execution: str, timeout: float | None) -> Json:
        """The fields of `records.Execution`, once the newest execution that matches has ended."""
        found = self._newest(execution)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while found.status == "RUNNING":
            if time.monotonic() > deadline:
                raise TimeoutError(f"The execution {found.exec_arn} is still running.")
            time.sleep(_POLL_SECONDS)
        return {
            "arn": found.exec_arn,
            "name": found.name,
            "status": found.status,
            "output": found.output,
            "error": found.error,
            "cause": found.cause,
        }

    def time_out(self, execution: str) -> None:
        found = self._newest(execution)
        if found.status != "RUNNING" or "TimeoutSeconds" not in json.loads(found.state_machine.definition):
            raise SandboxError(f"{found.exec_arn} is not a running execution with a time limit.")
        found.exec_worker.env.set_timed_out()

    def stop_all(self) -> None:
        """Stop every execution. Later ones get new credentials."""
        for execution in self._all():
            if execution.exec_worker.env:
                execution.stop(datetime.datetime.now(datetime.timezone.utc), None, None)
                self.wait(execution.exec_arn, None)
        self._connect.cache_clear()

    def _newest(self, reference: str) -> Any:
        found = [
            each
            for each in self._all()
            for name in (each.exec_arn, each.name, f"sfn-{each.name}", each.state_machine.name)
            if fnmatchcase(name, reference)
        ]
        if not found:
            raise SandboxError(f"No execution matches {reference}.")
        return max(found, key=lambda each: each.start_date)

    def _all(self) -> list[Any]:
        machines = [
            machine for backend in list((self._backends or {}).values()) for machine in backend.state_machines
        ]
        return [
            execution for machine in machines for execution in machine.executions if execution.exec_status
        ]
