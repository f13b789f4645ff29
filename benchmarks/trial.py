"""One contender's processes in a folder of their own, and what they note."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import psutil

JOBS = Path(__file__).with_name("jobs")
# A measure, a contender and a value. None stands for a contender that hung or failed.
Sample = tuple[str, str, float | None]
OURS, PARALLEL, TORCHRUN = "multinode", "@parallel", "torchrun"


class Stuck(Exception):
    """The contender ended, or took too long, before it got there."""


class Trial:
    def __init__(self, folder: Path, environ: Mapping[str, str], settings: Mapping[str, object]) -> None:
        self.folder = folder
        self.main: subprocess.Popen[bytes] | None = None  # where a server runs beside it
        self._enter: list[object] = []
        self._holder: subprocess.Popen[bytes] | None = None
        self._started: list[subprocess.Popen[bytes]] = []
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        own = {"EVENTS": folder / "events", "PORT": self.port, "ID": uuid.uuid4().hex, **settings}
        self._env = {
            **environ,
            **{f"BENCH_{name.upper()}": str(value) for name, value in own.items()},
            # @parallel starts its workers with the `python` of PATH.
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",
            "TMPDIR": str(folder.parent),  # What a killed process leaves goes with the trial.
            "SPT_NOENV": "1",  # Otherwise Ray's process titles overwrite BENCH_ID.
            "GLOO_SOCKET_IFNAME": "lo",
            # Otherwise torchrun's restarted ranks read stale addresses from its store.
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        }
        (folder / "events").touch()

    def start(self, *command: object, **env: str) -> subprocess.Popen[bytes]:
        with (self.folder / "output").open("ab") as output:
            arguments, streams = (
                list(map(str, [*self._enter, *command])),
                {"stdout": output, "stderr": output},
            )
            self._started.append(subprocess.Popen(arguments, cwd=self.folder, env=self._env | env, **streams))
        return self._started[-1]

    def isolate(self) -> None:
        """What starts from now on has only loopback, since some peers listen on every address."""
        set_up = "ip link set lo up && hostname localhost && touch isolated && exec sleep infinity"
        holder = self.start("unshare", "--map-root-user", "--net", "--uts", "sh", "-c", set_up)
        self.wait_until((self.folder / "isolated").exists, patience=30)
        self._enter = [
            "nsenter",
            f"--target={holder.pid}",
            "--user",
            "--net",
            "--uts",
            "--preserve-credentials",
        ]
        self._holder = self._started.pop()

    def launch(self, contender: str, *torchrun_options: str) -> None:
        if contender != TORCHRUN:
            self.start(sys.executable, f"{contender.lstrip('@')}_flow.py", "--no-pylint", "run")
            return
        with (self.folder / "events").open("a") as events:
            events.write(f"parent_end {time.time()}\n")
        nodes, ranks = int(self._env["BENCH_NODES"]), self._env["BENCH_RANKS"]
        static = ["--master-addr=127.0.0.1", f"--master-port={self.port}"]
        for node in range(nodes):
            shape = [f"--nnodes={nodes}", f"--nproc-per-node={ranks}", f"--node-rank={node}"]
            self.start(
                sys.executable,
                "-m",
                "torch.distributed.run",
                *shape,
                *(torchrun_options or static),
                "work.py",
            )

    def lines(self, file: str) -> list[list[str]]:
        """The whole ones, split."""
        text = path.read_text() if (path := self.folder / file).exists() else ""
        return [line.split() for line in text.split("\n")[:-1]]

    def events(self, name: str) -> list[float]:
        return [float(value) for event, value in self.lines("events") if event == name]

    def samples(self) -> Iterator[Sample]:
        """What a job that measures by itself has reported, once it has ended."""
        self.wait_until(lambda: self.events("end"), patience=1800, pause=1)
        return (tuple(json.loads(line)) for line in (self.folder / "samples").read_text().splitlines())

    def wait_for(self, event: str, count: int = 1, patience: float = 300) -> list[float]:
        self.wait_until(lambda: len(self.events(event)) >= count, patience)
        return self.events(event)

    def wait_until(self, condition: Callable[[], object], patience: float = 300, pause: float = 0.02) -> None:
        deadline = time.monotonic() + patience
        while not condition():
            if (not self.is_running and not condition()) or time.monotonic() > deadline:
                how = f"was not there after {patience:g} s" if self.is_running else "ended too soon"
                output = (self.folder / "output").read_text(errors="replace")[-3000:]
                raise Stuck(f"It {how}. The end of its output:\n{output}")
            time.sleep(pause)

    @property
    def is_running(self) -> bool:
        return any(process.poll() is None for process in ([self.main] if self.main else self._started))

    def processes(self) -> list[psutil.Process]:
        listed = psutil.process_iter(["environ"])
        return [p for p in listed if (p.info["environ"] or {}).get("BENCH_ID") == self._env["BENCH_ID"]]

    def pss_mb(self) -> float:
        total = 0
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total / 1e6

    def peak_pss_mb(self, until: Callable[[], object]) -> float:
        seen = [0.0]
        self.wait_until(lambda: seen.append(self.pss_mb()) or until(), pause=0.2)
        return max(seen)

    def end(self) -> None:
        while left := self.processes():
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        for started in filter(None, [*self._started, self._holder]):
            started.wait()
        self._enter = []


@contextlib.contextmanager
def trial(environ: Mapping[str, str] | None = None, **settings: object) -> Iterator[Trial]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(shutil.copytree(JOBS, f"{name}/jobs"))
        (folder / ".metaflow").mkdir()
        local = {k: v for k, v in os.environ.items() if not k.startswith(("METAFLOW_", "AWS_"))}
        current = Trial(
            folder, environ or local | {"METAFLOW_USER": "bench", "METAFLOW_HOME": name}, settings
        )
        try:
            yield current
        finally:
            current.end()
