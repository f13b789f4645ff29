"""The main node's server: it lets the gang's nodes check in, and refuses any other connection."""

import asyncio
import itertools
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

from ..failure import Failure, from_setup_error, name_all
from .messages import CheckIn, Failed
from .wire import (
    MAX_MESSAGE_BYTES,
    Channel,
    ChannelClosed,
    Message,
    ProtocolError,
    R,
    Reply,
    Request,
    serialise,
)


@dataclass(frozen=True)
class Member:
    channel: Channel
    machine: int
    host: str
    ip: str
    facts: dict[str, str]  # what all nodes must have in common


@dataclass
class Left(Message):
    """Said on a node's behalf."""

    reason: str


class Replies(dict[int, R]):
    """By node, as they come. Those to a request that nobody waits for any more are dropped."""


class Roster:
    def __init__(
        self,
        count_nodes: Callable[[], int],
        secret: str,
        silence_limit: float,
        on_message: Callable[[int, Message], None],
    ) -> None:
        """`on_message` also gets each node's `CheckIn` and `Left`."""
        self._count_nodes = count_nodes
        self.members: dict[int, Member] = {}
        self.present: set[int] = set()
        self.machines: dict[int, int] = {}  # the one that may check in as each node
        self._secret = secret
        self._silence_limit = silence_limit
        self._on_message = on_message
        self._replies: WeakValueDictionary[int | None, Replies[Any]] = WeakValueDictionary()
        self._ids = itertools.count()

    async def serve(
        self, listener: socket.socket, attend_spare: Callable[[Member, CheckIn], Awaitable[None]]
    ) -> None:
        """`attend_spare` gets the machines that check in as no node."""
        self._attend_spare = attend_spare
        self._server = await asyncio.start_server(
            self._attend, sock=listener, backlog=4096, limit=MAX_MESSAGE_BYTES
        )

    def stop_listening(self) -> None:
        self._server.close()

    def broadcast(self, message: Message) -> None:
        line = serialise(message)
        for node in self.present:
            self.members[node].channel.send_serialised(line)

    def ask(self, request: Request[R]) -> Replies[R]:
        replies = self._replies[number := next(self._ids)] = Replies[R]()
        self.broadcast(replace(request, id=number))
        return replies

    def remove(self, node: int) -> None:
        """Nothing more is heard from the node's machine, and it cannot check in again."""
        del self.machines[node]
        self.present.discard(node)
        if member := self.members.pop(node, None):
            member.channel.close()

    @property
    def num_nodes(self) -> int:
        return self._count_nodes()

    @property
    def missing(self) -> list[int]:
        return [node for node in range(self.num_nodes) if node not in self.members]

    @property
    def node_ips(self) -> list[str]:
        # A scheduler may not tell the main node its address, but another node has just used it.
        main_ip = self.members[self.num_nodes - 1].channel.local_ip
        return [main_ip, *(self.members[node].ip for node in range(1, self.num_nodes))]

    def odd_node(self) -> Failure | None:
        """The first fact in which some nodes differ from most."""
        members = sorted(self.members.items())
        for fact in self.members[0].facts:
            usual = Counter(member.facts.get(fact) for _, member in members).most_common(1)[0][0]
            if odd := [node for node, member in members if member.facts.get(fact) != usual]:
                first = self.members[odd[0]]
                summary = (
                    f"the nodes differ in {fact}: {first.facts.get(fact)} on {name_all('node', odd)}, "
                    f"{usual} on the others. Give all nodes one image and one instance type"
                )
                return Failure("setup", summary, node=odd[0], host=first.host)
        return None

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            opening = Channel.open(
                reader, writer, self._secret, accepting=True, silence_limit=self._silence_limit
            )
            channel = await asyncio.wait_for(opening, self._silence_limit)
        except (ProtocolError, OSError, EOFError, asyncio.TimeoutError):
            writer.transport.abort()
            return
        node = None
        try:
            check_in = await channel.receive()
            assert isinstance(check_in, CheckIn)
            member = Member(channel, check_in.machine, check_in.host, check_in.ip, check_in.facts)
            if check_in.node is None:
                return await self._attend_spare(member, check_in)
            if self.machines.get(check_in.node) != member.machine or check_in.node in self.members:
                return
            node = check_in.node
            self.members[node] = member
            self.present.add(node)
            self.deliver(node, check_in)
            while True:
                message = await channel.receive()
                if self.members.get(node) is not member:
                    return
                self.deliver(node, message)
        except ChannelClosed as closed:
            if node is not None and self.members.get(node) is member:
                self.present.discard(node)
                self.deliver(node, Left(str(closed)))
        finally:
            channel.close()

    def deliver(self, node: int, message: Message) -> None:
        if isinstance(message, Reply) and (replies := self._replies.get(message.id)) is not None:
            replies[node] = message
        try:
            self._on_message(node, message)
        except Exception as error:
            self._on_message(node, Failed(from_setup_error(error)))
