"""Adds the files that a script reads, such as its YAML, to the code package. Metaflow packs only code."""

import functools
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from .. import internals
from ..gang.failure import name_some

STARTS_PROCESSES = re.compile(r"\b(subprocess|os\.system)\b")
SUFFIXES = (
    *(".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".jinja"),
    *(".txt", ".csv", ".tsv", ".jsonl", ".sh"),
)
# Everyone who can read the run can read its code package.
SECRET = re.compile(r"credential|secret|password|service.?account|(?<![a-z])(token|keys?)(?![a-z])", re.I)
MAX_FILES, MAX_MIB = 1000, 32


@functools.cache
def pack_files_of_scripts() -> None:
    """Only for a flow that starts scripts. Any other is packed as Metaflow would."""
    # The package is made in a thread, which has no command.
    say, flow_file = internals.command_state().echo_always, Path(sys.argv[0]).absolute()

    def more_files(directory: str, packaged: Mapping[str, str]) -> list[str]:
        paths = (Path(path) for name, path in packaged.items() if name.endswith(".py"))
        source = "".join(path.read_text(errors="replace") for path in paths)
        if ".run_script(" not in source and not STARTS_PROCESSES.search(
            flow_file.read_text(errors="replace")
        ):
            return []
        added, left_out = choose_files(Path(directory), packaged, source)
        if added:
            say(f"Added to the code package, for the gang's scripts: {name_some(added)}.", err=True)
        if left_out:
            suffixes = ",".join(sorted({Path(name).suffix or Path(name).name for name in left_out}))
            say(
                f"Warning: the nodes will not get {name_some(left_out)}. Only small text files are added, "
                f"and none named like a secret. If a script needs these, put --package-suffixes {suffixes} "
                "after the flow file's name, or keep them in S3 for gang.download.",
                err=True,
            )
        return added

    internals.add_to_code_package(more_files)


def choose_files(directory: Path, packaged: Collection[str], source: str) -> tuple[list[str], list[str]]:
    """The files to add, and those that a script may miss: other text files, and any that `source` names."""
    quoted = set(re.findall(r"(?<=[\s\"'/=])[^\s\"'/=]+\.\w+(?=[\"'])", source))
    found = [
        (path.stat().st_size, name)
        for path in _files_below(directory)
        if (path.suffix.lower() in SUFFIXES or path.name in quoted)
        and (name := str(path.relative_to(directory))) not in packaged
        and path.is_file()
    ]
    added: list[str] = []
    left_out, room = [], MAX_MIB << 20
    # A data set of many small files must not crowd out the configuration.
    crowd = Counter(os.path.dirname(name) for _, name in found)
    for size, name in sorted(found, key=lambda file: (crowd[os.path.dirname(file[1])] > 100, file)):
        is_harmless = name.lower().endswith(SUFFIXES) and not SECRET.search(name)
        if is_harmless and size <= room and len(added) < MAX_FILES and os.access(directory / name, os.R_OK):
            added.append(name)
            room -= size
        else:
            left_out.append(name)
    return sorted(added), sorted(left_out)


def _files_below(directory: Path) -> Iterator[Path]:
    """As in Metaflow, links to folders are followed, and hidden files are not packed."""
    seen = set()
    for folder, folders, names in os.walk(directory, followlinks=True):
        is_environment = folder != str(directory) and ("pyvenv.cfg" in names or "conda-meta" in folders)
        if is_environment or (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = [name for name in folders if not name.startswith(".") and name != "node_modules"]
        yield from (Path(folder, name) for name in names if not name.startswith("."))
