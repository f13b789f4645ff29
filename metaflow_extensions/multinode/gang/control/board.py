"""What a gang keeps in storage that its machines and its owner share, and that strangers cannot read."""

import hmac
from dataclasses import dataclass
from typing import Any, Protocol

from ..failure import Failure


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
