"""Supervisors and ranks both run the flow file's `step` command. A role makes the difference."""

import os
import sys
from typing import Any

from metaflow.decorators import StepDecorator

from .. import internals

active: "Role | None" = None


class Role(StepDecorator):
    """The last decorator of the gang step, in the one process that plays it."""

    name = "multinode_role_internal"

    def __init__(self) -> None:
        super().__init__(statically_defined=True)

    def take_over(self, flow: Any, step: Any) -> None:
        self._flow, self._step = flow, step
        step.decorators.append(self)

    def play(self, command: list[str]) -> None:
        """Do what `python flow.py ...` does, in this process."""
        from .scripts import load_script  # Every task of the flow imports this module.

        global active
        active = self
        path = os.path.abspath(command[0])
        sys.argv = [path, *command[1:]]
        sys.path[0] = os.path.dirname(os.path.realpath(command[0]))
        # Not runpy, whose module is gone at exit: handlers could not pickle the file's classes, and
        # files that it left open would not be flushed.
        self._main, code = load_script(path)
        vars(self._main).update(internals.planted_in_main())
        sys.modules["__main__"] = self._main
        exec(code, vars(self._main))
