import pytest
from gang_flow import gang_flow

ONE_AT_A_TIME = ("--max-workers", 1)


def made_in(run, size):
    return [[run.run_id, index] for index in range(size)]


def count_tasks(workspace, run):
    return workspace.ask(f'answer = len(list(Step("ResumeFlow/{run.run_id}/train")))')


@pytest.fixture(scope="module")
def failed_and_resumed(shared_local):
    first = shared_local.run("resume_flow.py", "run", *ONE_AT_A_TIME, env={"FAIL": "last node"}, ok=False)
    return first, shared_local.run("resume_flow.py", "resume")


@pytest.mark.core
@pytest.mark.slow
def test_finished_gangs_are_cloned_whole_and_others_run_again_whole(failed_and_resumed, shared_local):
    first, second = failed_and_resumed
    finished = [2, 0] in first.reports("RAN")
    assert sorted(second.reports("RAN")) == [[2, 0], [2, 1]] * (not finished) + [[3, 0], [3, 1], [3, 2]]
    assert second.result == [made_in(first if finished else second, 2), made_in(second, 3)]
    assert count_tasks(shared_local, second) == 5


@pytest.mark.slow
def test_resume_of_a_resumed_run_reruns_no_gang(failed_and_resumed, shared_local):
    _, second = failed_and_resumed
    third = shared_local.run("resume_flow.py", "resume", "join", env={"FAIL": "join"}, ok=False)
    fourth = shared_local.run("resume_flow.py", "resume", "--origin-run-id", third.run_id)
    assert third.reports("RAN") == fourth.reports("RAN") == []
    assert fourth.result == second.result and count_tasks(shared_local, fourth) == 5


@pytest.mark.slow
def test_node_that_fails_to_store_its_task_is_never_resumed_as_finished(local):
    top = """
        from metaflow.datastore.task_datastore import TaskDataStore

        def broken(task, *args, done=TaskDataStore.done):
            if task.task_id.endswith("node-1") and "FULL_DISK" in os.environ:
                raise OSError("No space left on device")
            done(task, *args)

        TaskDataStore.done = broken
    """
    flow = gang_flow(local, "self.run = current.run_id", top=top, join="report([i.run for i in inputs])")
    failed = local.run(flow, "run", env={"FULL_DISK": "1"}, ok=False)
    assert "node 1" in failed.root_cause and "No space left on device" in failed.root_cause
    resumed = local.run(flow, "resume")
    assert resumed.result == [resumed.run_id] * 2
