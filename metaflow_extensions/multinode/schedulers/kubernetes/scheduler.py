"""Creates the gang's Job, keeps it alive, and deletes it."""

import copy
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

from ... import internals
from ...gang.errors import GangError
from ...gang.failure import Failure
from ...gang.options import Options
from ...gang.spec import GangSpec, Hardware, Supply
from ...tasks.logs.console import Console
from ...tasks.records import Records
from ..containers import store_instructions
from ..interface import NO_CAPACITY, Configure, Json, Request, Scheduler, Status
from ..interrupts import StopRequest
from ..steps import retry_delay
from . import examination, manifest
from .api import KubernetesApi
from .pod_watch import PodWatch
from .pods import Pod

RENEWALS_A_LEASE = 10
ENDED_FROM_OUTSIDE = Failure("stopped", "the gang's Job was deleted or emptied from outside")


class KubernetesScheduler(Scheduler):
    """`config` has the manifest's `choices`, the `time_limit` and the `delay` before a retry."""

    name = "Kubernetes"
    is_remote = True
    supply = Supply(brings_new=True)
    how_to_stop_by_hand = "delete it with `kubectl delete job`, or leave it to end when its lease runs out"
    planner, doctor = f"{__package__}.examination", f"{__package__}.examination:examine"

    def __init__(self, spec: GangSpec, config: Json, console: Console, stop: StopRequest) -> None:
        super().__init__(spec, config, console, stop)
        first = config["choices"][0]["manifest"]
        self._api = KubernetesApi(first["metadata"]["namespace"])
        self._lease: int = first["spec"]["activeDeadlineSeconds"]
        self._selector = f"{manifest.GANG_LABEL}={manifest.gang_label(spec)}"
        self._job_name = self._stop_reason = ""
        self._final: Status | None = None

    @staticmethod
    def preflight(step: Any, options: Options, say: Callable[[str], None]) -> Configure:
        examination.refuse_what_cannot_run(step, options)
        decorator = internals.find_decorator(step.decorators, "kubernetes")

        def configure(spec: GangSpec, environ: Mapping[str, str]) -> Json:
            choices = manifest.choices(step, spec, internals.uploaded_package(decorator))
            return {
                "choices": choices,
                "time_limit": decorator.run_time_limit,
                "delay": retry_delay(step, spec),
            }

        return configure

    def requests(self) -> list[Request]:
        return [
            Request(i, each["machines"], each["manifest"]) for i, each in enumerate(self.config["choices"])
        ]

    def submit(self, request: Request) -> str:
        self.wait_before_retry()
        self._request, self._stop_reason, self._final = request, "", None
        self._job_name = name = str(request.body["metadata"]["name"])
        # An earlier attempt whose launcher was killed may still hold the GPUs, and write checkpoints.
        while self._delete_jobs(but=name):
            self.stop_request.pause(1)
        spec = replace(
            self.spec,
            # The coordinator keeps the time. A pod's own deadline would count its wait for the others.
            step=replace(self.spec.step, timeout=self.config["time_limit"]),
            hardware=Hardware(**self.config["choices"][request.choice]["hardware"]),
            submitted_at=self._api.now,
        )
        records, job = Records(spec, name), copy.deepcopy(request.body)
        manifest.with_instructions(
            job, store_instructions(records.datastore, {"spec": asdict(spec), "job": name})
        )
        self.stop_request.pause(0)
        action = "Created" if self._api.create("jobs", job) else "Found"
        self.console.say(f"{action} Kubernetes Job {name}: {spec.num_machines} x {request.machines}.")
        self._policy_owners: dict[str, str] | None = None
        self._watch = PodWatch(records, self.console)
        threading.Thread(target=self._renew_lease, args=(name,), daemon=True).start()
        return name

    def observe(self) -> Status:
        if self._final is None:
            job = self._api.job(self._job_name)
            pods = [pod for pod in self._pods() if pod.job == self._job_name]
            if job:
                self._close_ports(job, pods)
            status = self._ending(job) or self._watch.review(pods, self._why_no_pod(job, pods))
            if not status.has_ended:
                return status
            self._final = status
        # Ranks may still be saving, which the next attempt must not overtake.
        return replace(self._final, state="running") if self._delete_jobs() else self._final

    def stop(self, reason: str) -> None:
        self._stop_reason = self._stop_reason or reason
        self._delete_jobs()

    def end_of(self, machine: int) -> Failure | None:
        return self._watch.ends.get(machine)

    def _close_ports(self, job: Json, pods: list[Pod]) -> None:
        """Comes before each review, since a pod opens no port until a review has found the gang placed."""
        owners = {pod.name: pod.uid for pod in pods if not pod.has_ended}
        if self._policy_owners is None or not owners.items() <= self._policy_owners.items():
            policy = self.config["choices"][self._request.choice]["network_policy"]
            self._api.create_or_update("networkpolicies", manifest.owned(policy, job, owners))
            self._policy_owners = owners

    def _ending(self, job: Json | None) -> Status | None:
        """If the Job as a whole has been ended."""
        failed = Status("failed")
        if self._stop_reason.startswith(NO_CAPACITY):
            summary = f"no capacity was found for {self._request.machines}: {self._stop_reason}"
            return replace(failed, interruption=Failure("setup", summary), found_no_capacity=True)
        if self._stop_reason:
            return failed
        # `kubernetes kill` sets the parallelism to 0.
        if job is None or "deletionTimestamp" in job["metadata"] or job["spec"]["parallelism"] == 0:
            return replace(failed, interruption=ENDED_FROM_OUTSIDE, may_retry=False)
        if any(each.get("reason") == "DeadlineExceeded" for each in job["status"].get("conditions", ())):
            summary = (
                f"Kubernetes ended the gang, because its launcher was out of touch for {self._lease} s. Keep "
                "this machine awake and connected, or raise METAFLOW_MULTINODE_KUBERNETES_LEASE"
            )
            return replace(failed, interruption=Failure("stopped", summary))
        return None

    def _renew_lease(self, name: str) -> None:
        """In a thread of its own, since `observe` can be held up by the datastore."""
        while name == self._job_name:
            time.sleep(self._lease / RENEWALS_A_LEASE)
            with suppress(GangError):  # `observe` meets the same trouble, and says so.
                if (job := self._api.job(name)) and (started := job["status"].get("startTime")):
                    age = self._api.now - datetime.strptime(started, "%Y-%m-%dT%H:%M:%S%z").timestamp()
                    self._api.set_deadline(name, int(max(age, 0)) + self._lease)

    def _why_no_pod(self, job: Json | None, pods: list[Pod]) -> str:
        if job is None or sum(not pod.has_ended for pod in pods) >= self.spec.num_machines:
            return "it is about to be replaced"
        if job["spec"].get("suspend"):
            return "the Job is suspended until Kueue admits it"
        selector = f"involvedObject.uid={job['metadata']['uid']},reason=FailedCreate"
        if not (events := self._api.find("events", fieldSelector=selector)):
            return "the Job has not yet created it"
        # Each try names another pod.
        return str(events[-1]["message"]).rpartition("is forbidden: ")[2]

    def _pods(self) -> list[Pod]:
        pods = list(map(Pod, self._api.find("pods", labelSelector=self._selector)))
        for pod in pods:
            if pod.is_cut_off:  # It would stay for five minutes, and then be terminating for good.
                self._api.delete("pods", pod.name, gracePeriodSeconds="0")
        return pods

    def _delete_jobs(self, but: str = "") -> bool:
        """Those of all of the gang's attempts. True until their pods are gone."""
        for job in self._api.find("jobs", labelSelector=self._selector):
            if job["metadata"]["name"] != but:
                self._api.delete("jobs", job["metadata"]["name"])
        return any(pod.job != but and not pod.is_cut_off for pod in self._pods())
