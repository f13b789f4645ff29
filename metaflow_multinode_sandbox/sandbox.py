"""The handle on a sandbox: it starts the server, and inspects and stops it."""

import importlib.util
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from . import account, environment
from .clients import ClientFactory
from .faults import Faults
from .records import Call, Execution, Job, Json, SandboxError
from .remote import Remote

_ENDED = ("SUCCEEDED", "FAILED")


class Sandbox:
    """AWS on this machine, for the length of a `with` block.

    The server is a process of its own, because moto's state is global. It ends when its standard
    input closes, so it cannot outlive this process, and no container can outlive it.

    Args:
        provision: Create the bucket, queues and roles that `account` names. False gives an empty account.
        metadata_service: Let flows use a metadata service by default, in place of local metadata.
        network_namespaces: Give each container a network of its own. Needs root.
        stop_wait: Seconds between SIGTERM and SIGKILL when a container is stopped.

    Attributes:
        endpoint: The URL at which the sandbox answers for all AWS services.
        folder: Its temporary folder, which holds `server.log`.
        faults: Injects failures.
    """

    endpoint: str
    folder: Path
    faults: Faults

    def __init__(
        self,
        *,
        provision: bool = True,
        metadata_service: bool = False,
        network_namespaces: bool = False,
        stop_wait: float = 30,
    ) -> None:
        self._provision = provision
        self._metadata_service = metadata_service
        self._network_namespaces = network_namespaces
        self._stop_wait = stop_wait
        self._access_key = "AKIA" + secrets.token_hex(8).upper()
        self._clients: ClientFactory | None = None

    def __enter__(self) -> "Sandbox":
        if not all(importlib.util.find_spec(name) for name in ("moto", "flask")):
            raise SandboxError("The sandbox needs moto: pip install 'metaflow-multinode[sandbox]'")
        with ExitStack() as stack:
            self.folder = Path(tempfile.mkdtemp(prefix="sandbox-"))
            stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
            (self.folder / "home").mkdir()
            addresses = self._start_server(stack)
            self.endpoint = addresses["endpoint"]
            self._container_endpoint = addresses["container_endpoint"]
            self._remote = Remote(self.endpoint, self._access_key)
            self.faults = Faults(self._remote)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @property
    def env(self) -> dict[str, str]:
        """The variables to add to an environment that has no AWS or Metaflow settings of its own."""
        return self._variables(self._metadata_service)

    def environ(self, metadata: Literal["local", "service"] | None = None) -> dict[str, str]:
        """This process's environment, with its AWS and Metaflow settings replaced by the sandbox's."""
        service = self._metadata_service if metadata is None else metadata == "service"
        return environment.scrub(os.environ) | self._variables(service)

    def client(self, service: str, *, retries: int = 0) -> Any:
        """A boto3 client with the user's credentials in the sandbox."""
        self._clients = self._clients or ClientFactory(self.endpoint)
        return self._clients.client(service, self._access_key, retries=retries)

    def define_image(self, name: str, *, without: Iterable[str]) -> None:
        """Hide further top-level packages from the containers of this image."""
        self._remote("define_image", name=name, without=list(without))

    def jobs(self, name: str = "*", *, multinode: bool | None = None) -> list[Job]:
        """The jobs whose names match the shell pattern, oldest first."""
        return [Job.from_json(job) for job in self._remote("jobs", name=name, multinode=multinode)]

    def job_definitions(self) -> list[Json]:
        """Every revision registered, oldest first."""
        return list(self._remote("job_definitions"))

    def wait_for_job(
        self,
        job: str = "*",
        status: str | Iterable[str] = _ENDED,
        *,
        multinode: bool | None = None,
        node: int | None = None,
        output: str | None = None,
        reason: str | None = None,
        timeout: float = 120,
    ) -> Job:
        """Block until a job, given by id or name pattern, is or has been in `status`.

        With `node`, wait for that node's state in the latest attempt. With `output`, wait instead until
        the node (any, by default) has printed that text; with `reason`, until the job's statusReason
        contains that text. Raises `SandboxError` as soon as a job given by id has ended otherwise, and
        `TimeoutError` after `timeout` seconds.
        """
        statuses = [status] if isinstance(status, str) else list(status)
        query = {"job": job, "statuses": statuses, "multinode": multinode, "node": node, "output": output}
        return Job.from_json(self._remote("wait_for_job", reason=reason, timeout=timeout, **query))

    def fire_schedule(self, rule: str = "*") -> str:
        """Start an execution as the one matching EventBridge rule would, and return its ARN."""
        return str(self._remote("fire_schedule", rule=rule))

    def wait_for_execution(self, execution: str = "*", *, timeout: float = 300) -> Execution:
        """Block until the newest execution with this ARN, name, run id or state machine has ended."""
        return Execution(**self._remote("wait_for_execution", execution=execution, timeout=timeout))

    def calls(self, action: str = "*") -> list[Call]:
        """The AWS calls so far, refused ones included, that match a pattern such as `batch:*`."""
        calls = (Call(**call) for call in self._remote("calls"))
        return [call for call in calls if fnmatchcase(call.name, action)]

    def blocked_requests(self) -> list[str]:
        """The requests for other hosts that the proxy refused, as `METHOD target`."""
        return list(self._remote("blocked_requests"))

    def reset(self) -> None:
        """Kill what runs, and forget jobs, calls and faults. Stored data and definitions stay."""
        self._remote("reset")

    def _variables(self, metadata_service: bool) -> dict[str, str]:
        return {
            environment.INSIDE: self.endpoint,
            **environment.aws_variables(self.endpoint, self._access_key, account.REGION),
            **environment.metaflow_variables(self.folder / "home", self._provision),
            **environment.metadata_variables(metadata_service, self.endpoint, self._container_endpoint),
        }

    def _start_server(self, stack: ExitStack) -> Json:
        options = {
            "folder": str(self.folder),
            "access_key": self._access_key,
            "provision": self._provision,
            "network_namespaces": self._network_namespaces,
            "stop_wait": self._stop_wait,
        }
        log = self.folder / "server.log"
        server = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(log.open("w")),
            text=True,
            env=environment.scrub(os.environ),
            # Out of reach of Ctrl-C, so that an interrupted flow can still terminate its jobs.
            start_new_session=True,
        )
        # A line, not just the end of input, which a forked child of this process would put off.
        stack.callback(server.communicate, "stop\n")
        assert server.stdin and server.stdout
        print(json.dumps(options), file=server.stdin, flush=True)
        if not (line := server.stdout.readline()):
            server.wait()
            raise SandboxError(f"The sandbox did not start:\n{log.read_text().strip()}")
        return dict(json.loads(line))
