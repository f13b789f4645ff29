"""`gang.run_script`: what `python script.py` does, in a process that goes on afterwards."""

import atexit
import gc
import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from types import CodeType, ModuleType
from typing import Any

from ..gang.errors import GangError, ScriptError
from ..gang.processes import ending
from . import launch_lines
from .script_threads import ScriptThreads

# multiprocessing's name for `__main__`, in what its spawned processes send back.
MAIN_NAMES = ("__main__", "__mp_main__")
USAGE = 'Write gang.run_script("train.py", "--lr", 0.1), or gang.run_script("-m", "package.module")'


def run_script(command: Sequence[object], flow_directory: str, exit_grace: float) -> None:
    words = [os.fsdecode(w) if isinstance(w, (bytes, os.PathLike)) else str(w) for w in command]
    (launcher, words), variables = launch_lines.split(words), dict[str, str]()
    if launcher == launch_lines.ACCELERATE:
        words, variables = launch_lines.accelerate_launch(words)
    elif launcher:
        raise launch_lines.refusal(launcher, words)
    if is_module := words[0] == "-m":
        del words[0]
    if not words:
        raise GangError(f"-m needs the name of a module. {USAGE}.")
    name, pid, stop = words[0], os.getpid(), None
    if is_module:
        sys_argv, directory = ["-m", *words[1:]], os.getcwd()
    else:
        sys_argv = [path := _find_script(name, flow_directory), *words[1:]]
        directory = os.path.realpath(path if os.path.isdir(path) else os.path.dirname(os.path.realpath(path)))
    with (
        _own_process_state(sys_argv, directory),
        _own_modules(directory),
        launch_lines.own_accelerate_state(),
        _own_end(name, directory, exit_grace),
    ):
        os.environ.update(variables)
        main, code = _load_module(name) if is_module else load_script(sys_argv[0])
        sys.modules.update(dict.fromkeys(MAIN_NAMES, main))
        try:
            exec(code, vars(main))
        except SystemExit as exit_:
            if os.getpid() != pid:
                raise
            if exit_.code not in (None, 0):
                stop = ScriptError(name, exit_.code).with_traceback(exit_.__traceback__)
                stop.__cause__ = exit_.__context__
        if os.getpid() != pid:
            sys.exit(0)  # A process that the script forked must not go on with the step.
        if stop:
            raise stop
    # As at exit, this frees the script's tensors and flushes the files that it left open.
    ending.flush_files()
    del main
    gc.collect()


def _find_script(name: str, flow_directory: str) -> str:
    path = os.path.expanduser(name)
    for candidate in (path, os.path.join(flow_directory, path)):
        if os.path.isfile(candidate) or os.path.isfile(os.path.join(candidate, "__main__.py")):
            return candidate
    if name.startswith("-") or " " in name or name in ("python", "python3", "accelerate"):
        raise GangError(f"There is no script {name!r}. {USAGE}: one argument a word, script first.")
    places = " or in ".join(dict.fromkeys((os.getcwd(), flow_directory)))
    raise GangError(
        f"There is no script {name!r}{'' if os.path.isabs(path) else f' in {places}'}. A remote node gets "
        "only the code in and below the flow file's folder, and what @multinode(files=...) names."
    )


def load_script(path: str) -> tuple[ModuleType, CodeType]:
    path = os.path.abspath(os.path.join(path, "__main__.py") if os.path.isdir(path) else path)
    main, loader = ModuleType("__main__"), SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    return main, compile(loader.get_data(path), path, "exec", dont_inherit=True)


def _load_module(name: str) -> tuple[ModuleType, CodeType]:
    spec: Any = _find_module(name)
    if spec.submodule_search_locations is not None:
        spec = _find_module(f"{name}.__main__")
    main = module_from_spec(spec)
    main.__name__, sys.argv[0] = "__main__", spec.origin
    return main, spec.loader.get_code(spec.name)


def _find_module(name: str) -> ModuleSpec:
    try:
        spec = find_spec(name) if all(name.split(".")) else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The package is there, and something that it imports is not.
        spec = None
    if spec is None:
        raise GangError(f"There is no module {name!r} in {os.getcwd()}, or installed. {USAGE}.")
    return spec


@contextmanager
def _own_process_state(argv: list[str], directory: str) -> Iterator[None]:
    saved = {name: getattr(sys, name) for name in ("argv", "path", "stdout", "stderr")}
    environ, cwd, step_main = os.environ.copy(), os.getcwd(), sys.modules["__main__"]
    on_sigterm = signal.getsignal(signal.SIGTERM)
    sys.argv, sys.path = argv, [directory, *sys.path]
    importlib.invalidate_caches()
    try:
        yield
    finally:
        with suppress(AttributeError, ValueError):
            sys.stdout.flush()  # It may be the script's own log file.
        vars(sys).update(saved)
        sys.modules.update(dict.fromkeys(MAIN_NAMES, step_main))
        os.chdir(cwd)
        if signal.getsignal(signal.SIGTERM) is not on_sigterm:
            signal.signal(signal.SIGTERM, on_sigterm)
        for name in os.environ.keys() - environ.keys():
            del os.environ[name]
        os.environ.update(environ)


@contextmanager
def _own_modules(directory: str) -> Iterator[None]:
    """The script gets the `utils.py` beside it even if the step has another. The next one starts anew."""
    siblings = {each.name for each in pkgutil.iter_modules([directory])} - {
        *sys.stdlib_module_names,
        *MAIN_NAMES,
    }
    shadowed = _unload({name for name in siblings & sys.modules.keys() if not _lies_in(name, directory)})
    before = set(sys.modules)
    try:
        yield
    finally:
        _unload(
            {name for name in sys.modules.keys() - before if "." not in name and _lies_in(name, directory)}
        )
        sys.modules.update(shadowed)


def _lies_in(name: str, directory: str) -> bool:
    """Whether the loaded top-level module of that name is the one in `directory`."""
    loaded, beside = getattr(sys.modules.get(name), "__spec__", None), PathFinder.find_spec(name, [directory])
    if not loaded or not beside:
        return False
    return os.path.realpath(loaded.origin or "") == os.path.realpath(beside.origin or "")


def _unload(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


@contextmanager
def _own_end(script: str, directory: str, exit_grace: float) -> Iterator[None]:
    """What Python does at exit: wait for the script's threads, and call its exit handlers."""
    register, threads = atexit.register, ScriptThreads()
    handlers: list[tuple[Callable[..., Any], Any, Any]] = []

    def register_for_script(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A library's handlers stay for the end of the process, in which the library lives on.
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if package != "__main__" and not _lies_in(package, directory):
            return register(function, *args, **kwargs)
        handlers.append((function, args, kwargs))
        return function

    def unregister_for_script(function: Callable[..., Any]) -> None:
        handlers[:] = [handler for handler in handlers if handler[0] != function]
        unregister(function)

    unregister = atexit.unregister
    vars(atexit).update(register=register_for_script, unregister=unregister_for_script)
    try:
        yield
        threads.wait(script, exit_grace)
        while handlers:
            function, args, kwargs = handlers.pop()
            function(*args, **kwargs)
    finally:
        vars(atexit).update(register=register, unregister=unregister)
        # A failure is reported at once. Should the step catch it, these run when the rank ends.
        for function, args, kwargs in handlers:
            register(function, *args, **kwargs)
