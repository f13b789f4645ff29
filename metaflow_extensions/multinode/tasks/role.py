"""Supervisors and ranks both run the flow file's `step` command. A role makes the difference."""

import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from metaflow.decorators import StepDecorator

from .. import internals

active: "Role | None" = None


class Role(StepDecorator):
    """The last decorator of the gang step, in the one process that plays it."""

    name = "multinode_role_internal"

    def __init__(self) -> None:
        super().__init__(statically_defined=True)

    def take_over(self, step: Any) -> None:
        step.decorators.append(self)

    def play(self, command: list[str]) -> None:
        """Do what `python flow.py ...` does, in this process."""
        global active
        active = self
        path = os.path.abspath(command[0])
        sys.argv = [path, *command[1:]]
        sys.path[0] = os.path.dirname(os.path.realpath(command[0]))
        # Not runpy, whose module is gone at exit: handlers could not pickle the file's classes, and
        # files that it left open would not be flushed.
        self._main, loader = ModuleType("__main__"), SourceFileLoader("__main__", path)
        vars(self._main).update(internals.planted_in_main(), __file__=path, __loader__=loader)
        sys.modules["__main__"] = self._main
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(self._main))
