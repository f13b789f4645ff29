"""The launcher's loop against a scheduler that follows a script, and a local datastore."""

import errno
import time
from types import SimpleNamespace

import pytest

from metaflow_extensions.multinode import internals
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.failure import Failure
from metaflow_extensions.multinode.gang.options import Options
from metaflow_extensions.multinode.gang.spec import GangSpec, StepSpec, Tuning
from metaflow_extensions.multinode.schedulers import inside, interrupts, joining, watching
from metaflow_extensions.multinode.schedulers.interface import Status, Unavailable
from metaflow_extensions.multinode.schedulers.listing import Entry, Listing
from metaflow_extensions.multinode.tasks.records import Records

RUNNING, FAILED, SUCCEEDED = Status("running"), Status("failed"), Status("succeeded")
FORGOTTEN = Status("failed", is_forgotten=True)


class Scripted:
    name, is_remote = "Script", True

    def __init__(self, spec, *script):
        self.spec, self.script, self.stops, self.said, self.connections = spec, list(script), [], [], 0
        self.console = SimpleNamespace(say=self.said.append, repeat=self.said.append, flush=lambda: None)
        self.stop_request = interrupts.StopRequest()
        self.stop_request.sleep = lambda seconds: None
        self.stop, self.end_of = self.stops.append, lambda machine: None

    def observe(self):
        if not self.script:
            pytest.fail("it was asked once too often")
        if isinstance(following := self.script.pop(0), Exception):
            raise following
        return following

    def reconnect(self):
        self.connections += 1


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
    result = joining.join(joining.Job("", spec, "job", "p4d", {}), scheduler, resumed)
    assert isinstance(result and result.failure, Failure) == fails
    assert scheduler.script == scheduler.stops == []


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


@pytest.mark.parametrize(
    ("first", "is_lost"),
    [(BrokenPipeError(errno.EPIPE, ""), True), (OSError(errno.EIO, ""), True), (KeyboardInterrupt(), False)],
)
def test_ctrl_c_that_also_ends_a_pipes_reader_is_no_lost_terminal(first, is_lost):
    error = BrokenPipeError(errno.EPIPE, "")
    error.__context__ = first
    assert interrupts.is_lost_terminal(error) == is_lost
