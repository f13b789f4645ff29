"""A rank's side of `gang.should_stop()`. control/stopping.py says how all ranks come to one answer."""

import math
import threading
from collections.abc import Callable


class StepStopped(BaseException):
    """Ends the step's body as a return does. A trainer's own stop would let it go on with half a model."""


class StopSwitch:
    """The step's thread calls `is_on`, and the status thread the rest."""

    def __init__(self, on_first_call: Callable[[], None]) -> None:
        self._on_first_call = on_first_call
        self._released = threading.Condition()
        self._is_held = False
        self.calls, self._first_true = 0, math.inf

    def is_on(self) -> bool:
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
