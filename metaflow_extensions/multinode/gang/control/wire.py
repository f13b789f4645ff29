"""The control channel's frames: size-limited JSON, each signed with a key that only the gang can derive."""

import asyncio
import hashlib
import hmac
import json
import os
import struct
from typing import Any

Message = dict[str, Any]

MAX_MESSAGE_BYTES = 4 * 1024 * 1024
NONCE_BYTES = 32
HEADER = struct.Struct("!I32s")  # the body's length and signature
HEARTBEATS_PER_SILENCE_LIMIT = 10


class ProtocolError(Exception):
    """The other side is not, or no longer, a member of this gang."""


class ChannelClosed(Exception):
    """The other side is gone. The text says how."""


def serialise(message: Message) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    if len(body) > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a message of {len(body)} bytes is too large")
    return body


class FrameCodec:
    """One direction of a connection. Frames are numbered, so that none can be replayed or dropped."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._count = 0

    def frame(self, body: bytes) -> bytes:
        return HEADER.pack(len(body), self._sign(body)) + body

    @staticmethod
    def body_length(header: bytes) -> int:
        length: int = HEADER.unpack(header)[0]
        if length > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"a message of {length} bytes is too large")
        return length

    def decode(self, header: bytes, body: bytes) -> Message:
        if not hmac.compare_digest(HEADER.unpack(header)[1], self._sign(body)):
            raise ProtocolError("a message has a wrong signature")
        try:
            message = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ProtocolError("a message is not JSON") from error
        if not isinstance(message, dict) or not isinstance(message.get("type"), str):
            raise ProtocolError("a message has no type")
        return message

    def _sign(self, body: bytes) -> bytes:
        self._count += 1
        return hmac.digest(self._key, self._count.to_bytes(8, "big") + body, hashlib.sha256)


class Channel:
    """A connection between the main node and a node, kept under watch by heartbeats both ways."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        incoming: FrameCodec,
        outgoing: FrameCodec,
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
        return cls(reader, writer, FrameCodec(derive(them)), FrameCodec(derive(me)), silence_limit)

    def send(self, type_: str, **fields: Any) -> None:
        self.send_serialised(serialise({"type": type_, **fields}))

    def send_serialised(self, body: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(self._outgoing.frame(body))

    async def receive(self) -> Message:
        while True:
            try:
                header = await self._reader.readexactly(HEADER.size)
                body = await self._reader.readexactly(FrameCodec.body_length(header))
                message = self._incoming.decode(header, body)
            except ProtocolError as error:
                raise ChannelClosed(str(error)) from error
            except (OSError, EOFError) as error:
                if self._missed_heartbeats >= HEARTBEATS_PER_SILENCE_LIMIT:
                    raise ChannelClosed(f"it was silent for {self._silence_limit:g} s") from error
                raise ChannelClosed("its connection dropped") from error
            self._missed_heartbeats = 0
            if message["type"] != "heartbeat":
                return message

    def close(self) -> None:
        self._heart.cancel()
        self._writer.close()

    async def _beat(self) -> None:
        # Counting beats rather than reading a clock: a pause of our own is not the other side's silence.
        while self._missed_heartbeats < HEARTBEATS_PER_SILENCE_LIMIT:
            await asyncio.sleep(self._silence_limit / HEARTBEATS_PER_SILENCE_LIMIT)
            self._missed_heartbeats += 1
            self.send("heartbeat")
        self._writer.transport.abort()
