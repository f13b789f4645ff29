"""Creates the gang's Job, sets its deadline, and deletes it."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

from ... import internals
from ...gang.failure import TIMEOUT_EXCEPTION, Failure
from ...gang.options import Options
from ...gang.plain import Json
from ...gang.spec import GangSpec, Hardware, Supply
from ...tasks.logs.console import Console
from ...tasks.records import Records
from ..containers import store_instructions
from ..interface import Configure, Request, Scheduler, Status
from ..interrupts import StopRequest
from ..joining import carried_on_by, successor
from ..steps import retry_delay
from . import examination, kueue, manifest
from .api import KubernetesApi
from .pod_watch import PodWatch
from .pods import Pod

RENEW_BELOW = manifest.IDLE_SECONDS - 30
# A kubelet that is well removes a pod by the end of its grace.
OVERDUE_SECONDS = 120
ENDED_FROM_OUTSIDE = Failure("stopped", "the gang's Job was deleted or emptied from outside")


class KubernetesScheduler(Scheduler):
    """`config` has the manifest's `choices`, the `time_limit` and the `delay` before a retry."""

    name = "Kubernetes"
    outlives_launcher = runs_package = needs_s3 = True
    supply = Supply(brings_new=True)
    how_to_stop_by_hand = "delete it with `kubectl delete job`"
    planner, doctor = f"{__package__}.examination", f"{__package__}.examination:examine"

    def __init__(self, spec: GangSpec, config: Json, console: Console, stop: StopRequest) -> None:
        super().__init__(spec, config, console, stop)
        self._api = KubernetesApi(config["choices"][0]["manifest"]["metadata"]["namespace"] if config else "")
        self._time_limit: float = config.get("time_limit", 0)
        self._selector = f"{manifest.GANG_LABEL}={manifest.gang_label(spec)}"
        self._job_name = self._stop_reason = ""
        self._final: Status | None = None
        self._manifest: Json | None = None  # unless the Job is another launcher's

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
        name = str(request.body["metadata"]["name"])
        # An earlier attempt whose launcher was killed may still hold the GPUs, and write checkpoints.
        while self._delete_jobs(lambda job: job != name):
            self.stop_request.pause(1)
        spec = replace(
            self.spec,
            # The coordinator keeps the time. A pod's own deadline would count its wait for the others.
            step=replace(self.spec.step, timeout=self._time_limit),
            hardware=Hardware(**self.config["choices"][request.choice]["hardware"]),
            submitted_at=self._api.now,
            price=self.config["choices"][request.choice].get("price"),
        )
        records, job = Records(spec, name), copy.deepcopy(request.body)
        manifest.with_instructions(
            job, store_instructions(records.datastore, {"spec": asdict(spec), "job": name})
        )
        self.stop_request.pause(0)
        action = "Created" if self._api.create("jobs", job) else "Found"
        self.console.say(f"{action} Kubernetes Job {name}: {spec.num_machines} x {request.machines}.")
        self._manifest = job
        self._follow(name)
        return name

    def handle(self) -> Json:
        return {"namespace": self._api.namespace, "time_limit": self._time_limit}

    def attach(self, job_id: str, machines: str, handle: Json) -> None:
        self._api.namespace, self._time_limit = handle["namespace"], handle["time_limit"]
        self._follow(job_id)

    def reconnect(self) -> None:
        self._api.reconnect()
        internals.reconnect(self._records.datastore)

    def observe(self) -> Status:
        if self._final is None:
            if (status := self._look()).is_forgotten and not self._job:
                return status  # It may be in another cluster, so this is not final.
            if not status.has_ended:
                return status
            self._final = status
        # Ranks may still be saving, which the next attempt must not overtake.
        is_ending = self._delete_own_job()
        return replace(self._final, state="running", is_ending=True) if is_ending else self._final

    def stop(self, reason: str) -> None:
        self._stop_reason = self._stop_reason or reason
        self._delete_jobs(lambda _: True)

    def end_of(self, machine: int) -> Failure | None:
        return self._watch.ends.get(machine)

    def _follow(self, name: str) -> None:
        self._job_name, self._stop_reason, self._final = name, "", None
        self._policy_owners: dict[str, str] | None = None
        self._records = Records(self.spec, name)
        self._watch = PodWatch(self._records, self.console, self._set_last_deadline)
        self._seen_at, self._has_lapsed = self._api.now, False

    def _look(self) -> Status:
        self._job = job = self._api.job(self._job_name) or {}
        pods = [pod for pod in self._pods() if pod.job == self._job_name]
        if self._stop_reason:
            return Status("failed")
        conditions = {
            each["type"]: each.get("reason") for each in job.get("status", {}).get("conditions", ())
        }
        is_late = "DeadlineExceeded" in conditions.values()
        is_forgotten = not job and not pods and self._api.now - self._seen_at > manifest.IDLE_SECONDS
        if self._has_lapsed or ((is_late or is_forgotten) and self._manifest and not self._watch.is_placed):
            return self._queue_again()
        if is_forgotten:
            return Status("failed", is_forgotten=True)
        # `kubernetes kill` sets the parallelism to 0.
        if not job or "deletionTimestamp" in job["metadata"] or job["spec"]["parallelism"] == 0:
            return Status("failed", interruption=ENDED_FROM_OUTSIDE, may_retry=False)
        if is_late:
            summary = f"Kubernetes ended the Job, since it had outlasted {self._time_limit:g} s (@timeout)"
            return Status(
                "failed", interruption=Failure("timeout", summary, exception_type=TIMEOUT_EXCEPTION)
            )
        self._seen_at = self._api.now
        self._close_ports(job, pods)
        if not self._watch.is_placed and job["spec"]["activeDeadlineSeconds"] - self._age() < RENEW_BELOW:
            self._api.set_deadline(self._job_name, self._age() + manifest.IDLE_SECONDS)
        status = self._watch.review(job, pods, self._why_no_pod(job, pods))
        return (
            Status("failed", is_forgotten=True)
            if "Complete" in conditions and not status.has_ended
            else status
        )

    def _queue_again(self) -> Status:
        """The cluster has ended a Job that was still waiting, while this launcher was out of touch."""
        assert self._manifest
        if other := successor(self._records):
            return Status("failed", interruption=carried_on_by(other), may_retry=False)
        self._has_lapsed = True
        if not self._delete_own_job():
            self._api.create("jobs", self._manifest)
            self.console.say(f"Created Kubernetes Job {self._job_name} again, after its wait had lapsed.")
            self._follow(self._job_name)
        return Status("queued")

    def _age(self) -> int:
        """As the Job's deadline counts it."""
        started = self._job["status"].get("startTime")
        return max(int(self._api.seconds_since(started)), 0) if started else 0

    def _set_last_deadline(self) -> None:
        """Later than the gang's own limit, which starts when all nodes have checked in."""
        grace = self._job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
        limit = self.spec.step.options.start_timeout + self._time_limit + grace
        self._api.set_deadline(self._job_name, self._age() + int(limit))

    def _close_ports(self, job: Json, pods: list[Pod]) -> None:
        """Comes before each review, since a pod opens no port until a review has found the gang placed."""
        owners = {pod.name: pod.uid for pod in pods if not pod.has_ended}
        if self._policy_owners is None or not owners.items() <= self._policy_owners.items():
            self._api.create_or_update("networkpolicies", manifest.owned_policy(job, owners))
            self._policy_owners = owners

    def _why_no_pod(self, job: Json, pods: list[Pod]) -> str:
        if job["spec"].get("suspend"):
            return kueue.why_suspended(self._api, job)
        if sum(not pod.has_ended for pod in pods) >= self.spec.num_machines:
            return "it is about to be replaced"
        selector = f"involvedObject.uid={job['metadata']['uid']},reason=FailedCreate"
        if not (events := self._api.find("events", fieldSelector=selector)):
            return "the Job has not yet created it"
        # Each try names another pod.
        return str(events[-1]["message"]).rpartition("is forbidden: ")[2]

    def _pods(self) -> list[Pod]:
        pods = list(map(Pod, self._api.find("pods", labelSelector=self._selector)))
        for pod in pods:
            # On a lost node it would stay for five minutes, and then be terminating for good.
            due = pod.described["metadata"].get("deletionTimestamp")
            if pod.is_cut_off or (due and self._api.seconds_since(due) > OVERDUE_SECONDS):
                self._api.delete("pods", pod.name, gracePeriodSeconds="0")
            elif pod.is_kept_by_sidecar and not (pod.has_succeeded or due):
                self._api.delete("pods", pod.name)  # The Job replaces only a pod that has ended as a whole.
        return pods

    def _delete_own_job(self) -> bool:
        """Another launcher that watched it may have started the gang's next one by now."""
        return self._delete_jobs(lambda job: job == self._job_name)

    def _delete_jobs(self, is_meant: Callable[[str], bool]) -> bool:
        """Among those of all of the gang's attempts, by name. True until their pods are gone."""
        for job in self._api.find("jobs", labelSelector=self._selector):
            if is_meant(job["metadata"]["name"]):
                self._api.delete("jobs", job["metadata"]["name"])
        return any(
            is_meant(pod.job) and not (pod.is_cut_off or pod.is_kept_by_sidecar) for pod in self._pods()
        )
