"""Sends a gang's code and order through the datastore, and hears from its agents in the same way."""

import hashlib
import os
import sys
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from importlib.resources import files
from typing import Any, ClassVar

from ... import internals, settings
from ...gang.errors import GangError
from ...gang.failure import Failure, describe_error
from ...gang.options import Options
from ...gang.plain import Json
from ...gang.spec import GangSpec, Hardware, Supply
from ...tasks.records import Records
from ..interface import Configure, Scheduler, Status
from ..steps import STAND_IN_PACKAGE, retry_delay
from .fleet import HALT, ORDER, Fleet

BOOTSTRAP = files(__package__).joinpath("bootstrap.py").read_text()


def python_of(step: Any) -> str:
    return str(internals.own_interpreter(step) or settings.setting("PYTHON", sys.executable))


class HostScheduler(Scheduler):
    """`config` has the `package`, the `python`, the `declared` variables' names, and what `describe` adds."""

    outlives_launcher = runs_package = True
    supply = Supply(leaves_strays=True)
    agent: ClassVar[str] = f"{__package__}.agent"
    records: Records
    fleet: Fleet

    @classmethod
    @abstractmethod
    def describe(cls, step: Any, options: Options, say: Callable[[str], None]) -> Json:
        """The scheduler's own part of `config`. It is written to a file, so it holds no secret."""

    @classmethod
    def preflight(cls, step: Any, options: Options, say: Callable[[str], None]) -> Configure:
        if (kind := internals.command_state().flow_datastore.TYPE) not in ("local", "s3"):
            raise GangError(f"a gang on {cls.name} needs the local or the S3 datastore, and this is {kind}")
        if kind == "local" and not os.path.isabs(internals.command_state().flow_datastore.datastore_root):
            raise GangError(
                "the datastore has a relative path, and nodes work in a folder of their own. Give an "
                "absolute one in METAFLOW_DATASTORE_SYSROOT_LOCAL or --datastore-root"
            )
        for finding in cls.examine(step, options, None):
            if finding.status == "warn":
                say(f"Warning: {finding.text.rstrip('.')}.")
        package = asdict(internals.upload_package())

        def configure(spec: GangSpec, environ: Mapping[str, str]) -> Json:
            return cls.preview(step, spec, say) | {"package": package, "delay": retry_delay(step, spec)}

        return configure

    @classmethod
    def preview(cls, step: Any, spec: GangSpec, say: Callable[[str], None]) -> Json:
        environment = internals.find_decorator(step.decorators, "environment")
        return cls.describe(step, spec.step.options, say) | {
            "package": asdict(STAND_IN_PACKAGE),
            "python": python_of(step),
            "is_isolated": bool(internals.own_interpreter(step)),
            "declared": sorted(environment.attributes["vars"]) if environment else [],
        }

    @property
    def gang_id(self) -> str:
        """The same for all attempts."""
        spec = self.spec
        place = f"{spec.step.datastore_root}/{spec.step.flow_name}/{spec.task_paths[0]}"
        return hashlib.sha256(place.encode()).hexdigest()[:10]

    @property
    def order_url(self) -> str:
        spec = self.spec
        folder = f"{spec.step.datastore_root.rstrip('/')}/{spec.step.flow_name}/{spec.task_paths[0]}"
        return f"{folder}/{spec.attempt}.multinode_{ORDER}.json"

    def place_order(self, gpus: int = 0, **more: Any) -> None:
        """Call before any machine starts."""
        self.wait_before_retry()
        self.halt("a later attempt has started", range(self.spec.attempt))
        spec = replace(self.spec, hardware=Hardware(gpus, has_own_disk=False), submitted_at=time.time())
        package = self.config["package"]
        variables = internals.variables_once_unpacked(internals.CodePackage(**package), "$HERE")
        if self.config.get("is_isolated"):  # Or packages in ~/.local would hide those of @pypi and @conda.
            variables["PYTHONNOUSERSITE:"] = "1"
        order = {"spec": asdict(spec), "agent": self.agent, "package": package, "variables": variables}
        Records(spec).put(ORDER, order | more)

    def follow(self, launch_id: str) -> None:
        self.records = Records(self.spec, launch_id)
        self.fleet = Fleet(self.records)

    def attach(self, job_id: str, machines: str, handle: Json) -> None:
        self.config = handle
        self.follow(job_id)

    def reconnect(self) -> None:
        internals.reconnect(self.records.datastore)

    def observe(self) -> Status:
        self.fleet.look()
        if self.fleet.is_over:
            return self.conclude()
        return Status(
            "running" if self.fleet.pulses else "starting",
            is_ending=bool(self.records.get(HALT)),
            failed_machines=tuple(self.fleet.ends),
        )

    def conclude(self) -> Status:
        self.records.close()
        if self.records.has_succeeded():
            return Status("succeeded")
        return Status("failed", failed_machines=tuple(self.fleet.ends))

    def stop(self, reason: str) -> None:
        self.halt(reason, range(self.spec.attempt + 1))

    def halt(self, reason: str, attempts: range) -> None:
        records = Records(self.spec)
        try:
            for attempt in attempts:
                if records.get(ORDER, attempt) and not records.get(HALT, attempt):
                    records.put(HALT, reason, attempt)
        except Exception as error:
            raise GangError(
                f"the datastore did not take the order to stop: {describe_error(error)}"
            ) from None

    def end_of(self, machine: int) -> Failure | None:
        return self.fleet.ends.get(machine)
