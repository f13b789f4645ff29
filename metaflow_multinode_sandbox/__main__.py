"""`metaflow multinode sandbox`: run a command, or a shell, inside a sandbox."""

import argparse
import os
import signal
import subprocess
import sys
from types import FrameType

from .environment import INSIDE
from .records import Execution, Job, SandboxError
from .remote import Remote
from .sandbox import Sandbox

_TAIL_LINES = 30


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="metaflow multinode sandbox", description="Run a command against AWS on this machine."
    )
    parser.add_argument("--metadata-service", action="store_true", help="in place of local metadata")
    inside = parser.add_argument_group("inside a sandbox")
    inside.add_argument(
        "--fire", nargs="?", const="*", metavar="RULE", help="start a schedule's execution now"
    )
    inside.add_argument(
        "--wait", nargs="?", const="*", metavar="NAME", help="wait for the newest execution to end"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="after --; a shell if left out")
    arguments = parser.parse_args()
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if command and (arguments.fire or arguments.wait):
        parser.error("--fire and --wait take no command")
    try:
        if arguments.fire or arguments.wait:
            return _fire_and_wait(arguments.fire, arguments.wait)
        return _run_inside(command, arguments.metadata_service)
    except SandboxError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run_inside(command: list[str], metadata_service: bool) -> int:
    with Sandbox(metadata_service=metadata_service) as sandbox:
        if not command:
            command = [os.environ.get("SHELL", "/bin/sh")]
            print("This shell uses the sandbox. Everything in it is gone on exit.", file=sys.stderr)
        # Records of runs whose data vanishes with the sandbox do not belong in the user's .metaflow.
        environ = sandbox.environ() | {"METAFLOW_DATASTORE_SYSROOT_LOCAL": str(sandbox.folder / "home")}
        try:
            process = subprocess.Popen(command, env=environ)
        except OSError as error:
            print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
            return 127

        def forward(number: int, frame: FrameType | None) -> None:
            # A terminal sends Ctrl-C to the command as well, and a second one would cut its clean-up short.
            if number != signal.SIGINT or not _in_foreground():
                process.send_signal(number)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, forward)
        status = process.wait()
    return status if status >= 0 else 128 - status


def _in_foreground() -> bool:
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _fire_and_wait(rule: str | None, execution: str | None) -> int:
    """Do either or both, and return an exit status."""
    if INSIDE not in os.environ:
        raise SandboxError(
            "--fire and --wait work inside a sandbox. Start one with `metaflow multinode sandbox`."
        )
    remote = Remote(os.environ[INSIDE], os.environ.get("AWS_ACCESS_KEY_ID", ""))
    if rule:
        arn = remote("fire_schedule", rule=rule)
        print(f"Started sfn-{arn.rpartition(':')[2]}", flush=True)
        execution = execution and arn
    if not execution:
        return 0
    ended = Execution(**remote("wait_for_execution", execution=execution, timeout=None))
    if ended.status == "FAILED":
        print(_explain(ended, [Job.from_json(job) for job in remote("jobs", name="*", multinode=None)]))
    print(ended.run_id, ended.status)
    return 0 if ended.status == "SUCCEEDED" else 1


def _explain(execution: Execution, jobs: list[Job]) -> str:
    for job in jobs:
        if job.id in (execution.cause or ""):
            tail = job.nodes[0].output.splitlines()[-_TAIL_LINES:] if job.nodes else []
            return "\n".join([*tail, f"Job {job.name} failed: {job.reason}"])
    return f"{execution.error}: {execution.cause}"


if __name__ == "__main__":
    sys.exit(main())
