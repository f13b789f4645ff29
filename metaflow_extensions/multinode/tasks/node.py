"""A node's Metaflow task: it supervises the ranks in place of running the step, and stores what they made."""

import json
import os
import signal
import socket
import sys
import time
import traceback
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from metaflow.unbounded_foreach import CONTROL_TASK_TAG, UBF_CONTROL

from .. import internals
from ..frameworks import get_framework
from ..frameworks.torch.pytorch import Torch
from ..gang.errors import GangError, OutageError
from ..gang.failure import OUTAGE_STATUS, Failure, outage
from ..gang.machine.placement import NodePlacement
from ..gang.membership.generation import Generation
from ..gang.node.node_round import Node
from ..gang.node.output import NodeOutput
from ..gang.node.supervisor import Supervisor
from ..gang.plain import revive
from ..gang.processes.spawner import Spawner
from ..gang.spec import CARD_TYPE, GangSpec
from ..storage.outages import Patience
from . import checkpoint_places, leftovers, rank, rank_values
from .inspection import inspect_node
from .node_folders import NodeFolders
from .node_runner import LEFT_ITS_TASK
from .records import ROOT_CAUSE_FIELD, Fence, Records
from .role import Role
from .stand_ins import write_absent_tasks
from .trackers import for_mlflow

# Hooks whose work the gang does as a whole: the coordinator keeps time, the launcher handles @catch and
# Step Functions, and the container's entry point stores logs and metadata.
MUTED_HOOKS = {
    "timeout": internals.TASK_HOOKS,
    "catch": ("task_exception",),
    **dict.fromkeys(internals.COMPUTE_DECORATORS, internals.TASK_HOOKS),
}


class NodeRole(Role):
    def __init__(self, arguments: dict[str, Any], requests: int) -> None:
        super().__init__()
        self._arguments = arguments
        self._spawner = Spawner(socket.socket(fileno=requests))
        self._output = NodeOutput()
        self._failure: Failure | None = None
        self._supervisor: Supervisor | None = None
        self.spec = revive(GangSpec, arguments["spec"])
        self.node_rank: int = arguments["node_rank"]
        self._placement = revive(NodePlacement, arguments["placement"])
        self._may_store = not self.spec.may_be_replaced(self.node_rank)
        self._fence = Fence(self.spec, arguments["launch_id"], arguments["machine"], self.node_rank)
        checkpoint_places.patience = Patience(
            self.spec.step.tuning.outage_limit,
            say=self._output.say,
            remark=lambda: self._supervisor.describe_stored() if self._supervisor else "",
            fence=self._fence,
            on_spent=self._end_with_outage,
        )

    def take_over(self, flow: Any, step: Any) -> None:
        checkpoint_places.outlast_outages(
            internals.command_state().flow_datastore, checkpoint_places.patience
        )
        for decorator in step.decorators:
            internals.mute(decorator, MUTED_HOOKS.get(decorator.name, ()))
            if internals.is_card(decorator, CARD_TYPE):
                internals.render_on_failure_too(decorator)
        internals.name_cards_after(f"{self.spec.task_paths[self.node_rank]} {self.spec.attempt}")
        internals.replace_body(step.decorators, self._supervise)
        internals.drop_user_decorators(step)  # They wrap the body, so they run in the ranks.
        super().take_over(flow, step)

    def task_pre_step(self, step_name: str, task_datastore: Any, metadata: Any, run_id: str, *_: Any) -> None:
        self._metadata, flow = metadata, self._flow
        internals.fill_in_local_metadata(metadata, self.spec.task_paths[self.node_rank])
        internals.describe_without_input(flow, f"<flow {flow.name} step {step_name}[{self.node_rank}]>")
        self._datastore = internals.flow_datastore_of(task_datastore)
        position = internals.gang_position(flow)
        self._checkpoint_urls = checkpoint_places.checkpoint_urls(
            self._datastore, run_id, step_name, position
        )
        self._shared_fields = {
            checkpoint_places.METADATA_FIELD: json.dumps(self._checkpoint_urls),
            "multinode-id": checkpoint_places.training_id(self._checkpoint_urls),
            "parallel-world-size": self.spec.num_nodes,
        }
        fields = {
            **self._shared_fields,
            "parallel-node-index": self.node_rank,
            "multinode-host": socket.gethostname(),
            "multinode-pid": os.getpid(),
            **self.spec.task_metadata,
            **self._arguments["task_metadata"],
        }
        if self.node_rank == 0:
            fields["internal_task_type"] = CONTROL_TASK_TAG
            vars(flow).update(internals.control_artifacts(self.spec.task_paths))
        self._register(fields)
        internals.before_persist(task_datastore, self._before_storing)

    def task_exception(self, exception: Exception, *_: Any) -> None:
        if isinstance(exception, OutageError):
            self._leave_for_outage(str(exception))
        if not self._may_store:
            if not self._failure:
                traceback.print_exception(exception)
            self._leave_task(LEFT_ITS_TASK if self._failure else 1)

    def task_finished(self, step_name: str, flow: Any, graph: Any, is_task_ok: bool, *_: Any) -> None:
        if self._supervisor is None or not (is_task_ok or self._failure):
            return  # Another decorator failed, and Metaflow is about to say how.
        self._output.wait_until_stored()
        self._supervisor.report_stored()
        if self._failure:
            sys.exit(1)  # The launcher prints the root cause, once.

    def _supervise(self) -> None:
        spec, began, directory = self.spec, time.time(), Path.cwd()
        node = Node(
            spec=spec,
            index=self.node_rank,
            machine=self._arguments["machine"],
            generation=revive(Generation, self._arguments["generation"]),
            host=socket.gethostname(),
            placement=self._placement,
            framework=get_framework(spec.step.options.framework),
            spawner=self._spawner,
            output=self._output,
            folders=NodeFolders(spec, self.node_rank, self._checkpoint_urls, self._output.say, self._fence),
            bind_address=self._arguments["bind_address"],
            own_ip=self._arguments["own_ip"],
            rank_entry=f"{rank.__name__}:main",
            rank_arguments={
                "spec": asdict(spec),
                "scratch": self._arguments["scratch"],
                "keeper": self._arguments["keeper"],
                "began": began,
                "launch_id": self._arguments["launch_id"],
                "machine": self._arguments["machine"],
                "card_ids": internals.card_ids(),
                "checkpoint_urls": self._checkpoint_urls,
            },
        )
        if self.node_rank == 0:
            self._introduce(node)
        self._records = Records(spec, self._arguments["launch_id"])
        if self.node_rank == 0:
            self._records.put("places", self._checkpoint_urls)
        self._supervisor = supervisor = Supervisor(
            node,
            self._arguments["main_ip"],
            self._records,
            # Nodes are alike, so one warns for all.
            lambda: inspect_node(spec, self._placement, warns=self.node_rank == 0),
            partial(internals.refresh_cards, CARD_TYPE),
        )
        signal.signal(signal.SIGTERM, lambda *_: supervisor.request_stop("the node was sent SIGTERM"))
        outcome = supervisor.run()
        if outcome.failure and outcome.failure.kind == "outage":
            self._leave_for_outage(outcome.failure.summary)
        self._may_store = outcome.may_store and not (outcome.failure and self._is_attempt_left_to_others())
        if self.node_rank == 0 and self._may_store:
            for_mlflow.close(self._checkpoint_urls, spec.attempt, outcome.failure, self._output.say)
        if spec.step.has_card:
            cause = outcome.failure and outcome.failure.report()
            ending = {"state": "failed", "cause": cause} if cause else {"state": "succeeded"}
            internals.set_final_card_data(CARD_TYPE, (outcome.journal or {}) | ending)
        if outcome.failure:
            self._failure = outcome.failure
            title = "Root cause" if self._may_store else "Failure"
            self._output.say(outcome.failure.report(title), store_only=True)
            if self._may_store:
                self._register({ROOT_CAUSE_FIELD: outcome.failure.report()})
            self._output.wait_until_said()
            raise GangError(outcome.failure.summary)
        if self._arguments["in_container"] and (notice := leftovers.notice(directory, began)):
            self._output.say(notice)
        stored, differing = rank_values.combine(self._datastore, [each.artifacts for each in outcome.stored])
        if self.node_rank == 0 and (size := len(self._records.generation().machines)) < spec.num_nodes:
            write_absent_tasks(self._records, size, self._shared_fields, changed=stored["objects"])
        internals.adopt_into_flow(self._flow, stored)
        if differing:
            self._output.say(rank_values.announcement(differing))
        internals.import_cards(outcome.stored[0].cards, except_type=CARD_TYPE)
        vars(self._flow).update(internals.transition_to(spec.step.next_step))

    def _is_attempt_left_to_others(self) -> bool:
        if self.spec.supply.requeues:
            self._output.wait_until_stored()  # Before it answers, the agent looks at what befell the job.
        return bool(self._records.why_paused()) or self._records.is_closed()

    def _introduce(self, node: Node) -> None:
        first, ranks = node.placement.ranks[0], len(node.placement.ranks)
        shape = f"{_count(self.spec.num_nodes, 'node')} x {_count(ranks, 'rank')}"
        means = "CPU" if first.device == "cpu" else "GPU"
        if isinstance(node.framework, Torch):
            means += f", {self.spec.step.tuning.backend or first.backend}"
        self._output.say("\n".join([f"Starting a gang of {shape} ({means}).", *node.placement.notes]))
        if node.machine:
            self._output.say(f"{node.generation.replacements[-1].rstrip('.')}.")
        if restarts := node.generation.restarts:
            budget = self.spec.step.options.max_restarts
            self._output.say(f"Restarting all ranks under a new main node (restart {restarts} of {budget}).")

    def _end_with_outage(self, error: OutageError) -> None:
        if not (self._supervisor and self._supervisor.fail_gang(outage(str(error)))):
            self._leave_for_outage(str(error))

    def _leave_for_outage(self, text: str) -> None:
        self._output.say(outage(text).report("Failure"))
        self._leave_task(OUTAGE_STATUS)

    def _leave_task(self, status: int) -> None:
        """Metaflow would go on to store the task."""
        self._output.wait_until_said()
        os._exit(status)

    def _before_storing(self) -> None:
        if self._supervisor and not self._records.holds(self._arguments["machine"], self.node_rank):
            self._leave_task(LEFT_ITS_TASK)
        if failure := self._failure:
            exception = internals.wrapped_exception(failure.exception_type, failure.text, failure.report())
            internals.set_task_exception(self._flow, exception)

    def _register(self, fields: dict[str, Any]) -> None:
        path = self.spec.task_paths[self.node_rank]
        internals.register_metadata(self._metadata, path, self.spec.attempt, fields)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def main(arguments: dict[str, Any], files: list[int]) -> None:
    role = NodeRole(arguments, files[0])
    control = ["--ubf-context", UBF_CONTROL] if role.node_rank == 0 else []
    role.play([*role.spec.task_command(role.node_rank), *control])
