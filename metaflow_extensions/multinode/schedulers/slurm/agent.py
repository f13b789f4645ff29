"""The task on each of a job's nodes. The agents requeue or cancel the job, so that it needs no launcher.

Run as `python -m ...agent "START END" ADDRESS...`.
"""

import math
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace

from ...gang.control.reporter import PROGRESS
from ...gang.errors import GangError, OutageError
from ...gang.plain import Json, revive
from ...gang.spec import GangSpec, Past
from ...tasks.records import Records
from ..hosts.agent import Agent, unpacked
from ..hosts.fleet import HALT, Fleet
from ..interface import Unavailable
from ..watching import WIND_UP_SECONDS
from . import commands, laps
from .script import REPORTED

# Lightning, JAX and many scripts would take a rank's place in the gang from these.
OF_TASKS = re.compile(
    r"PMIX?_|SLURM_(NTASKS|NPROCS|PROCID|LOCALID|NODEID|GTIDS|TASK|STEP|SRUN|LAUNCH|NNODES|JOB_NUM_NODES"
    r"|(JOB_)?NODELIST)"
)
PATIENCE = 60.0  # seconds, for a controller that is busy when it takes the nodes back
NO_TOOL = "the job has GPUs, but there is no nvidia-smi on the PATH"
DRIVERS = ("/dev/nvidiactl", "/dev/kfd")  # NVIDIA's and AMD's


class SlurmAgent(Agent):
    def __init__(
        self, spec: GangSpec, launch_id: str, machine: int, peers: Sequence[str], order: Json
    ) -> None:
        super().__init__(spec, launch_id, machine, peers, {"slurm-job-id": launch_id.partition("+")[0]})
        self._order, self._lap = order, laps.lap_of(launch_id)
        self._ends_at = sum(spec.job_time_limit or [math.inf])
        self._is_signalled = self._had_grace = False
        self._reviewing = threading.Lock()

    def run(self) -> bool:
        threading.Thread(target=self._watch_clock, daemon=True).start()
        has_succeeded = super().run()
        self._see_job_out()
        return has_succeeded

    def on_signal(self, reason: str) -> None:
        self._is_signalled = True
        super().on_signal(reason)

    def before_storing(self) -> None:
        node = self.runner.nodes[self.machine]
        if self.records.failure() or self.records.failure(node):
            self.after_failure()

    def after_failure(self) -> None:
        if reason := self._review():
            self.runner.request_stop(reason)

    def _job(self) -> commands.Job | None:
        """None if Slurm has forgotten it or does not answer, as it never will to a node that is cut off."""
        give_up_at = time.monotonic() + (PATIENCE if self._is_signalled else 0)
        while True:
            try:
                found = commands.jobs(self._order["name"])
                break
            except Unavailable:
                if time.monotonic() > give_up_at:
                    return None
                time.sleep(2)
        job = next((each for each in found if each.id == self.records.job_id), None)
        if job and job.state == "RUNNING" and job.restarts == self._lap:
            self._ends_at = job.ends_at or math.inf
            self._had_grace |= job.is_preempted
        return job

    def _review(self) -> str | None:
        """Why the job is to run again, which is then recorded."""
        records = self.records
        with self._reviewing:
            if records.get(HALT) or records.stop_request() or records.is_closed():
                return None
            if reason := records.why_paused():
                return reason
            verdict = records.failure()
            is_lost = verdict and verdict.kind == "lost" and not self._is_signalled
            reason = None if is_lost else laps.why_interrupted(self._job(), self._lap, verdict, time.time())
            if not reason or records.has_ended():
                return None
            past = _after_lap(records)
            # Ranks that are still saving may yet make progress, which the next lap then finds.
            is_saving = self._is_signalled and not verdict
            if not is_saving and (last := laps.fruitless(past, self._order["max_idle_laps"])):
                records.put(laps.FRUITLESS, asdict(last))
                return None
            records.pause(reason)
            return reason

    def _watch_clock(self) -> None:
        has_asked = False
        while True:
            time.sleep(0.25)
            with suppress(Exception):
                if self._is_signalled and not has_asked:  # A preemption brings the end forward.
                    has_asked, job = True, self._job()
                    if job and job.state != "RUNNING":
                        self._ends_at = 0
                if time.time() >= self._ends_at - laps.LAST_SECONDS:
                    if self._review():
                        self._requeue()
                    time.sleep(10)

    def _requeue(self) -> None:
        """Not a job that somebody has cancelled, which looks like any other that is ending."""
        if (job := self._job()) and job.restarts == self._lap:
            was_ended_by_slurm = job.reason == "TimeLimit" or (job.is_preempted and not self._had_grace)
            if job.state == "RUNNING" or was_ended_by_slurm:
                commands.call("scontrol", "requeue", job.id)

    def _see_job_out(self) -> None:
        """The batch script ends the job, but it runs beside machine 0 and is lost with it."""
        records, fleet = self.records, Fleet(self.records)
        own = records.failure(self.runner.nodes.get(self.machine, 0))
        is_closer = self.machine == 0 or bool(own and (own.kind, own.node) == ("lost", 0))
        started, is_overdue = time.monotonic(), False
        while not (is_overdue or records.is_closed()):
            fleet.look() if is_closer else fleet.look(0)
            if (waited := time.monotonic() - started) > WIND_UP_SECONDS and records.failure():
                is_overdue = True
            is_closer = is_closer or is_overdue or 0 in fleet.lost
            if fleet.is_over if is_closer else 0 in fleet.pulses and fleet.pulses[0].is_last:
                break
            time.sleep(min(0.1 + waited / 20, 5))
        with suppress(GangError):  # Another agent was first, or else the launcher says what is wrong.
            if is_closer and not records.is_closed():
                self._close_job(
                    has_stragglers=bool(self.machine or is_overdue or fleet.lost - {*self.spec.absent})
                )
        self.report(is_last=True)

    def _close_job(self, has_stragglers: bool) -> None:
        records = self.records
        if records.why_paused() and not (records.get(HALT) or records.has_ended()):
            if progress := records.get(PROGRESS):
                records.put(PROGRESS, progress | {"phase": "queued"})
            self._requeue()
        elif has_stragglers:
            records.put(HALT, records.get(HALT) or "the gang has ended")
            commands.call("scancel", records.job_id)


def _after_lap(records: Records) -> Past:
    begun = records.get(f"lap_{records.launch_id}")
    return laps.after_lap(revive(Past, begun["past"]), begun["began_at"], records.get(PROGRESS) or {})


def _begin_lap(spec: GangSpec, job_id: str, lap: int, order: Json) -> Past | None:
    """None if the job has nothing left to do."""
    records, past = Records(spec, job_id), Past()
    if records.get(HALT) or records.has_ended() or records.get(laps.FRUITLESS):
        return None
    for earlier in reversed(range(lap)):
        records.move_to(laps.launch_id(job_id, earlier))
        if not records.is_closed():
            records.close()
        if records.get(f"lap_{records.launch_id}"):
            past = _after_lap(records)
            break
    records.move_to(laps.launch_id(job_id, lap))
    # The first agent's account holds, since the main node soon reports anew.
    begun = records.claim(f"lap_{records.launch_id}", {"past": asdict(past), "began_at": time.time()})
    past = revive(Past, begun["past"])
    if last := laps.fruitless(past, order["max_idle_laps"]):
        records.put(laps.FRUITLESS, asdict(last))
        return None
    if records.get(laps.LAUNCH) != records.launch_id:
        records.put(laps.LAUNCH, records.launch_id)
    return past


def check_gpus(environ: Mapping[str, str], drivers: Sequence[str] = DRIVERS) -> str | None:
    """Exits where real GPUs would lie idle. Returns a warning where Slurm's are only names."""
    is_hidden = environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or shutil.which("nvidia-smi", path=environ.get("PATH")):
        return None
    if any(map(os.path.exists, drivers)):
        sys.exit(f"{NO_TOOL}, so the ranks would run on the CPU. Start the run with its folder on your PATH")
    return f"Warning: {NO_TOOL} and no GPU driver, so the ranks run on the CPU."


def main(times: str, *peers: str) -> int:
    with unpacked() as (order, spec):
        env = os.environ
        job_id, lap = env["SLURM_JOB_ID"], int(env.get("SLURM_RESTART_COUNT", 0))
        machine, count = int(env["SLURM_PROCID"]), int(env["SLURM_NTASKS"])
        for name in list(filter(OF_TASKS.match, env)):
            del env[name]
        if not order["has_gpus"]:  # Without cgroups, it would see those of other jobs.
            env.setdefault("CUDA_VISIBLE_DEVICES", "")
        warning = check_gpus(env) if order["has_gpus"] else None
        if (past := _begin_lap(spec, job_id, lap, order)) is None:
            return REPORTED
        spec = replace(spec, past=past, absent=tuple(range(count, spec.num_machines)))
        if found := re.fullmatch(r"(\d+) (\d+)", times):
            spec = replace(spec, job_time_limit=(int(found[1]), int(found[2]) - int(found[1])))
        if lap:
            spec = replace(spec, submitted_at=None)
        agent = SlurmAgent(spec, laps.launch_id(job_id, lap), machine, peers, order)
        if machine == 0 and warning:
            agent.begin_log(warning)
        try:
            return 0 if agent.run() else REPORTED
        except OutageError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
