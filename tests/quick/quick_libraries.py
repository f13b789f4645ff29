"""The tests' one environment has every library, and each library imports whichever others it finds.

Here they find what they would after an installation of their own extra.
"""

import functools
import os
import sys
from contextlib import contextmanager

from quick_caches import kept, version_of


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
    define = imports.define_import_structure

    def structure(path, prefix=None):
        import pickle

        if "models" not in (prefix, os.path.basename(os.path.dirname(path))):
            return define(path, prefix)
        key = version_of(imports.__file__), prefix
        return pickle.loads(kept(key, lambda: pickle.dumps(define(path, prefix))))

    imports.define_import_structure = functools.cache(structure)


@contextmanager
def name_callers_without_reading_their_source(utils):
    """torch notes who registers each operator, for which `inspect` searches all modules."""
    yield
    utils.get_source = lambda depth: f"{(frame := sys._getframe(depth)).f_code.co_filename}:{frame.f_lineno}"
