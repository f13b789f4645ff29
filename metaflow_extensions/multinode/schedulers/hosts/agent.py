"""A machine's agent, once bootstrap.py has unpacked the code. The datastore is its only link to a launcher.

Run as `python -m ...agent LAUNCH_ID MACHINE ADDRESS...`, it leaves its session once it has reported.
"""

import json
import os
import shutil
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ...gang.failure import Failure, from_setup_error
from ...gang.machine.network import LOOPBACK
from ...gang.plain import Json
from ...gang.processes.title import show_role
from ...gang.spec import GangSpec
from ...tasks.logs.console import Console
from ...tasks.logs.log_format import stamp
from ...tasks.node_runner import NodeRunner, Site
from ...tasks.records import Records
from .. import containers, file_tree, interrupts
from .fleet import HALT, Pulse, pulse_name, pulse_seconds


class _Quiet(Console):
    def show(self, stream: int, stamped: Sequence[bytes]) -> None:
        """The launcher reads the nodes' logs from the datastore."""


@contextmanager
def unpacked() -> Iterator[tuple[Json, GangSpec]]:
    """Yields the order and its gang. In the end it removes the code, unless the step wrote beside it."""
    show_role("agent")
    interrupts.on_signals(lambda reason: sys.exit(reason))
    home, before = Path.cwd(), None
    try:
        order = json.loads(Path(".order.json").read_text())
        step, package, local = order["spec"]["step"], order["package"], Path(file_tree.LOCAL_METADATA)
        # Metaflow puts a task's cards and local metadata there.
        local.symlink_to(step["datastore_root"]) if step["datastore_type"] == "local" else local.mkdir()
        os.environ.update({f"METAFLOW_CODE_{field.upper()}": value for field, value in package.items()})
        os.environ.update(METAFLOW_CODE_DS=step["datastore_type"], PYTHONUNBUFFERED="x", PWD=str(home))
        spec = containers.own_spec(order)
        before = _stamps(home)
        yield order, spec
    finally:
        if before is None or _stamps(home) <= before:
            shutil.rmtree(home, ignore_errors=True)


def _stamps(home: Path) -> set[tuple[str, int]]:
    """Each file with the time of its last change, but for what Python and Metaflow keep for themselves."""
    found = set()
    for folder, below, names in os.walk(home):
        below[:] = set(below) - {"__pycache__", file_tree.LOCAL_METADATA}
        for path in (os.path.join(folder, name) for name in names):
            with suppress(FileNotFoundError):
                found.add((path, os.lstat(path).st_mtime_ns))
    return found


def own_address(peers: Sequence[str]) -> str:
    """That from which this machine reaches the first of them. Its own name may stand for the loopback."""
    for peer in (*peers, socket.gethostname()):
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 9))  # This sends nothing.
            if not (address := str(probe.getsockname()[0])).startswith("127."):
                return address
    return LOOPBACK


class Agent:
    def __init__(
        self, spec: GangSpec, launch_id: str, machine: int, peers: Sequence[str], metadata: Mapping[str, str]
    ) -> None:
        self.spec, self.machine, self.console = spec, machine, _Quiet()
        self.records, address = Records(spec, launch_id), own_address(peers)
        site = Site(
            machines=[machine],
            launch_id=launch_id,
            main_ip="",
            own_ip=address,
            bind_address=address,
            in_container=True,
            task_metadata={**metadata, "multinode-directory": f"{socket.gethostname()}:{os.getcwd()}"},
            before_storing=self.before_storing,
        )
        self.runner = NodeRunner(spec, site, self.console)
        self._pulse = Pulse(socket.gethostname(), 0, spec.num_machines - len(spec.absent))
        self._reporting = threading.Lock()

    def run(self) -> bool:
        """Whether the machine's node succeeded."""
        runner = self.runner
        interrupts.on_signals(self.on_signal)
        try:
            running = runner.start()
            self.records = runner.records  # which outlast an outage
            threading.Thread(target=self._keep_in_touch, daemon=True).start()
            if running.result():
                self.report(ending="succeeded")
                return True
            self.after_failure()
            containers.report_failure(runner, self.spec, self.console)
            failure: Failure | None = None if runner.stop_reason else runner.ends.get(self.machine)
        except Exception as error:
            failure = from_setup_error(error, self.machine, socket.gethostname())
        self.report(ending="failed" if failure else "stopped", failure=failure)
        return False

    def report(self, **news: Any) -> None:
        with self._reporting:
            self._pulse = replace(self._pulse, pid=os.getpid(), count=self._pulse.count + 1, **news)
            self.records.put(pulse_name(self.records.launch_id, self.machine), asdict(self._pulse))

    def begin_log(self, text: str) -> None:
        self.runner.site = replace(self.runner.site, log_beginning=b"".join(stamp([text.encode()])))

    def on_signal(self, reason: str) -> None:
        self.runner.request_stop(reason)

    def before_storing(self) -> None:
        """The node waits for this call before it stores its task."""

    def after_failure(self) -> None:
        """The node is gone, and nobody has been told."""

    def _keep_in_touch(self) -> None:
        while not self._pulse.is_last:
            with suppress(Exception):  # The node says what is wrong with the datastore.
                self.report()
                if reason := self.records.get(HALT) or (self.records.is_closed() and "its job is over"):
                    self.runner.request_stop(reason)
            time.sleep(pulse_seconds(self.spec))


def main(launch_id: str, machine: str, *peers: str) -> None:
    with unpacked() as (_, spec):
        os.environ["PATH"] = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ.get('PATH', '')}"
        agent = Agent(spec, launch_id, int(machine), peers, {})
        has_reported, tell = os.pipe()
        if os.fork():
            os.close(tell)
            os._exit(0 if os.read(has_reported, 1) else 1)
        os.setsid()
        agent.report()
        with open(os.devnull, "r+") as nothing:
            for stream in range(3):
                os.dup2(nothing.fileno(), stream)
        with suppress(OSError):  # The connection may have dropped, and taken the parent along.
            os.write(tell, b".")
        agent.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
