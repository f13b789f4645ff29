"""Scripts that the step starts as subprocesses, of which a rank sees only the output and the exit status."""

import os
import re
import signal
import subprocess
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..failure import Failure, describe_exit, format_stack, shorten
from .rank_messages import Raised

CALLED_PROCESS_ERROR = "subprocess.CalledProcessError"
MAX_COMMAND_WIDTH = 120
TORCHS_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
# A syntax error in the script itself has frames, and no heading.
TRACEBACK = re.compile(
    r"(?:Traceback \(most recent call last\):\n|^(?=  File \"))(?:  .*\n)+"
    r"(?P<type>[\w.<>]+)(?:: (?P<text>.*))?$",
    re.MULTILINE,
)
CHAINED = re.compile(r"(another exception occurred|the following exception):\s*\Z")
SCRIPT = re.compile(r"(^|[\s/])(python[\d.]*|torchrun|accelerate|deepspeed|\S+\.(py|sh))(\s|$)")
UNSEEN = (
    "Warning: hang_timeout cannot see into the subprocess `{}`, and will not stop it if it hangs. Run the "
    "script with gang.run_script(...), or limit the whole step with @timeout."
)


def describe(error: subprocess.CalledProcessError, failure: Failure, hidden: Sequence[str]) -> Raised:
    """In the rank: say what became of the command, in place of what the step raised."""
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if each.filename != subprocess.__file__
    ]
    command, details = _show(error.cmd), f"The step was at:\n{format_stack(frames, hidden)}"
    summary = f"ran `{command}`, which {describe_exit(error.returncode)}"
    failure = replace(failure, summary=summary, details=details, status=error.returncode)
    captured = error.stderr or error.output or ""
    output = captured.decode(errors="replace") if isinstance(captured, bytes) else str(captured)
    last_output = f"Its last captured output:\n{shorten(output[-2000:])}\n" if output else ""
    if raised := with_traceback(Raised(failure, command), output):
        return Raised(raised)
    return Raised(replace(failure, details=details + last_output), command)


def with_traceback(raised: Raised, output: str) -> Failure | None:
    """The failure of a subprocess as the exception that ended it, if its output shows one."""
    failure, output = raised.failure, TORCHS_PREFIX.sub("", output)
    # Python exits with 1 after an exception, unless the process group aborts it first.
    if raised.command is None or failure.status not in (1, -signal.SIGABRT):
        return None
    if not (found := list(TRACEBACK.finditer(output))):
        return None
    last = first = found.pop()
    while found and CHAINED.search(output[found[-1].end() : first.start()]):
        first = found.pop()
    name, text = last["type"], last["text"] or ""
    return replace(
        failure,
        summary=f"ran `{raised.command}`, which raised {name}: {text[:200]}",
        details=f"{failure.details}In the subprocess:\n{shorten(output[first.start() :].rstrip())}\n",
        exception_type=name if "." in name else f"builtins.{name}",
        exception_text=text,
    )


def warn_of_unseen_scripts(library_directories: Sequence[str]) -> None:
    """Say once that hang_timeout has a blind spot, when the user's own code starts a script."""
    has_warned = False

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal has_warned
        if has_warned or event not in ("subprocess.Popen", "os.system"):
            return
        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals.get("__name__") in ("subprocess", "os"):
            caller = caller.f_back
        file, command = caller.f_code.co_filename, arguments[1 if event == "subprocess.Popen" else 0]
        is_users = not file.startswith(tuple(library_directories)) and "-packages/" not in file
        if is_users and SCRIPT.search(_show(command)):
            has_warned = True
            print(UNSEEN.format(_show(command)), file=sys.stderr)

    sys.addaudithook(on_event)


def _show(command: Any) -> str:
    words = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
    line = " ".join(" ".join(map(os.fsdecode, words)).replace(sys.executable, "python").split())
    return line if len(line) <= MAX_COMMAND_WIDTH else f"{line[:MAX_COMMAND_WIDTH]}..."
