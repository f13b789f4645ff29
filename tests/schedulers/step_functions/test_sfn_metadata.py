"""With a metadata service: a production run that fails in its second gang is read, and resumed."""

from types import SimpleNamespace

import pytest
from schedulers.step_functions.deployed import FLOWS, LAUNCHER, module_workspace, trigger, wait

pytestmark = pytest.mark.slow

FLOW = FLOWS / "repairable_flow.py"
TASKS = """
run = Run("RepairableFlow/{run_id}")
describe = lambda step: [
    {{
        "index": task.index,
        "successful": task.successful,
        "attempt": task.current_attempt,
        "prepared": task["prepared"].data if "prepared" in task else None,
        "tags": sorted(task.tags),
        "stdout": task.stdout,
        "exception": str(task.exception),
        "execution": task.metadata_dict.get("aws-step-functions-execution"),
    }}
    for task in sorted(run[step], key=lambda task: task.index)
]
tasks = {{step: describe(step) for step in ("prepare", "train")}}
answer = tasks, sorted(run["gather"].task.tags), run["prepare"].task.index
"""


@pytest.fixture(scope="module")
def run(session_sandbox, service_environ, tmp_path_factory):
    aws = session_sandbox
    with module_workspace(aws, tmp_path_factory, service_environ) as workspace:
        workspace.run(FLOW, "step-functions", "create", "--tag", "nightly")
        run_id = trigger(workspace, FLOW)
        execution = wait(aws, run_id, "FAILED")
        (launcher,) = aws.jobs(LAUNCHER)
        tasks, ordinary_tags, index = workspace.ask(TASKS.format(run_id=run_id))
        yield SimpleNamespace(
            id=run_id,
            workspace=workspace,
            execution=execution,
            launcher=launcher,
            gangs=aws.jobs(multinode=True),
            tasks=tasks,
            ordinary_tags=ordinary_tags,
            index_of_the_steps_task=index,
        )


def test_a_failed_gang_fails_the_execution_and_its_launchers_log_ends_with_the_root_cause(run):
    assert run.launcher.id in run.execution.cause
    ((only_life,),) = run.launcher.attempts
    _, _, ending = only_life.output.partition("Root cause:")
    assert "rank 1" in ending.splitlines()[0]
    assert "ValueError: shard B is corrupt" in ending.strip().splitlines()[-1], ending


def test_a_retry_runs_the_whole_gang_again_and_the_client_reads_its_tasks(run):
    assert [(job.status, len(job.nodes)) for job in run.gangs[:2]] == [("FAILED", 2), ("SUCCEEDED", 2)]
    tasks = run.tasks["prepare"]
    facts = [(t["index"], t["successful"], t["attempt"], t["prepared"], t["execution"]) for t in tasks]
    assert facts == [(0, True, 1, "A", run.execution.name), (1, True, 1, "B", run.execution.name)]
    for task, item in zip(tasks, "ab", strict=True):
        assert f"preparing {item} in attempt 1" in task["stdout"]


def test_node_0_is_the_steps_task_and_nodes_have_the_tags_of_any_other_task(run):
    tags = run.ordinary_tags
    assert run.index_of_the_steps_task == 0
    assert {"nightly", "runtime:step-functions"} <= set(tags)
    assert [task["tags"] for task in run.tasks["prepare"]] == [tags, tags]


def test_the_client_shows_the_failure_on_every_node(run):
    tasks = run.tasks["train"]
    assert [(task["successful"], "shard B is corrupt" in task["exception"]) for task in tasks] == [
        (False, True),
        (False, True),
    ]


def test_a_laptop_resumes_the_run_from_the_failed_gang(run):
    resumed = run.workspace.run(FLOW, "resume", "--origin-run-id", run.id, env={"REPAIRED": "1"})
    assert "preparing" not in resumed.output
    assert run.workspace.ask(f"answer = Run('RepairableFlow/{resumed.run_id}').data.models") == ["AA", "BB"]


def test_list_runs_shows_the_run_and_delete_removes_the_machine(run, session_sandbox):
    assert run.id in run.workspace.run(FLOW, "step-functions", "list-runs", "--failed").output
    run.workspace.run(FLOW, "step-functions", "delete")
    machines = session_sandbox.client("stepfunctions").list_state_machines()["stateMachines"]
    assert "RepairableFlow" not in [machine["name"] for machine in machines]
