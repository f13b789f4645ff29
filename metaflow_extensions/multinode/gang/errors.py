"""Errors that the rooms below the plugins raise."""


class GangError(Exception):
    """A problem with a gang's set-up or with a call. Its message names the cause and the fix."""


class PeerError(GangError):
    """A call that all ranks share failed on another rank. That rank is the culprit, and not this one."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank  # where it failed


class OutageError(GangError):
    """The datastore has been away for too long. That is no rank's and no node's fault."""


class SizeError(GangError):
    """The step cannot run on this many nodes, but on any of `sizes`. The gang takes the next of those."""

    def __init__(self, message: str, sizes: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.sizes = sizes


class ScriptError(GangError):
    """A script that `gang.run_script` ran has exited with a `status` other than 0."""

    def __init__(self, script: str, code: object = 1) -> None:
        super().__init__(script, code)
        self.status = code if isinstance(code, int) else 1

    def __str__(self) -> str:
        script, code = self.args
        return f"{script} exited with status {self.status}{'' if isinstance(code, int) else f': {code}'}"
