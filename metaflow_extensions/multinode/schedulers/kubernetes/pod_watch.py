"""Follows the pods of one Job: whether they find room, and how they end."""

import time
from dataclasses import replace

from ...gang.failure import Failure, name_all
from ...gang.membership.rules import ends_with_main
from ...tasks.logs.console import Console
from ...tasks.records import Records
from ..interface import Status
from .pods import PLACED, Pod


class PodWatch:
    def __init__(self, records: Records, console: Console) -> None:
        self._records, self._console = records, console
        self._spec, self._options = records.spec, records.spec.step.options
        self._is_placed = bool(records.get(f"{PLACED}_{records.launch_id}"))
        self.ends: dict[int, Failure] = {}  # by machine
        self._failed: list[int] = []  # the machines that no new pod makes up for
        self._succeeded: set[int] = set()
        self._seen: dict[str, Pod] = {}  # by uid, as last seen before its end was noted
        self._noted: set[str] = set()
        self._said: set[str] = set()
        self._short_since = self._stuck_at = time.monotonic()

    def review(self, pods: list[Pod], no_pod_because: str) -> Status:
        self._note_ends(pods)
        return replace(self._status(pods, no_pod_because), failed_machines=tuple(self._failed))

    def _status(self, pods: list[Pod], no_pod_because: str) -> Status:
        if self.ends or self._succeeded:
            generation = self._records.generation()
            if generation.main in self._succeeded:
                return Status("succeeded")
            if generation.main in self.ends and ends_with_main(self._spec, generation):
                return Status("failed")
        live = {pod.index: pod for pod in pods if not (pod.has_ended or pod.is_taken_away)}
        running = {index for index, pod in live.items() if pod.phase == "Running"}
        if len(running) >= self._spec.num_nodes and (self._is_placed or 0 in running):
            if not self._is_placed:
                self._records.put(f"{PLACED}_{self._records.launch_id}", True)
            self._is_placed, self._short_since = True, time.monotonic()
            return Status("running")
        return self._wait(live, running, no_pod_because)

    def _note_ends(self, pods: list[Pod]) -> None:
        present = {pod.uid for pod in pods}
        self._seen |= {pod.uid: pod for pod in pods if pod.uid not in self._noted}
        for uid, pod in list(self._seen.items()):
            if pod.has_ended or pod.is_cut_off or uid not in present:
                self._note_end(pod)
                self._noted.add(self._seen.pop(uid).uid)

    def _note_end(self, pod: Pod) -> None:
        machine, has_enlisted = self._records.machine_of(pod.index, pod.uid)
        if pod.phase == "Succeeded":
            self._succeeded.add(machine)
        elif has_enlisted or pod.has_crashed:
            self.ends.setdefault(machine, pod.end())
            self._records.relay(machine, pod.end())
            if (pod.has_crashed or not self._spec.has_substitutes) and machine not in self._failed:
                self._failed.append(machine)

    def _wait(self, live: dict[int, Pod], running: set[int], no_pod_because: str) -> Status:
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
        if is_stuck := is_awaited and (0 in stuck or len(stuck) > self._options.spare_nodes):
            self._stuck_at, why = now, max(stuck.values(), key=len)
            reason = f"{len(stuck)} of {len(indexes)} pods cannot start: {why.rstrip('.')}."
            if why not in self._said and waited > 1:
                self._said.add(why)
                self._console.say(f"Waiting for Kubernetes. {reason}")
        if self._is_placed:
            if is_stuck and waited > (limit := self._options.queue_timeout or self._options.start_timeout):
                lost = next(reversed(self.ends.values()), Failure("lost", "a node was lost"))
                details = f"No pod took its place within {limit:g} s. {reason}"
                return Status("failed", interruption=replace(lost, details=details))
            return Status("running")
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
