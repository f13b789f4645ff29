"""The global random generators, without which dropout would differ after a restore."""

import importlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class GlobalRandomness:
    """Python's, torch's and, where the rank uses them, NumPy's and its GPU's, as one stateful object."""

    def __init__(self, device: str = "cpu") -> None:
        self._device = device

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
        if self._device != "cpu" and torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state(self._device)
        if numpy_random := sys.modules.get("numpy.random"):
            kind, keys, *rest = numpy_random.get_state()
            # As a list, because NumPy's pickles do not load in all its versions.
            state["numpy"] = (kind, keys.tolist(), *rest)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        torch.set_rng_state(state["torch"])
        if "cuda" in state and self._device != "cpu":
            torch.cuda.set_rng_state(state["cuda"], self._device)
        if "numpy" in state:
            importlib.import_module("numpy.random").set_state(state["numpy"])

    def seed(self, seed: int) -> None:
        """All but the GPU's."""
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if "numpy" in sys.modules:  # It imports its generators on first use, which would be too late.
            importlib.import_module("numpy.random").seed(seed % 2**32)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """What is drawn or seeded inside leaves no trace."""
        before = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(before)
            if "numpy" not in before and (imported_meanwhile := sys.modules.get("numpy.random")):
                imported_meanwhile.seed()
