"""What is in a folder on this disk, without reading its files."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    """Differs after a write."""

    mode: int
    size: int
    modified_ns: int
    changed_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)


Stamps = dict[str, Stamp]  # by relative path


def scan(root: Path) -> Stamps:
    """The files, directories and links below `root`. A link to a file outside it counts as that file."""
    found, unread = {}, [""]
    while unread:
        prefix = unread.pop()
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(f"{root}/{prefix}") as entries:
            for entry in entries:
                with suppress(FileNotFoundError, NotADirectoryError):
                    is_link = entry.is_symlink()
                    follows = is_link and os.path.isfile(entry) and not is_inside(Path(entry), root)
                    stamp = Stamp.of(entry.stat(follow_symlinks=follows))
                    if is_link or stamp.is_file or stamp.is_directory:
                        found[prefix + entry.name] = stamp
                    if stamp.is_directory:
                        unread.append(f"{prefix}{entry.name}/")
    return found


def differing(before: Stamps, now: Stamps) -> set[str]:
    """The paths that came, went or changed. A directory's times change with its entries, and do not count."""
    return {
        path
        for path, _ in before.items() ^ now.items()
        if not (path in before and path in now and before[path].is_directory and now[path].is_directory)
    }


def is_inside(path: Path, root: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))
