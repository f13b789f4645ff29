"""What the coordinator and the nodes say to each other, in the order of a gang's life."""

from dataclasses import dataclass, field
from typing import Any

from ..failure import Failure
from ..membership.generation import Generation
from ..plain import Json
from .pauses import Occupation
from .stalls import RankState
from .wire import Message, Reply, Request

# Gathers that the coordinator answers itself, with whether the gang can grow. If so, the ranks wait for their
# checkpoint and make the second, which ends the round.
AT_CHECKPOINT, READY_TO_GROW = "a checkpoint", "a stored checkpoint"


@dataclass
class CheckIn(Message):
    machine: int
    host: str
    ip: str
    node: int | None  # None from an agent that waits for one
    facts: dict[str, str]  # what all nodes must have in common
    trouble: Failure | None = None  # from such an agent's node checks


@dataclass
class Assignment(Message):
    node: int
    replacement: str | None
    generation: Generation


class Dismissed(Message):
    """The gang needs no spare any more."""


@dataclass
class GivenUp(Message):
    failure: Failure | None = None


@dataclass
class Ready(Reply):
    main_port: int | None
    ports: list[int]


class Prepare(Request[Ready]):
    """A round begins."""


@dataclass
class Start(Request[Reply]):
    """Answered once the ranks have loaded the flow."""

    restart_count: int
    node_ips: tuple[str, ...]
    main_port: int
    ports: list[int]
    folders_whole_since: int = 0  # the first round of whose writes no folder has lost any


class Go(Message):
    """The ranks enter the step's body."""


@dataclass
class Doings(Message):
    """What a node's ranks are at, whenever that changes."""

    waited: int = 0  # the seconds of the longest wait
    wait_for_gang: bool = False  # One of them forms a group that every rank must join.
    all_wait: bool = False  # of those that have not returned
    returned: tuple[int, ...] = ()
    are_debugged: bool = False
    heed_stop: bool = False  # One has called should_stop.
    have_stored: bool = False
    have_exited: bool = False


@dataclass
class Progress(Message):
    ranks: list[Json]
    curves: Json | None
    gpus: int
    logged: Json = field(default_factory=dict)  # by name: a rank, and its new points
    times: Json | None = None  # of rank 0


@dataclass
class Outspoken(Message):
    """Lower ranks log these names, so the node need not send them."""

    speakers: dict[str, int]


class StoreLogged(Message):
    """A save waits for what has been logged so far to be stored."""


class LoggedStored(Message):
    pass


@dataclass
class Arrived(Message):
    """A rank is in a gather."""

    call: str
    value: Any
    is_watched: bool
    rank: int
    world_size: int


@dataclass
class Gathered(Message):
    call: str
    values: list[Any]


@dataclass
class Occupied(Message):
    occupations: list[Occupation]


class Resume(Message):
    """A pause is over."""


@dataclass
class States(Reply):
    states: list[RankState]


class Survey(Request[States]):
    """Where is each rank at this moment?"""


@dataclass
class Signalled(Message):
    """The node is about to be taken away."""

    failure: Failure


@dataclass
class Held(Reply):
    calls: int


class Hold(Request[Held]):
    """The next call of should_stop waits. How many were there?"""


@dataclass
class StopAt(Message):
    call: int


@dataclass
class SignalHandlers(Message):
    """Ranks that handle SIGTERM get it."""

    is_sent: bool = False  # by the scheduler, to every process. A second one would interrupt the handler.


@dataclass
class Saving(Message):
    ranks: list[int]  # that got the signal and still run


@dataclass
class Failed(Message):
    failure: Failure


@dataclass
class Stopped(States):
    failures: list[Failure]


class Stop(Request[Stopped]):
    """The round has failed."""


class Exit(Request[Reply]):
    """The ranks' time for their threads and exit handlers begins. Answered once they are gone."""


@dataclass
class Finished(Message):
    states: list[RankState]
    has_stopped: bool
    artifacts: list[Json]  # With these a spare can store the task, should the node be lost before it has.


@dataclass
class Verdict(Message):
    failure: Failure | None
    regroups: bool  # under another main node
    journal: Json | None  # if the step has our card
    artifacts: list[Json] | None = None  # for a spare that comes this late


class Stored(Message):
    """The node's task is in the datastore."""
