"""The tests' one environment has every library, and each library imports whichever others it finds.

Here they find what they would after an installation of their own extra.
"""

import functools
import os
import sys
from contextlib import contextmanager, suppress


@contextmanager
def accelerate_alone(module):
    """It imports DeepSpeed to unwrap any model, and `datasets` to prepare any loader."""
    yield
    module.is_deepspeed_available = lambda: "deepspeed" in sys.modules
    module.is_datasets_available = lambda: "datasets" in sys.modules


@contextmanager
def torchmetrics_alone(_):
    """It imports SciPy only to patch it."""
    from lightning_utilities.core import imports

    finds, check = imports.package_available, imports.RequirementCache
    imports.package_available = lambda name: name != "scipy" and finds(name)
    imports.RequirementCache = lambda *words, **rest: words != ("scipy",) and check(*words, **rest)
    yield
    imports.package_available, imports.RequirementCache = finds, check


@contextmanager
def without_optional_imports(_):
    hidden = {"jax", "mlflow", "pandas", "scipy", "sklearn", "wandb"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextmanager
def transformers_alone(imports):
    """It also reads the source of all its models, twice, to list their names."""
    yield
    imports.is_datasets_available = imports.is_scipy_available = imports.is_sklearn_available = lambda: False
    imports.define_import_structure = _kept_beside(imports.__file__, imports.define_import_structure)


def _kept_beside(source, function):
    import pickle

    @functools.cache
    def kept(path, prefix=None):
        if "models" not in (prefix, os.path.basename(os.path.dirname(path))):
            return function(path, prefix)
        name = f"{prefix}-{os.stat(source).st_mtime_ns}.pickle"
        cache = os.path.join(os.path.dirname(source), "__pycache__", name)
        with suppress(OSError), open(cache, "rb") as file:
            return pickle.load(file)
        found, partial = function(path, prefix), f"{cache}.{os.urandom(8).hex()}"
        with suppress(OSError):
            with open(partial, "wb") as file:
                pickle.dump(found, file)
            os.replace(partial, cache)
        return found

    return kept
