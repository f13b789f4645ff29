"""What went wrong in one place, and how it is shown. `culprit.py` chooses among several."""

import re
import signal
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from .errors import GangError, OutageError, ScriptError, SizeError

Kind = Literal[
    "raised", "ended", "returned", "hang", "garbled", "unstored", "timeout", "lost", "setup", "stopped",
    "outage", "resize",
]  # fmt: skip

MAX_TEXT = 16_000
MAX_STACK_FRAMES = 25
# Details beyond this would push the root cause off a small screen.
SCREEN_LINES, SCREEN_CHARACTERS = 14, 1500
TAIL_LINES, TAIL_WIDTH = 10, 200
GANG_FAILURE = "metaflow_extensions.multinode.GangFailure"
TIMEOUT_EXCEPTION = "metaflow.plugins.timeout_decorator.TimeoutException"
OUTAGE_EXCEPTION = f"{OutageError.__module__}.{OutageError.__name__}"
OUTAGE_STATUS = 69  # of a node that could store nothing, not even this
HINTS = (
    (
        r"CUDA out of memory|OutOfMemoryError",
        "The GPU ran out of memory. Use a smaller batch, mixed precision or gang.shard(model).",
    ),
    (
        r"SIGBUS|[Bb]us error|/dev/shm|(?<!out of resource: )shared memory",
        "/dev/shm may be too small for the data loader's workers. Raise the step's shared_memory, in MiB.",
    ),
    (
        r"killed by SIGKILL|killed by signal: Killed|\bMemoryError|can't allocate memory",
        "This usually means that the machine ran out of memory. Use fewer ranks or loader workers, "
        "or raise @resources(memory=...).",
    ),
    (
        r"NCCL is only supported with GPUs|Duplicate GPU detected|No backend type associated with device",
        "A CUDA build of torch chooses NCCL, which needs a GPU for each rank and takes no CPU tensor. Call "
        "init_process_group(gang.backend), or let a helper such as gang.barrier() make the group.",
    ),
    (
        r"connectFullMesh",
        "If this step joins a process group for the second time, call gang.new_rendezvous() before it does.",
    ),
)


@dataclass(frozen=True)
class Failure:
    kind: Kind
    summary: str  # one sentence
    details: str = ""  # a traceback, stacks or a log
    node: int | None = None
    rank: int | None = None
    host: str | None = None
    exception_type: str = GANG_FAILURE
    exception_text: str | None = None
    aftermath: str = ""  # what became of the other ranks
    status: int | None = None  # of the process that ended, where a signal's number is negative
    sizes: tuple[int, ...] = ()  # of a resize: the numbers of nodes that fit the step

    @property
    def allows_restart(self) -> bool:
        return self.kind in ("raised", "ended", "returned", "hang", "resize")

    @property
    def text(self) -> str:
        return self.summary if self.exception_text is None else self.exception_text

    def report(self, title: str = "Root cause") -> str:
        place = [
            f"{label} {value}"
            for label, value in (("node", self.node), ("rank", self.rank), ("host", self.host))
            if value is not None
        ]
        head = f"{title}: {', '.join(place)}: {self.summary}" if place else f"{title}: {self.summary}"
        details, lines = self.details.rstrip(), self.details.rstrip().splitlines()
        if len(lines) <= SCREEN_LINES and len(details) <= SCREEN_CHARACTERS:
            parts = [self.aftermath, head, details]
        else:
            tail = [line[:TAIL_WIDTH] + "..." * (len(line) > TAIL_WIDTH) for line in _tail(lines)]
            parts = [details, self.aftermath, head, "[The end of the details above:]", *tail]
        return "\n".join(filter(None, (*parts, self._hint())))

    def _hint(self) -> str:
        if self.kind == "stopped":
            return ""  # Its text is a person's.
        evidence = f"{self.summary} {self.exception_text or ''}"
        return next((f"Hint: {hint}" for pattern, hint in HINTS if re.search(pattern, evidence)), "")


def _tail(lines: Sequence[str]) -> Sequence[str]:
    """A stack that is cut keeps its heading, which says whose it is and what that rank does."""
    above, tail = lines[:-TAIL_LINES], lines[-TAIL_LINES:]
    heading = [line for line in above if line[:1].strip()][-1:]
    is_inside = all(line.startswith(" ") for line in tail[:2])
    return [*heading, "  ...", *tail[2:]] if heading and is_inside else tail


def from_exception(error: BaseException, hidden_directories: Sequence[str] = ()) -> Failure:
    """Describe an exception as text, since it may not be picklable. Frames above the user's are cut."""
    if isinstance(error, ScriptError) and isinstance(error.__cause__, Exception):
        # Hydra, click and argparse print the exception that ends a script, and exit.
        own = from_exception(error.__cause__, hidden_directories)
        return replace(own, summary=f"{own.summary} ({error})") if own.kind == "raised" else own
    if isinstance(error, OutageError):
        return outage(str(error))
    if isinstance(error, SizeError) and error.sizes:  # With none, it would restart for ever.
        return Failure("resize", str(error).rstrip("."), sizes=error.sizes)
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = from_user_code(described.stack, hidden_directories)
    details = "".join(described.format())
    try:
        text = str(error)
    except Exception:
        text = "<the exception cannot be printed>"
    if isinstance(error, SystemExit):
        summary = f"exited with status {error.code or 0!r:.200} before the step returned"
    else:
        summary = f"raised {type(error).__name__}: {text.strip().partition(chr(10))[0][:200]}"
    return Failure(
        "raised",
        summary,
        shorten(details),
        exception_type=f"{type(error).__module__}.{type(error).__name__}",
        exception_text=shorten(text),
    )


def outage(text: str = "the datastore did not answer within METAFLOW_MULTINODE_OUTAGE_LIMIT") -> Failure:
    return Failure("outage", text, exception_type=OUTAGE_EXCEPTION, exception_text=text)


def from_user_code(
    frames: Sequence[traceback.FrameSummary], hidden_directories: Sequence[str]
) -> list[traceback.FrameSummary]:
    """A stack from the first frame that is the user's."""
    visible = [
        i for i, frame in enumerate(frames) if not frame.filename.startswith(tuple(hidden_directories))
    ]
    # The flow file's last line starts Metaflow, which then calls the step.
    if len(visible) > 1 and frames[visible[0]].name == "<module>" and visible[1] > visible[0] + 1:
        del visible[0]
    return list(frames[visible[0] if visible else 0 :])


def format_stack(frames: Sequence[traceback.FrameSummary], hidden_directories: Sequence[str]) -> str:
    shown = from_user_code(frames, hidden_directories)
    if len(shown) > MAX_STACK_FRAMES:
        shown = shown[: MAX_STACK_FRAMES // 2] + shown[-MAX_STACK_FRAMES // 2 :]
    return "".join(traceback.format_list(shown))


def from_setup_error(error: Exception, node: int | None = None, host: str | None = None) -> Failure:
    if isinstance(error, OutageError):
        return outage(str(error))
    if isinstance(error, GangError):
        return Failure("setup", str(error), node=node, host=host)
    return replace(from_exception(error), kind="setup", node=node, host=host)


def describe_error(error: BaseException) -> str:
    """For the end of a sentence."""
    return str(error).rstrip(".") if isinstance(error, GangError) else f"{type(error).__name__}: {error}"


def describe_duration(seconds: float) -> str:
    hours, minutes = divmod(int(seconds // 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min" if minutes > 1 else f"{seconds:.0f} s"


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def shorten(text: str) -> str:
    if len(text) <= MAX_TEXT:
        return text
    return f"{text[: MAX_TEXT // 2]}\n[... {len(text) - MAX_TEXT} characters ...]\n{text[-MAX_TEXT // 2 :]}"


def name_all(noun: str, numbers: Sequence[int] | set[int]) -> str:
    """name_all("rank", [0, 1, 2, 5]) is "ranks 0-2, 5"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"{noun}{'s' if len(numbers) > 1 else ''} {listed}"


def name_some(names: Sequence[str], most: int = 5) -> str:
    return (", ".join(names[:most]) or "nothing") + f" and {len(names) - most} more" * (len(names) > most)
