"""Follows the pods of one Job: whether they find room, and how they end."""

import time
from collections.abc import Callable
from dataclasses import replace

from ...gang.failure import Failure, name_all
from ...gang.membership.rules import ends_with_main
from ...gang.plain import Json
from ...tasks.logs.console import Console
from ...tasks.records import Records
from ..interface import Status
from .kueue import QUEUE_LABEL
from .pods import PLACED, Pod

OUT_OF_TOUCH_SECONDS = 60


class PodWatch:
    def __init__(self, records: Records, console: Console, before_start: Callable[[], None]) -> None:
        self._records, self._console, self._before_start = records, console, before_start
        self._spec, self._options = records.spec, records.spec.step.options
        self._is_placed = False
        self.ends: dict[int, Failure] = {}  # by machine
        self._failed: list[int] = []  # the machines that no new pod makes up for
        self._succeeded: set[int] = set()
        self._seen: dict[str, Pod] = {}  # by uid, as last seen before its end was noted
        self._noted: set[str] = set()
        self._failing_since: dict[int, float] = {}  # by the machine whose new pods fail to set up
        self._said: set[str] = set()
        self._short_since = self._stuck_at = self._whole_or_none_at = self._reviewed_at = time.monotonic()

    @property
    def is_placed(self) -> bool:
        """Whether the pods were told to start, by this launcher or another."""
        self._is_placed = self._is_placed or bool(self._records.get(f"{PLACED}_{self._records.launch_id}"))
        return self._is_placed

    def review(self, job: Json, pods: list[Pod], no_pod_because: str) -> Status:
        if (now := time.monotonic()) > self._reviewed_at + OUT_OF_TOUCH_SECONDS:
            self._short_since = now  # All pods may have run meanwhile.
        self._reviewed_at = now
        self._note_ends(pods)
        return replace(self._status(job, pods, no_pod_because), failed_machines=tuple(self._failed))

    def _status(self, job: Json, pods: list[Pod], no_pod_because: str) -> Status:
        if self.ends or self._succeeded:
            generation = self._records.generation()
            if generation.main in self._succeeded:
                return Status("succeeded")
            if generation.main in self.ends and ends_with_main(self._spec, generation):
                return Status("failed")
        live = {pod.index: pod for pod in pods if not (pod.has_ended or pod.is_taken_away)}
        running = {index for index, pod in live.items() if pod.is_running}
        if self.is_placed and job["spec"].get("suspend"):
            self._short_since = time.monotonic()
            self._say_once(no_pod_because, f"The gang was preempted, and {no_pod_because}.")
            return Status("starting", no_pod_because)
        # Kueue takes back a Job of which any pod stays unready, so there the spares must start too.
        may_lack = (
            0 if QUEUE_LABEL in job["metadata"]["labels"] and not self._is_placed else self._spec.may_lack
        )
        if len(running) < self._spec.num_machines - may_lack or not (self._is_placed or 0 in running):
            return self._wait(live, running, no_pod_because, may_lack)
        if not self._is_placed:
            self._before_start()
            self._records.put(f"{PLACED}_{self._records.launch_id}", True)
        self._is_placed, self._short_since = True, time.monotonic()
        return Status("running")

    def _say_once(self, why: str, text: str) -> None:
        if why not in self._said:
            self._said.add(why)
            self._console.say(text)

    def _note_ends(self, pods: list[Pod]) -> None:
        present = {pod.uid for pod in pods}
        self._seen |= {pod.uid: pod for pod in pods if pod.uid not in self._noted}
        for uid, pod in list(self._seen.items()):
            if pod.has_ended or pod.is_cut_off or uid not in present:
                self._note_end(pod)
                self._noted.add(self._seen.pop(uid).uid)

    def _note_end(self, pod: Pod) -> None:
        machine, has_enlisted = self._records.machine_of(pod.index, pod.uid)
        if pod.has_succeeded:
            self._succeeded.add(machine)
        elif pod.has_crashed and not has_enlisted and self._may_set_up_again(machine):
            end = pod.end()
            text = f"A new pod could not set up, so another follows: {end.summary}. {end.details}".strip()
            self._say_once(f"set-up of {machine}", text)
        elif has_enlisted or pod.has_crashed:
            self.ends.setdefault(machine, pod.end())
            self._records.relay(machine, pod.end())
            if (pod.has_crashed or not self._spec.has_substitutes) and machine not in self._failed:
                self._failed.append(machine)

    def _may_set_up_again(self, machine: int) -> bool:
        """The same set-up has worked for the pod before it, so what it fetches from is probably away."""
        since = self._failing_since.setdefault(machine, now := time.monotonic())
        return machine >= self._spec.num_machines and now - since < self._spec.step.tuning.outage_limit

    def _wait(self, live: dict[int, Pod], running: set[int], no_pod_because: str, may_lack: int) -> Status:
        now, indexes = time.monotonic(), range(self._spec.num_machines)
        obstacles = {each: live[each].obstacle if each in live else no_pod_because for each in indexes}
        stuck, waited, reason = (
            {index: why for index, why in obstacles.items() if why},
            now - self._short_since,
            "",
        )
        is_awaited = not self._is_placed or (
            self._spec.has_substitutes and not self._records.generation().is_over
        )
        if is_stuck := is_awaited and (0 in stuck or len(stuck) > may_lack):
            self._stuck_at, why = now, max(stuck.values(), key=len)
            reason = f"{len(stuck)} of {len(indexes)} pods cannot start: {why.rstrip('.')}."
            if waited > 1:
                self._say_once(why, f"Waiting for Kubernetes. {reason}")
        if self._is_placed:
            if is_stuck and waited > (limit := self._options.queue_timeout or self._options.start_timeout):
                lost = next(reversed(self.ends.values()), Failure("lost", "a node was lost"))
                details = f"No pod took its place within {limit:g} s. {reason}"
                return Status("failed", interruption=replace(lost, details=details))
            return Status("running")
        if not (is_stuck and any(pod.is_scheduled for pod in live.values())):
            self._whole_or_none_at = now
        elif now - self._whole_or_none_at > self._options.start_timeout and not self._options.queue_timeout:
            summary = (
                f"no capacity was found for the whole gang within start_timeout, "
                f"{self._options.start_timeout:g} s, so it lets go of the nodes that it holds. {reason}"
            )
            advice = "To wait longer, give a queue_timeout. Kueue lets a gang wait without holding any."
            return Status("failed", interruption=Failure("setup", summary, advice), found_no_capacity=True)
        if is_stuck:
            return Status("queued", reason=reason, queued_for=waited)
        if now - self._stuck_at > self._options.start_timeout:
            summary = (
                f"{name_all('pod', set(indexes) - running)} did not start within start_timeout, "
                f"{self._options.start_timeout:g} s. If the image is large, raise it. `kubectl describe pod` "
                "shows a volume that cannot be mounted"
            )
            return Status("failed", interruption=Failure("setup", summary))
        return Status("starting")
