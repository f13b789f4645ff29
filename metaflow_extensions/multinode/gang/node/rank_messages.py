"""What a rank and its supervisor say to each other, beside the coordinator's messages that are passed on."""

from dataclasses import dataclass, field
from typing import Any

from ..control.collectives import Trail
from ..control.stalls import Activity
from ..control.wire import Message, Reply, Request
from ..failure import Failure
from ..plain import Json


@dataclass
class Hello(Message):
    pid: int
    hidden: tuple[str, ...]  # the directories below which its stacks begin
    bookends: list[str]


class Loaded(Request[Reply]):
    """Answered when the step's body may begin."""


@dataclass
class Status(Message):
    activity: Activity = field(default_factory=Activity)
    waited: float = 0.0
    logged_ago: float | None = None
    stack: str = ""
    memory: int | None = None
    unwinding: Failure | None = None
    accuses: int | None = None
    trails: list[Trail] | None = None  # only in an account
    is_last: bool = False


class GiveAccount(Message):
    """Asks for a status with trails."""


@dataclass
class Measured(Message):
    figures: Json


@dataclass
class Curves(Message):
    curves: Json


class StoreLogged(Request[Reply]):
    """Answered when what it has logged so far is in the datastore."""


@dataclass
class Values(Reply):
    values: list[Any]


@dataclass
class Gather(Request[Values]):
    call: str
    value: Any
    is_watched: bool


@dataclass
class Preparing(Message):
    change: int


class Pause(Request[Reply]):
    """Answered when the other nodes have their data too."""


@dataclass
class Debugging(Message):
    is_on: bool


@dataclass
class HandlesSigterm(Message):
    is_so: bool


class HeedsStop(Message):
    """It has called should_stop."""


@dataclass
class LeftOpen(Message):
    paths: list[str]


@dataclass
class Raised(Message):
    failure: Failure
    command: str | None = None  # of the subprocess that failed


@dataclass
class Returned(Message):
    digests: dict[str, str]  # of its artifacts
    has_stopped: bool
    calls: int  # of should_stop


class HangUp(Message):
    """Others wait for it in vain, which closed connections will tell them."""


@dataclass
class StoreArtifacts(Message):
    given: list[str]
    names: list[str]  # those of which no lower rank has an equal one


@dataclass
class StoredArtifacts(Message):
    artifacts: Json
    cards: Json


@dataclass
class Lingering(Message):
    what: str
    stacks: str


@dataclass
class Ended(Message):
    is_writing: bool
