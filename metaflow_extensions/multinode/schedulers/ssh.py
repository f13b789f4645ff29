"""Machines that `ssh` reaches. A connection lasts only until the host's agent has reported."""

import os
import shlex
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from metaflow.util import get_username

from .. import internals, settings
from ..gang import values
from ..gang.errors import GangError
from ..gang.options import Options
from ..gang.plain import Json
from ..tasks.records import Records
from .findings import Finding, ok, warning
from .hosts.fleet import ORDER, Fleet, Pulse
from .hosts.scheduler import BOOTSTRAP, HostScheduler, python_of
from .interface import Request

AT_ONCE = 8  # A jump host's sshd drops more than ten logins at once.
EMPTY_ORDER = "multinode/empty_order.json"
OPTIONS = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=15", "ClearAllForwardings=yes")
HINTS = {
    255: "See that `ssh HOST true` works without asking for a password or about the host's key",
    127: "Set METAFLOW_MULTINODE_PYTHON to the hosts' Python",
}


class SshScheduler(HostScheduler):
    name = "ssh"
    how_to_stop_by_hand = "end `multinode agent` on each host"

    @classmethod
    def shell(cls, host: str) -> list[str]:
        """A command that runs its standard input in `sh` on the host."""
        return [
            "ssh",
            "-T",
            *(f"-o{option}" for option in (*OPTIONS, "RemoteCommand=none")),
            "--",
            host,
            "sh",
        ]

    @classmethod
    def describe(cls, step: Any, options: Options, say: Callable[[str], None]) -> Json:
        if not (hosts := options.hosts or settings.setting("HOSTS", (), values.hosts)):
            raise GangError("it has no hosts. Give hosts=['box1', 'box2'], or set METAFLOW_MULTINODE_HOSTS")
        resources = internals.find_decorator(step.decorators, "resources")
        asked = resources.attributes["gpu"] if resources else 0
        gpus = values.whole_number("@resources(gpu)", asked or 0, least=0)
        return {"hosts": list(hosts), "gpus": gpus}

    @classmethod
    def examine(cls, step: Any, options: Options, nodes: int | None) -> Iterator[Finding]:
        hosts, datastore = (
            cls.describe(step, options, print)["hosts"],
            internals.command_state().flow_datastore,
        )
        environment = internals.find_decorator(step.decorators, "environment")
        declared = environment.attributes["vars"] if environment else {}
        fit, troubles = cls._try(hosts, datastore, python_of(step), declared)
        _require(options.min_nodes or nodes or 1, fit, troubles)
        yield from (ok(f"{host} has Python, and reaches the datastore", "host") for host, _ in fit)
        yield from (warning(text, "host") for text in troubles)

    def requests(self) -> list[Request]:
        hosts = self.config["hosts"]
        _require(self.spec.sizes.start, hosts, [])
        script = _script(self.config["python"], {}, self.order_url, self.gang_id, "MACHINE")
        return [Request(0, f"hosts {', '.join(hosts)}", {"hosts": hosts, "script": script})]

    def submit(self, request: Request) -> str:
        records, python = Records(self.spec), self.config["python"]
        if records.get(ORDER):
            return self.gang_id
        declared = {name: os.environ[name] for name in self.config["declared"]}
        fit, troubles = self._try(request.body["hosts"], records.datastore, python, declared)
        _require(self.spec.sizes.start, fit, troubles)
        nodes, options = self.spec.num_nodes, self.spec.step.options
        fit = fit[: nodes + options.spare_nodes] if options.spare_nodes else fit
        step = replace(self.spec.step, options=replace(options, spare_nodes=max(len(fit) - nodes, 0)))
        self.spec = replace(self.spec, step=step, absent=tuple(range(len(fit), nodes)))
        self.config["hosts"] = hosts = [host for host, _ in fit]
        self.place_order(self.config.get("gpus", 0))
        self.follow(self.gang_id)
        self.console.say("\n".join([*troubles, f"Starting on {', '.join(hosts)}."]))
        if len(hosts) > nodes and not options.max_restarts:
            self.console.say("Without max_restarts, a spare host takes a node only before the ranks start.")

        def start(machine: int) -> str:
            peers = [address for host, address in fit if host != hosts[machine] and address][:2]
            arguments = (self.order_url, self.gang_id, str(machine), *peers)
            return self._run(hosts[machine], _script(python, _variables(declared), *arguments))[1]

        with ThreadPoolExecutor(AT_ONCE) as pool:
            errors = list(pool.map(start, range(len(hosts))))
        self.fleet.look()
        for machine, error in enumerate(errors):
            if error and machine not in self.fleet.pulses:  # Otherwise only the connection has failed.
                self.fleet.lose(machine, error, hosts[machine])
        return self.gang_id

    def handle(self) -> Json:
        return {"hosts": self.config["hosts"]}

    def follow(self, launch_id: str) -> None:
        def is_running(machine: int, pulse: Pulse) -> bool:
            return not self._run(self.config["hosts"][machine], f"kill -0 {pulse.pid:d}")[1]

        self.records = Records(self.spec, launch_id)
        self.fleet = Fleet(self.records, is_running)

    @classmethod
    def _try(
        cls, hosts: Sequence[str], datastore: Any, python: str, declared: Mapping[str, Any]
    ) -> tuple[list[tuple[str, str]], list[str]]:
        """The hosts that can run a node, each with its address, and what is wrong with the others."""
        internals.put_json(datastore, EMPTY_ORDER, {"value": None})
        script = _script(python, _variables(declared), internals.datastore_url(datastore, EMPTY_ORDER))
        script = f'set -- $SSH_CONNECTION; echo; echo "$3"\n{script}'
        with ThreadPoolExecutor(AT_ONCE) as pool:
            tried = list(zip(hosts, pool.map(lambda host: cls._run(host, script), hosts), strict=True))
        fit = [(host, output.splitlines()[-1]) for host, (output, error) in tried if not error]
        return fit, [f"Host {host} is left out, since {error}." for host, (_, error) in tried if error]

    @classmethod
    def _run(cls, host: str, script: str) -> tuple[str, str]:
        """Its output, and why it failed."""
        try:
            done = subprocess.run(
                cls.shell(host), input=script, capture_output=True, errors="replace", timeout=600
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return "", str(error)
        said = " ".join(done.stderr.splitlines()[-3:]).rstrip(".") or f"it exited with {done.returncode}"
        hint = HINTS.get(done.returncode, "").replace("HOST", host)
        return done.stdout, ". ".join(filter(None, (said, hint))) if done.returncode else ""


def _require(nodes: int, fit: Sequence[object], troubles: list[str]) -> None:
    if len(fit) < nodes:
        lines = [f"the gang needs {nodes} hosts or more, and has {len(fit)}.", *troubles]
        raise GangError("\n".join(lines).rstrip("."))


def _variables(declared: Mapping[str, Any]) -> dict[str, Any]:
    """Nothing else of this shell's environment travels."""
    own = {"METAFLOW_PROFILE": "", "METAFLOW_USER": get_username() or ""}
    configured = internals.whole_configuration()
    configured.pop("METAFLOW_DATASTORE_SYSROOT_LOCAL", None)  # Local metadata would stay on the host.
    return configured | own | dict(declared)


def _script(python: str, variables: Mapping[str, Any], *arguments: str) -> str:
    """The shell reads it from its input, so no value shows in a list of processes."""
    exports = [f"export {shlex.quote(f'{name}={value}')}" for name, value in variables.items()]
    program = f'"$HOME"/{shlex.quote(python[2:])}' if python.startswith("~/") else shlex.quote(python)
    return "\n".join([*exports, f"exec {program} -c {shlex.join([BOOTSTRAP, *arguments])} </dev/null\n"])
