from types import SimpleNamespace

import pytest

from metaflow_extensions.multinode.schedulers.batch import status_line


@pytest.fixture
def watch(monkeypatch):
    """Shows a job to one status line at the given seconds, and returns what that said."""
    clock, said = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(status_line, "time", SimpleNamespace(monotonic=lambda: clock.now))
    line = status_line.StatusLine(SimpleNamespace(say=said.append))

    def show(seconds, status, reason=""):
        said.clear()
        for clock.now in seconds:
            line.update({"status": status, "statusReason": reason, "nodeProperties": {"numNodes": 4}})
        return list(said)

    return show


def test_a_change_is_said_at_once_and_a_wait_now_and_then(watch):
    assert watch([1, 2, 31], "RUNNABLE") == [
        f"Waiting for instances (RUNNABLE, {seconds} s, 0 of 4 nodes have checked in)" for seconds in (1, 31)
    ]
    assert watch([32], "STARTING")[0].startswith("The main node is pulling its image (STARTING, 32 s")
    assert watch([300, 900, 9000], "RUNNING") == ["The main node is running (RUNNING, 5 min)"]


def test_a_wait_of_a_day_does_not_fill_the_log(watch):
    said = watch(range(0, 86400, 10), "RUNNABLE")
    assert 24 < len(said) < 350
    assert "23 h 5" in said[-1]


def test_a_long_wait_without_a_reason_points_to_the_doctor(watch):
    early, late = watch([0, 601], "RUNNABLE")
    assert "doctor" not in early and "Run `metaflow multinode doctor`" in late


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY - Service cannot", "EC2 has no such instances"),
        ("MISCONFIGURATION:COMPUTE_ENVIRONMENT_MAX_RESOURCE - CE(s)", "raise maxvCpus"),
        ("Canceled due to reason: MISCONFIGURATION:JOB_RESOURCE_REQUIREMENT", "ask for less"),
        ("MISCONFIGURATION:SERVICE_ROLE_PERMISSIONS", "service-linked role"),
        ("MISCONFIGURATION:EC2_INSTANCE_CONFIGURATION_UNSUPPORTED", "EC2 refuses the instance type"),
        ("ACTION_REQUIRED - CE(s) associated with the job queue are invalid.", "until someone repairs them"),
        ("UNDETERMINED - Batch job is blocked", "Batch cannot tell why"),
        ("Something new", "in): Something new"),
    ],
)
def test_batchs_reason_comes_in_plain_words_and_its_own(watch, reason, words):
    (line,) = watch([0], "RUNNABLE", reason)
    assert words in line and line.endswith(reason)
