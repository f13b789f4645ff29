"""Machines made of Linux namespaces, for the tests' clusters. They have no route out of their own network."""

import inspect
import shutil
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager
from pathlib import Path

from metaflow_multinode_sandbox.containers import quick_start

TESTS = Path(__file__).parents[1]
HUB = "10.77.0.254"  # Node n is 10.77.0.n.
ISOLATED = [
    "unshare",
    "--net",
    "--mount",
    "--uts",
    "--ipc",
    "--pid",
    "--fork",
    "--mount-proc",
    "--kill-child",
]


@contextmanager
def first_process(file, folder, env):
    """Runs the file as process 1 of a cluster, which says "ready" and ends with its standard input."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = env | {"PYTHONPATH": str(TESTS)}
    with subprocess.Popen([*ISOLATED, sys.executable, file], cwd=folder, env=env, **pipes) as cluster:
        assert cluster.stdout.readline() == b"ready\n", (
            f"The cluster did not start. See the logs in {folder}."
        )
        yield cluster


def quicken(environment):
    """As in the sandbox's containers, or each node would compile Metaflow anew. Returns the cache."""
    site = environment / Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
    (site / "quick_start.py").write_text(inspect.getsource(quick_start))
    (site / "quick_start.pth").write_text("import quick_start; quick_start.install()\n")
    for module in (TESTS / "quick").glob("*.py"):
        shutil.copy(module, site)
    (bytecode := environment / "bytecode").mkdir()
    (site / "__pycache__").mkdir(exist_ok=True)
    (site / "__pycache__/kept").symlink_to(bytecode)  # A pod can write nowhere else.
    return bytecode


def run(*lines):
    for line in lines:
        done = subprocess.run(line.split(), capture_output=True, text=True)
        assert done.returncode == 0, f"{line}: {done.stderr}"


def start(name, line):
    with open(f"{name}.log", "w") as log:
        return subprocess.Popen(line.split(), stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def until_it_works(line):
    deadline = time.monotonic() + 300
    while (tried := subprocess.run(line.split(), capture_output=True)).returncode:
        assert time.monotonic() < deadline, f"{line}: {tried.stderr.decode()}"
        time.sleep(0.3)


def _keep_sysctls_read_only():
    """Except for those of the network, which are the namespace's own."""
    run("mount --bind /proc/sys/net /proc/sys/net", "mount --rbind /proc/sys /proc/sys")
    run("mount -o remount,bind,ro /proc/sys")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def make_hub():
    mounts = subprocess.check_output(["findmnt", "--submounts", "--list", "-no", "TARGET", "/sys"], text=True)
    run(*(f"mount -o remount,bind,ro {path}" for path in mounts.split()), "mount -t tmpfs tmpfs /run")
    _keep_sysctls_read_only()
    # A bridge would otherwise change its address with its ports.
    run(
        "ip link set lo up",
        "ip link add hub up address 02:00:00:00:00:fe type bridge",
        f"ip address add {HUB}/24 dev hub",
    )


def boot(name, file, number):
    """Runs the file as process 1 of a node, which calls `plug_in`."""
    node = start(name, f"{' '.join(ISOLATED)} {sys.executable} {file} {number}")
    until_it_works(f"test ! /proc/{node.pid}/ns/net -ef /proc/1/ns/net")
    far_end = f"eth0 address 02:00:00:00:00:{number:02x} netns {node.pid}"
    run(f"ip link add {name} up master hub type veth peer name {far_end}")
    return node


def plug_in(name, number):
    run(f"hostname {name}")
    _keep_sysctls_read_only()
    until_it_works("ip link set eth0 up")
    run("ip link set lo up", f"ip address add 10.77.0.{number}/24 dev eth0")
