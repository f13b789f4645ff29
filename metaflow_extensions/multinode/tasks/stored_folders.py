"""A gang's folders in the flow's datastore, as a later step or a notebook sees them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from .. import settings
from ..gang.errors import GangError
from ..storage.lineage import run_of
from .checkpoint_places import beside, open_store

if TYPE_CHECKING:
    from ..storage.folders.layout import StoredFolder

MAX_NAME_BYTES = 80  # Quoting may treble it, and a file's name has up to 255.

Name = str | os.PathLike[str]


def download_folder(source: Any, name: Name = "output", to: Name | None = None) -> Path:
    """Fetch a gang's folder, and return the directory that holds its files.

    `source` is as for `load_checkpoint`. This gives the last snapshot, with the files of all nodes.

    Files go into `to`, where they replace those of the same name. Without it they go into a new directory,
    which stays for a day and for as long as this process runs.
    """
    from ..storage.folders import disk, history
    from .stored_checkpoints import checkpoint_urls_of

    stored = existing_folder(checkpoint_urls_of(source), folder_name(name), for_download=True)
    if to is None:
        target = disk.Claim(
            settings.tuning().scratch_directory, f"{disk.DOWNLOAD}.{os.urandom(4).hex()}"
        ).path
    else:
        target = Path(to).expanduser().absolute()
        if target.exists() and not target.is_dir():
            raise GangError(f"{target} is a file. Give download_folder a directory as `to`.")
        target.mkdir(parents=True, exist_ok=True)
    history.download(stored, target)
    return target


def folder_name(given: Name) -> str:
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    name = name.strip().removeprefix("./").rstrip("/") if isinstance(name, str) else ""
    if (
        name in ("", ".", "..")
        or "/" in name
        or not name.isprintable()
        or len(name.encode()) > MAX_NAME_BYTES
    ):
        raise GangError(
            f'A folder has a plain name of up to {MAX_NAME_BYTES} bytes, such as "output", not {given!r}. '
            'For a path inside it, write gang.folder() / "a/b".'
        )
    return name


def existing_folder(urls: Sequence[str], name: str, for_download: bool = False) -> "StoredFolder":
    stored = stored_folder(urls, name)
    if stored.newest() or (for_download and stored.failed.list()):
        return stored
    names = folder_names(urls)
    hint = "Its step did not call gang.folder(), or has taken no snapshot."
    hint = f"It has {', '.join(map(repr, sorted(names)))}." if names - {name} else hint
    raise GangError(f"The {'gang' if for_download else 'source'} has no folder named {name!r}. {hint}")


def folder_names(urls: Sequence[str]) -> set[str]:
    keys = (key for url in urls for key in open_store(beside(url, "folders")).list())
    return {unquote(found[1]) for key in keys if (found := re.match(r"\w+/([^/]+)/(snapshots|parts)/", key))}


def stored_folder(urls: Sequence[str], name: str) -> "StoredFolder":
    from ..storage.folders.layout import StoredFolder

    key = quote(name, safe="")
    stores = {run_of(url): open_store(f"{beside(url, 'folders')}/kept/{key}") for url in urls}
    return StoredFolder(name, stores, open_store(f"{beside(urls[0], 'folders')}/failed/{key}"))
