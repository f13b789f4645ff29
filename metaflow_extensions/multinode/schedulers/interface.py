"""What a scheduler has to do, and which one runs a step."""

import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from ..gang.errors import GangError
from ..gang.failure import Failure
from ..gang.options import Options
from ..gang.plain import Json
from ..gang.spec import GangSpec, Supply
from ..tasks.logs.console import Console
from .findings import Finding, ok
from .interrupts import StopRequest

# Given a gang and its task's environment, returns the scheduler's `config`, or raises GangError.
Configure = Callable[[GangSpec, Mapping[str, str]], Json]

LOCAL = f"{__package__}.local:LocalScheduler"
BY_NAME = {
    "local": LOCAL,
    "slurm": f"{__package__}.slurm.scheduler:SlurmScheduler",
    "ssh": f"{__package__}.ssh:SshScheduler",
}
BY_DECORATOR = {
    "batch": f"{__package__}.batch.scheduler:BatchScheduler",
    "kubernetes": f"{__package__}.kubernetes.scheduler:KubernetesScheduler",
}
# Metaflow's own commands for a scheduler, and what is called ahead of them.
BEFORE_COMMAND = {
    "batch": f"{__package__}.batch.step_preflight:before_batch_command",
    "step-functions": f"{__package__}.step_functions.deployment:before_command",
}


class Unavailable(GangError):
    """The call may succeed later, and may even have taken effect."""


@dataclass(frozen=True)
class Request:
    """One way to get the gang's machines."""

    choice: int  # its place in the order of preference
    machines: str  # what it asks for, in words
    body: Json  # what is sent


@dataclass(frozen=True)
class Status:
    """How a job stands."""

    state: Literal["queued", "starting", "running", "succeeded", "failed"]
    reason: str = ""  # in the scheduler's words
    advice: str = ""  # should it wait too long
    queued_for: float = 0.0
    is_ending: bool = False  # It has been told to, and its ranks may still be saving.
    failed_machines: tuple[int, ...] = ()  # in the order in which they were seen to fail
    launch_id: str = ""  # that of its nodes, in a later lap of a job that was queued again
    # Of a failed job.
    interruption: Failure | None = None  # what ended it as a whole, unless one of its nodes did
    found_no_capacity: bool = False
    may_retry: bool = True
    is_forgotten: bool = False  # The scheduler cannot say how it ended, so it may have succeeded.

    @property
    def has_ended(self) -> bool:
        return self.state in ("succeeded", "failed")


class Scheduler(ABC):
    """Gives one attempt of one gang its machines. Each of those runs a `NodeRunner`."""

    name: ClassVar[str]  # as in "could not be run on Batch"
    # Its jobs go on if the launcher dies, and their logs reach the console through the datastore.
    outlives_launcher: ClassVar[bool] = False
    runs_package: ClassVar[bool] = False  # Its nodes run Metaflow's code package, and not the flow file.
    needs_s3: ClassVar[bool] = False
    supply: ClassVar[Supply] = Supply()
    how_to_stop_by_hand: ClassVar[str] = ""
    # For a flow's `plan` and `doctor`. They are names, since a launcher needs neither.
    planner: ClassVar[str] = f"{__package__}.previews"  # a module with `plan_step` and `render`
    doctor: ClassVar[str] = f"{__package__}.previews:examine"  # a `module:function` that examines steps

    def __init__(self, spec: GangSpec, config: Json, console: Console, stop: StopRequest) -> None:
        if not spec.sizes:
            raise GangError(
                f"min_nodes is {spec.sizes.start}, but the foreach has only {spec.num_nodes} items. Lower it"
            )
        self.spec = replace(spec, supply=self.supply)
        self.config, self.console, self.stop_request = config, console, stop
        self._delay: float = config.get("delay", 0)

    def wait_before_retry(self) -> None:
        """For `submit`. It waits once, for the `delay` in `config`."""
        if self._delay:
            self.console.say(f"Waiting {self._delay:g} s before the next attempt (minutes_between_retries).")
            self.stop_request.pause(self._delay)
        self._delay = 0

    @staticmethod
    @abstractmethod
    def preflight(step: Any, options: Options, say: Callable[[str], None]) -> Configure:
        """Runs in the flow's own process, before its first step. Refuses what is sure to fail."""

    @classmethod
    def preview(cls, step: Any, spec: GangSpec, say: Callable[[str], None]) -> Json:
        """For the default `planner`: the `config` of a gang that will not run."""
        return cls.preflight(step, spec.step.options, say)(spec, os.environ)

    @classmethod
    def examine(cls, step: Any, options: Options, nodes: int | None) -> Iterator[Finding]:
        """For the default `doctor`. Raises GangError at what is sure to fail."""
        cls.preflight(step, options, print)
        yield ok(f"nothing speaks against running it on {cls.name}", "preflight")

    @staticmethod  # noqa: B027
    def before_resume(command: list[str]) -> None:
        """Runs before `resume` reads the old run, which comes before the preflight."""

    @abstractmethod
    def requests(self) -> list[Request]:
        """In order of preference. Changes nothing."""

    @abstractmethod
    def submit(self, request: Request) -> str:
        """Start the job, or find it if it exists. Returns the id that its nodes have as `Site.launch_id`."""

    def handle(self) -> Json:
        """What `attach` needs for the last job. It is stored, so it holds no secret."""
        return {}

    def attach(self, job_id: str, machines: str, handle: Json) -> None:  # noqa: B027
        """Made with an empty `config`: take on a job that has outlived its launcher. Sends nothing."""

    def reconnect(self) -> None:  # noqa: B027
        """After an error: read the credentials again."""

    @abstractmethod
    def observe(self) -> Status:
        """Of the last job. After any error, one that `outlives_launcher` is asked again."""

    @abstractmethod
    def stop(self, reason: str) -> None:
        """Have every job of this gang end, whoever submitted it. Does not wait, and may be called again."""

    @abstractmethod
    def end_of(self, machine: int) -> Failure | None:
        """How a machine of the failed job ended, as seen from outside it."""


def scheduler_name(step: Any, default: str = LOCAL) -> str:
    """The `module:Class` that the step's decorators choose, or else the setting, if the step is a gang."""
    from .. import settings

    decorators = {each.name: each for each in step.decorators}
    options = getattr(decorators.get("multinode"), "options", None)
    if compute := next((name for name in BY_DECORATOR if name in decorators), None):
        if options and options.scheduler:
            raise GangError(
                f"it has both @{compute} and scheduler={options.scheduler!r}. Remove one. "
                "`--with multinode:scheduler=` removes the second for one run"
            )
        return BY_DECORATOR[compute]
    chosen = options and (options.scheduler or settings.scheduler())
    if chosen and chosen not in BY_NAME and ":" not in chosen:
        raise GangError(
            f"there is no scheduler {chosen!r}. Give {', '.join(map(repr, BY_NAME))} or the "
            f"'package.module:Class' of your own, or use {' or '.join(f'@{name}' for name in BY_DECORATOR)}"
        )
    return BY_NAME.get(chosen, chosen) if chosen else default


def scheduler_class(name: str) -> type[Scheduler]:
    if name.startswith("__main__:"):
        raise GangError("a launcher never runs the flow file. Put your scheduler in a module beside it")
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise GangError(f"scheduler {name!r} cannot be imported: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Scheduler)):
        raise GangError(f"scheduler {name!r} is no subclass of {__name__}.Scheduler")
    if missing := [*sorted(found.__abstractmethods__), *(() if hasattr(found, "name") else ["name"])]:
        raise GangError(f"scheduler {name!r} lacks {', '.join(missing)}")
    return found


def previewed_on(step: Any) -> type[Scheduler]:
    """A step that names no scheduler is taken as `--with batch` would take it."""
    return scheduler_class(scheduler_name(step, BY_DECORATOR["batch"]))


def prepare_command(command: list[str], step: Any) -> None:
    """Called for each gang step, as one of the flow's commands starts."""
    if command[:1] == ["resume"]:
        scheduler_class(scheduler_name(step)).before_resume(command)
    elif command and command[0] in BEFORE_COMMAND:
        pkgutil.resolve_name(BEFORE_COMMAND[command[0]])(command)
