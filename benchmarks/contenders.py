"""How each contender of the goodput benchmark starts, and what is done for it after a fault."""

import contextlib
import itertools
import sys
import time
from pathlib import Path

import psutil

from .jobs.work import title
from .trial import OURS, TORCHRUN, Stuck, Trial

PEERS_PYTHON = Path(sys.prefix, "peers", "bin", "python")


class Contender:
    """A node's processes are those with its BENCH_NODE."""

    python = PEERS_PYTHON

    def __init__(self, run: Trial, faults: int) -> None:
        if not self.python.exists():
            raise Stuck(f"There is no {self.python}. `make bench` installs the peers.")
        self.run, self._nodes = run, itertools.count()
        self.begin(faults)

    def begin(self, faults: int) -> None:
        raise NotImplementedError

    def strike(self, rank: psutil.Process, whole_node: bool) -> float:
        doomed, at = [*(self.node_of(rank) if whole_node else ()), rank], time.time()
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.replace(whole_node)
        return at

    def replace(self, whole_node: bool) -> None:
        """What a scheduler would do, with no delay."""

    def node_of(self, rank: psutil.Process) -> list[psutil.Process]:
        node = rank.environ()["BENCH_NODE"]
        return [each for each in self.run.processes() if each.info["environ"].get("BENCH_NODE") == node]

    def add_node(self, *arguments: str, **env: str) -> None:
        self.run.start(self.python, *arguments, BENCH_NODE=str(next(self._nodes)), **env)


class Gang(Contender):
    python = Path(sys.executable)

    def begin(self, faults: int) -> None:
        self.run.launch(OURS)

    def node_of(self, rank: psutil.Process) -> list[psutil.Process]:
        [supervisor] = (each for each in self.run.processes() if title(each) == "multinode node 1")
        return [supervisor]


class TorchFT(Contender):
    def begin(self, faults: int) -> None:
        self.add_node("peers.py", "lighthouse", RUST_LOG="warn")
        for _ in range(3):
            self._add_replica()

    def replace(self, whole_node: bool) -> None:
        self._add_replica()

    def _add_replica(self) -> None:
        self.add_node("peers.py", "torchft", RUST_LOG="warn", TORCHFT_USE_OTEL="false")


class Nvrx(Contender):
    def begin(self, faults: int) -> None:
        """A dead rank never comes back, so each fault takes a reserve."""
        for rank in range(size := 2 + faults):
            self.add_node(
                "peers.py", "nvrx", RANK=str(rank), WORLD_SIZE=str(size), TORCH_CPP_LOG_LEVEL="error"
            )


class RayTrain(Contender):
    def begin(self, faults: int) -> None:
        self.add_node("peers.py", "ray_train")


class Torchrun(Contender):
    python = Path(sys.executable)

    def begin(self, faults: int) -> None:
        self._add_agent(is_host=True)
        self._add_agent(is_host=False)

    def replace(self, whole_node: bool) -> None:
        if whole_node:
            self._add_agent(is_host=False)

    def _add_agent(self, is_host: bool) -> None:
        options = f"""--nnodes=2 --nproc-per-node=1 --max-restarts=100 --rdzv-backend=c10d
            --local-addr=127.0.0.1 --rdzv-endpoint=127.0.0.1:{self.run.port}
            --rdzv-conf=is_host={is_host},keep_alive_interval=1"""
        self.add_node("-m", "torch.distributed.run", *options.split(), "peers.py", "torchrun")


CONTENDERS = {OURS: Gang, "torchft": TorchFT, "nvrx": Nvrx, "ray": RayTrain, TORCHRUN: Torchrun}
