"""The control task of a local gang, or of @catch's fallback. Run as `python -m ...local ORDER_FILE`."""

import json
import os
import sys
from pathlib import Path

from ..gang.failure import Failure
from ..gang.machine.network import LOOPBACK
from ..gang.spec import GangSpec
from ..tasks.logs.console import Console, RuntimeConsole
from ..tasks.node_runner import NodeRunner, Site
from . import interrupts


def run_gang(spec: GangSpec, console: Console) -> int:
    site = Site(range(spec.num_nodes), os.urandom(4).hex(), main_ip=LOOPBACK, bind_address=LOOPBACK)
    host = NodeRunner(spec, site, console)
    interrupts.on_signals(host.request_stop)
    interrupts.on_runtime_exit(host.request_stop)
    if host.run():
        return 0
    from . import conclusion

    interruption = Failure("stopped", host.stop_reason) if host.stop_reason else None
    failure = conclusion.find_root_cause(host.records, host.ends.get, host.first_end, interruption)
    conclusion.announce(host.records, failure, console)
    return 1


def run_fallback(spec: GangSpec, console: Console) -> int:
    from ..tasks.records import Records
    from .conclusion import write_caught_tasks

    write_caught_tasks(Records(spec), console)
    return 0


def main(order_file: str) -> int:
    spec = GangSpec.from_json(json.loads(Path(order_file).read_text())["spec"])
    console = RuntimeConsole()
    try:
        return run_fallback(spec, console) if spec.attempt > spec.step.retries else run_gang(spec, console)
    finally:
        console.flush()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
