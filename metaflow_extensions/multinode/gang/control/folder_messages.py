"""What ranks, nodes and the coordinator say about folders. Only names travel, never contents."""

from dataclasses import dataclass
from typing import Any

from .wire import Message, Reply, Request


@dataclass(frozen=True)
class Capture:
    """How a node is to store its changes."""

    is_exact: bool = False  # The ranks have finished writing, so open files count too.
    copies_first: bool = False
    insists: bool = False
    rewinds: bool = False  # Files that were overwritten or deleted stay as in the last snapshot.
    forgets: bool = False  # No block is taken to be stored already.


@dataclass(frozen=True)
class Captured:
    key: str | None  # of its part, if it has changed anything
    is_behind: bool  # A torn file had a later whole version than the stored one.
    room: int  # how large the folder could be on its disk
    # The paths that stay as in the last snapshot, by the reason.
    changing: list[str]
    torn: list[str]
    unsaved: list[str]
    older: list[str]


@dataclass
class FolderReply(Reply):
    error: str | None = None
    culprit: int | None = None  # a node, which a supervisor turns into a rank
    path: str = ""
    is_so: bool = False
    captured: Captured | None = None


@dataclass
class FolderCall(Request[FolderReply]):
    name: str


# A rank asks its supervisor.


@dataclass
class WasRestored(FolderCall):
    path: str


@dataclass
class WillWrite(FolderCall):
    path: str
    appends: bool


class Vouch(FolderCall):
    """What is written by now belongs in the next snapshot."""


class PassOnRenames(FolderCall):
    """Those of subprocesses, ahead of a save."""


# A rank asks the coordinator, through its supervisor.


@dataclass
class OpenFolder(FolderCall):
    """The answer says whether it is shared."""

    is_shared: bool | None
    source: Any


class TakeSnapshot(FolderCall):
    """For a checkpoint, while the ranks go on."""


@dataclass
class SaveFolder(FolderCall):
    """While all ranks wait."""

    fetches: bool


# A rank tells all nodes, through the coordinator.


class BeginSave(FolderCall):
    """Of a Trainer."""


@dataclass
class MoveDirectory(FolderCall):
    old: str
    new: str | None  # None if it is deleted
    origin: int | None = None


@dataclass
class RemakeDirectory(FolderCall):
    path: str
    origin: int | None = None


# The coordinator asks all nodes.


@dataclass
class RestoreFolder(FolderCall):
    snapshot: str | None
    is_shared: bool


class WatchFolder(FolderCall):
    """All nodes have restored it."""


@dataclass
class CaptureFolder(FolderCall):
    how: Capture


@dataclass
class Committed(FolderCall):
    is_last: bool


@dataclass
class ShareFolder(FolderCall):
    snapshot: str | None


class CancelUploads(FolderCall):
    """The round is over."""


@dataclass
class FolderSeen(Message):
    """From a node, whenever its folder looks different."""

    name: str
    commits: int  # that it had heard of when it looked
    is_quiet: bool
    has_news: bool
    has_changed: bool
