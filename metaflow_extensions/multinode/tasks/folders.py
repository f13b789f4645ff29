"""A gang's folders as a rank, a node and a later step see them."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from .. import settings
from ..gang.errors import GangError
from ..gang.failure import describe_error
from ..gang.node.rank_link import RankLink
from ..gang.spec import GangSpec
from .checkpoint_places import open_store

if TYPE_CHECKING:
    from ..storage.folders.copy import Copy
    from ..storage.folders.disk import Claim
    from ..storage.folders.history import History
    from ..storage.folders.layout import StoredFolder

MAX_NAME_BYTES = 80  # Quoting may treble it, and a file's name has up to 255.
# How long a failed gang's root cause may wait for its files.
FAILED_UPLOAD_SECONDS = 60.0

Name = str | os.PathLike[str]


class RankFolders:
    """Asks the supervisor, which owns the node's copies."""

    def __init__(self, link: RankLink) -> None:
        self._link: RankLink | None = link
        self._pid, self._lock = os.getpid(), threading.Lock()
        self.paths: dict[str, Path] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_link": None, "paths": self.paths}

    def path(self, given: Name) -> Path:
        if (name := folder_name(given)) not in self.paths:
            self.paths[name] = Path(self._ask("open_folder", name)["path"])
        return self.paths[name]

    def save(self, given: Name) -> None:
        # The folder itself stands for its name.
        name = next((name for name, path in self.paths.items() if str(path) == str(given)), given)
        self.path(name)
        self._ask("save_folder", folder_name(name))

    def _ask(self, kind: str, name: str) -> dict[str, Any]:
        if not self._link or os.getpid() != self._pid:
            raise GangError(
                "Only a rank can open or save a folder, and this is another process. Call gang.folder() in "
                "the step, and pass its path on."
            )
        # Ranks that wait for this one to fetch a large folder are not hung.
        opening = self._link.preparing(then_pause=False) if kind == "open_folder" else nullcontext()
        with self._lock, opening:
            self._link.send(kind, name=name)
            reply = self._link.receive()
        if reply.get("error"):
            raise GangError(reply["error"])
        return reply


class NodeFolders:
    """A node's copies, which last from round to round. Until one is asked for, this does nothing."""

    def __init__(self, spec: GangSpec, node: int, urls: Sequence[str], say: Callable[[str], None]) -> None:
        """`urls` are the places of the gang's checkpoints."""
        self._spec, self._node, self._urls, self._say = spec, node, urls, say
        self._lock = threading.Lock()
        self._claim: Claim | None = None
        self._copies: dict[str, Copy] = {}
        self._histories: dict[str, History] = {}

    def copy(self, name: str) -> "Copy":
        from ..storage.folders.copy import Copy

        with self._lock:
            if name not in self._copies:
                self._claim, tuning = self._claim or self._claim_directory(), self._spec.step.tuning
                self._copies[name] = Copy(
                    self._claim.path / name,
                    stored_folder(self._urls, name),
                    tuning.folder_settle,
                    tuning.folder_patience,
                    self._say,
                )
            return self._copies[name]

    def history(self, name: str) -> "History":
        from ..storage.folders.history import History

        with self._lock:
            patience = self._spec.step.tuning.folder_patience
            return self._histories.setdefault(
                name, History(stored_folder(self._urls, name), patience, self._say)
            )

    def close(self, has_failed: bool) -> None:
        """The ranks are gone. A failed gang's files are stored apart from its snapshots."""
        if has_failed and self._copies:
            self._store_after_failure()
        for copy in self._copies.values():
            copy.close()
        if self._claim:
            self._claim.release()

    def _store_after_failure(self) -> None:
        for copy in self._copies.values():
            copy.cancel()
        pool = futures.ThreadPoolExecutor(len(self._copies))
        uploads = {
            name: pool.submit(copy.store_after_failure, self._node) for name, copy in self._copies.items()
        }
        futures.wait(uploads.values(), FAILED_UPLOAD_SECONDS)
        for name, upload in uploads.items():
            error = upload.exception() if upload.done() else GangError("time ran out")
            if error:
                self._copies[name].cancel()
                self._say(f"Warning: not all of folder {name!r} was stored: {describe_error(error)}.")

    def _claim_directory(self) -> "Claim":
        """Lightning and others store paths, so this one is the same in every attempt and resumed run."""
        from ..storage.folders.disk import Claim

        step, first_place = self._spec.step, self._urls[-1]
        name = (
            f"{step.flow_name[:60]}-{step.name[:60]}-{hashlib.sha256(first_place.encode()).hexdigest()[:12]}"
        )
        if self._spec.hardware is None:  # The nodes share this computer's disk.
            name += f"-node-{self._node}"
        claim = Claim(step.tuning.scratch_directory, name)
        if claim.path.name != name:
            self._say(
                f"Warning: another node or run is using {claim.path.with_name(name)}, so this node's folders "
                f"are in {claim.path}. Paths that the code has stored earlier lead to the wrong place."
            )
        return claim


def download_folder(source: Any, name: Name = "output", to: Name | None = None) -> Path:
    """Fetch a gang's folder, and return the directory that holds its files.

    `source` is as for `load_checkpoint`. Of a failed gang this gives the last snapshot, with the logs and
    the complete files that were written after it.

    Files go into `to`, where they replace those of the same name. Without it they go into a new directory,
    which stays for a day and for as long as this process runs.
    """
    from ..storage.folders import disk, history
    from .stored_checkpoints import checkpoint_urls_of

    urls = checkpoint_urls_of(source)
    stored = stored_folder(urls, folder_name(name))
    if not (stored.newest() or stored.failed.list()):
        keys = (key for url in urls for key in open_store(_folder_url(url)).list())
        names = {
            unquote(found[1]) for key in keys if (found := re.match(r"\w+/([^/]+)/(snapshots|parts)/", key))
        }
        hint = "Its step did not call gang.folder(), or has taken no snapshot."
        hint = f"It has {', '.join(map(repr, sorted(names)))}." if names - {stored.name} else hint
        raise GangError(f"The gang has no folder named {stored.name!r}. {hint}")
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


def stored_folder(urls: Sequence[str], name: str) -> "StoredFolder":
    from ..storage.folders.layout import StoredFolder

    key = quote(name, safe="")
    stores = {url.split("/")[-3]: open_store(f"{_folder_url(url)}/kept/{key}") for url in urls}
    return StoredFolder(name, stores, open_store(f"{_folder_url(urls[0])}/failed/{key}"))


def _folder_url(checkpoint_url: str) -> str:
    root, _, *gang = checkpoint_url.rsplit("/", 4)  # .../checkpoints/<run>/<step>/<gang>
    return "/".join([root, "folders", *gang])
