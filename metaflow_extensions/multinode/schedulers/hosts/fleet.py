"""How a job's machines stand, by the pulses that their agents write to the datastore."""

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ...gang.failure import Failure
from ...gang.plain import revive
from ...gang.spec import GangSpec
from ...tasks.records import DATASTORE_THREADS, Records

# Records of an attempt: what its machines are to run, and why they are to stop.
ORDER, HALT = "order", "halt"
# A longer gap between two looks was the reader's own, so it does not count as a machine's silence.
LONGEST_GAP = 12.0


@dataclass(frozen=True)
class Pulse:
    host: str
    pid: int
    machines: int  # how many the job has
    count: int = 0
    ending: str = ""  # succeeded, stopped or failed, once the machine's node is gone
    failure: Failure | None = None
    is_last: bool = False


def pulse_name(launch_id: str, machine: int) -> str:
    return f"pulse_{launch_id}_{machine}"


def pulse_seconds(spec: GangSpec) -> float:
    """A gang of any size writes at most 50 a second."""
    return max(2.0, spec.num_machines / 50)


class Fleet:
    def __init__(self, records: Records, is_running: Callable[[int, Pulse], bool] = lambda *_: True) -> None:
        """`is_running` has the last word on a silent machine, which may only have lost the datastore."""
        self._records, self._is_running, spec = records, is_running, records.spec
        self._limit = spec.step.tuning.silence_limit + 2 * pulse_seconds(spec)
        self.machines = range(spec.num_machines - len(spec.absent))
        self.pulses: dict[int, Pulse] = {}
        self.ends: dict[int, Failure] = {}  # in the order in which they were seen
        self.lost: set[int] = set()
        self._silences: dict[int, float] = defaultdict(float)
        self._looked_at = time.monotonic()

    @property
    def is_over(self) -> bool:
        return all(map(self.has_ended, self.machines))

    def has_ended(self, machine: int) -> bool:
        pulse = self.pulses.get(machine)
        return machine in self.lost or machine in self.ends or bool(pulse and pulse.ending)

    def look(self, *machines: int) -> None:
        """By default at all that have not ended."""
        records, earlier = self._records, self.pulses.copy()
        awaited = machines or [each for each in self.machines if not self.has_ended(each)]
        with ThreadPoolExecutor(DATASTORE_THREADS) as pool:
            found = list(pool.map(records.get, (pulse_name(records.launch_id, each) for each in awaited)))
        gap, self._looked_at = min(time.monotonic() - self._looked_at, LONGEST_GAP), time.monotonic()
        for machine, value in zip(awaited, found, strict=True):
            if value:
                self.pulses[machine] = pulse = revive(Pulse, value)
                self.machines = range(pulse.machines)
                if pulse.failure:
                    self.ends.setdefault(machine, pulse.failure)
            is_same = self.pulses.get(machine) == earlier.get(machine)
            self._silences[machine] = self._silences[machine] + gap if is_same else 0
        self.lost.update(records.generation().gone)
        for machine in awaited:
            if machine in self.machines and self._silences[machine] > self._limit and self._is_lost(machine):
                self.lose(machine, f"its machine has not reported for {self._silences[machine]:.0f} s")

    def lose(self, machine: int, how: str, host: str | None = None) -> None:
        host = self.pulses[machine].host if machine in self.pulses else host
        end = Failure("lost" if machine in self.pulses else "setup", how, node=machine, host=host)
        self.ends.setdefault(machine, end)
        self.lost.add(machine)

    def _is_lost(self, machine: int) -> bool:
        records, pulse = self._records, self.pulses.get(machine)
        if self._silences[machine] > self._limit + records.spec.step.tuning.outage_limit:
            return True
        has_failed = any(each.ending in ("stopped", "failed") for each in self.pulses.values())
        if has_failed and not records.spec.has_substitutes:
            return True
        if records.failure() or records.has_ended() or records.get(HALT) or records.why_paused():
            return True
        return bool(pulse and not self._is_running(machine, pulse))
