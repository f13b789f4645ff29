"""What is read from the flight recorder. These dumps stand for NCCL's, which a CPU build lacks."""

import sys

import pytest

from metaflow_extensions.multinode.frameworks.torch import torch_activity, torch_trails


def recorder(enqueued, completed, *entries, started=-1):
    counters = {"enqueued": enqueued, "started": started, "completed": completed}
    status = {f"last_{name}_collective": number for name, number in counters.items()}
    return {"pg_status": {"0": status}, "entries": list(entries)}


def entry(name, number=1, backend="nccl", group="0", **fields):
    return {
        "profiling_name": f"{backend}:{name}",
        "process_group": (group, ""),
        "pg_id": int(group),
        "collective_seq_id": number,
        "p2p_seq_id": 0,
        "time_created_ns": number,
        "input_sizes": [[2, 3]],
        "input_dtypes": ["BFloat16"],
        "is_p2p": False,
        "retired": False,
    } | fields


def batch(after, number, retired):
    """What batch_isend_irecv leaves, after the collective numbered `after`."""
    parts = [entry(name, after, p2p_seq_id=number, is_p2p=True) for name in ("recv 1<-0", "send 1->0")]
    return [*parts, entry("coalesced", after, p2p_seq_id=number, retired=retired)]


@pytest.fixture
def watching(monkeypatch):
    def watching(*dumps):
        monkeypatch.setattr(torch_activity, "_dump", lambda entries: dumps)
        monkeypatch.setattr(torch_activity, "LOOK_CLOSER_AFTER", -1)
        return torch_activity.CollectiveWatch()

    return watching


def test_an_old_send_does_not_hide_a_pending_collective(watching):
    activity = watching(recorder(5, 4, entry("send", 0, is_p2p=True), entry("all_reduce"))).activity(None)
    assert activity.waits_in == "all_reduce"


@pytest.mark.parametrize(("is_over", "waits_in"), [(True, None), (False, "recv 1<-0")])
def test_a_pipeline_stage_waits_only_while_its_batch_is_under_way(watching, is_over, waits_in):
    dump = recorder(2, 1, *batch(0, 1, retired=True), *batch(0, 2, retired=is_over))
    assert watching(dump).activity(None).waits_in == waits_in


@pytest.mark.parametrize("overwritten", range(4))
def test_a_batch_of_sends_is_not_taken_for_the_collective_before_it(overwritten):
    entries = [entry("barrier", 1, retired=True), *batch(1, 1, retired=True)][overwritten:]
    entries += [entry("scatter", 2, p2p_seq_id=1, retired=True), *batch(2, 2, retired=False)]
    (trail,) = torch_trails.from_entries(entries, {"0": [0, 1]})
    assert [trail.call(1), trail.call(2)] == ["" if overwritten else "barrier", "scatter"]
    assert not trail.is_pending


@pytest.mark.parametrize(
    ("enqueued", "started", "completed", "is_in"),
    [(9, 5, 4, True), (9, 4, 4, False), (9, 9, 9, False), (9, -1, 8, True), (9, -1, 9, False)],
)
def test_a_collective_counts_once_the_gpu_has_reached_it(watching, enqueued, started, completed, is_in):
    assert watching(recorder(enqueued, completed, started=started)).activity(None).in_collective == is_in


def test_one_long_call_is_a_wait_and_many_short_ones_are_not(watching):
    torch = {"__name__": "torch.distributed.distributed_c10d", "sys": sys}
    exec("def all_reduce(): return sys._getframe()", torch)
    watch, call = watching(recorder(-1, -1)), torch["all_reduce"]
    assert [watch.activity(call()).waits_in for _ in range(3)] == [None] * 3
    assert [watch.activity(frame).waits_in for frame in [call()] * 3] == [None, "all_reduce", "all_reduce"]


def test_a_function_of_the_users_called_init_process_group_is_no_wait(watching):
    def init_process_group():
        return sys._getframe()

    assert watching().activity(init_process_group()).waits_in is None


def test_a_trail_is_cut_around_the_call_that_the_gpu_is_in():
    entries = [entry("all_reduce", number, retired=number < 500) for number in range(1, 1500)]
    (trail,) = torch_trails.from_entries(entries, {"0": [0, 1]})
    assert (trail.current, trail.is_pending, trail.entered) == (500, True, 1499)
    assert [trail.call(n) for n in (1, 500, 1499)] == ["", "all_reduce of 6 bfloat16", ""]


def test_backends_and_groups_count_apart_and_sends_not_at_all():
    entries = [
        entry("broadcast", 1, pg_id=7, time_created_ns=0, retired=True),  # in a group since destroyed
        entry("all_to_all", 1, retired=True),
        entry("send", 1, p2p_seq_id=1, is_p2p=True),
        entry("barrier", 2, backend="gloo", retired=True),
        entry("scatter", 3, group="1", retired=True),
    ]
    trails = torch_trails.from_entries(entries, {"0": [0, 1, 2], "1": [1, 2]})
    assert [(trail.group, trail.members, trail.calls, trail.current) for trail in trails] == [
        ("nccl 0/2", [], ["all_to_all"], None),
        ("gloo 0/1", [], ["barrier"], None),
        ("nccl 1/1", [1, 2], ["scatter"], 3),
    ]
