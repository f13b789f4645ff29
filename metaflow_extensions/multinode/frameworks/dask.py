"""Dask: a scheduler on the main node, and one worker for each rank. The body gets `gang.client`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..gang.failure import describe_exit
from ..gang.machine.placement import Placement
from ..gang.topology import Topology
from . import share
from .cluster import Cluster


class Dask(Cluster):
    library = "distributed"
    extra = "dask"

    def __init__(self) -> None:
        self._client: Any = None
        self._worker: subprocess.Popen[bytes] | None = None

    def client(self) -> Any:
        return self._client

    @contextmanager
    def head(self, topology: Topology, placement: Placement) -> Iterator[str]:
        from distributed import LocalCluster

        ip = topology.main_ip
        with (
            LocalCluster(n_workers=0, host=ip, protocol="tcp://", dashboard_address=f"{ip}:0") as cluster,
            self.member(topology, placement, cluster.scheduler_address),
        ):
            yield cluster.scheduler_address

    @contextmanager
    def member(self, topology: Topology, placement: Placement, address: str) -> Iterator[None]:
        ip = share.own_ip(topology)
        env = {**os.environ, **share.only_own_gpu(topology.device, os.environ)}
        env.setdefault("DASK_LOGGING__DISTRIBUTED", "warning")
        if "OMP_NUM_THREADS" in placement.env:
            env["OMP_NUM_THREADS"] = "1"  # The worker runs a task on each of its cores.
        with tempfile.TemporaryDirectory(prefix="dask-") as folder:
            command = [
                *(sys.executable, "-m", "distributed.cli.dask_worker", address),
                # A nanny's worker is a daemon, which may not have children such as a DataLoader's.
                "--no-nanny",
                *("--name", f"rank-{topology.rank}"),
                *("--nthreads", str(share.core_count(topology, placement))),
                *("--host", ip, "--no-dashboard", "--dashboard-address", f"{ip}:0"),
                *("--local-directory", folder),
            ]
            with subprocess.Popen(command, env=env) as self._worker:
                try:
                    yield
                finally:
                    self._worker.kill()

    @contextmanager
    def connection(self, topology: Topology, address: str) -> Iterator[None]:
        from distributed import Client

        with Client(address) as self._client:
            self._client.wait_for_workers(topology.world_size)
            yield

    def trouble(self) -> str | None:
        status = self._worker.poll() if self._worker else None
        return None if status is None else f"This rank's Dask worker {describe_exit(status)}"
