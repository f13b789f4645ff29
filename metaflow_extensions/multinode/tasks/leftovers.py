"""Names what a step wrote to a remote node's working directory. It may hold keys, so nothing is uploaded."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

MOST_NAMED = 5
NO_OUTPUT = (".", "__pycache__", "metaflow.s3.")


def notice(directory: Path, since: float) -> str | None:
    names = [repr(name) for name in islice(_written(directory, since), MOST_NAMED + 1)]
    if not names:
        return None
    listed = ", ".join(names[:MOST_NAMED]) + " and more" * (len(names) > MOST_NAMED)
    return (
        f"Warning: the step wrote {listed} to {directory}, which exists only on this node and is not stored. "
        "Write results into gang.folder(), and scratch files into a temporary directory."
    )


def _written(directory: Path, since: float) -> Iterator[str]:
    for folder, below, names in os.walk(directory):
        below[:] = sorted(name for name in below if not name.startswith(NO_OUTPUT))
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(NO_OUTPUT)):
            with suppress(OSError):
                if path.lstat().st_ctime > since:
                    yield str(path.relative_to(directory))
