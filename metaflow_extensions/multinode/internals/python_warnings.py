"""Metaflow's command line hides all of Python's warnings, which are often the only sign of a mistake."""

import sys
import warnings
from collections.abc import Callable
from typing import Any


def note_hiding_of_warnings() -> Callable[[], None]:
    """Call before the flow file runs. The result undoes Metaflow's filter, and leaves the user's in place."""
    add_filter, module = warnings.filterwarnings, vars(warnings)
    before: list[Any] = []
    hiding: list[Any] = []

    def add_and_note(*args: Any, **kwargs: Any) -> None:
        if is_metaflows := sys._getframe(1).f_globals.get("__name__") == "metaflow.cli":
            module["filterwarnings"], before[:] = add_filter, warnings.filters
        add_filter(*args, **kwargs)
        if is_metaflows:
            hiding.append(warnings.filters[0])

    def show() -> None:
        later = [each for each in warnings.filters if each not in (*before, *hiding)]
        warnings.resetwarnings()
        module["filters"].extend([*later, *before])

    module["filterwarnings"] = add_and_note
    return show
