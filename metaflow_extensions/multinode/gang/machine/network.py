"""Sockets and interfaces, found by address so that no host name has to resolve."""

import fcntl
import os
import resource
import socket
import struct
import sys
from collections.abc import Mapping

from ..errors import GangError

LOOPBACK = "127.0.0.1"
SIOCGIFADDR = 0x8915 if sys.platform == "linux" else 0xC0206921
WANTED_OPEN_FILES = 16384


def listen(address: str) -> socket.socket:
    """A listening socket on a port that the kernel picks, so that gangs never collide."""
    return socket.create_server((address, 0), backlog=4096)


def allow_many_connections() -> None:
    """The main node holds a connection for every node, and the usual soft limit is 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, WANTED_OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def interface_addresses() -> dict[str, str | None]:
    """Each interface's IPv4 address, if it has one."""
    table: dict[str, str | None] = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                table[name] = socket.inet_ntoa(reply[20:24])
            except OSError:
                table[name] = None
    return table


def interface_environment(
    own_ip: str, interfaces: Mapping[str, str | None], environ: Mapping[str, str]
) -> dict[str, str]:
    """Point gloo and NCCL at the interface that reaches the main node, unless the user chose.

    Left alone, NCCL takes Batch's link-local `ecs-eth0`, and gloo whatever the host name resolves to.
    """
    chosen: dict[str, str] = {}
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if value := environ.get(variable):
            # Images often exclude docker0 and lo alone.
            if value.startswith("^") and variable == "NCCL_SOCKET_IFNAME":
                link_local = [name for name, ip in interfaces.items() if ip and ip.startswith("169.254.")]
                value = chosen[variable] = ",".join(dict.fromkeys([*value.split(","), *link_local]))
            _check_choice(variable, value, interfaces)
            continue
        name = next((name for name, address in interfaces.items() if address == own_ip), None)
        if name is None:
            raise GangError(
                f"No network interface has {own_ip}, this node's address in the gang, as its first address. "
                f"Set {variable} to one of {', '.join(interfaces)} with @environment."
            )
        chosen[variable] = name
    return chosen


def _check_choice(variable: str, value: str, interfaces: Mapping[str, str | None]) -> None:
    if variable == "GLOO_SOCKET_IFNAME":
        usable = all(name in interfaces for name in value.split(","))
    else:
        # NCCL takes a list of prefixes; "=" makes them whole names and "^" excludes them.
        exclude = value.startswith("^")
        exact = value.removeprefix("^").startswith("=")
        patterns = tuple(value.lstrip("^=").split(","))
        matches = (name in patterns if exact else name.startswith(patterns) for name in interfaces)
        usable = any(match != exclude for match in matches)
    if not usable:
        raise GangError(
            f"{variable}={value} matches no network interface of this node, which has "
            f"{', '.join(interfaces)}. Correct it, or unset it to have the right one chosen."
        )
