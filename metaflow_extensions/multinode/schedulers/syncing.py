"""`multinode sync`: a gang's folder in a directory on this machine."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import internals
from ..gang.control.reporter import FOLLOWER, FOLLOWER_SECONDS, PROGRESS
from ..gang.errors import GangError
from ..gang.failure import describe_error
from ..storage.folders.following import Follower
from ..tasks.checkpoint_places import checkpoint_urls
from ..tasks.stored_folders import existing_folder, folder_name, folder_names, stored_folder
from .inside import ENDED, ListedGang, find_gangs

POLL_SECONDS = 2.0


class _Copy:
    def __init__(self, root: Path, name: str | None, takes_all: bool) -> None:
        self._root, self._name, self._takes_all = root, name, takes_all
        self._follower: Follower | None = None
        self._seen: object = None
        self._left_out, self._speak_at = 0, 0.0

    def update(self, datastore: Any, gang: ListedGang, may_wait: bool) -> Iterator[str]:
        if may_wait and time.monotonic() >= self._speak_at:
            self._speak_at = time.monotonic() + FOLLOWER_SECONDS / 3
            with suppress(Exception):  # Who may not write gets the gang's usual snapshots.
                gang.records.put(FOLLOWER, os.urandom(8).hex())
        # Listing a large folder takes many requests, so it waits for the gang's word.
        news = gang.state, gang.entry.attempt, (gang.records.get(PROGRESS) or {}).get("snapshot_at")
        if news == self._seen:
            return
        is_first, places = self._follower is None, gang.records.places()
        if self._follower is None and (places or not may_wait or news[2]):
            # An earlier release has not recorded them.
            places = places or checkpoint_urls(datastore, gang.entry.run_id, gang.entry.step, [])
            names = folder_names(places)
            name = self._name or (min(names) if len(names) == 1 else "output")
            if not may_wait or stored_folder(places, name).newest():
                self._follower = Follower(existing_folder(places, name), self._root, self._takes_all)
        if self._follower:
            changed, left_out = self._follower.update()
            if is_first:
                yield f"Copied {changed} files of gang {gang.name} to {self._root}."
            if left_out and not self._left_out:
                yield "Checkpoints and large files are left out. --all copies them too."
            self._left_out += left_out
        elif self._seen is None:
            yield f"Waiting for the first snapshot of gang {gang.name}."
        self._seen = news


def sync(
    datastore: Any, run_id: str, directory: str, name: str | None, follows: bool, takes_all: bool
) -> Iterator[str]:
    root, gangs = Path(directory).expanduser().absolute(), find_gangs(datastore, run_id)
    if root.exists() and not root.is_dir():
        raise GangError(f"{root} is a file. Give a directory.")
    name = None if name is None else folder_name(name)
    places = {g.name: root / f"{g.entry.step}-{g.entry.task_id}" if len(gangs) > 1 else root for g in gangs}
    copies = {gang: _Copy(place, name, takes_all) for gang, place in places.items()}
    problems: dict[str, GangError] = {}
    warned = None
    while True:
        try:
            for gang in (each for each in gangs if each.name in copies):
                may_wait = follows and gang.state not in ENDED
                try:
                    yield from copies[gang.name].update(datastore, gang, may_wait)
                except GangError as error:
                    problems[gang.name], may_wait = error, False
                if not may_wait:
                    del copies[gang.name]
            if not copies:
                break
            time.sleep(POLL_SECONDS)
            gangs, warned = find_gangs(datastore, run_id), None
        except Exception as error:  # A laptop sleeps, and changes its network.
            if not follows or (isinstance(error, OSError) and error.filename):
                raise GangError(f"The folder could not be copied: {describe_error(error)}") from None
            if warned != (warned := describe_error(error)):
                yield f"Warning: this keeps trying, after {warned}"
            time.sleep(POLL_SECONDS)
            with suppress(Exception):
                internals.reconnect(datastore)
    if problems:
        raise GangError("\n".join(f"Gang {gang}: {error}" for gang, error in problems.items()))
