"""What is imported here from the files that travel, as after `pip install -e`, a node imports from them.

Each such name gets a stub beside the package's copy of Metaflow, which is on every step's path. Putting
the repository there would let its `datasets/` hide the library of that name, which here it does not.
"""

import json
import os
import sys
from collections.abc import Collection, Iterator
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

STUB = """\
# Turns into a module that `files` sent.
def _become():
    import importlib.util, os
    path = os.path.normpath(os.path.join(os.path.dirname(os.path.abspath(__file__)), {path!r}))
    vars(__spec__).update(vars(importlib.util.spec_from_file_location(__spec__.name, path)))
    globals().update(vars(importlib.util.module_from_spec(__spec__)), __name__=__name__)
    return __loader__.get_code(__spec__.name)
exec(globals().pop("_become")())
"""


def modules_in(files: Collection[Path], flow_directory: Path) -> dict[str, Path]:
    """The file that each stub stands for, by the stub's path. What lies beside the flow needs none."""
    sources = {path.resolve(): path for path in files if path.suffix == ".py"}
    names = {part for path in sources for part in path.with_suffix("").parts if part.isidentifier()}
    found = {}
    for name in names - {"metaflow", "metaflow_extensions", "__main__"}:
        if not (spec := _find(name)):
            continue
        if spec.has_location:
            origin = Path(str(spec.origin)).resolve()
            stub = f"{name}/__init__.py" if spec.submodule_search_locations else f"{name}.py"
            if origin in sources and origin != (flow_directory / stub).resolve():
                found[stub] = sources[origin]
        # A namespace may have further parts in the image, so only its members get stubs.
        for folder in () if spec.has_location else spec.submodule_search_locations or ():
            if (real := Path(folder).resolve()) != flow_directory / name:
                found |= {
                    f"{name}/{each.relative_to(real)}": sources[each] for each in _members(real, sources)
                }
    return found


def _find(name: str) -> ModuleSpec | None:
    return getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)


def _members(namespace: Path, sources: Collection[Path]) -> Iterator[Path]:
    for path in (path for path in sources if namespace in path.parents):
        packages = (folder / "__init__.py" for folder in path.parents if namespace in folder.parents)
        yield [path, *(each for each in packages if each in sources)][-1]


def stub(place: Path, module: Path) -> bytes:
    """Both are relative to the top of the code package."""
    return STUB.format(path=os.path.relpath(module, place.parent)).encode()


def descriptions(modules: Collection[Path]) -> dict[str, bytes]:
    """The versions and entry points of the editable installs that have those modules."""
    found: dict[str, bytes] = {}
    for each in _editable_installs(modules):
        folder = f"{each.name.replace('-', '_').replace('.', '_')}-{each.version}.dist-info"
        texts = {name: each.read_text(name) for name in ("METADATA", "entry_points.txt")}
        found |= {f"{folder}/{name}": text.encode() for name, text in texts.items() if text}
    return found


def editable_source(name: str) -> Path | None:
    """The file of a top-level module that an editable install provides, and Metaflow does not pack."""
    is_packed = getattr(sys.modules.get(name), "METAFLOW_PACKAGE_POLICY", None) == "include"
    if is_packed or name.startswith("metaflow") or name in sys.stdlib_module_names:
        return None
    # A project's folder may hold its environment too.
    if not (spec := _find(name)) or not spec.has_location or "-packages/" in str(spec.origin):
        return None
    origin = Path(str(spec.origin)).resolve()
    return origin if any(_editable_installs([origin])) else None


def _editable_installs(modules: Collection[Path]) -> Iterator[metadata.Distribution]:
    for each in metadata.distributions() if modules else ():
        origin = json.loads(each.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable") and not each.name.startswith("metaflow"):
            project = Path(unquote(urlsplit(origin["url"]).path)).resolve()
            if any(project in module.resolve().parents for module in modules):
                yield each
