"""How machines find the main node: through storage that they share, and that strangers cannot read."""

import asyncio
import hmac
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ..errors import GangError
from ..failure import Failure
from ..spec import StepSpec
from .wire import MAX_MESSAGE_BYTES, Channel, ChannelClosed, ProtocolError

CONNECT_SECONDS = 10.0


@dataclass(frozen=True)
class Invitation:
    port: int
    secret: str

    @property
    def framework_token(self) -> str:
        """A secret for the ranks' own servers, from which the control channel's cannot be worked out."""
        return hmac.new(self.secret.encode(), b"framework", "sha256").hexdigest()


class Noticeboard(Protocol):
    """tasks/records.py says what each call does."""

    def put(self, name: str, value: Any) -> None: ...
    def get(self, name: str) -> Any: ...
    def publish(self, invitation: Invitation) -> None: ...
    def invitation(self) -> Invitation | None: ...
    def record_failure(self, node: int, failure: Failure, machine: int) -> None: ...
    def record_machines(self, machines: list[int]) -> None: ...
    def stop_request(self) -> Failure | None: ...


async def reach_main_node(
    step: StepSpec, main_ip: str, board: Noticeboard, is_stopped: Callable[[], object] = lambda: False
) -> tuple[Invitation, Channel]:
    started, silence_limit = time.monotonic(), step.tuning.silence_limit

    def give_up_if_late(reason: str) -> None:
        if is_stopped() or time.monotonic() > started + step.options.start_timeout:
            raise GangError(f"could not reach the main node within start_timeout: {reason}")

    while (invitation := await asyncio.to_thread(board.invitation)) is None:
        give_up_if_late("it never opened the gang")
        await asyncio.sleep(min(0.02 + (time.monotonic() - started) / 20, 2.0))
    while True:
        try:
            dialling = asyncio.open_connection(main_ip, invitation.port, limit=MAX_MESSAGE_BYTES)
            reader, writer = await asyncio.wait_for(dialling, CONNECT_SECONDS)
            opening = Channel.open(
                reader, writer, invitation.secret, accepting=False, silence_limit=silence_limit
            )
            return invitation, await asyncio.wait_for(opening, silence_limit)
        except (ConnectionRefusedError, ProtocolError) as error:
            raise ChannelClosed("it no longer listens") from error
        except (OSError, EOFError, asyncio.TimeoutError):
            give_up_if_late(
                f"{main_ip}:{invitation.port} does not answer. See that the nodes' security group "
                "allows all traffic from itself"
            )
            await asyncio.sleep(1)
