"""A stored `current.multinode` may name this module."""

from .rank_folders import RankFolders  # noqa: F401
