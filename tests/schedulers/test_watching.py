"""The launcher's loop against a scheduler that follows a script, and a local datastore."""

import errno
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from metaflow_extensions.multinode import internals
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.failure import Failure
from metaflow_extensions.multinode.gang.options import Options
from metaflow_extensions.multinode.gang.spec import GangSpec, StepSpec, Tuning
from metaflow_extensions.multinode.schedulers import (
    gang_code,
    inside,
    interrupts,
    joining,
    launcher,
    watching,
)
from metaflow_extensions.multinode.schedulers.interface import Request, Status, Unavailable
from metaflow_extensions.multinode.schedulers.kubernetes.scheduler import KubernetesScheduler
from metaflow_extensions.multinode.schedulers.listing import Entry, Listing, read_entries
from metaflow_extensions.multinode.tasks import checkpoint_places
from metaflow_extensions.multinode.tasks.records import Records

RUNNING, FAILED, SUCCEEDED = Status("running"), Status("failed"), Status("succeeded")
FORGOTTEN = Status("failed", is_forgotten=True)


class Scripted:
    name, outlives_launcher, runs_package = "Script", True, True

    def __init__(self, spec, *script):
        self.spec, self.script, self.stops, self.said, self.connections = spec, list(script), [], [], 0
        self.console = SimpleNamespace(say=self.said.append, repeat=self.said.append, flush=lambda: None)
        self.stop_request = interrupts.StopRequest()
        self.stop_request.sleep = lambda seconds: None
        self.stop, self.end_of, self.submitted = self.stops.append, lambda machine: None, []

    def observe(self):
        if not self.script:
            pytest.fail("it was asked once too often")
        if isinstance(following := self.script.pop(0), Exception):
            raise following
        return following

    def reconnect(self):
        self.connections += 1

    def requests(self):
        return [Request(choice, "p4d", {}) for choice in range(2)]

    def submit(self, request):
        self.submitted.append(f"job-{self.spec.run_id}-{self.spec.attempt}-{request.choice}")
        return self.submitted[-1]

    def handle(self):
        return {}


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "LogTail", lambda *_: None)
    step = StepSpec(
        "F", "train", "join", [], [], "local", str(tmp_path), "local", Options(queue_timeout=5), Tuning()
    )
    return GangSpec(step, "1", "2", "1/start/1", 2)


def follow(scheduler):
    watch = watching.Watch(scheduler, "job", "p4d")
    status = watch.follow(listing := Listing(watch.records, scheduler.console))
    listing.close("failed")
    return status


def store_main_task(spec, is_ok):
    task = Records(spec).task(0, "w")
    task.init_task()
    task.save_artifacts(iter([("_task_ok", is_ok)]))
    task.done()


@pytest.mark.parametrize("error", [GangError("Signature expired"), Unavailable("a proxy"), KeyError("jobs")])
def test_no_error_in_watching_ends_a_job(spec, error):
    scheduler = Scripted(spec, RUNNING, *[error] * 50, SUCCEEDED)
    assert follow(scheduler) == SUCCEEDED
    assert (scheduler.stops, scheduler.connections, len(scheduler.said)) == ([], 50, 1)
    assert error.args[0] in scheduler.said[0]


def test_another_launcher_knows_that_a_job_was_given_up_for_lack_of_capacity(spec):
    first = Scripted(spec, Status("queued", "no p4d", queued_for=6), interrupts.Stopped("its host is gone"))
    with pytest.raises(interrupts.Stopped):
        follow(first)
    status = follow(Scripted(spec, FAILED))
    assert len(first.stops) == 1 and status.found_no_capacity and "no p4d" in status.interruption.summary


@pytest.mark.parametrize(("is_ok", "expected"), [(True, SUCCEEDED), (False, FORGOTTEN)])
def test_the_datastore_says_how_a_forgotten_job_ended(spec, is_ok, expected):
    store_main_task(spec, is_ok)
    assert follow(Scripted(spec, FORGOTTEN)) == expected


def test_a_gang_that_reports_is_not_taken_for_forgotten(spec):
    Records(spec).put("progress", {"now": time.time()})
    scheduler = Scripted(spec, FORGOTTEN, SUCCEEDED)
    assert follow(scheduler) == SUCCEEDED and "Check your region" in scheduler.said[0]


@pytest.mark.parametrize(
    ("script", "is_asked_to_stop", "fails"),
    [
        ([FAILED], False, False),
        ([Status("running", is_ending=True), FAILED], False, False),
        ([RUNNING, RUNNING, FAILED], True, False),
        ([GangError("no such cluster")], True, False),
        ([GangError("offline"), RUNNING, RUNNING, FAILED], False, True),
    ],
    ids=["failed", "terminated", "saving", "unreachable and stopped", "fails later"],
)
def test_resume_starts_anew_after_a_gang_that_was_ending_and_fails_with_one_that_it_joined(
    spec, monkeypatch, script, is_asked_to_stop, fails
):
    monkeypatch.setattr(watching.conclusion, "announce", lambda *_: None)
    if is_asked_to_stop:
        Records(spec).request_stop("enough")
    scheduler, resumed = (
        Scripted(spec, *script),
        GangSpec(spec.step, "7", "8", "7/start/1", 2, origin_run_id="1"),
    )
    result = joining.join(joining.Job("", spec, "job", "p4d", {}), scheduler, resumed, [])
    assert isinstance(result and result.failure, Failure) == fails
    assert scheduler.script == scheduler.stops == []


@pytest.fixture
def resumed(spec, monkeypatch):
    monkeypatch.setattr(watching.conclusion, "announce", lambda *_: None)
    monkeypatch.setattr(Records, "download_local_metadata", lambda _: None)
    monkeypatch.setattr(launcher, "_may_have_earlier_job", lambda spec: spec.attempt or spec.origin_run_id)
    monkeypatch.setattr(internals, "foreach_position", lambda *_: [])
    checkpoint_places.record_origin(Records(spec).datastore, "7", "train", "1", [()])
    return GangSpec(spec.step, "7", "8", "7/start/1", 2, origin_run_id="1")


FLOW = """
class F(FlowSpec):
    @step
    def train(self):
        fit(rate=1)

    @step
    def join(self):
        plot()
"""


@pytest.mark.parametrize(
    ("edits", "status", "refused_for"),
    [
        ({"flow.py": FLOW.replace("rate=1", "rate=2")}, RUNNING, "flow.py"),
        ({"flow.py": f"import numpy{FLOW}"}, RUNNING, "flow.py"),
        ({"model.py": "fixed"}, Status("queued"), "model.py"),
        ({"model.py": "fixed"}, SUCCEEDED, None),
        ({"flow.py": FLOW.replace("plot", "show").replace("rate=1)", "rate = 1)  # why")}, RUNNING, None),
        ({"notes.py": "new"}, RUNNING, None),
    ],
    ids=["its step", "the flow's top", "a module", "finished", "a comment and another step", "a new file"],
)
def test_resume_leaves_a_gang_running_whose_code_has_changed(
    spec, resumed, tmp_path, monkeypatch, edits, status, refused_for
):
    def code(files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return gang_code.digests([(tmp_path / name, name) for name in files], "flow.py", {"join"})

    monkeypatch.setattr(joining, "copy_tasks", Mock())
    files, scheduler = {"flow.py": FLOW, "model.py": "bug"}, Scripted(spec, status, SUCCEEDED)
    changed = gang_code.changed(code(files), code(files | edits))
    result = joining.join(joining.Job("", spec, "job", "p4d", {}), scheduler, resumed, changed)
    if refused_for:
        assert f"older {refused_for}. " in scheduler.said[0] and "`multinode stop 1`" in scheduler.said[0]
    assert (bool(result.failure), result.may_retry) == (bool(refused_for), not refused_for)
    assert scheduler.stops == []


def launch(spec, *script):
    result = launcher.run_attempt(scheduler := Scripted(spec, *script))
    return len(scheduler.submitted), result


@pytest.mark.parametrize("order", [1, -1], ids=["the first run", "the resumed run"])
def test_of_two_runs_that_watched_a_job_only_the_quicker_retries(spec, resumed, order):
    launch(spec, FAILED)
    quick, slow = [replace(each, attempt=1) for each in (spec, resumed)][::order]
    with pytest.raises(interrupts.Stopped), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scripted, "submit", Mock(side_effect=interrupts.Stopped("during its delay")))
        launch(quick)
    jobs, result = launch(slow)
    assert (jobs, result.may_retry) == (0, False) and f"run {quick.run_id} has" in result.failure.summary
    assert [each.state for each in read_entries(Records(spec).datastore, {slow.run_id})] == ["stopped"]
    assert launch(quick, SUCCEEDED) == (1, watching.Result(None))


def test_a_person_may_resume_a_gang_that_another_run_has_carried_on_from(spec, resumed):
    launch(spec, FAILED)
    assert joining.give_way(Records(spec, "job-1-0-0"), replace(spec, run_id="5"), None) is None
    assert launch(resumed, SUCCEEDED) == (1, watching.Result(None))


def test_of_two_runs_that_watched_a_job_only_one_tries_the_next_machines(spec, resumed):
    dry, job = Status("failed", found_no_capacity=True), joining.Job("", spec, "job-1-0-0", "p4d", {})
    assert joining.join(job, Scripted(spec, Status("queued"), dry), resumed, []) is None
    jobs, result = launch(spec, dry)
    assert (jobs, result.may_retry) == (1, False)


def test_a_launcher_on_kubernetes_that_sees_its_job_end_leaves_the_next_attempts_alone(spec):
    scheduler, deleted = KubernetesScheduler(spec, {}, None, None), []
    scheduler.attach("attempt-0", "p4d", {"namespace": "default", "time_limit": 60})
    scheduler._api = SimpleNamespace(
        now=0,
        job=lambda name: None,
        find=lambda kind, **_: [{"metadata": {"name": "attempt-1"}}] if kind == "jobs" else [],
        delete=lambda *what: deleted.append(what),
    )
    assert scheduler.observe().state == "failed" and deleted == []


@pytest.mark.parametrize(
    ("launcher_age", "gang_age", "is_ok", "state", "is_watched"),
    [
        (5, 1, None, "running", True),
        (9000, 1, None, "running", False),
        (9000, 9000, None, "unknown", False),
        (9000, 9000, True, "succeeded", False),
        (9000, 9000, False, "failed", False),
    ],
)
def test_status_of_a_gang_whose_launcher_is_silent(spec, launcher_age, gang_age, is_ok, state, is_watched):
    Records(spec).put("progress", {"now": time.time() - gang_age})
    if is_ok is not None:
        store_main_task(spec, is_ok)
    entry = Entry("1", "train", "2", 0, 2, 0, "running", "", 0, time.time() - launcher_age)
    status = inside.ListedGang(
        internals.open_datastore("F", "local", spec.step.datastore_root), entry
    ).status()
    assert (status["state"], status["is_watched"]) == (state, is_watched)
    assert ("`resume --origin-run-id 1`" in status["reason"]) != is_watched


def test_the_commands_write_what_a_gang_of_the_first_release_can_read(spec):
    (records := Records(spec)).request_stop("enough")
    records.put(inside.QUESTION, "which?")
    written = records.task(0, "r").load_metadata(["multinode_stop.json", "multinode_question.json"])
    assert list(written.values()) == [{"version": 1, "value": "enough"}, {"version": 1, "value": "which?"}]


def test_a_resume_from_an_earlier_step_can_point_out_the_gang_that_it_leaves(spec):
    (listing := Listing(records := Records(spec), None)).post("running")
    listing.leave()
    assert [gang.name for gang in inside.unwatched_gangs(records.datastore, "1", "train")] == ["1/train/2"]
    store_main_task(spec, is_ok=True)
    assert inside.unwatched_gangs(records.datastore, "1", "train") == []


@pytest.mark.parametrize(
    ("first", "is_lost"),
    [(BrokenPipeError(errno.EPIPE, ""), True), (OSError(errno.EIO, ""), True), (KeyboardInterrupt(), False)],
)
def test_ctrl_c_that_also_ends_a_pipes_reader_is_no_lost_terminal(first, is_lost):
    error = BrokenPipeError(errno.EPIPE, "")
    error.__context__ = first
    assert interrupts.is_lost_terminal(error) == is_lost
