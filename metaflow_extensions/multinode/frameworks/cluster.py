"""Frameworks that form a cluster: rank 0 runs the body, and the other ranks serve until it has ended."""

import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from ..gang.errors import GangError
from ..gang.framework import CANNOT_RESIZE, Framework
from ..gang.machine.placement import Placement
from ..gang.topology import Topology

WATCH_SECONDS = 0.2


class Cluster(Framework, ABC):
    refused_options: Mapping[str, str] = {
        "gpu_memory": "gpu_memory cannot cap a cluster's workers, which are not ranks. Remove it, and set "
        "the cap in the task's own code.",
        **CANNOT_RESIZE,
    }

    @abstractmethod
    def head(self, topology: Topology, placement: Placement) -> AbstractContextManager[str]:
        """Run the cluster's head and rank 0's own part of it. Gives the address for the others."""

    @abstractmethod
    def member(self, topology: Topology, placement: Placement, address: str) -> AbstractContextManager[None]:
        """Run this rank's part of the cluster."""

    @abstractmethod
    def trouble(self) -> str | None:
        """Which of the processes that this rank started has ended, if any."""

    @abstractmethod
    def connection(self, topology: Topology, address: str) -> AbstractContextManager[None]:
        """The body's use of the cluster. It begins once all parts have started, and ends before any."""

    @contextmanager
    def around_body(self, topology: Topology, placement: Placement) -> Iterator[bool]:
        # Workers must find the modules beside the flow file, as the body does.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (sys.path[0], os.environ.get("PYTHONPATH"))))
        if topology.is_main:
            with self._lead(topology, placement):
                yield True
        else:
            self._serve(topology, placement)
            yield False

    @contextmanager
    def _lead(self, topology: Topology, placement: Placement) -> Iterator[None]:
        with self.head(topology, placement) as address:
            with self._watching():
                self.meet(address)
                self.meet("started")
                with self.connection(topology, address):
                    yield
            self._check()
            # The others leave first, or they would take the head's end for a failure.
            self.meet("leave")
            self.meet("left")

    def _serve(self, topology: Topology, placement: Placement) -> None:
        with self.member(topology, placement, self.meet(None)[0]):
            self.meet("started")
            serving = threading.Thread(target=self.meet, args=["leave"], daemon=True)
            serving.start()
            while serving.is_alive():
                serving.join(WATCH_SECONDS)
                self._check()
        self.meet("left")

    def _check(self) -> None:
        if trouble := self.trouble():
            raise GangError(trouble)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """End this rank when its part of the cluster does. The body would wait for ever, or not notice."""
        is_over = threading.Event()

        def watch() -> None:
            while not is_over.wait(WATCH_SECONDS):
                if trouble := self.trouble():
                    print(trouble, file=sys.stderr, flush=True)
                    os._exit(1)

        watcher = threading.Thread(target=watch, name="multinode-cluster", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            is_over.set()
            watcher.join()
