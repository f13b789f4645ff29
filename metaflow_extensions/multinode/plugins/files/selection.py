"""The files that the option `files` names."""

import glob
import os
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...gang.errors import GangError
from ...gang.failure import name_some

# Where Metaflow starts to warn of its package, which it builds in memory and every task downloads.
MAX_MIB = 100
TAR_HEADER_BYTES = 512
UNTRACKED = ("--others", "--exclude-standard", "--exclude=.*", "--exclude=__pycache__")


def absolute(folder: Path, name: str) -> Path:
    """Without `..`. Links stay, since a node has each file under the name that was used for it."""
    return Path(os.path.normpath(folder / name))


class Selection:
    """`files` travel. Of a named folder, `links` that lead elsewhere and `untracked` files do not."""

    def __init__(self, entries: Iterable[str], flow_directory: Path) -> None:
        self.files: dict[Path, int] = {}  # with their sizes
        self.links, self.untracked = set[Path](), set[Path]()
        self._directory, self._bytes = flow_directory, 0
        for entry in entries:
            self._add_entry(entry)
        # A link adds no content. It is one more name for what travels anyway.
        real = {path.resolve() for path in self.files} if self.links else set()
        for link in sorted(self.links):
            target = os.path.realpath(link)
            for path in (path for path in real if f"{path}/".startswith(f"{target}/")):
                self._add(link / path.relative_to(target))
                self.links.discard(link)

    def _add_entry(self, entry: str) -> None:
        pattern = os.path.expanduser(entry)
        is_path = os.path.exists(self._directory / pattern)
        names = [pattern] if is_path else glob.iglob(pattern, root_dir=self._directory, recursive=True)
        folders, is_empty = set[Path](), True
        for path in (absolute(self._directory, name) for name in names):
            if path.is_file():
                is_empty = False
                self._add(path)
            elif path.is_dir() and folders.isdisjoint(path.parents):
                folders.add(path)
                for found in contents(path):
                    is_empty = False
                    (self.links.add if found.is_symlink() else self._add)(found)
                if _is_in_checkout(path):
                    self.untracked.update(_git(path, *UNTRACKED))
        if is_empty and folders:
            raise GangError(
                f"files={entry!r} names a folder that is empty, or in which git tracks nothing. "
                f"To send files that git does not track, write {os.path.join(entry, '**')!r}"
            )
        if is_empty:
            raise GangError(
                f"files={entry!r} matches no file. Give a path or a glob relative to the flow file's "
                f"folder, {self._directory}, or a list of them"
            )

    def _add(self, path: Path) -> None:
        if path in self.files:
            return
        if not os.access(path, os.R_OK):
            raise GangError(f"files includes {path}, which you may not read. Name less, or change its mode")
        self.files[path] = path.stat().st_size
        self._bytes += self.files[path] + TAR_HEADER_BYTES
        if self._bytes > MAX_MIB << 20:
            largest = sorted(self.files, key=lambda each: -self.files[each])
            names = [os.path.relpath(each, self._directory) for each in largest]
            raise GangError(
                f"files comes to more than {MAX_MIB} MiB, with {name_some(names, 3)}. "
                "Name less, and keep data in S3 for gang.download"
            )


def contents(folder: Path) -> Iterator[Path]:
    """What git tracks there, or outside a checkout what is not hidden. No link is followed."""
    if _is_in_checkout(folder):
        yield from (
            path for path in _git(folder, "--recurse-submodules") if path.is_symlink() or path.is_file()
        )
        return
    if not os.access(folder, os.R_OK | os.X_OK):
        raise GangError(f"files includes {folder}, which you may not read. Name less, or change its mode")
    for path in sorted(folder.glob("[!.]*")):
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir() and path.name != "__pycache__":
            yield from contents(path)


def _is_in_checkout(folder: Path) -> bool:
    real = folder.resolve()
    return any((each / ".git").exists() for each in (real, *real.parents))


def _git(folder: Path, *options: str) -> list[Path]:
    # A git hook's variables would point at another repository, or at the wrong top of this one.
    env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")}
    try:
        command = ["git", "ls-files", "-z", *options]
        listed = subprocess.run(command, cwd=folder, env=env, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        reason = os.fsdecode(getattr(error, "stderr", b"")).partition("\n")[0] or error
        raise GangError(
            f"git cannot list what it tracks in {folder} ({reason}). Mend that, or name single files"
        ) from None
    return [folder / name for name in os.fsdecode(listed).split("\0")[:-1]]
