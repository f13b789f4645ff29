"""Sharded checkpoints in a blob store.

A value goes from `objects` (its state) through `packing` (named tensors), `saving` and `sharing` (who has
what) to `writing` (bytes). It comes back through `reading` and `restoring`. `pacing` says when one is due,
`exchange` keeps the ranks in step, `background` runs a save beside training, and `holding` keeps it in
memory. `catalog` and `export` serve one process, outside any gang. storage/checkpoints/ says where the bytes
lie, and which to take and to keep.
"""

from ...storage.s3 import S3Store
from ...storage.store import BlobStore, DirectoryStore
from .catalog import load_checkpoint
from .checkpoints import Checkpoints

__all__ = ["BlobStore", "Checkpoints", "DirectoryStore", "S3Store", "load_checkpoint"]
