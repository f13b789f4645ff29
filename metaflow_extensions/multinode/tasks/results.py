"""A rank's part of its node's artifacts: it says what it has set, and stores what its supervisor asks for."""

import sys
import threading
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .. import internals
from ..frameworks.torch import torch_artifacts, torch_contents, torch_shards
from ..frameworks.torch.pytorch import Torch
from ..gang.errors import GangError
from ..gang.framework import Framework
from ..gang.topology import Topology
from ..storage.contents import digest_of
from .artifacts import ArtifactWatch


class Results:
    def __init__(self, flow: Any, step_name: str, framework: Framework, topology: Topology) -> None:
        self._flow, self._step_name, self._framework, self._topology = flow, step_name, framework, topology
        self._shards = torch_shards.Shards(topology) if isinstance(framework, Torch) else None
        self._watch = ArtifactWatch(flow, self._note_variables)

    def _note_variables(self) -> None:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if self._shards and frame.f_code.co_name == self._step_name:
                self._shards.note_variables(frame.f_locals)

    def digests(self) -> dict[str, str]:
        """For each artifact that this rank has set, a text that another rank has only for equal contents."""
        self._had_threads = sum(not thread.daemon for thread in threading.enumerate()) > 1
        self._reported = self._digests()
        return self._reported

    def check_late_changes(self) -> None:
        """Call once the threads have ended. Some end only with the main one, so storing cannot wait."""
        if self._had_threads and (late := self._digests().items() - self._reported.items()):
            raise GangError(
                f"a thread changed self.{min(late)[0]} after the step had returned. Join the thread, or wait "
                "for its executor, before self.next()."
            )

    def _digests(self) -> dict[str, str]:
        with _quietly():
            names = self._watch.finish()
            return {name: self._digest(name) or f"rank {self._topology.rank}" for name in names}

    def _digest(self, name: str) -> str | None:
        if self._topology.local_world_size == 1 and not self._had_threads:
            return None
        value = vars(self._flow)[name]
        return digest_of(value, torch_contents.Essence()) if "torch" in sys.modules else digest_of(value)

    def store(self, datastore: Any, digests: dict[str, str], names: Collection[str]) -> dict[str, Any]:
        """Returns this rank's report for `rank_values.combine`."""
        own = vars(self._flow)
        with _quietly(), ExitStack() as stack:
            if self._shards:
                stack.enter_context(torch_artifacts.portably())
                self._shards.make_whole({name: own[name] for name in digests}, names)
            # A value stays on `self`, where a thread or an exit handler may still look for it.
            values = ((name, self._framework.portable(name, own[name])) for name in names)
            return internals.store_values(datastore, values) | {"digests": digests}


@contextmanager
def _quietly() -> Iterator[None]:
    """Pickling draws warnings that are not about the user's code, who may have made errors of them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
