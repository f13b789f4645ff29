"""Acts on a library when the user's code imports it. Importing it here would take seconds, mostly in vain."""

import sys
from collections.abc import Callable, Mapping
from importlib import machinery
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]


def after_import(hooks: Mapping[str, Hook]) -> None:
    """Call each hook with the module of its name, at once if that is loaded."""
    sys.meta_path.insert(0, _Finder(hooks))
    for name in hooks.keys() & sys.modules.keys():
        hooks[name](sys.modules[name])


class _Finder:
    def __init__(self, hooks: Mapping[str, Hook]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, path: Any, target: Any = None) -> machinery.ModuleSpec | None:
        spec = machinery.PathFinder.find_spec(name, path) if name in self._hooks else None
        if not (spec and isinstance(spec.loader, machinery.SourceFileLoader)):
            return None
        spec.loader = loader = _Loader(name, spec.loader.path)
        loader.hook = self._hooks[name]
        return spec


class _Loader(machinery.SourceFileLoader):
    hook: Hook

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self.hook(module)
