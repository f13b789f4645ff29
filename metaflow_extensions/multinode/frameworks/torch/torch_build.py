"""Which torch is installed. Read from its version file, since importing it takes seconds."""

import importlib.util
import re
import runpy
from functools import cache
from pathlib import Path
from typing import Any


def is_cpu_only() -> bool:
    build = _build()
    return bool(build) and not (build.get("cuda") or build.get("hip"))


def is_older_than(major: int, minor: int) -> bool:
    release = re.match(r"(\d+)\.(\d+)", _build().get("__version__", ""))
    return release is not None and (int(release[1]), int(release[2])) < (major, minor)


@cache
def _build() -> dict[str, Any]:
    found = importlib.util.find_spec("torch")
    if not (found and found.origin and (file := Path(found.origin).with_name("version.py")).exists()):
        return {}
    return runpy.run_path(str(file))
