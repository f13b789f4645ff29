"""A rank: Metaflow sets the task up as for any step, the body runs, and the supervisor gets the result."""

import atexit
import os
import runpy
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from .. import internals
from ..frameworks import get_framework
from ..frameworks.cluster import Cluster
from ..frameworks.torch.pytorch import Torch
from ..gang.errors import GangError
from ..gang.machine.placement import Placement
from ..gang.metrics.figures import Figures
from ..gang.metrics.logbook import Pen
from ..gang.metrics.read_back import ReadBack
from ..gang.node import debugger, subprocesses
from ..gang.node.rank_end import watch_end
from ..gang.node.rank_link import RankLink
from ..gang.node.rank_messages import Loaded, StoredArtifacts
from ..gang.node.stop_switch import StepStopped
from ..gang.plain import revive
from ..gang.spec import GangSpec
from ..gang.topology import Topology
from ..storage.outages import Patience
from ..training import trainers
from . import checkpoint_places, launch_lines
from .gang import Gang
from .preparation import Preparations
from .rank_folders import RankFolders
from .records import Fence
from .results import Results
from .role import Role
from .saves import Saves
from .trackers import hooks
from .trackers.runs import Runs

# Tracebacks start below these, at the user's code.
HIDDEN = (internals.METAFLOW_DIRECTORY, f"{Path(__file__).parents[1]}{os.sep}", "<frozen ", runpy.__file__)
NO_SIDECARS = ["--event-logger", "nullSidecarLogger", "--monitor", "nullSidecarMonitor"]


class RankRole(Role):
    def __init__(self, arguments: dict[str, Any], files: list[int]) -> None:
        super().__init__()
        self.spec = revive(GangSpec, arguments["spec"])
        self.topology = revive(Topology, arguments["topology"])
        self._placement = revive(Placement, arguments["placement"])
        self._checkpoint_urls = arguments["checkpoint_urls"]
        self._card_ids = arguments["card_ids"]
        self._framework = get_framework(self.spec.step.options.framework)
        self._figures = Figures(self.topology.is_main and self.spec.step.has_card, Pen(files[-1]))
        self._link = RankLink(files[:-1], self._framework, self._figures, HIDDEN)
        self._framework.meet = self._link.meet
        self._scratch, self._job = arguments["scratch"], f"{self.spec.attempt}-{arguments['launch_id']}"
        self._keeper, self._whole_since = arguments["keeper"], arguments["folders_whole_since"]
        self._began: float = arguments["began"]
        self._fence = Fence(self.spec, arguments["launch_id"], arguments["machine"], self.topology.node_rank)
        checkpoint_places.patience = self._patience()
        self._around_body = ExitStack()
        self._pid = os.getpid()
        self._has_reported = False
        self._show_warnings = internals.note_hiding_of_warnings()
        debugger.take_breakpoints(self.spec.step.terminal, self.topology.rank, self._link.debugging)

    def _patience(self) -> Patience:
        """Ranks that wait for this one are not hung."""
        limit, waiting = self.spec.step.tuning.outage_limit, partial(self._link.preparing, then_pause=False)
        return Patience(limit, say=partial(print, file=sys.stderr), waiting=waiting, fence=self._fence)

    def take_over(self, flow: Any, step: Any) -> None:
        """The other decorators have acted in the supervisor, whose environment this process inherits."""
        state = internals.command_state()
        self._datastore = state.flow_datastore
        # Not the checkpoints' own, whose waits end when a newer save comes.
        checkpoint_places.outlast_outages(self._datastore, self._patience())
        internals.leave_no_trace(state)
        for decorator in step.decorators:
            internals.mute(
                decorator, ("task_finished",) if decorator.name == "card" else internals.TASK_HOOKS
            )
        if self._card_ids:
            internals.share_cards(self._card_ids, may_render=self.topology.local_rank == 0)
        super().take_over(flow, step)

    def task_pre_step(self, *_: Any) -> None:
        topology = self.topology
        folders = RankFolders(self._link, topology.rank, is_alone=isinstance(self._framework, Cluster))
        preparations = Preparations(
            self._scratch,
            topology,
            self._link,
            self._framework,
            folders.paths,
            self._checkpoint_urls,
            self._job,
        )
        saves = Saves(self._figures, self._link, topology.is_main)
        self._gang = Gang(
            *(topology, self._framework, self.spec, self._checkpoint_urls),
            *(self._figures, folders, preparations, self._link),
            began=self._began,
            fence=self._fence,
            items=self._items,
            saves=saves,
            keeper=self._keeper,
            folders_whole_since=self._whole_since,
        )
        if topology.sizes:
            type(self._flow).input = type(self._flow).index = property(_refuse_input)
        if isinstance(self._framework, Torch) and self.spec.step.tuning.trainer_callbacks:
            calls = self._link.gather, self._link.should_stop, self._link.offer_to_grow
            trainers.connect(
                trainers.GangLink(topology, self._figures.log, folders, *calls, saves.begin_work, saves.whole)
            )
        internals.set_current(multinode=self._gang)
        internals.set_current_as_compute_decorator_does(self._step.decorators)
        internals.set_current_parallel(
            topology.main_ip, topology.num_nodes, topology.node_rank, self.spec.control_task_id
        )
        try:
            self._framework.check_device(topology)
        except GangError as error:
            self.fail(error, is_setup=True)
        self._link.ask(Loaded())
        self._runs_body = self._around_body.enter_context(
            self._framework.around_body(topology, self._placement)
        )
        if self.spec.step.tuning.trackers:  # Only now, or a cluster's workers would inherit one run's id.
            stopped = self._link.has_stopped
            runs = Runs(self.spec, topology, self._checkpoint_urls, lambda: self._has_reported or stopped())
            hooks.connect(runs, stopped)
        self._link.begin_body(shield=self.spec.supply.requeues)
        if self.spec.past.laps:
            self._link.watch_reads(ReadBack(self.spec.past, self.spec.step.datastore_root))
        saves.begin_body()
        if isinstance(self._framework, Torch):
            scratch = self._scratch.get("path")
            launch_lines.refuse_launchers(Path(scratch, f"launchers-{topology.rank}") if scratch else None)
        if topology.is_main and self.spec.step.options.hang_timeout:
            subprocesses.warn_of_unseen_scripts(HIDDEN)
        if not self._runs_body:
            internals.drop_user_decorators(self._step)
        internals.load_artifacts_through(self._flow, preparations.load_artifact)
        self._results = Results(self._flow, self._step.name, self._framework, topology)
        self._show_warnings()

    def _items(self) -> list[Any]:
        if not self.topology.sizes:
            return [self._flow.input]
        return internals.foreach_items(self._flow)[self.topology.node_rank :: self.topology.num_nodes]

    def task_decorate(self, step_func: Any, *_: Any) -> Any:
        def run_body() -> None:
            try:
                step_func()
            except StepStopped:
                pass
            except KeyboardInterrupt as error:
                self.fail(error)  # click would turn it into a bare exit.

        return run_body if self._runs_body else lambda: None

    def task_post_step(self, step_name: str, flow: Any, *_: Any) -> None:
        self._gang.wait_for_checkpoint()
        self._around_body.close()
        reported = self._results.digests()
        order = self._link.report_return(reported, self._hang_up)
        # A gang that was stopped is asked for nothing.
        digests = {name: reported[name] for name in order.given}
        stored = self._results.store(self._datastore, digests, order.names)
        cards = internals.export_cards() if self.topology.local_rank == 0 else {}
        self._link.send(StoredArtifacts(stored, cards))
        self._has_reported = True
        watch_end(self._link, self._framework.shut_down, self.spec.step.tuning.exit_grace, HIDDEN)
        if len(digests) == len(reported):
            atexit.register(self._check_late_changes)  # The last to be registered runs first.
        sys.exit(0)

    def _hang_up(self) -> None:
        if self.topology.backend != "nccl":  # whose shutdown tells peers nothing, and may block
            self._framework.shut_down()

    def _check_late_changes(self) -> None:
        try:
            self._results.check_late_changes()
        except GangError as error:
            self._link.report_failure(error, is_setup=False)

    def task_exception(self, exception: Exception, *_: Any) -> None:
        if (explained := self._framework.explain(exception, self.topology)) is not exception:
            explained.__cause__ = explained.__cause__ or exception
        self.fail(explained)

    def fail(self, error: BaseException, is_setup: bool = False) -> None:
        """Report to the supervisor, which prints one root cause for the gang, and exit in silence."""
        if self._has_reported or os.getpid() != self._pid:
            raise error
        self._has_reported = True
        self._link.report_failure(error, is_setup)
        self._framework.shut_down()
        sys.exit(1)


def _refuse_input(flow: Any) -> None:
    raise GangError(
        "self.input and self.index give one item, and a smaller gang would leave some out. Under min_nodes, "
        "use current.multinode.items: a list that deals all the items out among the nodes at hand."
    )


def main(arguments: dict[str, Any], files: list[int]) -> None:
    role = RankRole(arguments, files)
    try:
        role.play(role.spec.task_command(role.topology.node_rank, extra_options=NO_SIDECARS))
    except BaseException as error:
        role.fail(error)
