"""The shared memory in which a machine's agent keeps checkpoints, while ranks come and go.

It has two slots: one for the checkpoint that is kept, and one for the save under way. A slot is a file with
no name, which goes with the last process that has it. The node's ranks map it, and other nodes use a socket.
Pieces go by name, so what several ranks have alike is there once.
"""

import ctypes
import hmac
import json
import mmap
import os
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import BufferedRWPair
from typing import Any, NamedTuple

from ...gang.machine import memory, network

_TIMEOUT_S, _BLOCK_BYTES, _ALIGNMENT = 30.0, 1 << 20, 64


class _Slot:
    def __init__(self, limit: int) -> None:
        # Not os.memfd_create, which conda's Python lacks. Unlike /dev/shm, it has no limit of its own.
        if (fd := ctypes.CDLL(None, use_errno=True).memfd_create(b"multinode-checkpoint", 1)) < 0:
            raise OSError(ctypes.get_errno(), "the kernel gives no shared memory")
        self.file, self.touched = open(fd, "r+b", buffering=0), 0  # noqa: SIM115
        self.file.truncate(limit)
        self.begin("")

    def begin(self, save: str) -> None:
        self.save, self.end, self.about = save, 0, None
        self.starts, self.unclaimed, self.entries = dict[str, int](), set[str](), dict[int, str]()


class Keeper:
    """Serves `Client`, whose methods say what each request does."""

    def __init__(self, address: str, limit: int) -> None:
        self._limit, self._slots, self._lock = limit, list[_Slot](), threading.Lock()
        self._listener, self._token = network.listen(address), os.urandom(16).hex()
        self.contact = self._listener.getsockname()[1], self._token
        threading.Thread(target=self._accept, name="multinode-keeper", daemon=True).start()

    def close(self) -> None:
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        with self._lock:
            self._limit = 0
            self._drop()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        connection.settimeout(_TIMEOUT_S)
        with suppress(OSError), connection, connection.makefile("rwb") as stream:
            if not hmac.compare_digest(stream.read(len(self._token)), self._token.encode()):
                return
            try:
                call, *arguments = json.loads(stream.readline())
                if call in ("read", "write"):
                    self._move(stream, call == "write", *arguments)
                    reply = None
                else:
                    with self._lock:
                        reply = getattr(self, f"_{call}")(*arguments)
            except Exception as error:
                reply = {"error": str(error)}
            stream.write(json.dumps(reply).encode() + b"\n")

    def _slot(self, save: str) -> _Slot:
        if slot := next((slot for slot in self._slots if slot.save == save), None):
            return slot
        raise LookupError("the node does not have that checkpoint")

    def _open(self, save: str, kept: str | None) -> list[str]:
        if save not in (slot.save for slot in self._slots):
            if not (others := [slot for slot in self._slots if slot.save != kept]):
                self._slots += (others := [_Slot(self._limit)])
            others[0].begin(save)
        return [f"/proc/{os.getpid()}/fd/{slot.file.fileno()}" for slot in (self._slot(save), *self._slots)]

    def _place(self, save: str, sizes: dict[str, int], sharers: int) -> tuple[list[int], list[str], bool]:
        slot, starts = self._slot(save), {}
        end = slot.end
        for name in (name for name in sizes if name not in slot.starts):
            starts[name], end = end, end + sizes[name] + -sizes[name] % _ALIGNMENT
        if (more := end - slot.touched) > 0:
            room = min(self._limit - sum(each.touched for each in self._slots), memory.available() // 2)
            if more > room:
                raise MemoryError(
                    f"it needs {memory.readable(more)} more, and may take {memory.readable(room)}"
                )
            slot.touched = end
        slot.end, slot.starts, slot.unclaimed = end, slot.starts | starts, slot.unclaimed | starts.keys()
        claimed, left = [], sum(sizes.values()) / sharers
        for name in (name for name in sizes if name in slot.unclaimed):
            if left >= 0:
                claimed.append(name)
                left -= sizes[name]
        slot.unclaimed.difference_update(claimed)
        return [slot.starts[name] for name in sizes], claimed, not slot.unclaimed.isdisjoint(sizes)

    def _rename(self, save: str, starts: dict[str, int]) -> None:
        self._slot(save).starts |= starts

    def _put(self, save: str, rank: int, about: Any, entry: str) -> None:
        slot = self._slot(save)
        slot.about, slot.entries[rank] = about, entry

    def _get(self, save: str, rank: int) -> str:
        return self._slot(save).entries[rank]

    def _list(self) -> list[tuple[str, Any, list[int]]]:
        return [(slot.save, slot.about, list(slot.entries)) for slot in self._slots if slot.entries]

    def _drop(self) -> None:
        while self._slots:
            self._slots.pop().file.close()

    def _move(self, stream: BufferedRWPair, is_write: bool, save: str, sizes: dict[str, int]) -> None:
        for name, size in sizes.items():
            for at in range(0, size, _BLOCK_BYTES):
                count = min(size - at, _BLOCK_BYTES)
                if is_write and len(block := stream.read(count)) < count:
                    raise ConnectionError("the rank hung up")
                # Block by block, since a node that was cut off may send when the slot has another save.
                with self._lock:
                    slot = self._slot(save)
                    fd, start = slot.file.fileno(), slot.starts[name] + at
                    if is_write:
                        os.pwrite(fd, block, start)
                        continue
                    block = os.pread(fd, count, start)
                stream.write(block)


class Client(NamedTuple):
    """Each call raises OSError if the keeper is gone or cannot do it."""

    host: str
    port: int
    token: str

    def open(self, save: str, kept: str | None) -> list[str]:
        """See that the save has a slot, which is not that of `kept`. The paths of that one, and of all."""
        return list(self._ask("open", save, kept))

    def place(
        self, save: str, sizes: Mapping[str, int], sharers: int
    ) -> Iterator[tuple[list[int], list[str]]]:
        """The pieces' starts, and a share of those that nobody is filling, until none is left."""
        has_more = True
        while has_more:
            starts, claimed, has_more = self._ask("place", save, sizes, sharers)
            yield starts, claimed

    def rename(self, save: str, starts: Mapping[str, int]) -> None:
        self._ask("rename", save, starts)

    def put(self, save: str, rank: int, about: Any, entry: str) -> None:
        """Say that the rank's pieces are there."""
        self._ask("put", save, rank, about, entry)

    def get(self, save: str, rank: int) -> str:
        return str(self._ask("get", save, rank))

    def saves(self) -> Sequence[tuple[str, Any, list[int]]]:
        """Each with what was said about it, and the ranks that it has."""
        return list(self._ask("list"))

    def drop(self) -> None:
        self._ask("drop")

    def write(self, save: str, pieces: Mapping[str, memoryview]) -> None:
        with self._request("write", save, {name: len(each) for name, each in pieces.items()}) as stream:
            stream.writelines(pieces.values())
            _reply(stream)

    def read(self, save: str, pieces: Mapping[str, memoryview]) -> None:
        with self._request("read", save, {name: len(each) for name, each in pieces.items()}) as stream:
            stream.flush()
            for piece in pieces.values():
                stream.readinto(piece)
            _reply(stream)

    def _ask(self, *request: object) -> Any:
        with self._request(*request) as stream:
            return _reply(stream)

    @contextmanager
    def _request(self, *request: object) -> Iterator[BufferedRWPair]:
        with (
            socket.create_connection((self.host, self.port), _TIMEOUT_S) as link,
            link.makefile("rwb") as stream,
        ):
            stream.write(f"{self.token}{json.dumps(request)}\n".encode())
            yield stream


def map_slot(path: str) -> memoryview:
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0))


def _reply(stream: BufferedRWPair) -> Any:
    stream.flush()
    if not (line := stream.readline()).endswith(b"\n"):
        raise ConnectionError("the node's agent hung up")
    if isinstance(reply := json.loads(line), dict):
        raise OSError(reply["error"])
    return reply
