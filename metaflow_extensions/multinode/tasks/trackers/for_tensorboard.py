"""To TensorBoard a run is a directory, and by default each start makes a new one."""

import fcntl
import functools
import glob
import inspect
import os
import re
import socket
import time
from contextlib import suppress
from types import ModuleType
from typing import Any

from ...gang.processes.ending import written_descriptors
from .runs import Runs

FLUSH_SECONDS = 2
STRING = 7  # as a tensor's type


def join_writer(runs: Runs, module: ModuleType) -> None:
    start = module.EventFileWriter.__init__
    # What torch, tensorboardX and Hugging Face all make of the time, when they are given no directory.
    default = re.compile(rf"(?<=\bruns/)\w+_\d\d-\d\d-\d\d_{re.escape(socket.gethostname())}")
    replaced: dict[str, str] = {}  # a second writer's directory stays apart from the first one's

    @functools.wraps(start)
    def init(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(start).bind(*args, **kwargs)
        call.apply_defaults()
        given, directory = call.arguments, str(call.arguments["logdir"])
        if not runs.is_rank:
            return start(*args, **kwargs)
        steady = default.sub(runs.own_id, directory)
        if steady not in replaced:
            # After second writers, as of later folds, a restart cannot tell which one its first continues.
            seconds = f"{default.sub('*_??-??-??_*', glob.escape(directory))}/*.{runs.gang_id}*"
            replaced[steady] = "" if glob.glob(seconds) else directory
        if replaced[steady] == directory != steady:
            if directory.startswith("runs/"):  # Code may put files into its writer's `log_dir`.
                os.makedirs(directory, exist_ok=True)
            given["logdir"] = steady
        if "://" not in directory:
            given["flush_secs"] = min(given["flush_secs"], FLUSH_SECONDS)
        given["filename_suffix"] = f".{runs.gang_id}{given['filename_suffix'] or ''}"
        start(*call.args)
        _append_only(glob.glob(f"{glob.escape(str(given['logdir']))}/*.{runs.gang_id}*"))
        args[0].add_event(_text(module, "metaflow/pathspec", runs.pathspec))
        return None

    module.EventFileWriter.__init__ = init


def join_logger(runs: Runs, module: ModuleType) -> None:
    """Lightning's goes on in the version that has this training's events, if there is just one."""
    next_version, taken = module.TensorBoardLogger._get_next_version, set[str]()

    @functools.wraps(next_version)
    def version(logger: Any) -> Any:
        is_fabric = "fabric" in module.__name__
        root = os.path.join(logger.root_dir, logger.name) if is_fabric else logger.root_dir
        files = logger._fs.glob(os.path.join(root, "version_*", logger.sub_dir or "", f"*.{runs.gang_id}*"))
        found = {re.findall(r"version_([^/]*)/", file)[-1] for file in files if root not in taken}
        taken.add(root)
        return int(*found) if len(found) == 1 and min(found).isdigit() else next_version(logger)

    module.TensorBoardLogger._get_next_version = version


def _append_only(paths: list[str]) -> None:
    """A folder takes back a file that was open at a kill, and stores none meanwhile, unless it only grows."""
    for descriptor in written_descriptors():
        with suppress(OSError):
            if any(os.path.samestat(os.fstat(descriptor), os.stat(path)) for path in paths):
                fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_APPEND)


def _text(module: ModuleType, tag: str, text: str) -> Any:
    event = module.event_pb2.Event(wall_time=time.time())
    value = event.summary.value.add(tag=f"{tag}/text_summary")
    value.metadata.plugin_data.plugin_name, value.tensor.dtype = "text", STRING
    value.tensor.string_val.append(text.encode())
    return event
