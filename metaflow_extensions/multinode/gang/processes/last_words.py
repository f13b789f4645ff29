"""Lets a rank report before an uncaught C++ exception aborts it.

That is how gloo answers a message that is larger than the rank's own tensor. The rank's record of its
calls would die with it, and with that the one way to tell whose call was the odd one.
"""

import contextlib
import ctypes
import faulthandler
import os
from collections.abc import Callable, Iterator

Handler = ctypes.CFUNCTYPE(None)


@contextlib.contextmanager
def before_abort(report: Callable[[], None]) -> Iterator[None]:
    try:
        set_terminate = ctypes.CDLL("libstdc++.so.6", mode=os.RTLD_NOLOAD)["_ZSt13set_terminatePFvvE"]
    except OSError:  # The process has no C++ in it.
        yield
        return
    set_terminate.restype, pid = Handler, os.getpid()

    def terminate() -> None:
        try:
            if os.getpid() == pid:
                report()
                faulthandler.disable()  # It would show this function, and the report has the step's stack.
        finally:
            previous()  # It prints the exception and aborts.

    handler = Handler(terminate)
    previous = set_terminate(handler)
    try:
        yield
    finally:
        set_terminate(previous)
