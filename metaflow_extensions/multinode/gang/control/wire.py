"""The gang's one protocol: a message is a dataclass, sent as a line of JSON.

Between a rank and its supervisor that is all. Between nodes, on the control channel, each line begins with
a signature, whose key only the gang can derive.
"""

import asyncio
import hashlib
import hmac
import json
import os
from dataclasses import asdict, dataclass, field
from typing import Generic, TypeVar

from ..plain import revive

# The `limit` of a StreamReader. No line is read from a stranger, and a card can hold pictures.
MAX_MESSAGE_BYTES = 1 << 30
NONCE_BYTES = 32
SIGNATURE_BYTES = 64
HEARTBEATS_PER_SILENCE_LIMIT = 10


class ProtocolError(Exception):
    """The other side is not, or no longer, a member of this gang."""


class ChannelClosed(Exception):
    """The other side is gone. The text says how."""


_KINDS: dict[str, type["Message"]] = {}


@dataclass
class Message:
    id: int | None = field(default=None, kw_only=True, compare=False)  # of a request, and of its reply

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _KINDS[cls.kind()] = cls

    @classmethod
    def kind(cls) -> str:
        return f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}"


class Reply(Message):
    """By itself it says that the request is done."""


R = TypeVar("R", bound=Reply)


class Request(Message, Generic[R]):
    pass


class Heartbeat(Message):
    pass


def serialise(message: Message) -> bytes:
    return json.dumps([message.kind(), asdict(message)], separators=(",", ":")).encode() + b"\n"


def parse(line: bytes) -> Message:
    name, fields = json.loads(line)
    return revive(_KINDS[name], fields)


class Signer:
    """One direction of a connection. Lines are numbered, so that none can be replayed or dropped."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._count = 0

    def signed(self, line: bytes) -> bytes:
        self._count += 1
        signature = hmac.digest(self._key, self._count.to_bytes(8, "big") + line, hashlib.sha256)
        return signature.hex().encode() + line

    def verified(self, signed: bytes) -> Message:
        line = signed[SIGNATURE_BYTES:]
        if not hmac.compare_digest(signed, self.signed(line)):
            raise ProtocolError("a message has a wrong signature")
        try:
            return parse(line)
        except Exception as error:
            raise ProtocolError(f"a message could not be read: {error!r}") from error


class Channel:
    """A connection between the main node and a node, kept under watch by heartbeats both ways."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        incoming: Signer,
        outgoing: Signer,
        silence_limit: float,
    ) -> None:
        self._reader, self._writer = reader, writer
        self._incoming, self._outgoing = incoming, outgoing
        self._silence_limit = silence_limit
        self._missed_heartbeats = 0
        self._heart = asyncio.create_task(self._beat())
        self.local_ip: str = writer.get_extra_info("sockname")[0]

    @classmethod
    async def open(
        cls,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        secret: str,
        *,
        accepting: bool,
        silence_limit: float,
    ) -> "Channel":
        """Prove to each other that both know the secret. A stranger learns one random number."""
        mine = os.urandom(NONCE_BYTES)
        writer.write(mine)
        theirs = await reader.readexactly(NONCE_BYTES)
        nonces = mine + theirs if accepting else theirs + mine
        me, them = (b"main", b"node") if accepting else (b"node", b"main")

        def derive(label: bytes) -> bytes:
            return hmac.digest(secret.encode(), label + nonces, hashlib.sha256)

        if not accepting:
            writer.write(derive(me + b" proof"))
        expected = derive(them + b" proof")
        if not hmac.compare_digest(await reader.readexactly(len(expected)), expected):
            raise ProtocolError("the other side does not know this gang's secret")
        if accepting:
            writer.write(derive(me + b" proof"))
        return cls(reader, writer, Signer(derive(them)), Signer(derive(me)), silence_limit)

    def send(self, message: Message) -> None:
        self.send_serialised(serialise(message))

    def send_serialised(self, line: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(self._outgoing.signed(line))

    async def receive(self) -> Message:
        while True:
            try:
                message = self._incoming.verified(await self._reader.readuntil())
            except (ProtocolError, asyncio.LimitOverrunError) as error:
                raise ChannelClosed(str(error)) from error
            except (OSError, EOFError) as error:
                if self._missed_heartbeats >= HEARTBEATS_PER_SILENCE_LIMIT:
                    raise ChannelClosed(f"it was silent for {self._silence_limit:g} s") from error
                raise ChannelClosed("its connection dropped") from error
            self._missed_heartbeats = 0
            if not isinstance(message, Heartbeat):
                return message

    def close(self) -> None:
        self._heart.cancel()
        self._writer.close()

    async def _beat(self) -> None:
        # Counting beats rather than reading a clock: a pause of our own is not the other side's silence.
        while self._missed_heartbeats < HEARTBEATS_PER_SILENCE_LIMIT:
            await asyncio.sleep(self._silence_limit / HEARTBEATS_PER_SILENCE_LIMIT)
            self._missed_heartbeats += 1
            self.send(Heartbeat())
        self._writer.transport.abort()
