"""A gang on Batch outlives whatever watches it, and `resume` or a retry gets back to it."""

import os
import signal

import pytest
from schedulers.test_inside import status_of

pytestmark = pytest.mark.slow

BODY = """
    print("UP in", current.run_id)
    wait_for_file(GATE)
    self.made_by = [self.input, current.run_id, current.retry_count]
    (gang.folder() / f"from-{gang.rank}").touch()
"""
JOIN = """
    from metaflow_extensions.multinode.api import download_folder
    report([[each.made_by for each in inputs], sorted(os.listdir(download_folder(inputs[0], to="got")))])
"""
FILES = ["from-0", "from-1"]


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


def test_gang_outlives_a_denial_and_two_terminals_and_resume_takes_its_result(aws, cloud, on_batch, gate):
    run = on_batch(BODY, join=JOIN, top=f"GATE = {str(gate)!r}")
    run.wait_for("UP", 2)
    aws.faults.deny("batch:DescribeJobs", times=1, role="")
    run.wait_for("AWS denied batch:DescribeJobs.* keeps trying")
    run.process.send_signal(signal.SIGHUP)  # A terminal signals only the leader of its session.
    run.finish(ok=False)
    assert cloud.survivors() == []
    (gang,) = status_of(cloud, run.run_id)
    assert not gang["is_watched"] and f"`resume --origin-run-id {run.run_id}` joins it" in gang["reason"]

    second = cloud.start("flow.py", "resume")
    second.wait_for(f"UP in {run.run_id}", 2)
    assert [(g["run_id"], g["is_watched"]) for g in status_of(cloud, second.run_id)] == [(run.run_id, True)]
    os.killpg(second.process.pid, signal.SIGHUP)  # A shell passes it on to all.
    second.finish(ok=False)

    last = cloud.start("flow.py", "resume")
    last.wait_for(f"Joining the gang of run {run.run_id}")
    gate.touch()
    assert last.finish().result == [[[node, run.run_id, 0] for node in range(2)], FILES]
    assert [job.status for job in aws.jobs()] == ["SUCCEEDED"] and not aws.calls("batch:TerminateJob")
    tasks = cloud.ask(f"""
        tasks = sorted(Run("GangFlow/{last.run_id}")["train"], key=lambda task: task.index)
        from metaflow_extensions.multinode.api import download_folder
        answer = [[t.successful, "UP in" in t.stdout] for t in tasks]
        answer.append(sorted(path.name for path in download_folder(tasks[1], to='again').iterdir()))
    """)
    assert tasks == [[True, True], [True, True], FILES]


def test_retry_joins_the_gang_of_a_killed_launcher(aws, on_batch, gate):
    run = on_batch(BODY, join=JOIN, top=f"GATE = {str(gate)!r}", above=["@retry(times=1)"])
    run.wait_for("UP", 2)
    os.kill(int(run.wait_for(r"\(pid (\d+)\)\] Submitted Batch job")[0]), signal.SIGKILL)
    run.wait_for("Joining the gang of attempt 0")
    gate.touch()
    assert run.finish().result == [[[node, run.run_id, 0] for node in range(2)], FILES]
    assert len(aws.jobs()) == 1


def test_only_a_run_that_has_joined_a_job_ends_it_and_the_next_starts_anew(aws, cloud, on_batch):
    aws.faults.dry_queue()
    run = on_batch(nodes=1)
    run.wait_for("Waiting for instances")
    os.killpg(run.process.pid, signal.SIGKILL)
    (job,) = aws.jobs()
    with (cloud.folder / "flow.py").open("a") as flow:
        flow.write("FIXED = True\n")
    assert "still runs, with an older flow.py" in cloud.run("flow.py", "resume", ok=False).output
    assert not aws.calls("batch:TerminateJob") + aws.calls("batch:CancelJob")
    joined = cloud.start("flow.py", "resume", env={"METAFLOW_MULTINODE_JOIN_OLD_CODE": "1"})
    # The run fails with its launcher, which then has no chance to end the job.
    os.kill(int(joined.wait_for(r"\(pid (\d+)\)\] Joining")[0]), signal.SIGKILL)
    joined.finish(ok=False)
    assert "the run that had joined it has ended" in aws.wait_for_job(job.id).reason
    aws.faults.release()
    assert "Joining" not in cloud.run("flow.py", "resume").output and len(aws.jobs()) == 2
