"""With this folder on PYTHONPATH, every process notes its uploads of a task's log."""

import resource
from typing import Any

import work
from botocore.handlers import BUILTIN_HANDLERS


def note_upload(request: Any, **_: object) -> None:
    if "task_stdout.log" in request.url:
        sizes = request.headers.get("X-Amz-Decoded-Content-Length"), request.headers.get("Content-Length")
        work.note("log_bytes", int(sizes[0] or sizes[1] or 0))
        work.note("sender_kib", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


BUILTIN_HANDLERS.append(("before-send.s3", note_upload))
