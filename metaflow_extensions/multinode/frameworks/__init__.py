"""One file a framework: its environment, start and stop."""

import importlib
import importlib.util

from ..gang.errors import GangError
from ..gang.framework import Framework

CLASSES = {
    "torch": "torch.pytorch.Torch",
    "tensorflow": "tensorflow.TensorFlow",
    "ray": "ray.Ray",
    "dask": "dask.Dask",
}


def get_framework(name: str) -> Framework:
    if name == "none":
        return Framework()
    module, _, class_name = CLASSES[name].rpartition(".")
    framework: Framework = getattr(importlib.import_module(f".{module}", __name__), class_name)()
    return framework


def require_library(name: str) -> None:
    framework = get_framework(name)
    if framework.library and importlib.util.find_spec(framework.library) is None:
        raise GangError(
            f"framework={name!r} needs {framework.library}, which is not installed where the step runs. "
            f"Install the extra metaflow-multinode[{framework.extra}], or add {framework.library} to the "
            "step's image or @pypi. Use framework='none' for a gang that needs no framework"
        )
