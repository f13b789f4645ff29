"""A gang's folders as a node keeps them, on its disk."""

import hashlib
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any

from ..gang.errors import GangError
from ..gang.failure import describe_error
from ..gang.spec import GangSpec
from ..storage.lineage import Fence
from .stored_folders import existing_folder, stored_folder

if TYPE_CHECKING:
    from ..storage.folders.copy import Copy
    from ..storage.folders.disk import Claim
    from ..storage.folders.history import History
    from ..storage.folders.layout import StoredFolder

# How long the root cause of a gang that lost a node may wait for the other nodes' files.
FAILED_UPLOAD_SECONDS = 60.0


class NodeFolders:
    """A node's copies, which last from round to round. Until one is asked for, this does nothing."""

    def __init__(
        self, spec: GangSpec, node: int, urls: Sequence[str], say: Callable[[str], None], fence: Fence
    ) -> None:
        """`urls` are the places of the gang's checkpoints."""
        self._spec, self._node, self._urls, self._say = spec, node, urls, say
        self._lock, self._fence = threading.Lock(), fence
        self._claim: Claim | None = None
        self._copies: dict[str, Copy] = {}
        self._histories: dict[str, History] = {}

    def copy(self, name: str) -> "Copy":
        from ..storage.folders.copy import Copy

        with self._lock:
            if name not in self._copies:
                self._claim = self._claim or self._claim_directory()
                stored, settle = stored_folder(self._urls, name), self._spec.step.tuning.folder_settle
                self._copies[name] = Copy(self._claim.path / name, stored, self._node, settle)
            return self._copies[name]

    def history(self, name: str, is_shared: bool, source: Any) -> "History":
        """At the snapshot from which the round starts. `source` is what a rank has found of it."""
        from ..storage.folders.history import History

        def open_source() -> "StoredFolder":
            if "error" in source:
                raise GangError(source["error"])
            return existing_folder(source["urls"], name)

        fresh = History(stored_folder(self._urls, name), self._spec.num_nodes, self._say, self._fence)
        with self._lock:
            history = self._histories.setdefault(name, fresh)
        history.begin(is_shared, open_source if source else None)
        return history

    def close(self, has_failed: bool, exited: Collection[int] = ()) -> None:
        """The ranks are gone."""
        if has_failed and self._copies:
            self._store_for_download(exited)
        for copy in self._copies.values():
            copy.close()
        if self._claim:
            self._claim.release()

    def _store_for_download(self, exited: Collection[int]) -> None:
        for copy in self._copies.values():
            copy.cancel()
        pool = futures.ThreadPoolExecutor(len(self._copies))
        uploads = {name: pool.submit(copy.store_for_download, exited) for name, copy in self._copies.items()}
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
        if not (self._spec.hardware and self._spec.hardware.has_own_disk):
            name += f"-node-{self._node}"
        claim = Claim(step.tuning.scratch_directory, name)
        # Within one run, a stored path at worst leads to another node's copy of the same folder.
        if claim.path.name != name and len(self._urls) > 1:
            claim.release()
            raise GangError(
                f"another node or run is using {claim.path.with_name(name)}, where stored paths lead. "
                "Wait for its end, or give each its own METAFLOW_MULTINODE_SCRATCH_DIRECTORY"
            )
        return claim
