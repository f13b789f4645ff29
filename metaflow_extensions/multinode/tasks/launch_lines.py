"""torchrun, `accelerate launch` and their like inside a rank, which is already one of their processes."""

import itertools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..gang.errors import GangError

ACCELERATE = "accelerate launch"
LAUNCHERS = {
    "torchrun": "torchrun",
    "deepspeed": "deepspeed",
    "accelerate launch": ACCELERATE,
    "accelerate-launch": ACCELERATE,
    "-m torch.distributed.run": "torchrun",
    "-m torch.distributed.launch": "torch.distributed.launch",
    "-m accelerate.commands.launch": ACCELERATE,
    "-m accelerate.commands.accelerate_cli launch": ACCELERATE,
}
# What may stand before the program in a command.
BEFORE_PROGRAM = re.compile(r"\w+=.*|(.*/)?(python[\d.]*|env|exec|time|nohup|uv|run)|-u", re.DOTALL)
SHELL = re.compile(r"(.*/)?(ba|da|z)?sh")
WHY = "cannot be started in a gang, where each rank is already one of the processes that it would start"
# torchrun takes each option's default from such a variable. So it stops at once, and shows this text, also
# where a shell script or another tool starts it. It would otherwise wait in silence for a store of its own.
TRIPWIRE = "PET_MONITOR_INTERVAL"
# The others have no such variable, so a shell finds this first on its PATH.
STAND_IN = """#!/bin/sh
case "$TORCHELASTIC_USE_AGENT_STORE:$*" in
    :* | *:{word}-h | *:{word}--help) ;;
    *:{word}?*) echo {refusal} >&2; exit 2 ;;
esac
exec {program} "$@"
"""


def split(words: Sequence[str]) -> tuple[str | None, list[str]]:
    """The launcher that a command starts with, and its arguments."""
    for line, launcher in LAUNCHERS.items():
        if [os.path.basename(words[0]), *words[1 : (count := len(line.split()))]] == line.split():
            return launcher, list(words[count:])
    return None, list(words)


def refusal(launcher: str, arguments: Sequence[str]) -> GangError:
    words = [*ACCELERATE.split(), *arguments]
    if launcher != ACCELERATE:
        starts = (i for i, word in enumerate(arguments) if word in ("-m", "--module") or word.endswith(".py"))
        first, *rest = arguments[next(starts, len(arguments)) :] or ["train.py"]
        words = [first.replace("--module", "-m"), *rest]
    return GangError(f"`{launcher}` {WHY}. Write gang.run_script({', '.join(map(repr, words))}).")


def refusal_of(command: Any) -> GangError | None:
    """For the arguments of a process, or a line for the shell."""
    words = list(map(os.fsdecode, ["sh", "-c", command] if isinstance(command, str | bytes) else command))
    commands = [words]
    if len(words) > 2 and SHELL.fullmatch(words[0]) and re.fullmatch(r"-\w*c", words[1]):
        with suppress(ValueError):  # The shell will say what is wrong with it.
            lexer = shlex.shlex(words[2].replace("\\\n", " "), posix=True, punctuation_chars="();|&\n")
            lexer.whitespace, lexer.whitespace_split = " \t", True
            parts = itertools.groupby(lexer, lambda word: bool(re.fullmatch(r"[();|&\n]+", word)))
            commands = [list(part) for is_operator, part in parts if not is_operator]
    for each in commands:
        launcher, arguments = split([*itertools.dropwhile(BEFORE_PROGRAM.fullmatch, each)] or [""])
        if launcher and arguments not in ([], ["-h"], ["--help"], ["--version"]):
            return refusal(launcher, arguments)
    return None


def refuse_launchers(scratch: Path | None) -> None:
    """From now on, in this rank and below it. `scratch` is the rank's own."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("subprocess.Popen", "os.system"):
            command, env = (arguments[0], None) if event == "os.system" else (arguments[1], arguments[3])
            # With an environment of its own, it has nothing to do with the gang.
            if "TORCHELASTIC_USE_AGENT_STORE" in (os.environ if env is None else env) and (
                error := refusal_of(command)
            ):
                raise error

    sys.addaudithook(on_event)
    os.environ[TRIPWIRE] = f"torchrun {WHY}. Write gang.run_script(SCRIPT, ARGUMENT, ...)"
    if scratch:
        with suppress(OSError):  # A full disk need not stop a gang that starts no launcher.
            put_stand_ins(scratch)


def put_stand_ins(folder: Path) -> None:
    for line in ("deepspeed", ACCELERATE, "accelerate-launch"):
        name, _, word = line.partition(" ")
        if program := shutil.which(name):
            text = STAND_IN.format(
                word=word and f"{word}' '",
                refusal=shlex.quote(str(refusal(LAUNCHERS[line], ["train.py"]))),
                program=shlex.quote(os.path.abspath(program)),
            )
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
            (folder / name).chmod(0o700)
    if folder.exists():
        os.environ["PATH"] = os.pathsep.join([str(folder), *os.get_exec_path()])


@contextmanager
def own_accelerate_state() -> Iterator[None]:
    """Accelerate keeps a process's first settings, and would ignore a later script's without a word."""
    module = sys.modules.get("accelerate.state")
    kinds = (module.PartialState, module.AcceleratorState, module.GradientState) if module else ()
    saved = [(kind._shared_state, dict(kind._shared_state)) for kind in kinds]
    for state, _ in saved:
        state.clear()
    try:
        yield
    finally:
        for state, before in saved:
            state.clear()
            state.update(before)


def accelerate_launch(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The command and the variables that Accelerate would give each process. Its own code works them out."""
    from unittest.mock import patch

    from accelerate.commands import launch

    def refuse(reason: str) -> None:
        raise GangError(f"`{ACCELERATE}`: {reason}.")

    parser, variables = launch.launch_command_parser(), dict[str, str]()
    parser.error = refuse
    given = parser.parse_args(arguments)
    if given.no_python:
        refuse("gang.run_script runs only Python. Start another program with subprocess.run")
    if not (given.config_file or given.cpu) and os.path.isfile(default := launch.default_config_file):
        refuse(
            f"it would read {default}, which other machines lack. Copy that beside the flow, and name it "
            "in --config_file and in @multinode(files=...)"
        )
    # Where processes run is the gang's business. These values only have to pass Accelerate's checks.
    vars(given).update(num_processes=2, num_machines=1, machine_rank=0, main_process_port=0, gpu_ids="all")

    def plain(options: Any) -> None:
        variables.update(launch.prepare_multi_gpu_env(options))
        if options.cpu or options.use_cpu:
            variables["ACCELERATE_USE_CPU"] = "true"

    def elsewhere(*_: Any) -> None:
        refuse("this configuration is for a TPU or SageMaker, and not for a gang")

    in_place_of_starting: dict[str, Any] = {
        "deepspeed_launcher": lambda options: variables.update(launch.prepare_deepspeed_cmd_env(options)[1]),
        **dict.fromkeys(("simple_launcher", "multi_gpu_launcher"), plain),
        **dict.fromkeys(("tpu_launcher", "tpu_pod_launcher", "sagemaker_launcher"), elsewhere),
    }
    with patch.multiple(launch, **in_place_of_starting):
        launch.launch_command(given)
    variables.pop("OMP_NUM_THREADS", None)
    is_on_cpu = variables.get("ACCELERATE_USE_CPU", "").lower() == "true"
    if is_on_cpu and given.use_fsdp:
        # The first fails there. With the second, only one rank would load a model's weights.
        variables.update(FSDP_SYNC_MODULE_STATES="false", FSDP_CPU_RAM_EFFICIENT_LOADING="false")
    if is_on_cpu and (given.use_fsdp or given.use_deepspeed) and os.environ.get("RANK") == "0":
        print("Warning: on the CPU, Accelerate uses DDP in place of FSDP or DeepSpeed.", file=sys.stderr)
    return ["-m"] * bool(given.module) + [given.training_script, *given.training_script_args], variables
