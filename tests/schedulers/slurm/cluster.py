"""The tests' side of private_cluster.py. Every flow runs on its login host, as a user with no privileges."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from harness import PATIENCE, Command, Workspace, local_environment
from schedulers.namespaces import ISOLATED, first_process, quicken
from schedulers.slurm import private_cluster
from schedulers.slurm.private_cluster import NODES, UID

PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def eventually(look):
    began = time.monotonic()
    while not (found := look()):
        waited = time.monotonic() - began
        assert waited < PATIENCE
        time.sleep(min(0.3 + waited / 5, 2))
    return found


class Cluster:
    def __init__(self, folder, process):
        self.folder, self._process = folder, process
        (self._login,) = psutil.Process(process.pid).children()
        self._enter = ["nsenter", f"--target={self._login.pid}", "--mount", "--net", "--uts", "--pid"]
        self.as_user = [*self._enter, f"--setuid={UID}", f"--setgid={UID}"]

    def call(self, *command, as_root=False):
        enter = self._enter if as_root else self.as_user
        done = subprocess.run([*enter, *command], env={"PATH": PATH}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def queue(self, layout="%i %T"):
        return self.call("squeue", "--noheader", f"--format={layout}")

    def power_off(self, node):
        self._order(node)

    def cut_off(self, node):
        """Its processes run on, and still reach the shared files."""
        self.call("ip", "link", "set", node, "nomaster", as_root=True)

    def mend(self):
        for link in self.call("ls", "/proc/sys/net/ipv4/conf").split():
            if link in NODES:
                self.call("ip", "link", "set", link, "master", "hub", as_root=True)
        self._order("")

    def command_lines(self):
        """Of the user's processes, on any of the machines."""
        found = []
        for process in self._login.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.uids().real == UID:
                    found.append(" ".join(process.cmdline()).strip())
        return list(filter(None, found))

    def _order(self, line):
        self._process.stdin.write(f"{line}\n".encode())
        self._process.stdin.flush()
        assert self._process.stdout.readline() == b"ready\n"


class LoginShell(Workspace):
    def __init__(self, cluster):
        folder, home = Path(tempfile.mkdtemp(dir=cluster.folder)), cluster.folder / "home"
        super().__init__(folder / "flows", local_environment(home) | {"HOME": str(home), "PATH": PATH})
        self.env.pop("PYTHONPATH", None)
        self.env["METAFLOW_CLIENT_CACHE_PATH"] = str(folder / "cache")
        self.cluster = cluster
        for path in (folder, self.folder, self.folder / ".metaflow"):
            os.chown(path, UID, UID)

    def spawn(self, *arguments, env=None):
        merged = {k: v for k, v in (self.env | (env or {})).items() if v is not None}
        python = ["env", f"--chdir={self.folder}", self.cluster.folder / "python/bin/python"]
        return Command([*self.cluster.as_user, *python, *map(str, arguments)], self.folder, merged)


@contextmanager
def running(folder):
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("a private cluster needs the privilege to make namespaces")
    if not (private_cluster.PROGRAMS / "complete").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run .ci/install-slurm first")
    folder.chmod(0o755)
    venv.create(python := folder / "python", symlinks=True)
    os.chown(quicken(python), UID, UID)
    packages = Path(sysconfig.get_path("purelib"))
    (python / packages.relative_to(sys.prefix) / "rest.pth").write_text(
        f"import site; site.addsitedir({str(packages)!r})\n"
    )
    env = {"PATH": PATH, "XDG_CACHE_HOME": str(private_cluster.PROGRAMS.parents[1])}
    with first_process(private_cluster.__file__, folder, env) as process:
        yield Cluster(folder, process)


@contextmanager
def login_shell(cluster):
    """Whatever a test does, it must leave no job and no process."""
    yield (shell := LoginShell(cluster))
    try:
        deadline = time.monotonic() + 90
        eventually(lambda: not (cluster.queue() or cluster.command_lines()) or time.monotonic() > deadline)
        left = cluster.queue(), cluster.command_lines(), shell.survivors()
        assert left == ("", [], []), left
    finally:
        cluster.call("scancel", "--me")
        cluster.mend()
