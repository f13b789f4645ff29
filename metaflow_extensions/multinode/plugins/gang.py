"""A stored `current.multinode` may name this module."""

from ..tasks.gang import Gang  # noqa: F401
