"""Ties a server to the loopback device, where its library binds every address and has no setting for it."""

import os
import socket
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

WATCH_SECONDS = 0.01
# macOS's IP_BOUND_IF and IPV6_BOUND_IF, which Python does not name.
BOUND_IF = {socket.AF_INET: (socket.IPPROTO_IP, 25), socket.AF_INET6: (socket.IPPROTO_IPV6, 125)}


@contextmanager
def only_on_loopback(port: int) -> Iterator[None]:
    """Watches for this process to bind `port`."""
    is_over = threading.Event()

    def watch() -> None:
        try:
            while not is_over.wait(WATCH_SECONDS) and not _tie_if_bound(port):
                pass
        except OSError as error:
            print(f"Port {port} cannot be closed to other machines: {error}", file=sys.stderr, flush=True)
            os._exit(1)

    threading.Thread(target=watch, name="multinode-loopback", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _tie_if_bound(port: int) -> bool:
    servers = [fd for fd in map(int, os.listdir("/dev/fd")) if _is_bound(fd, port)]
    for fd in servers:
        with _borrowed(fd) as server:
            if sys.platform == "linux":
                server.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            else:
                server.setsockopt(*BOUND_IF[server.family], socket.if_nametoindex("lo0"))
    return bool(servers)


def _is_bound(fd: int, port: int) -> bool:
    try:
        if not stat.S_ISSOCK(os.fstat(fd).st_mode):
            return False
        with _borrowed(fd) as found:
            return found.family in BOUND_IF and found.getsockname()[:2] in (("::", port), ("0.0.0.0", port))
    except OSError:  # It has been closed since it was listed.
        return False


@contextmanager
def _borrowed(fd: int) -> Iterator[socket.socket]:
    # With that flag Python leaves the socket's mode alone, whatever its default timeout is.
    borrowed = socket.socket(type=socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0), fileno=fd)
    try:
        yield borrowed
    finally:
        borrowed.detach()
