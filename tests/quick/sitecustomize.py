"""Runs as each Python of the tests starts, in containers too. Most of the suite's time is start-ups.

It takes work from Python, Metaflow, boto3 and the libraries, and none from this package.
"""

import atexit
import gc
import importlib
import os
import sys
from contextlib import contextmanager
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType

import quick_caches
import quick_libraries


class Postponed(ModuleType):
    def __getattr__(self, attribute):
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), attribute)

    def withdraw(self):
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextmanager
def postpone_what_few_plugins_use(_):
    postponed = [Postponed(name) for name in ("requests", "metaflow._vendor.yaml", "asyncio")]
    for each in postponed:
        sys.modules.setdefault(each.__name__, each)
    yield
    for each in postponed:
        each.withdraw()


@contextmanager
def leave_out_an_unused_metadata_service(plugins):
    """Its plugin uses `requests` as it loads. Metaflow cannot read this list from a variable."""
    yield
    if "METAFLOW_SERVICE_URL" not in os.environ:
        chosen, from_conf = {"ENABLED_METADATA_PROVIDER": ["local", "spin"]}, plugins.from_conf
        plugins.from_conf = lambda name: chosen.get(name) or from_conf(name)


@contextmanager
def start_no_sidecars_beside_an_ordinary_remote_step(sidecars):
    """They take half of its time, and its log is stored at its end anyway. No gang has them."""
    yield
    unneeded = ("save_logs_periodically", "spot_termination_monitor")
    sidecars.NULL_SIDECAR_PREFIX = (sidecars.NULL_SIDECAR_PREFIX, *unneeded)


@contextmanager
def pack_code_without_squeezing_it(backend):
    yield
    tar = backend.tarfile
    backend.tarfile = ModuleType(tar.__name__)
    vars(backend.tarfile).update(vars(tar), open=lambda **given: tar.open(**given | {"compresslevel": 0}))


AROUND_IMPORT = {
    "metaflow.sidecar.sidecar_subprocess": start_no_sidecars_beside_an_ordinary_remote_step,
    "accelerate.data_loader": quick_libraries.accelerate_alone,
    "accelerate.utils.other": quick_libraries.accelerate_alone,
    "deepspeed": quick_libraries.without_optional_imports,
    "tensorflow": quick_libraries.without_optional_imports,
    "torchmetrics": quick_libraries.torchmetrics_alone,
    "transformers.utils.import_utils": quick_libraries.transformers_alone,
    "metaflow": postpone_what_few_plugins_use,
    "metaflow.extension_support.plugins": leave_out_an_unused_metadata_service,
    "metaflow.packaging_sys.tar_backend": pack_code_without_squeezing_it,
    "torch._library.utils": quick_libraries.name_callers_without_reading_their_source,
    "botocore.loaders": quick_caches.models_of_aws,
    "collections": quick_caches.methods_of_named_tuples,
    "dataclasses": quick_caches.methods_of_dataclasses,
    "re._compiler": quick_caches.regular_expressions,
}


class Importer(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        if name in AROUND_IMPORT and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = cls(name, spec.origin)
            return spec
        return None

    def exec_module(self, module):
        if self.name == "metaflow" and "metaflow.mflog.tee" in sys.orig_argv:
            return  # It only stamps lines, twice in every container.
        with AROUND_IMPORT[self.name](module):
            super().exec_module(module)


sys.meta_path.insert(0, Importer)
for name in AROUND_IMPORT.keys() & sys.modules.keys():
    with AROUND_IMPORT[name](sys.modules[name]):
        pass
gc.set_threshold(100_000)
# The last collections walk every module. How a rank ends is under test, so it keeps them.
if not any(word.endswith(".fork_server") for word in sys.orig_argv):
    atexit.register(gc.freeze)
