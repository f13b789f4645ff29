"""Runs as each Python of an image starts. Containers share one machine's cores, so start-up time adds up."""

import _imp
import gc
import marshal
import os
import sys
from importlib.machinery import SourceFileLoader
from typing import Any

# The default of 700 has the collector walk Metaflow's and boto3's modules again and again as they load.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


def install() -> None:
    """Share bytecode by source content, since every container unpacks Metaflow at a path of its own."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    compile_source: Any = SourceFileLoader.source_to_code

    def source_to_code(loader: Any, data: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        if options or sys.flags.optimize or not isinstance(data, bytes) or not isinstance(path, str):
            return compile_source(loader, data, path, *arguments, **options)
        cached = os.path.join(sys.prefix, "bytecode", f"{_imp.source_hash(0, data).hex()}-{len(data)}")
        try:
            with open(cached, "rb") as file:
                code = marshal.loads(file.read())
        except OSError:
            code = compile_source(loader, data, path, *arguments)
            _store(cached, marshal.dumps(code))
        _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]
        return code

    setattr(SourceFileLoader, "source_to_code", source_to_code)  # noqa: B010


def _store(path: str, content: bytes) -> None:
    partial = f"{path}.{os.urandom(8).hex()}"
    try:
        with open(partial, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    except OSError:
        pass
