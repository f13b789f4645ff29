"""What a framework adds to a gang. `frameworks/` has one subclass for each, and a user may add more."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from .control.collectives import Trail
from .control.stalls import Activity
from .errors import GangError
from .machine.placement import Placement
from .topology import Topology

CANNOT_RESIZE = {
    "min_nodes": "min_nodes needs framework='torch' or 'none', since nothing here keeps this framework's "
    "training the same at another size. Use spare_nodes."
}


class Framework:
    """On its own, this is `framework="none"`: the topology and nothing else.

    Supervisors use an instance too, so a subclass imports its library only in methods that run in ranks.
    """

    library: str | None = None  # the module that must be installed
    extra: str | None = None  # the extra of this package that brings it
    preload: tuple[str, ...] = ()  # modules that are safe to import before a fork
    # `module:function` that serves the main port for one round. Without one the port is left free.
    main_service: str | None = None
    ports_per_rank = 0
    card_environment: Mapping[str, str] = {}  # defaults that only the card's figures need
    refused_options: Mapping[str, str] = {}  # those of @multinode that it cannot honour, each with a message
    # In a rank: waits until every rank has called it, and returns the JSON value of each, in rank order.
    meet: Callable[[Any], list[Any]]

    def environment(
        self, topology: Topology, *, ports: Sequence[int], gang_id: str, max_restarts: int
    ) -> dict[str, str]:
        """Variables for one rank. `ports` holds `ports_per_rank` free ports for each rank, in rank order."""
        return {}

    def credentials(self, token: str) -> dict[str, str]:
        """Variables that close the framework's ports to all who lack `token`, which only the gang knows."""
        return {}

    def after_fork(self) -> bool:
        """Repair a forked child. False means that it cannot be used, and starts a fresh interpreter."""
        return True

    def is_cpu_only(self) -> bool:
        """Whether the installed build is known to have no GPU support."""
        return False

    def check_device(self, topology: Topology) -> None:
        """Runs in every rank before the gang starts. Raises GangError if the rank's device is unusable."""

    def client(self) -> Any:
        """`gang.client`."""
        raise GangError("gang.client needs framework='dask'. Under framework='ray', call ray.init().")

    def device(self, topology: Topology) -> Any:
        """`gang.device`."""
        return topology.device

    @contextmanager
    def around_body(self, topology: Topology, placement: Placement) -> Iterator[bool]:
        """Runs in every rank around the step. Yields whether this rank runs the step's body."""
        yield True

    @contextmanager
    def around_script(self, topology: Topology) -> Iterator[None]:
        """Runs around a script of `gang.run_script`, which expects a process to itself."""
        yield

    def activity(self, frame: FrameType | None) -> Activity:
        """Called twice a second from a thread of the rank, with the main thread's innermost frame."""
        return Activity()

    def trails(self) -> list[Trail]:
        """The rank's latest collectives. Called from any thread, at a stall, a failure or the return."""
        return []

    def explain(self, error: Exception, topology: Topology) -> Exception:
        """What to report for an error of the body: itself, or one that names its cause and the fix."""
        return error

    def shut_down(self) -> None:
        """Called once the rank has reported a failure, or its threads and exit handlers have ended.

        It may be called again, and from another thread.
        """

    def portable(self, name: str, artifact: Any) -> Any:
        """What to store for an artifact of the rank's."""
        return artifact
