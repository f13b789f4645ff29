"""Ray: one Ray node on each node of the gang. The body's `ray.init()` finds the cluster."""

import os
import shutil
import signal
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..gang.failure import describe_exit
from ..gang.machine.placement import Placement
from ..gang.topology import Topology
from . import share
from .cluster import Cluster

# Ray adds some 70 bytes to its folder's path, and a socket's path may have 103.
MAX_TEMP_ROOT = 20
VITAL = ("gcs_server", "raylet")


class Ray(Cluster):
    library = extra = "ray"
    refused_options: Mapping[str, str] = {
        **Cluster.refused_options,
        "pin_cores": "pin_cores cannot pin Ray's workers, which Ray places itself. Remove it.",
    }

    def __init__(self) -> None:
        self._node: Any = None

    def environment(
        self, topology: Topology, *, ports: Sequence[int], gang_id: str, max_restarts: int
    ) -> dict[str, str]:
        return {
            "RAY_USAGE_STATS_ENABLED": "0",
            # Despite its name, this only stops Ray from guessing an address by its route to 8.8.8.8, and
            # from putting that guess in place of loopback. Each node is told its address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # That handler makes the SIGTERM which stops a gang look like a crash.
            "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": os.environ.get("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1"),
        }

    def credentials(self, token: str) -> dict[str, str]:
        return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}

    @contextmanager
    def head(self, topology: Topology, placement: Placement) -> Iterator[str]:
        with self._running_node(topology, placement, None):
            yield self._node.gcs_address

    @contextmanager
    def member(self, topology: Topology, placement: Placement, address: str) -> Iterator[None]:
        if topology.local_rank:
            yield  # The node's first rank offers Ray all of the node.
            return
        with self._running_node(topology, placement, address):
            yield

    @contextmanager
    def connection(self, topology: Topology, address: str) -> Iterator[None]:
        import ray

        # The body calls ray.init() itself, with any options that it needs.
        os.environ["RAY_ADDRESS"] = address
        try:
            yield
        finally:
            ray.shutdown()

    def shut_down(self) -> None:
        # ray.init()'s handler would raise inside Ray's exit hook, and print a traceback beside the cause.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def trouble(self) -> str | None:
        for name, process in self._node.dead_processes() if self._node else ():
            if name in VITAL:
                logs = self._node.get_logs_dir_path()
                return f"Ray's {name} {describe_exit(process.returncode)}. Its logs are in {logs}"
        return None

    @contextmanager
    def _running_node(self, topology: Topology, placement: Placement, head: str | None) -> Iterator[None]:
        if "OMP_NUM_THREADS" in placement.env:
            del os.environ["OMP_NUM_THREADS"]  # Ray sets it for each worker, by the CPUs that it asks for.
        root = tempfile.gettempdir()
        folder = tempfile.mkdtemp(prefix="ray-", dir=root if len(root) <= MAX_TEMP_ROOT else "/tmp")
        self._node = _start_node(
            gcs_address=head,
            node_ip_address=share.own_ip(topology),
            num_cpus=share.core_count(topology, placement) * topology.local_world_size,
            temp_dir=folder,
        )
        try:
            yield
        finally:
            self._node.kill_all_processes(check_alive=False, wait=True)
        shutil.rmtree(folder, ignore_errors=True)  # After a failure the logs stay.


def _start_node(**parameters: Any) -> Any:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutApiServer(Node):
        # `ray start` always runs that server, which probes the metadata addresses of three clouds and
        # reports to Ray's makers even with usage statistics and the dashboard turned off.
        def start_api_server(self, **_: Any) -> None:
            pass

    settings = RayParams(
        no_monitor=True, include_dashboard=False, dashboard_agent_listen_port=0, **parameters
    )
    return NodeWithoutApiServer(settings, head=parameters["gcs_address"] is None, shutdown_at_exit=False)
