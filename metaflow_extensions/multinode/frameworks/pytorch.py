"""A stored `current.multinode` may name this module."""

from .torch.pytorch import Torch  # noqa: F401
