"""Errors that the rooms below the plugins raise."""


class GangError(Exception):
    """A problem with a gang's set-up or with a call. Its message names the cause and the fix."""


class PeerError(GangError):
    """A call that all ranks share failed on another rank. That rank is the culprit, and not this one."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank  # where it failed
