"""Processes that behave as containers do."""
