"""Finds what a flow's source names and the nodes will lack. It only advises: `files` decides what travels."""

import ast
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from ...gang.errors import GangError
from .imports import editable_source
from .selection import absolute, contents

# The files that these name are read where `run` is typed, and their contents travel by other means.
READ_HERE = ("Config", "IncludeFile", "multinode")
# Enough of a folder to judge it by. It may hold a data set.
SAMPLE = 1000


@dataclass
class LeftBehind:
    """Each path as the source has it, and what `files` would have to name."""

    scripts: dict[str, Path] = field(default_factory=dict)
    others: dict[str, Path] = field(default_factory=dict)
    editable: list[str] = field(default_factory=list)  # of the others


def left_behind(flow_file: Path, start: Path, travels: Callable[[Path], bool]) -> LeftBehind:
    """Reads the flow file, the scripts that it runs, and the modules beside them that those import."""
    found, places = LeftBehind(), (start, flow_file.parent)
    sources, seen, installed = [(flow_file, flow_file.parent)], set(), set[str]()
    for source, import_root in sources:
        if source in seen:
            continue
        seen.add(source)
        nodes = list(_nodes(source))
        for node in nodes:
            sources += (beside := [(path, import_root) for path in _imported(node, source, import_root)])
            installed.update(() if beside else _top_names(node))
        for name, is_module in filter(None, map(_script_of, nodes)):
            if script := _find_script(name, is_module, places):
                sources.append((script, start if is_module else script.parent))
                if not travels(script) or os.path.isabs(os.path.expanduser(name)):
                    package = start / name.partition(".")[0]
                    found.scripts[name] = package if is_module and package.is_dir() else script
            elif is_module:
                installed.add(name.partition(".")[0])
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                found.others |= _named_in(node.value, (*places, source.parent), travels)
    for name in sorted(filter(str.isidentifier, installed)):
        if (origin := editable_source(name)) and not travels(origin):
            found.others[name] = origin.parent if origin.stem == "__init__" else origin
            found.editable.append(name)
    return found


def _nodes(source: Path) -> Iterator[ast.AST]:
    try:
        pending: list[ast.AST] = [ast.parse(source.read_bytes())]
    except (OSError, SyntaxError, ValueError):
        return  # Python will say so, if the file is ever run.
    for node in pending:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not is_docstring and _callee(node) not in READ_HERE:
            yield node
            pending += ast.iter_child_nodes(node)


def _callee(node: ast.AST) -> str | None:
    return getattr(node.func, "attr", getattr(node.func, "id", None)) if isinstance(node, ast.Call) else None


def _imported(node: ast.AST, source: Path, root: Path) -> list[Path]:
    modules = []
    if isinstance(node, ast.Import):
        modules = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        root = absolute(source, "../" * node.level) if node.level else root
        modules = [f"{node.module or ''}.{name}" for name in ("", *(alias.name for alias in node.names))]
    stems = [root.joinpath(*module.split(".")) for module in modules]
    return [path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py") if path.is_file()]


def _top_names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [str(node.module).partition(".")[0]]
    return [alias.name.partition(".")[0] for alias in node.names] if isinstance(node, ast.Import) else []


def _script_of(node: ast.AST) -> tuple[str, bool] | None:
    """The literal that a call of `run_script` runs, and whether it follows -m."""
    if not isinstance(node, ast.Call) or _callee(node) != "run_script":
        return None
    given = node.args or [each.value for each in node.keywords]
    words = [each.value if isinstance(each, ast.Constant) else None for each in given]
    if words[:2] == ["accelerate", "launch"]:
        words = [word for word in words if str(word).endswith(".py")]
    is_module = words[:1] == ["-m"]
    name = next(iter(words[is_module:]), None)
    return (name, is_module) if isinstance(name, str) else None


def _find_script(name: str, is_module: bool, places: tuple[Path, ...]) -> Path | None:
    """Where `run_script` would find it here."""
    stem = name.replace(".", "/") if is_module else os.path.expanduser(name)
    names = (f"{stem}.py" if is_module else stem, f"{stem}/__main__.py")
    return next(filter(os.path.isfile, (absolute(place, each) for place in places for each in names)), None)


def _named_in(text: str, places: tuple[Path, ...], travels: Callable[[Path], bool]) -> dict[str, Path]:
    """The text may be a path, a command line or a glob. Only a whole text counts as a folder."""
    whole, named = re.sub(r"/[^/]*\*.*", "", text), {}
    for word in dict.fromkeys([whole, *re.split(r"[\s=,;'\"]+", text)]):
        paths = [absolute(place, word) for place in places if word and not os.path.isabs(word)]
        if not (path := next(filter(os.path.exists, paths), None)):
            continue
        if path.is_file() and not travels(path):
            named[word] = path
        elif word == whole and path.is_dir() and not any(place.is_relative_to(path) for place in places):
            with suppress(GangError, OSError):  # A word that happens to name a folder must not stop a run.
                if entry := _entry_for(path, travels):
                    named[word] = entry
    return named


def _entry_for(folder: Path, travels: Callable[[Path], bool]) -> Path | None:
    """None if all of the folder travels, or if the user has chosen a part of it."""
    visible = (path for path in folder.rglob("[!.]*") if path.suffix != ".pyc" and path.is_file())
    sample = (tracked := list(islice(contents(folder), SAMPLE))) or list(islice(visible, SAMPLE))
    if all(map(travels, sample)) or any(travels(path) for path in sample if path.suffix != ".py"):
        return None
    return folder if tracked else folder / "**"
