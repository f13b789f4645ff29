"""One file a framework: its environment, start and stop."""

import importlib.util
import pkgutil

from ..gang.errors import GangError
from ..gang.framework import Framework
from ..gang.options import Options

FRAMEWORKS = {
    "torch": f"{__name__}.torch.pytorch:Torch",
    "tensorflow": f"{__name__}.tensorflow:TensorFlow",
    "jax": f"{__name__}.jax:Jax",
    "ray": f"{__name__}.ray:Ray",
    "dask": f"{__name__}.dask:Dask",
    "none": f"{Framework.__module__}:Framework",
}


def get_framework(name: str) -> Framework:
    """`name` is one of FRAMEWORKS, or the `package.module:Class` of a user's own."""
    if name not in FRAMEWORKS and ":" not in name:
        known = ", ".join(map(repr, FRAMEWORKS))
        raise GangError(f"framework must be one of {known}, or 'package.module:Class', not {name!r}.")
    if name.startswith("__main__:"):
        raise GangError(f"framework={name!r} is in the flow file. Move the class to a module beside it.")
    try:
        found = pkgutil.resolve_name(FRAMEWORKS.get(name, name))
        framework = found() if isinstance(found, type) and issubclass(found, Framework) else None
    except Exception as error:
        raise GangError(
            f"framework={name!r} cannot be loaded ({type(error).__name__}: {error}). Name it as "
            "'package.module:Class', with the module beside the flow file or installed. The class takes no "
            "arguments, and imports its library only inside its methods."
        ) from error
    if framework is None:
        raise GangError(f"framework={name!r} must be a subclass of this package's api.Framework.")
    return framework


def refuse_what_has_no_effect(options: Options) -> None:
    for name, message in get_framework(options.framework).refused_options.items():
        if getattr(options, name):
            raise GangError(message)


def require_library(name: str) -> None:
    framework = get_framework(name)
    if framework.library and importlib.util.find_spec(framework.library) is None:
        package = f"the extra metaflow-multinode[{framework.extra}]" if framework.extra else "it"
        raise GangError(
            f"framework={name!r} needs {framework.library}, which is not installed where the step runs. "
            f"Install {package}, or add {framework.library} to the step's image or @pypi. "
            "Use framework='none' for a gang that needs no framework"
        )
