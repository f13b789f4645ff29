"""A rank's part of its node's artifacts: it says what it has set, and stores what its supervisor asks for."""

import sys
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .. import internals
from ..frameworks.torch import torch_artifacts, torch_contents, torch_shards
from ..frameworks.torch.pytorch import Torch
from ..gang.framework import Framework
from ..gang.topology import Topology
from .artifacts import ArtifactWatch
from .contents import digest_of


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
        with _quietly():
            return {
                name: self._digest(name) or f"rank {self._topology.rank}" for name in self._watch.finish()
            }

    def _digest(self, name: str) -> str | None:
        if self._topology.local_world_size == 1:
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
