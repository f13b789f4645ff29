"""A stored `current.multinode` may name this module."""

from .torch.torch_activity import CollectiveWatch  # noqa: F401
