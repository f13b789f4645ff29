"""A stored `current.multinode` may name this module."""

from .metrics.figures import Curve, Figures  # noqa: F401
