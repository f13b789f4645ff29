"""What every process would work out anew as it imports, kept in files as Python keeps bytecode."""

import _imp
import marshal
import os
import sys
from contextlib import contextmanager, suppress
from types import SimpleNamespace

FOLDER = os.path.join(os.path.dirname(__file__), "__pycache__", "kept")
EDITED_AT = os.stat(__file__).st_mtime_ns


def kept(key, make):
    """`make()`, which depends on nothing but the key and Python's version."""
    path = f"{FOLDER}/{_imp.source_hash(sys.hexversion, ascii((EDITED_AT, key)).encode()).hex()}"
    try:
        with open(path, "rb", buffering=0) as file:
            return marshal.loads(file.read())
    except OSError:
        value, partial = make(), f"{path}.{os.urandom(8).hex()}"
    with suppress(OSError):
        os.makedirs(FOLDER, exist_ok=True)
        with open(partial, "wb") as file:
            marshal.dump(value, file)
        os.replace(partial, path)
    return value


def version_of(path):
    found = os.stat(path)
    return found.st_ino, found.st_size, found.st_mtime_ns


def _from_bytecode(run):
    """In place of `exec` or `eval`."""
    mode = run.__name__
    return lambda text, *scopes: run(kept((mode, text), lambda: compile(text, "<string>", mode)), *scopes)


@contextmanager
def methods_of_dataclasses(dataclasses):
    """To compile them is a tenth of the import of torch, and of this package."""
    yield
    dataclasses.exec = _from_bytecode(exec)


@contextmanager
def methods_of_named_tuples(collections):
    yield
    collections.eval = _from_bytecode(eval)


@contextmanager
def regular_expressions(compiler):
    yield
    translate, engine = compiler.compile, compiler._sre

    def program(pattern, flags):
        # A copy of the function that ends with the engine's arguments, and does not call it.
        scope = vars(compiler) | {"_sre": SimpleNamespace(compile=lambda _, *rest: rest)}
        flags, code, *groups = type(translate)(translate.__code__, scope)(pattern, flags)
        return int(flags), list(map(int, code)), *groups

    def compile_pattern(pattern, flags=0):
        if type(pattern) not in (str, bytes):
            return translate(pattern, flags)
        return engine.compile(pattern, *kept(("re", pattern, int(flags)), lambda: program(pattern, flags)))

    compiler.compile = compile_pattern


class _Packed(dict):
    """The endpoints of all services, of which a process needs one or two."""

    def __getitem__(self, name):
        return marshal.loads(super().__getitem__(name))

    def get(self, name, default=None):
        return marshal.loads(super().get(name)) if name in self else default


@contextmanager
def models_of_aws(loaders):
    """For each session botocore would list its 400 services, and parse JSON that is mostly documentation."""
    yield
    load, list_services = loaders.JSONFileLoader._load_file, loaders.Loader.list_available_services
    loaders.OrderedDict = lambda pairs: {
        k: "" if k == "documentation" and type(v) is str else v for k, v in pairs
    }

    def packed(data):
        for partition in data.get("partitions", ()):
            partition["services"] = {k: marshal.dumps(v) for k, v in partition.get("services", {}).items()}
        return data

    def load_file(loader, path, opener):
        if not os.path.isfile(path):
            return None
        data = kept(version_of(path), lambda: packed(load(loader, path, opener)))
        for partition in data.get("partitions", ()):
            partition["services"] = _Packed(partition["services"])
        return data

    def services(loader, type_name):
        folders = [version_of(folder) for folder in loader._potential_locations()]
        return kept((folders, type_name), lambda: list_services(loader, type_name))

    loaders.JSONFileLoader._load_file, loaders.Loader.list_available_services = load_file, services
