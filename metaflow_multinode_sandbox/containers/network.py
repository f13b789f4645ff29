"""Where containers find each other and the sandbox: on loopback, or in network namespaces."""

import ctypes
import ipaddress
import itertools
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..records import SandboxError

T = TypeVar("T")

_SUBNET = ipaddress.ip_network("10.0.0.0/20")
_CLONE_NEWNS, _CLONE_NEWUTS, _CLONE_NEWNET = 0x20000, 0x4000000, 0x40000000
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000


class Loopback:
    """All containers share this machine's loopback, so it is their link too."""

    address = "127.0.0.1"
    direct = ""

    def __init__(self, listener: socket.socket) -> None:
        self.listener = listener
        self.variables = {"METAFLOW_MULTINODE_BIND_ADDRESS": self.address}

    def attach(self) -> "Link":
        return self

    def enter(self, spawn: Callable[[], T]) -> T:
        return spawn()

    def partition(self, cut: bool) -> None:
        raise SandboxError("A partition needs Sandbox(network_namespaces=True).")

    def close(self) -> None:
        pass


class Namespaces:
    """A bridge in a namespace of its own, with a namespace for each container around it.

    The host's network is never touched, and the namespaces have no names: they end with this process.
    """

    def __init__(self) -> None:
        if sys.platform != "linux" or not shutil.which("ip"):
            raise SandboxError("Network namespaces need Linux and the `ip` command.")
        gateway = str(_SUBNET[1])
        # Not every client understands a range.
        self.direct = f"{gateway},{_SUBNET}"
        self.variables: dict[str, str] = {}
        self._numbers = itertools.cycle(range(2, _SUBNET.num_addresses - 1))
        self._hub = _Namespace()
        self._hub.ip(
            # Left alone, a bridge changes its MAC address as ports come and go.
            "link add bridge0 address 02:00:00:00:00:01 type bridge",
            f"address add {gateway}/{_SUBNET.prefixlen} dev bridge0",
            "link set bridge0 up",
        )
        self.listener = self._hub.call(lambda: socket.create_server((gateway, 0), backlog=1024))

    def attach(self) -> "Link":
        return _Port(self._hub, next(self._numbers))


class _Port:
    """A container's namespace, with the two interfaces that ECS gives an `awsvpc` task."""

    def __init__(self, hub: "_Namespace", number: int) -> None:
        self.address = str(_SUBNET[number])
        self._hub = hub
        self._name = f"port{number}"
        self._namespace = _Namespace()
        self._namespace.ip(
            "link set lo up",
            f"link add ecs-eth0 type veth peer name ecs{number} netns {hub.path}",
            "address add 169.254.172.2/22 dev ecs-eth0",
            "link set ecs-eth0 up",
            f"link add eth0 type veth peer name {self._name} netns {hub.path}",
            f"address add {self.address}/{_SUBNET.prefixlen} dev eth0",
            "link set eth0 up",
        )
        hub.ip(f"link set ecs{number} up", f"link set {self._name} master bridge0 up")

    def enter(self, spawn: Callable[[], T]) -> T:
        def isolated() -> T:
            _libc("unshare", _CLONE_NEWUTS | _CLONE_NEWNS)
            socket.sethostname(f"ip-{self.address.replace('.', '-')}")
            # /sys/class/net shows the interfaces of whoever mounted it.
            _libc("mount", None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None)
            _libc("mount", b"sysfs", b"/sys", b"sysfs", ctypes.c_ulong(0), None)
            return spawn()

        return self._namespace.call(isolated)

    def partition(self, cut: bool) -> None:
        # Off the bridge, the link keeps its carrier, so neither side is told.
        self._hub.ip(f"link set {self._name} {'nomaster' if cut else 'master bridge0'}")

    def close(self) -> None:
        self._namespace.close()


# `listener` is where containers reach the sandbox, and they reach `direct` without the proxy.
Network = Loopback | Namespaces
# One container's place on it. The processes that `enter`'s function starts are in that place.
Link = Loopback | _Port


class _Namespace:
    def __init__(self) -> None:
        def create() -> int:
            _libc("unshare", _CLONE_NEWNET)
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        self._descriptor = _in_new_thread(create)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def call(self, function: Callable[[], T]) -> T:
        def inside() -> T:
            _libc("setns", self._descriptor, _CLONE_NEWNET)
            return function()

        return _in_new_thread(inside)

    def ip(self, *commands: str) -> None:
        script = "\n".join(commands)
        done = self.call(
            lambda: subprocess.run(["ip", "-batch", "-"], input=script, text=True, capture_output=True)
        )
        if done.returncode:
            raise SandboxError(f"Cannot set up a network namespace: {done.stderr}")

    def close(self) -> None:
        os.close(self._descriptor)


def _in_new_thread(function: Callable[[], T]) -> T:
    """Namespaces belong to a thread, and pass to the sockets and processes that it makes."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def _libc(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise SandboxError(f"Network namespaces need root ({name}: {os.strerror(ctypes.get_errno())}).")
