"""Takes each job through Batch's states, in a thread of its own."""

import random
import threading
import traceback
import uuid
from collections.abc import Callable

from ..containers.agent import Agent, ContainerSpec
from ..faults import FaultTable
from . import capacity, rules, submission
from .job import WAITING, BatchJob, BatchNode, LogStream, Placement

_STATE_SECONDS = 0.02
_CHILD_DELAY_SECONDS = (0.1, 0.6)
# Queues, compute environments and the clock change without a notification.
_RECHECK_SECONDS = 0.2
_FAILED_BOOTSTRAP = ["sh", "-c", "echo 'The sandbox failed the bootstrap of this node.'; exit 1"]


class Scheduler:
    """`changed` guards all jobs, and is notified of every change to them and of their output."""

    def __init__(self, agent: Agent, faults: FaultTable, stop_wait: float) -> None:
        self.changed = threading.Condition()
        self.jobs: dict[str, BatchJob] = {}
        self.agent = agent
        self.faults = faults
        self._stop_wait = stop_wait

    @property
    def stop_wait(self) -> float:
        return self.faults.value("stop_wait", self._stop_wait)

    def submit(self, job: BatchJob) -> None:
        with self.changed:
            self.jobs[job.id] = job
            threading.Thread(target=_JobRun(self, job).run, daemon=True).start()
            self.changed.notify_all()

    def has_ended(self, job_id: str) -> bool:
        with self.changed:
            return job_id not in self.jobs or self.jobs[job_id].ended

    def stop(self, job: BatchJob, reason: str, *, cancel: bool = False) -> None:
        """TerminateJob, or CancelJob, which does nothing to a job that is starting."""
        with self.changed:
            if job.ended or (cancel and job.status not in WAITING):
                return
            job.stop_reason = job.stop_reason or reason
            job.cancelled |= cancel
            job.terminated |= not cancel
            self.changed.notify_all()

    def clear(self) -> None:
        """Kill every job, without the stop wait, and forget it."""
        with self.changed:
            # A dying job may yet submit another.
            while running := [job for job in self.jobs.values() if not job.ended]:
                for job in running:
                    job.kill_now = True
                    job.stop_reason = job.stop_reason or "The sandbox was reset."
                self.changed.notify_all()
                self.changed.wait_for(lambda: all(job.ended for job in running))
            self.jobs.clear()


class _JobRun:
    """One job's life. Holds the scheduler's lock except while it waits."""

    def __init__(self, scheduler: Scheduler, job: BatchJob) -> None:
        self._scheduler = scheduler
        self._changed = scheduler.changed
        self._faults = scheduler.faults
        self._job = job

    def run(self) -> None:
        job = self._job
        with self._changed:
            try:
                status, reason = self._run_attempts()
            except Exception as error:
                traceback.print_exc()
                status, reason = "FAILED", f"The sandbox could not run the job: {error}"
                job.kill_now = True
                self._stop_nodes(reason)
            job.placement = None
            job.move(status, reason)
            self._changed.notify_all()

    def _run_attempts(self) -> tuple[str, str | None]:
        job = self._job
        self._linger()
        self._enter("PENDING")
        while self._enter("RUNNABLE") and self._find_capacity() and self._enter("STARTING"):
            if refusal := submission.late_refusal(job):
                return "FAILED", refusal
            main = self._run_attempt()
            if job.stop_reason is None and not self._retries(main):
                return main.status, main.reason
            job.placement = None
        return "FAILED", job.stop_reason

    def _enter(self, status: str) -> bool:
        """Move to a state and stay while the job is held there. False if the job is to stop."""
        if self._job.stop_reason is None:
            self._job.move(status)
            self._changed.notify_all()
            self._linger()
        return self._job.stop_reason is None

    def _linger(self) -> None:
        job = self._job
        self._changed.wait_for(lambda: job.stop_reason is not None, _STATE_SECONDS)
        self._wait(lambda: job.stop_reason is not None or not self._faults.take("hold", job.status, job.name))

    def _wait(self, condition: Callable[[], object]) -> None:
        while not self._changed.wait_for(condition, _RECHECK_SECONDS):
            pass

    def _find_capacity(self) -> bool:
        job = self._job
        since = job.clock()
        while job.stop_reason is None:
            outcome = capacity.place(job, self._scheduler.jobs.values(), self._faults)
            if isinstance(outcome, Placement):
                job.placement = outcome
                return True
            if job.reason != outcome:
                job.reason = outcome
                self._changed.notify_all()
            for limit in job.queue.get("jobStateTimeLimitActions", []):
                if (outcome or "").startswith(limit["reason"]) and job.clock() - since >= limit[
                    "maxTimeSeconds"
                ]:
                    reason = f"Canceled by JobStateTimeLimit action due to reason: {limit['reason']}"
                    self._scheduler.stop(job, reason, cancel=True)
            self._changed.wait_for(lambda: job.stop_reason is not None, _RECHECK_SECONDS)
        return False

    def _run_attempt(self) -> BatchNode:
        """Run the nodes until the main one has ended, and return it."""
        job = self._job
        prefix = f"{job.definition['jobDefinitionName']}/default/"
        attempt = len(job.attempts) + 1
        job.attempts.append(
            [
                BatchNode(index=index, attempt=attempt, properties=each, log_stream=prefix + uuid.uuid4().hex)
                for index, each in enumerate(job.containers)
            ]
        )
        main = job.nodes[job.main_index]
        self._start(main)
        job.move("RUNNING")
        started = job.clock()
        due = {node: random.uniform(*_CHILD_DELAY_SECONDS) for node in job.nodes if node is not main}
        limit = job.setting("timeout").get("attemptDurationSeconds", float("inf"))
        while not main.ended and job.stop_reason is None:
            elapsed = job.clock() - started
            if elapsed >= limit:
                job.stop_reason = "Job attempt duration exceeded timeout"
                break
            for node in sorted(due, key=due.__getitem__):
                if due[node] <= elapsed and not self._faults.take("never_start", str(node.index), job.name):
                    del due[node]
                    self._start(node)
            self._changed.wait(_STATE_SECONDS if due else _RECHECK_SECONDS)
        self._stop_nodes(job.stop_reason or "Main node exited")
        return main

    def _start(self, node: BatchNode) -> None:
        job = self._job
        parameters = {f"Ref::{name}": value for name, value in job.parameters.items()}
        command = [parameters.get(word, word) for word in node.properties.get("command", [])] or ["true"]
        if job.multinode and self._faults.take("fail_bootstrap", str(node.index), job.name):
            command = _FAILED_BOOTSTRAP
        stream = LogStream(job.region, node.properties, node.log_stream)
        node.container = self._scheduler.agent.launch(
            ContainerSpec(
                name=f"{job.id[:8]}-{node.attempt}-{node.index}",
                image=node.properties["image"],
                command=command,
                variables=_variables(job, node),
                role=node.properties.get("jobRoleArn"),
                job_id=job.id,
                region=job.region,
                log_stream=node.log_stream,
            )
        )
        node.move("RUNNING")
        threading.Thread(target=self._follow, args=(node, stream), daemon=True).start()
        self._changed.notify_all()

    def _follow(self, node: BatchNode, stream: LogStream) -> None:
        def on_lines(lines: list[str]) -> None:
            stream.write(lines)
            with self._changed:
                self._changed.notify_all()

        assert node.container
        exit_code = node.container.follow(on_lines)
        with self._changed:
            node.container.kill()
            node.container.link.close()
            if node.host_lost:
                node.move("FAILED", f"Host EC2 (instance {node.instance_id}) terminated.")
            else:
                node.exit_code = exit_code
                # A node that was stopped already has its reason, and fails whatever its status.
                status = "FAILED" if exit_code or node.reason else "SUCCEEDED"
                node.move(status, node.reason or "Essential container in task exited")
            self._changed.notify_all()

    def _stop_nodes(self, reason: str) -> None:
        job = self._job
        running = []
        for node in job.nodes:
            if node.container is None:
                node.move("FAILED", reason)
            elif not node.ended:
                node.reason = reason
                running.append(node.container)
                has_init = node.properties.get("linuxParameters", {}).get("initProcessEnabled")
                as_pid_1 = self._faults.take("ignore_unhandled_sigterm") and not has_init
                if not job.kill_now and (not as_pid_1 or node.container.handles_sigterm()):
                    node.container.terminate()

        def all_ended() -> bool:
            return all(node.ended for node in job.nodes)

        self._changed.wait_for(lambda: all_ended() or job.kill_now, self._scheduler.stop_wait)
        for container in running:
            container.kill()
        self._changed.wait_for(all_ended)

    def _retries(self, main: BatchNode) -> bool:
        strategy = self._job.setting("retryStrategy")
        if main.status == "SUCCEEDED" or main.attempt >= strategy.get("attempts", 1):
            return False
        facts = {"onStatusReason": main.reason or "", "onReason": "", "onExitCode": str(main.exit_code or "")}
        for condition in strategy.get("evaluateOnExit", []):
            if all(
                rules.matches(fact, condition[field]) for field, fact in facts.items() if field in condition
            ):
                return bool(condition["action"].upper() == "RETRY")
        return True


def _variables(job: BatchJob, node: BatchNode) -> dict[str, str]:
    assert job.placement
    variables = {each["name"]: each.get("value", "") for each in node.properties.get("environment", [])} | {
        "AWS_BATCH_JOB_ID": job.id,
        "AWS_BATCH_JOB_ATTEMPT": str(node.attempt),
        "AWS_BATCH_CE_NAME": job.placement.environment,
        "AWS_BATCH_JQ_NAME": job.queue["jobQueueName"],
    }
    if job.multinode:
        variables |= {
            "AWS_BATCH_JOB_ID": f"{job.id}#{node.index}",
            "AWS_BATCH_JOB_NODE_INDEX": str(node.index),
            "AWS_BATCH_JOB_NUM_NODES": str(len(job.nodes)),
            "AWS_BATCH_JOB_MAIN_NODE_INDEX": str(job.main_index),
        }
        main = job.nodes[job.main_index]
        if node is not main and main.container:
            variables["AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"] = main.container.link.address
    return variables
