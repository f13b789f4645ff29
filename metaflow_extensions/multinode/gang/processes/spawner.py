"""Starts the fork server, and asks it for children."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, Any

from ..framework import Framework
from . import fork_server


class Child:
    """The lifeline of a process and its group. They are killed when it closes, as it does when we die."""

    def __init__(self, lifeline: socket.socket) -> None:
        self.lifeline = lifeline

    def send_signal(self, signal_number: int) -> None:
        """SIGKILL goes to the whole group, and any other signal to the process alone."""
        with contextlib.suppress(OSError):
            self.lifeline.send(bytes([signal_number]))

    def wait(self) -> int:
        """The exit status; a signal's number is negative."""
        try:
            report = self.lifeline.recv(16)
        except ConnectionError:
            report = b""
        # With no report the fork server is gone, and its children with it.
        return int(report) if report else -signal.SIGKILL


class Spawner:
    def __init__(self, requests: socket.socket) -> None:
        self.requests = requests

    def spawn(
        self,
        entry: str,
        arguments: Mapping[str, Any],
        *,
        role: str,
        env: Mapping[str, str],
        streams: tuple[int, int, int],
        files: Sequence[int] = (),
        cores: Sequence[int] | None = None,
    ) -> Child:
        """Run `module:function(arguments, files)` in a new session. The caller closes its own files."""
        lifeline, far_end = socket.socketpair()
        with far_end, _anonymous_file() as request:
            call = {"entry": entry, "arguments": arguments}
            json.dump(call | {"role": role, "env": dict(env), "cores": cores}, request)
            request.flush()
            # If the fork server is gone, the lifeline ends at once and says so.
            with contextlib.suppress(ConnectionError):
                socket.send_fds(self.requests, [b"+"], [far_end.fileno(), request.fileno(), *streams, *files])
        return Child(lifeline)


def _anonymous_file() -> IO[str]:
    # A request holds the environment, and so the step's secrets: keep it off the disk where possible.
    if hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            return open(os.memfd_create("request"), "w")
    return tempfile.TemporaryFile("w")


class ForkServer:
    def __init__(
        self,
        *,
        framework: Framework,
        modules: Sequence[str],
        fork: bool,
        directory: str,
        env: Mapping[str, str],
    ) -> None:
        settings = {
            "framework": f"{type(framework).__module__}:{type(framework).__name__}",
            "modules": [*framework.preload, *modules],
            # macOS's system libraries do not survive a fork.
            "fork": fork and sys.platform == "linux",
            "directory": directory,
        }
        requests, far_end = socket.socketpair(type=socket.SOCK_DGRAM)
        with far_end:
            # In its own session, so that it survives a signal to the run's group and can clean up.
            self._process = subprocess.Popen(
                fork_server.command(str(far_end.fileno()), json.dumps(settings)),
                stdin=subprocess.PIPE,
                pass_fds=[far_end.fileno()],
                env=env,
                start_new_session=True,
            )
        self.spawner = Spawner(requests)

    def close(self) -> None:
        """End the fork server and every child that it still has."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=1)
        self._process.kill()
        self._process.wait()
        self.spawner.requests.close()
