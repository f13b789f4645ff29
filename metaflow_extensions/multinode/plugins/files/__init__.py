"""The option `files`: what travels to the nodes, and what the flow names but would leave behind."""

import os
import sys
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from pathlib import Path

from ... import internals
from ...gang.errors import GangError
from ...gang.failure import name_some
from ...gang.options import Options
from ...schedulers import file_tree
from ...schedulers.findings import Finding, failure, warning
from . import imports
from .mentions import left_behind
from .selection import Selection


class Cargo:
    """Of a whole flow, since its gangs share one code package."""

    def __init__(self, gangs: Iterable[Options]) -> None:
        entries = (entry for options in gangs for entry in options.files)
        given = Path(os.path.abspath(sys.argv[0]))
        self._directory, self._start = given.parent.resolve(), Path.cwd()
        self._flow_file, self._entries = self._directory / given.name, list(dict.fromkeys(entries))
        # An entry made from `__file__` may reach the flow's folder through a link.
        relative = (
            os.path.relpath(e, given.parent) if Path(e).is_relative_to(given.parent) else e
            for e in self._entries
        )
        self._selection = Selection(relative, self._directory)

    def pack(self) -> None:
        files, uv_files = [*self._selection.files], internals.uv_files()
        # Metaflow gives uv these two files alone, from which it cannot build the project.
        if has_uv_project := bool(uv_files and uv_files[0] in files):
            files = list(dict.fromkeys([*files, *uv_files]))
        places, modules = (
            file_tree.places(files, self._directory, self._start),
            imports.modules_in(files, self._directory),
        )
        on_path = internals.IMPORTED_FOLDER
        more = {
            str(on_path / name): imports.stub(on_path / name, places[path]) for name, path in modules.items()
        }
        more |= {str(on_path / name): text for name, text in imports.descriptions(modules.values()).items()}
        if has_uv_project:
            more |= internals.uv_project_at(places[uv_files[0]].parent)
        internals.add_to_code_package(
            lambda packaged: (
                file_tree.members(files, packaged, self._directory, self._start) | dict(sorted(more.items()))
            )
        )

    def review(self, is_for_cluster: bool) -> list[str]:
        """Returns warnings. A script that a cluster's nodes would lack is an error."""
        left, warnings = left_behind(self._flow_file, self._start, self._travels), []

        def lack(names: Iterable[str]) -> str:
            return (
                f"{'The' if is_for_cluster else 'On a cluster, the'} nodes will not get {name_some([*names])}"
            )

        if left.scripts:
            text = (
                f"{lack(left.scripts)}, which the flow runs. Write {self._option_with(left.scripts.values())}"
            )
            if any(os.path.isabs(os.path.expanduser(name)) for name in left.scripts):
                text += (
                    " and run it by a relative path. If nodes have their own copy there, pass it as a Path"
                )
            if is_for_cluster:
                raise GangError(text)
            warnings.append(f"{text}.")
        if others := {name: path for name, path in left.others.items() if name not in left.scripts}:
            stale = f" Any copy of {name_some(left.editable)} that they have is used instead, however old."
            warnings.append(
                f"{lack(others)}, which the flow names.{stale if left.editable else ''} If they need that, "
                f"and all who can read the run may see it, write {self._option_with(others.values())}."
            )
        if links := sorted(self._selection.links - {*left.others.values()}):
            warnings.append(
                f"{lack(map(self._name, links))}: a link that leads out of `files` is not followed. "
                f"If they need that, write {self._option_with(links)}."
            )
        if untracked := sorted(
            filterfalse(self._travels, self._selection.untracked - {*left.others.values()})
        ):
            warnings.append(
                f"{lack(map(self._name, untracked))}, which git does not track. `git add` what they need, "
                "and put the rest in .gitignore."
            )
        return warnings

    def _travels(self, path: Path) -> bool:
        return path in self._selection.files or (
            self._directory in path.parents and internals.is_packaged(path.relative_to(self._directory))
        )

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self._directory)

    def _option_with(self, paths: Iterable[Path]) -> str:
        entries = list(dict.fromkeys([*self._entries, *map(self._name, paths)]))
        return f"@multinode(files={entries[0] if len(entries) == 1 else entries!r})"


def examine_files(gangs: Iterable[Options]) -> Iterator[Finding]:
    try:
        yield from (warning(text, "files") for text in Cargo(gangs).review(is_for_cluster=True))
    except GangError as error:
        yield failure(str(error), "files")
