"""A script expects a process to itself: no process group at its start, and a store that nobody has used."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from ...gang.control.stalls import JOINING
from .torch_activity import C10D


@contextmanager
def own_process_group(start_afresh: Callable[[], None]) -> Iterator[None]:
    """`start_afresh` ends the default group, if there is one, and moves to an empty store.

    A script that makes no group leaves the step's alone, so one rank may run it while the others wait.
    """
    import torch.distributed as dist

    had_group, hook, tracer, must_give_way = dist.is_initialized(), sys.excepthook, sys.gettrace(), False

    def watch_calls(frame: FrameType, *_: object) -> None:
        nonlocal must_give_way
        called = frame.f_globals.get("__name__"), frame.f_code.co_name
        # Tracing slows Python down, and a script that has begun to train has its group.
        if called in ((C10D, JOINING), ("torch.autograd", "backward")):
            sys.settrace(tracer)
        if called == (C10D, JOINING):
            must_give_way = True
            start_afresh()

    if had_group:
        sys.settrace(watch_calls)
    try:
        yield
    finally:
        sys.settrace(tracer)
        # The hook that init_process_group sets is all that is left of a destroyed group.
        has_joined = sys.excepthook is not hook and JOINING in getattr(sys.excepthook, "__qualname__", "")
        sys.excepthook = hook
    if has_joined or must_give_way or had_group != dist.is_initialized():
        start_afresh()
