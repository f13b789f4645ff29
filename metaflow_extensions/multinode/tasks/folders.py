"""A gang's folders as a rank, a node and a later step see them."""

from .node_folders import NodeFolders
from .rank_folders import RankFolders
from .stored_folders import download_folder

__all__ = ["NodeFolders", "RankFolders", "download_folder"]
