"""A stored loader may name this module."""

from .row_order import OwnOrder  # noqa: F401
