"""Under `run` and `resume`: has the runtime start a launcher as the gang's control task."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from metaflow import get_namespace

from .. import internals, settings
from ..gang.errors import GangError
from ..gang.options import Options
from ..gang.plain import Json
from ..gang.spec import GangSpec
from ..schedulers import gang_code, interrupts, launcher
from ..schedulers.interface import Scheduler, scheduler_class, scheduler_name
from ..schedulers.steps import MultinodeError, blaming, describe_step, gang_options
from ..tasks.checkpoint_places import record_origin
from ..tasks.logs.console import Console


class RunStopped(MultinodeError):
    headline = "Run stopped"


class GangStep:
    """A gang step, in the process that runs the flow."""

    def __init__(self, step: Any, next_step: str, options: Options) -> None:
        self._step, self._next_step, self._options = step, next_step, options
        self._directory: tempfile.TemporaryDirectory[str] | None = None
        self._launched: dict[str, tuple[GangSpec, Json]] = {}  # by control task
        self._origin: tuple[str, list[Any]] | None = None

    def resumes(self, origin_run_id: str, origin_tasks: list[Any]) -> None:
        self._origin = origin_run_id, origin_tasks

    def prepare(self, run_id: str, overridden: dict[str, Any]) -> None:
        """Refuse now, before the flow's first step, what is sure to fail later."""
        self._state, name = internals.command_state(), self._step.__name__
        if overridden:
            given = ", ".join(f"{option}={value!r}" for option, value in sorted(overridden.items()))
            self._say(f"Step {name} takes {given} from --with, over its own @multinode.")
        self._scheduler = scheduler_class(scheduler_name(self._step))
        with blaming(name):
            settings.tuning()
            self._configure = self._scheduler.preflight(self._step, self._options, self._say)
            self._for_joining = {"code": self._code(), "joins_old_code": settings.joins_old_code()}
            if self._origin:
                self._record_continued_gangs(str(run_id), *self._origin)
                self._become_latest = internals.way_to_become_latest(self._state, str(run_id))
        internals.leave_items_unread(name)
        internals.before_internal_error(lambda: self._explain_end(str(run_id)))
        self._directory = tempfile.TemporaryDirectory(prefix="multinode-")
        # Without its file, a launcher takes the end of the run for no order to end its job.
        interrupts.before_hang_up(self._directory.cleanup)

    def redirect(self, cli_args: Any) -> None:
        def build(entrypoint: list[str], top_level_options: dict[str, Any]) -> list[str]:
            with blaming(self._step.__name__):
                return self._command(cli_args, entrypoint, top_level_options)

        internals.replace_task_command(cli_args, build)

    def clean_up(self) -> None:
        """The runtime ends its tasks with SIGKILL, which leaves a launcher no chance to end its job."""
        from ..schedulers import joining  # Every task imports this module, and needs none of that.

        if not self._directory:
            return
        if not interrupts.is_lost_terminal(sys.exc_info()[1]):
            for task_id in list(self._launched):
                self._stop_own(task_id, "the run has ended")
            for job in joining.noted_jobs(Path(self._directory.name)):
                self._stop(job.attach, "the run that had joined it has ended")
        self._directory.cleanup()

    def _code(self) -> dict[str, str]:
        if not self._scheduler.outlives_launcher:
            return {}
        others = {step.__name__ for step in self._state.flow if not gang_options(step)}
        return gang_code.digests(internals.packaged_files(), os.path.basename(sys.argv[0]), others)

    def _explain_end(self, run_id: str) -> None:
        from ..schedulers.listing import read_entries

        for entry in read_entries(self._state.flow_datastore, {run_id}):
            if entry.state in ("stopped", "failed"):
                error = RunStopped if entry.state == "stopped" else MultinodeError
                raise error(
                    f"The gang of step *{entry.step}* {entry.state}: {entry.reason.rstrip('.')}. "
                    f"`resume --origin-run-id {run_id}` carries on from what it saved."
                )

    def _record_continued_gangs(self, run_id: str, origin_run_id: str, tasks: list[Any]) -> None:
        """A gang keeps its checkpoints unless its inputs are computed anew, or it finished and runs again."""
        name, rerun = self._step.__name__, internals.steps_to_rerun(self._state.graph)
        (foreach,) = self._state.graph[name].in_funcs
        continued = set() if foreach in rerun else internals.finished_foreaches(tasks, foreach)
        if name in rerun:
            continued -= internals.finished_gangs(tasks, name)
        record_origin(self._state.flow_datastore, run_id, name, origin_run_id, continued)
        if foreach in rerun and self._scheduler.outlives_launcher:
            from ..schedulers.inside import unwatched_gangs

            for gang in unwatched_gangs(self._state.flow_datastore, origin_run_id, name):
                self._say(
                    f"Gang {gang.name} may still run, and is not joined, since step {foreach} runs again. "
                    f"To end it, say `multinode stop {gang.entry.run_id}`."
                )

    def _stop_own(self, task_id: str, reason: str) -> None:
        if gang := self._launched.get(task_id):
            self._stop(partial(self._scheduler, *gang), reason)

    def _stop(self, make: Callable[[Console, interrupts.StopRequest], Scheduler], reason: str) -> None:
        scheduler = make(Console(), interrupts.StopRequest())
        try:
            scheduler.stop(reason)
        except GangError as error:
            self._say(f"A gang's job may still run, so {scheduler.how_to_stop_by_hand}: {error}.")

    def _command(self, cli_args: Any, entrypoint: list[str], top_level_options: dict[str, Any]) -> list[str]:
        task, (python, *_, script) = cli_args.task, entrypoint
        if task.ubf_context is None:
            raise GangError(
                "the run being resumed had no gang here. Resume from the foreach before it: "
                f"`resume {task.input_paths[0].split('/')[1]}`"
            )
        if self._scheduler.runs_package:
            # On a node the flow file and its configs come from the code package.
            top_level_options.pop("local-config-file", None)
            python, script = sys.executable, os.path.basename(script)
        spec, config = self._describe(task, script, top_level_options), {}
        if task.retries > task.user_code_retries:
            # A launcher that was killed has left its job, and the rest of the flow may take hours.
            self._stop_own(spec.control_task_id, "@catch has taken over")
            python = sys.executable
        else:
            config = self._configure(spec, os.environ | cli_args.env)
            self._launched[spec.control_task_id] = spec, config
            if self._origin:
                # The next `resume` must find this gang's work. A run that ends sooner may lack cloned tasks.
                self._become_latest()
        assert self._directory
        with tempfile.NamedTemporaryFile("w", dir=self._directory.name, suffix=".json", delete=False) as file:
            instructions = {"scheduler": scheduler_name(self._step), "spec": asdict(spec), "config": config}
            directory = os.path.dirname(os.path.realpath(sys.argv[0]))
            json.dump({**instructions, **self._for_joining, "flow_directory": directory}, file)
        return [python, "-m", launcher.__name__, file.name]

    def _describe(self, task: Any, script: str, top_level_options: dict[str, Any]) -> GangSpec:
        step = describe_step(
            self._step,
            self._next_step,
            self._options,
            script=script,
            top_level_options=top_level_options,
            tags=task.tags,
            namespace=get_namespace() or "",
            on_terminal=sys.stderr.isatty(),
            terminal=os.ttyname(0) if os.isatty(0) and not self._scheduler.runs_package else None,
        )
        return GangSpec(
            step=step,
            run_id=str(task.run_id),
            control_task_id=str(task.task_id),
            input_path=task.input_paths[0],
            num_nodes=internals.foreach_size(self._state.flow_datastore, task.input_paths[0]),
            attempt=task.retries,
            origin_run_id=task.clone_run_id,
        )

    def _say(self, text: str) -> None:
        self._state.logger(text, system_msg=True)
