"""Under `run` and `resume`: has the runtime start a launcher as the gang's control task."""

import json
import os
import sys
import tempfile
from collections.abc import Collection
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from metaflow import get_namespace
from metaflow.util import get_username

from .. import internals, settings
from ..frameworks import require_library
from ..gang.errors import GangError
from ..gang.options import Options
from ..gang.spec import GangSpec
from ..schedulers.steps import describe_step
from ..tasks.checkpoint_places import record_origin
from .graph_rules import blaming, find_decorator

if TYPE_CHECKING:
    from ..schedulers.batch.request import JobTemplate

SCHEDULERS = "metaflow_extensions.multinode.schedulers"


class Launch:
    def __init__(self, step: Any, next_step: str, options: Options) -> None:
        self._step, self._next_step, self._options = step, next_step, options
        self._directory: tempfile.TemporaryDirectory[str] | None = None
        self._batch_gangs: dict[str, tuple[JobTemplate, GangSpec]] = {}
        self._origin: tuple[str, list[Any]] | None = None

    def resumes(self, origin_run_id: str, origin_tasks: list[Any]) -> None:
        self._origin = origin_run_id, origin_tasks

    def prepare(self, run_id: str, overridden: dict[str, Any]) -> None:
        """Refuse now, before the flow's first step, what is sure to fail later."""
        self._state = internals.command_state()
        self._batch = find_decorator(self._step.decorators, "batch")
        if overridden:
            given = ", ".join(f"{name}={value!r}" for name, value in sorted(overridden.items()))
            self._say(f"Step {self._step.__name__} takes {given} from --with, over its own @multinode.")
        with blaming(self._step.__name__):
            settings.tuning()
            if self._batch:
                from ..schedulers.batch import job_template

                self._candidates = job_template.candidates(self._step.decorators, self._options)
                self._choices = job_template.register_choices(
                    self._step, self._options, self._candidates, self._say
                )
            elif self._state.environment.TYPE == "local":
                require_library(self._options.framework)
        internals.leave_items_unread(self._step.__name__)
        if self._origin:
            self._record_continued_gangs(str(run_id), *self._origin)
        self._directory = tempfile.TemporaryDirectory(prefix="multinode-")

    def redirect(self, cli_args: Any) -> None:
        def build(entrypoint: list[str], top_level_options: dict[str, Any]) -> list[str]:
            with blaming(self._step.__name__):
                return self._command(cli_args, entrypoint, top_level_options)

        internals.replace_task_command(cli_args, build)

    def clean_up(self) -> None:
        """The runtime ends its tasks with SIGKILL, which leaves a launcher no chance to end its job."""
        self._end_jobs(self._batch_gangs.values(), "the run has ended")
        if self._directory:
            self._directory.cleanup()

    def _record_continued_gangs(self, run_id: str, origin_run_id: str, tasks: list[Any]) -> None:
        """A gang keeps its checkpoints unless its inputs are computed anew, or it finished and runs again."""
        name, rerun = self._step.__name__, internals.steps_to_rerun(self._state.graph)
        (foreach,) = self._state.graph[name].in_funcs
        continued = set() if foreach in rerun else internals.finished_foreaches(tasks, foreach)
        if name in rerun:
            continued -= internals.finished_gangs(tasks, name)
        with blaming(name):
            record_origin(self._state.flow_datastore, run_id, name, origin_run_id, continued)

    def _end_jobs(self, gangs: "Collection[tuple[JobTemplate, GangSpec]]", reason: str) -> None:
        if not gangs:
            return
        from ..schedulers.batch.api import BatchApi
        from ..schedulers.batch.launcher import end_jobs

        api = BatchApi()
        for plan, spec in gangs:
            try:
                end_jobs(api, plan, spec, reason)
            except GangError as error:
                self._say(f"A gang's job may still run, so check with `batch list`: {error}.")

    def _command(self, cli_args: Any, entrypoint: list[str], top_level_options: dict[str, Any]) -> list[str]:
        task, (python, *_, script) = cli_args.task, entrypoint
        if task.ubf_context is None:
            raise GangError(
                "the run being resumed had no gang here. Resume from the foreach before it: "
                f"`resume {task.input_paths[0].split('/')[1]}`"
            )
        if task.retries > task.user_code_retries:
            # A launcher that was killed has left its job, and the rest of the flow may take hours.
            if gang := self._batch_gangs.get(str(task.task_id)):
                self._end_jobs([gang], "@catch has taken over")
            spec = self._describe(task, script, top_level_options)
            return self._launcher(sys.executable, "local", spec=asdict(spec))
        if self._batch:
            # In a container the flow file and its configs come from the code package.
            top_level_options.pop("local-config-file", None)
            return self._batch_command(self._describe(task, os.path.basename(script), top_level_options))
        spec = self._describe(task, script, top_level_options)
        _check_local_size(spec, os.environ | cli_args.env)
        return self._launcher(python, "local", spec=asdict(spec))

    def _batch_command(self, spec: GangSpec) -> list[str]:
        from ..schedulers.batch.job_template import build_template
        from ..schedulers.batch.request import submit_request, usable_choices

        package = internals.uploaded_package(self._batch)
        plan = build_template(self._step, self._choices, package, user=get_username())
        # Built here for its checks, so that a refusal ends the run at once and is not retried.
        submit_request(plan, spec, usable_choices(plan, spec.num_nodes)[0], instructions_url=package.url)
        self._batch_gangs[spec.control_task_id] = (plan, spec)
        if settings.is_rehearsal() and (gpus := self._candidates[0].container.gpus):
            self._say(f"Rehearsal: step {spec.step.name} asks for {gpus} GPUs a node, and runs on the CPU.")
        retry = find_decorator(self._step.decorators, "retry")
        delay = float(retry.attributes["minutes_between_retries"]) * 60 if retry and spec.attempt else 0
        return self._launcher(
            sys.executable, "batch.control", spec=asdict(spec), plan=asdict(plan), delay=delay
        )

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

    def _launcher(self, python: str, module: str, **order: Any) -> list[str]:
        assert self._directory
        with tempfile.NamedTemporaryFile("w", dir=self._directory.name, suffix=".json", delete=False) as file:
            json.dump(order, file)
        return [python, "-m", f"{SCHEDULERS}.{module}", file.name]

    def _say(self, text: str) -> None:
        self._state.logger(text, system_msg=True)


def _check_local_size(spec: GangSpec, environ: dict[str, str]) -> None:
    from ..tasks.node_runner import place_nodes

    limit = settings.max_local_ranks()
    ranks = spec.num_nodes * (spec.step.options.procs_per_node or 1)
    if ranks <= limit:
        ranks = sum(len(plan.ranks) for plan in place_nodes(spec.step, spec.num_nodes, environ, False))
    if ranks > limit:
        raise GangError(
            f"{spec.num_nodes} nodes make {ranks} ranks on this machine, and the limit is {limit}. Use fewer "
            "items or a lower procs_per_node, run --with batch, or raise METAFLOW_MULTINODE_MAX_LOCAL_RANKS"
        )
