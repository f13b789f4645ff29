"""How a rank's code learns of a planned stop: from `gang.should_stop()`, or from SIGTERM.

control/stopping.py says how all ranks come to one answer.
"""

import math
import signal
import threading
from collections.abc import Callable

from .shield import Shield


class StepStopped(BaseException):
    """Ends the step's body as a return does. A trainer's own stop would let it go on with half a model."""


class StopSwitch:
    """The step's thread calls `is_on`, and the status thread the rest."""

    def __init__(self, on_first_call: Callable[[], None]) -> None:
        self._on_first_call = on_first_call
        self._released = threading.Condition()
        self._is_held = False
        self.calls, self._first_true = 0, math.inf
        self._passed_over: object = None
        self.was_signalled = False
        self.shield: Shield | None = None

    def pass_over_handler(self) -> None:
        """The handler that is set now gets no SIGTERM. Lightning's would exit before the callback's save."""
        self._passed_over = signal.getsignal(signal.SIGTERM)

    @property
    def has_handler(self) -> bool:
        handler = signal.getsignal(signal.SIGTERM)
        return self.was_signalled or (callable(handler) and handler is not self._passed_over)

    def signal_handler(self) -> None:
        if not self.was_signalled:
            self.was_signalled = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def is_on(self) -> bool:
        if self.shield:
            self.shield.put_up()
        self.pass_over_handler()
        with self._released:
            while self._is_held:
                self._released.wait()
            self.calls += 1
        if self.calls == 1:
            self._on_first_call()
        return self.was_seen_on

    @property
    def was_seen_on(self) -> bool:
        return self.calls >= self._first_true

    def hold(self) -> int:
        """Keep the next call from being answered, and return how many have been."""
        with self._released:
            self._is_held = True
            return self.calls

    def turn_on_at(self, call: int) -> None:
        self._first_true = call
        self.release()

    def release(self) -> None:
        with self._released:
            self._is_held = False
            self._released.notify_all()
