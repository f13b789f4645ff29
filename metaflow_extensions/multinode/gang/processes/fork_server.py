"""The fork server: it imports the framework once, and every supervisor and rank on a machine is its child.

It never runs the flow file and holds no client, store or thread of ours, which makes forking safe.
A child lives only while whoever asked for it holds its lifeline, and all children only while standard
input stays open.

Run as `python -m ...fork_server REQUESTS_FD SETTINGS_JSON`; `spawner.py` is the other side.
"""

import contextlib
import fcntl
import gc
import importlib
import json
import os
import pkgutil
import selectors
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from . import ending, reaping
from .title import show_role

MAX_FDS = 16


class _Server:
    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._lifelines: dict[int, socket.socket] = {}
        self._ended: list[socket.socket] = []  # lifelines that stay open until what their child left is gone
        self._child_exits, self._wakeup = socket.socketpair()
        self._selector = selectors.DefaultSelector()

    def serve(self) -> list[int] | None:
        """Returns the request's files in each new child, and None here when it is time to end."""
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # A scheduler may send it to every process, and the ranks need their time to save.
        self._on_sigterm = signal.signal(signal.SIGTERM, lambda *_: None) or signal.SIG_DFL
        for source in (sys.stdin, self._requests, self._child_exits):
            self._selector.register(source, selectors.EVENT_READ)
        while True:
            for key, _ in self._selector.select():
                if key.fileobj is sys.stdin:
                    for pid in self._lifelines:
                        reaping.signal_group(pid, signal.SIGKILL)
                    return None
                if key.fileobj is self._child_exits:
                    self._child_exits.recv(4096)
                    self._reap()
                elif key.fileobj is self._requests:
                    if (files := self._fork()) is not None:
                        return files
                elif key.data in self._lifelines:
                    self._obey(key.data)

    def _fork(self) -> list[int] | None:
        lifeline_fd, *files = socket.recv_fds(self._requests, 1, MAX_FDS)[1]
        lifeline = socket.socket(fileno=lifeline_fd)
        has_session, tell_parent = os.pipe()
        pid = os.fork()
        if pid == 0:
            os.setsid()
            reaping.die_with_parent()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, self._on_sigterm)
            self._selector.close()
            lifelines = (lifeline, *self._lifelines.values(), *self._ended)
            for held in (*lifelines, self._requests, self._child_exits, self._wakeup):
                held.close()
            os.close(has_session)
            os.close(tell_parent)
            return files
        # A signal to the child's group would be lost before the group exists.
        os.close(tell_parent)
        os.read(has_session, 1)
        for fd in (has_session, *files):
            os.close(fd)
        self._lifelines[pid] = lifeline
        self._selector.register(lifeline, selectors.EVENT_READ, pid)
        return None

    def _obey(self, pid: int) -> None:
        lifeline = self._lifelines[pid]
        try:
            signal_numbers = lifeline.recv(64)
        except ConnectionError:
            signal_numbers = b""
        if not signal_numbers:
            self._selector.unregister(lifeline)
        for number in signal_numbers or [signal.SIGKILL]:
            # A rank that is asked to stop may need its loader's workers in order to save.
            (reaping.signal_group if number == signal.SIGKILL else os.kill)(pid, number)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if lifeline := self._lifelines.pop(pid, None):
                    reaping.signal_group(pid, signal.SIGKILL)
                    with contextlib.suppress(KeyError):
                        self._selector.unregister(lifeline)
                    self._ended.append(lifeline)
                    with contextlib.suppress(OSError):
                        lifeline.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
        # Children adopt their own orphans while they live, so any other child of ours was left behind.
        if not reaping.kill_children(spared=self._lifelines):
            while self._ended:
                self._ended.pop().close()


def _become_child(files: list[int], after_fork: Callable[[], bool] | None) -> None:
    request_fd, *rest = files
    for target, fd in enumerate(rest[:3]):
        os.dup2(fd, target)
        os.close(fd)
    reaping.adopt_orphans()
    with open(request_fd, closefd=False) as stream:
        stream.seek(0)
        request = json.load(stream)
    os.environ.clear()
    os.environ.update(request["env"])
    if request["cores"] and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, request["cores"])
    if after_fork is not None and after_fork():
        _run_child(request_fd, rest[3:])
        return
    for fd in (request_fd, *rest[3:]):
        os.set_inheritable(fd, True)
    os.execv(sys.executable, command("child", sys.path[0], str(request_fd), *map(str, rest[3:])))


def _run_child(request_fd: int, files: list[int]) -> None:
    with open(request_fd) as stream:
        stream.seek(0)
        request = json.load(stream)
    show_role(request["role"])
    for fd in files:
        fcntl.fcntl(fd, fcntl.F_SETFD, fcntl.FD_CLOEXEC)
    pkgutil.resolve_name(request["entry"])(request["arguments"], files)


def command(*arguments: str) -> list[str]:
    isolated = ["-s"] if sys.flags.no_user_site else []
    return [sys.executable, *isolated, "-u", "-m", f"{__package__}.fork_server", *arguments]


def _warm_up(settings: dict[str, Any]) -> Callable[[], bool] | None:
    sys.path[0] = settings["directory"]
    if not settings["fork"]:
        return None
    # Collecting while importing only costs time, and collecting later would copy every shared page.
    gc.disable()
    try:
        for module in settings["modules"]:
            importlib.import_module(module)
        after_fork: Callable[[], bool] = pkgutil.resolve_name(settings["framework"])().after_fork
        ending.note_libraries()
        return after_fork
    except Exception:
        return None  # A fresh interpreter meets the same error where it can be reported.
    finally:
        gc.freeze()
        gc.enable()


def main(arguments: list[str]) -> None:
    if arguments[0] == "child":
        sys.path[0] = arguments[1]
        with ending.orderly(may_hurry=False):
            _run_child(int(arguments[2]), [int(fd) for fd in arguments[3:]])
        return
    show_role("fork server")
    reaping.adopt_orphans()
    with ending.orderly(may_hurry=True):
        after_fork = _warm_up(json.loads(arguments[1]))
        files = _Server(socket.socket(fileno=int(arguments[0]))).serve()
        if files is not None:
            _become_child(files, after_fork)
            sys.exit(0)
    reaping.kill_descendants()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1:])
