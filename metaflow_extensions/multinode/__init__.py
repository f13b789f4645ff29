"""Multi-node training for Metaflow.

This module keeps the old names of modules that users import, deployed state machines run, or pickles name.
"""

# Every code package has this module, also that of a flow with no gang on an older Python.
from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

_MOVED = {
    "sandbox": "metaflow_multinode_sandbox",
    "sandbox.account": "metaflow_multinode_sandbox.account",
    "backends": "",
    "backends.batch": "",
    "backends.batch.container": ".schedulers.batch.container",
    "backends.step_functions": ".schedulers.step_functions.launcher_job",
    # The parts of a pickled `current.multinode`.
    "plugins.gang": ".tasks.gang",
    "gang.figures": ".gang.metrics.figures",
    "frameworks.pytorch": ".frameworks.torch.pytorch",
    "frameworks.torch_activity": ".frameworks.torch.torch_activity",
    "training.own_order": ".training.row_order",  # in a pickled loader
}


class _MovedModule:
    """Finds and loads a module under its old name. One with no new name is an empty package."""

    def __init__(self, new_name: str = "") -> None:
        self._new_name = __name__ + new_name if new_name.startswith(".") else new_name

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        new_name = _MOVED.get(name[len(__name__) + 1 :]) if name.startswith(f"{__name__}.") else None
        if new_name is None:
            return None
        return ModuleSpec(name, _MovedModule(new_name), is_package=not new_name)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        if self._new_name:
            sys.modules[module.__name__] = importlib.import_module(self._new_name)

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        return compile(
            f"import runpy; runpy.run_module({self._new_name!r}, run_name='__main__')", name, "exec"
        )


sys.meta_path.insert(0, _MovedModule())
