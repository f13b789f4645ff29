"""How machines find the main node: through storage that they share, and that strangers cannot read."""

import asyncio
import hmac
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from ..errors import GangError
from ..failure import Failure
from ..membership.generation import Generation
from ..spec import GangSpec, StepSpec
from .wire import MAX_MESSAGE_BYTES, Channel, ChannelClosed, ProtocolError

CONNECT_SECONDS = 10.0
NO_ANSWER = (OSError, EOFError, asyncio.TimeoutError)


@dataclass(frozen=True)
class Invitation:
    port: int
    secret: str
    address: str = ""  # unless the scheduler tells it to the machines

    @property
    def framework_token(self) -> str:
        """A secret for the ranks' own servers, from which the control channel's cannot be worked out."""
        return hmac.new(self.secret.encode(), b"framework", "sha256").hexdigest()


class Noticeboard(Protocol):
    """tasks/records.py says what each call does."""

    def put(self, name: str, value: Any) -> None: ...
    def get(self, name: str) -> Any: ...
    def put_metrics(self, key: str, content: bytes) -> None: ...
    def publish(self, invitation: Invitation, main: int) -> None: ...
    def invitation(self, main: int) -> Invitation | None: ...
    def generation(self) -> Generation: ...
    def propose(self, generation: Generation) -> bool: ...
    def news_of(self, machine: int) -> Failure | None: ...
    def record_failure(self, node: int, failure: Failure, machine: int) -> None: ...
    def stop_request(self) -> Failure | None: ...


async def dial(step: StepSpec, main_ip: str, invitation: Invitation) -> Channel:
    """Raises ChannelClosed if the main node has ended, and one of NO_ANSWER if that cannot be told."""
    limit = step.tuning.silence_limit
    try:
        dialling = asyncio.open_connection(
            invitation.address or main_ip, invitation.port, limit=MAX_MESSAGE_BYTES
        )
        reader, writer = await asyncio.wait_for(dialling, CONNECT_SECONDS)
        opening = Channel.open(reader, writer, invitation.secret, accepting=False, silence_limit=limit)
        return await asyncio.wait_for(opening, limit)
    except (ConnectionRefusedError, ProtocolError) as error:
        raise ChannelClosed("it no longer listens") from error


def why_unreached(main_ip: str, invitation: Invitation | None) -> str:
    reason = "it never opened the gang"
    if invitation:
        reason = (
            f"{invitation.address or main_ip}:{invitation.port} does not answer. See that the nodes' "
            "security group allows all traffic from itself"
        )
    return f"could not reach the main node within start_timeout: {reason}"


async def reach_main_node(
    spec: GangSpec, main_ip: str, board: Noticeboard, main: int, is_stopped: Callable[[], object]
) -> tuple[Invitation, Channel]:
    started = time.monotonic()
    while True:
        asked_at, invitation = time.monotonic(), await asyncio.to_thread(board.invitation, main)
        started += time.monotonic() - asked_at  # While the datastore is away, the main node is not late.
        if invitation:
            with suppress(*NO_ANSWER):
                return invitation, await dial(spec.step, main_ip, invitation)
            if spec.may_be_replaced(0):  # Its agent has reached it before, and can look for another.
                raise ChannelClosed("it does not answer")
        if is_stopped() or time.monotonic() > started + spec.step.options.start_timeout:
            raise GangError(why_unreached(main_ip, invitation))
        await asyncio.sleep(1 if invitation else min(0.02 + (time.monotonic() - started) / 20, 2.0))
