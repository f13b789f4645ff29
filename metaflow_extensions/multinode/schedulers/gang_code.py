"""Whether a gang that still runs has the code that a new one would get."""

import ast
import hashlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from .file_tree import LAYOUT


def digests(files: Iterable[tuple[str, str]], flow_file: str, other_steps: Collection[str]) -> dict[str, str]:
    """By name in the code package, given each file's path and that name.

    The flow file counts without its comments and the steps that are no gang. All gangs' steps count for each,
    since a run that fails over one would end the others that it had joined.
    """
    found = {}
    for path, name in files:
        with suppress(OSError, SyntaxError):  # It has changed since it was packed.
            content = Path(path).read_bytes()
            content = _without(other_steps, content) if name == flow_file else content
            found[name] = hashlib.sha256(content).hexdigest()[:16]
    found.pop(str(LAYOUT), None)
    return found


def changed(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """A file that only one has matters through another, which names it."""
    return sorted(name for name in old.keys() & new.keys() if old[name] != new[name])


def _without(steps: Collection[str], source: bytes) -> bytes:
    def is_left_out(member: ast.stmt) -> bool:
        return isinstance(member, ast.FunctionDef) and member.name in steps and bool(member.decorator_list)

    for node in (tree := ast.parse(source)).body:
        if isinstance(node, ast.ClassDef):
            node.body = [member for member in node.body if not is_left_out(member)]
    return ast.unparse(tree).encode()
