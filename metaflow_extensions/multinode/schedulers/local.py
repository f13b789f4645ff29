"""This machine as a scheduler: all nodes are processes under the launcher, and end with it."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from ..frameworks import require_library
from ..gang.errors import GangError
from ..gang.failure import Failure
from ..gang.machine.network import LOOPBACK
from ..gang.options import Options
from ..gang.plain import Json
from ..gang.spec import GangSpec
from ..tasks.node_runner import NodeRunner, Site, place_nodes
from .interface import Configure, Request, Scheduler, Status


class LocalScheduler(Scheduler):
    name = "this machine"
    _runner: NodeRunner | None = None
    _succeeded: Future[bool]

    @staticmethod
    def preflight(step: Any, options: Options, say: Callable[[str], None]) -> Configure:
        from .. import internals

        if internals.command_state().environment.TYPE == "local":
            require_library(options.framework)
        return _refuse_too_many_ranks

    def requests(self) -> list[Request]:
        machines = list(range(self.spec.num_machines))
        body = {"machines": machines, "main_ip": LOOPBACK, "bind_address": LOOPBACK}
        return [Request(0, self.name, body)]

    def submit(self, request: Request) -> str:
        if self._runner is None:
            site = Site(launch_id=os.urandom(4).hex(), **request.body)
            self._runner = NodeRunner(self.spec, site, self.console, self.stop_request.wake)
            self._succeeded = self._runner.start()
        return self._runner.site.launch_id

    def observe(self) -> Status:
        assert self._runner
        has_ended, failed = self._succeeded.done(), tuple(self._runner.ends.copy())
        if has_ended and self._succeeded.result():
            return Status("succeeded")
        return Status("failed" if has_ended else "running", failed_machines=failed)

    def stop(self, reason: str) -> None:
        if self._runner:
            self._runner.request_stop(reason)

    def end_of(self, machine: int) -> Failure | None:
        return self._runner.ends.get(machine) if self._runner else None


def _refuse_too_many_ranks(spec: GangSpec, environ: Mapping[str, str]) -> Json:
    from .. import settings

    limit = settings.max_local_ranks()
    ranks = spec.num_machines * (spec.step.options.procs_per_node or 1)
    if ranks <= limit:
        placed = place_nodes(spec.step, spec.num_nodes, environ, False)
        ranks = spec.num_machines * max(len(node.ranks) for node in placed)
    if ranks > limit:
        spares = f" and {count} spare" if (count := spec.step.options.spare_nodes) else ""
        raise GangError(
            f"{spec.num_nodes} nodes{spares} make {ranks} ranks on this machine, and the limit is {limit}. "
            "Use fewer items or a lower procs_per_node, run --with batch, or raise "
            "METAFLOW_MULTINODE_MAX_LOCAL_RANKS"
        )
    return {}
