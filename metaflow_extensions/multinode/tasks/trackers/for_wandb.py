"""Weights & Biases lets its client choose a run's id. The environment does that for a subprocess too."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .runs import Run, Runs

TRACKER = "wandb"
MAX_TAG = 64
BRANCHES = ("fork_from", "resume_from")  # which exclude `resume`


def set_defaults(runs: Runs) -> None:
    os.environ["WANDB_TAGS"] = ",".join(filter(None, [os.environ.get("WANDB_TAGS"), _tag(runs)]))
    if not any(os.environ.get(f"WANDB_{name.upper()}") for name in BRANCHES):
        os.environ["WANDB_RUN_ID"] = os.environ.get("WANDB_RUN_ID") or runs.gang_id
        os.environ.setdefault("WANDB_RESUME", "allow")


def join(runs: Runs, has_stopped: Callable[[], bool], wandb: ModuleType) -> None:
    """By the environment alone, all runs of all ranks would be one."""
    if not hasattr(wandb, "init"):
        return
    start = wandb.init

    @functools.wraps(start)
    def init(*args: Any, **options: Any) -> Any:
        settings = options.get("settings") or {}
        given = dict(settings) | {key: value for key, value in options.items() if value is not None}
        name, run_id, earlier = given.get("name") or given.get("run_name"), None, None
        if any(map(given.get, BRANCHES)):
            defaults = wandb.setup().settings
            defaults.resume, defaults.run_id = (
                None,
                None if defaults.run_id == runs.gang_id else defaults.run_id,
            )
        elif (
            not (given.get("id") or given.get("run_id") or args[3:])
            and os.getenv("WANDB_RUN_ID") == runs.gang_id
        ):
            resume = given.get("resume") or os.environ.get("WANDB_RESUME")
            earlier = runs.to_continue(TRACKER, name) if runs.is_rank and resume != "never" else None
            is_first = runs.is_rank and not runs.has_any(TRACKER)
            run_id = earlier or runs.own_id + ("" if is_first else f"-{os.urandom(3).hex()}")
            options |= {"id": run_id, "resume": resume}
        before, run = wandb.run, start(*args, **options)
        if run is not before and not run.disabled and runs.is_rank:
            if run.id == run_id:
                runs.note(Run(TRACKER, run.id, name))
            _adopt(run, runs, has_stopped, is_continued=bool(earlier))
        return run

    vars(wandb)["init"] = init


def _adopt(run: Any, runs: Runs, has_stopped: Callable[[], bool], is_continued: bool) -> None:
    if _tag(runs) not in (tags := run.tags or ()):
        run.tags = (*tags, _tag(runs))
    run.config.update({"metaflow_pathspec": runs.pathspec}, allow_val_change=True)
    if is_continued and (sanitize := getattr(type(run.config), "_sanitize", None)):
        # A continued run refuses a second value, and a path to resume from is one.
        vars(run.config)["_sanitize"] = lambda key, value, *_, **__: sanitize(run.config, key, value, True)
    end, run_id = run.finish, run.id

    def finish(exit_code: int | None = None, *args: Any, **kwargs: Any) -> None:
        """Code also calls it on its way out of a stop, or in a `finally`."""
        has_failed = has_stopped() or isinstance(sys.exc_info()[1], Exception)
        end(1 if exit_code is None and has_failed else exit_code, *args, **kwargs)
        if not exit_code:
            runs.note_end(run_id)

    run.finish = finish
    atexit.register(lambda: finish() if has_stopped() and runs.is_rank else None)


def _tag(runs: Runs) -> str:
    """As much of the pathspec as fits."""
    parts = runs.pathspec.split("/")
    return next((tag for n in (4, 3, 2) if len(tag := "/".join(parts[:n])) <= MAX_TAG), parts[1][:MAX_TAG])
