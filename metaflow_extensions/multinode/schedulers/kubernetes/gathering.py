"""Follows the pods of one Job: forms them into a gang, and again when one has been replaced."""

import time
from dataclasses import replace

from ... import internals
from ...gang.control.reporter import PROGRESS
from ...gang.failure import Failure, name_all
from ...tasks.logs.console import Console
from ...tasks.records import Records
from ..interface import Status
from .lineup import Lineup, current_lineup, is_waiting
from .pods import Pod


class Gathering:
    def __init__(self, job_name: str, records: Records, console: Console) -> None:
        self._job_name, self._records, self._console = job_name, records, console
        self._spec, self._options = records.spec, records.spec.step.options
        self.lineup = current_lineup(records)
        self.ends: dict[int, Failure] = {}  # by machine, since the last lineup
        self._crashed: list[int] = []
        self._seen: dict[str, Pod] = {}  # by uid, as last seen before its end was noted
        self._noted: set[str] = set()
        self._waiting: set[str] = set()
        self._said: set[str] = set()
        self._submitted_at = self._stuck_at = time.monotonic()
        self._regrouping_since: float | None = None

    def review(self, pods: list[Pod], no_pod_because: str, now: float) -> Status:
        """`now` is by the cluster's clock, which the nodes share."""
        live = {pod.machine: pod for pod in pods if not (pod.has_ended or pod.is_taken_away)}
        self._note_ends(pods)
        if any(pod.machine == 0 and pod.phase == "Succeeded" for pod in pods):
            return Status("succeeded")
        if 0 in self._crashed:
            return self._failed()
        if self.lineup and self._regrouping_since is None:
            return self._follow(self.lineup, pods, live)
        if len(self._crashed) > self._options.spare_nodes:
            return self._failed()
        # A pod that is being evicted may still be saving.
        is_saving = any(self._is_member(pod) and pod.is_taken_away and not pod.has_ended for pod in pods)
        ready = {machine: pod for machine, pod in live.items() if self._is_waiting(pod)}
        if 0 in ready and len(ready) >= self._spec.num_nodes and not is_saving:
            return self._form(ready, now)
        return self._wait(live, ready, no_pod_because)

    def _failed(self, interruption: Failure | None = None) -> Status:
        return Status("failed", failed_machines=tuple(self.ends), interruption=interruption)

    def _is_member(self, pod: Pod) -> bool:
        return self.lineup is not None and self.lineup.has(pod.machine, pod.uid)

    def _is_waiting(self, pod: Pod) -> bool:
        is_new = pod.uid not in self._waiting and pod.phase == "Running" and pod.ip
        if is_new and is_waiting(self._records, pod.uid, self.lineup):
            self._waiting.add(pod.uid)
        return pod.uid in self._waiting

    def _note_ends(self, pods: list[Pod]) -> None:
        present = {pod.uid for pod in pods}
        self._seen |= {pod.uid: pod for pod in pods if pod.uid not in self._noted}
        for uid, pod in list(self._seen.items()):
            if pod.phase == "Failed" or pod.is_cut_off or uid not in present:
                self._noted.add(self._seen.pop(uid).uid)
                has_crashed = pod.phase == "Failed" and not pod.is_taken_away
                if has_crashed or self._is_member(pod):
                    self.ends.setdefault(pod.machine, pod.end())
                if has_crashed and pod.machine not in self._crashed:
                    self._crashed.append(pod.machine)

    def _follow(self, lineup: Lineup, pods: list[Pod], live: dict[int, Pod]) -> Status:
        """While a lineup trains. Spares are the coordinator's business."""
        members = {
            pod.machine for pod in pods if self._is_member(pod) and pod.phase in ("Running", "Succeeded")
        }
        members -= self.ends.keys()
        is_short = 0 not in members or len(members) < self._spec.num_nodes
        has_dissolved = 0 in live and self._is_member(live[0]) and self._is_waiting(live[0])
        if not (is_short or has_dissolved):
            return Status("running", failed_machines=tuple(self._crashed))
        if len(self._crashed) > self._options.spare_nodes or not self._may_regroup():
            # A main node that is still there has a verdict to give and to store.
            return (
                self._failed()
                if has_dissolved or 0 not in members
                else replace(self._failed(), state="running")
            )
        self._regrouping_since = self._stuck_at = time.monotonic()
        replace(lineup, is_over=True).publish(self._records)
        return Status("starting", "replacing a pod")

    def _restarts(self) -> int:
        assert self.lineup
        return max(self.lineup.restarts, int((self._records.get(PROGRESS) or {}).get("restarts", 0)))

    def _may_regroup(self) -> bool:
        """A task that has been stored cannot be run again in the same attempt."""
        tasks = (self._records.task(node, "r") for node in range(self._spec.num_nodes))
        return self._restarts() < self._options.max_restarts and not any(map(internals.is_done, tasks))

    def _form(self, ready: dict[int, Pod], now: float) -> Status:
        uids = [
            ready[machine].uid if machine in ready else None for machine in range(self._spec.num_machines)
        ]
        lineup = Lineup(self._job_name, uids, str(ready[0].ip), 0, now, [])
        if last := self.lineup:
            if not self._may_regroup():
                return self._failed()
            restarts, progress = self._restarts() + 1, self._records.get(PROGRESS) or {}
            news = [
                f"Replaced node {machine} by pod {ready[machine].name}: {end.summary}"
                for machine, end in self.ends.items()
                if machine in ready and machine < self._spec.num_nodes
            ]
            lineup = replace(
                lineup,
                launch_id=f"{self._job_name}-{restarts}",
                restarts=restarts,
                began_at=last.began_at,
                replacements=[*dict.fromkeys([*last.replacements, *progress.get("replacements", ())]), *news],
            )
            restarting = f"Restarting all ranks (restart {restarts} of {self._options.max_restarts})"
            self._console.say("\n".join(f"{line.rstrip('.')}." for line in (*news, restarting)))
        lineup.publish(self._records)
        self.lineup, self._regrouping_since = lineup, None
        for since_the_last in (self.ends, self._crashed, self._waiting, self._said):
            since_the_last.clear()
        return Status("running")

    def _wait(self, live: dict[int, Pod], ready: dict[int, Pod], no_pod_because: str) -> Status:
        now, machines = time.monotonic(), range(self._spec.num_machines)
        obstacles = {each: live[each].obstacle if each in live else no_pod_because for each in machines}
        stuck = {machine: why for machine, why in obstacles.items() if why}
        reason = ""
        if is_stuck := 0 in stuck or len(stuck) > self._options.spare_nodes:
            self._stuck_at, why = now, max(stuck.values(), key=len)
            reason = f"{len(stuck)} of {len(machines)} pods cannot start: {why.rstrip('.')}."
            if why not in self._said and now - (self._regrouping_since or self._submitted_at) > 1:
                self._said.add(why)
                self._console.say(f"Waiting for Kubernetes. {reason}")
        late = name_all("pod", [machine for machine in machines if machine not in ready] or [0])
        if self._regrouping_since is not None:
            limit = self._options.queue_timeout or self._options.start_timeout
            if is_stuck and now - self._regrouping_since > limit:
                lost = next(iter(self.ends.values()), Failure("lost", "a node was lost"))
                details = f"No pod took its place within {limit:g} s. {reason}"
                return self._failed(replace(lost, details=details))
        elif is_stuck:
            return Status("queued", reason, queued_for=now - self._submitted_at)
        if now - self._stuck_at > self._options.start_timeout:
            summary = (
                f"{late} did not start within start_timeout, {self._options.start_timeout:g} s. If the image "
                "is large, raise it. `kubectl describe pod` shows a volume that cannot be mounted"
            )
            return self._failed(Failure("setup", summary))
        return Status("starting", reason)
