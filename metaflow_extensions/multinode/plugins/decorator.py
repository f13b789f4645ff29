"""`@multinode`. Every flow imports this module, so it imports the rest only when a step uses it."""

# Every code package has this module too, also that of a flow with no gang on an older Python.
from __future__ import annotations

from typing import TYPE_CHECKING, Any

from metaflow.decorators import StepDecorator

if TYPE_CHECKING:
    from ..gang.options import Options
    from .launch import GangStep


class MultinodeDecorator(StepDecorator):
    """Run the step after a foreach as a gang: one node for each item, all started together.

    The body runs once in every rank, with torchrun's environment. `current.multinode` says where the
    rank stands.

    Parameters
    ----------
    procs_per_node : int, optional, default None
        Ranks on each node. By default one for each GPU, or one.
    instance_type : Union[str, List[str]], optional, default None
        On Batch or Kubernetes: the EC2 instance type, or several in order of preference.
    framework : str, default 'torch'
        What the ranks are set up for: a name, or the 'package.module:Class' of your own Framework.
    max_restarts : int, default 0
        How often all ranks start again, on the nodes already held, after one fails.
    spare_nodes : int, default 0
        Machines held ready to take the place of a lost node. Needs max_restarts.
    min_nodes : int, optional, default None
        The gang may start with, and go on with, this many nodes. Needs max_restarts.
    queue_timeout : float, optional, default None
        Seconds to wait for capacity before the next instance type, or failure.
    start_timeout : float, default 1800
        Seconds for all nodes to check in.
    hang_timeout : float, optional, default None
        Seconds that ranks may wait in a collective before the gang is stopped.
    gpu_memory : Union[float, str], optional, default None
        A cap for each rank on a shared GPU: a fraction, or a size such as '10GiB'.
    pin_cores : bool, default False
        Give each rank CPU cores of its own.
    files : Union[str, List[str]], optional, default None
        Paths or globs, relative to the flow file, of what remote nodes get beside the flow's code.
    scheduler : str, optional, default None
        'slurm', 'ssh', 'local', or the 'package.module:Class' of your own Scheduler.
    sbatch : Union[Dict[str, Any], str], optional, default None
        On Slurm: sbatch's options, such as {'partition': 'gpu', 'gpu_type': 'a100'}.
    hosts : Union[str, List[str]], optional, default None
        Over ssh: the machines. Those beyond the foreach's items are spares.
    """

    name = "multinode"
    defaults: dict[str, Any] = {  # noqa: RUF012
        "procs_per_node": None,
        "instance_type": None,
        "framework": "torch",
        "max_restarts": 0,
        "spare_nodes": 0,
        "min_nodes": None,
        "queue_timeout": None,
        "start_timeout": 1800,
        "hang_timeout": None,
        "gpu_memory": None,
        "pin_cores": False,
        "files": None,
        "scheduler": None,
        "sbatch": None,
        "hosts": None,
    }

    def __init__(self, attributes: dict[str, Any] | None = None, *args: Any, **kwargs: Any) -> None:
        from . import graph_rules

        # Unknown options are refused in step_init, where the message can name the step.
        self.defaults = self.defaults | dict.fromkeys(set(attributes or ()) - set(self.defaults))
        super().__init__(attributes, *args, **kwargs)
        self._gang_step: GangStep | None = None
        self.options: Options | None = None  # checked, once the step is known to be a gang
        self.overridden: dict[str, Any] = {}
        graph_rules.install_hooks()

    def override(self, options: dict[str, Any]) -> None:
        """Take the options of `--with multinode:...`."""
        self.attributes.update(options)
        self.overridden.update(options)

    def step_init(self, flow: Any, graph: Any, step_name: str, *_: Any) -> None:
        from .wiring import wire_step

        self._gang_step = wire_step(self, flow, graph, step_name)

    def runtime_init(self, flow: Any, graph: Any, package: Any, run_id: str) -> None:
        if self._gang_step:
            self._gang_step.prepare(run_id, self.overridden)

    def runtime_step_cli(self, cli_args: Any, retry_count: int, max_retries: int, ubf_context: Any) -> None:
        if self._gang_step:
            self._gang_step.redirect(cli_args)

    def runtime_finished(self, exception: BaseException | None) -> None:
        if self._gang_step:
            self._gang_step.clean_up()
