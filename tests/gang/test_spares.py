"""A gang on this machine outlives a node. test_assignments.py has the rarer orders of events."""

import re

import pytest
from gang_flow import card_data, card_pages, gang_flow

UNTIL_RESTARTED = """
    print("UP in round", gang.restart_count)
    if not gang.restart_count:
        wait_for_ever()
    self.made = [self.input, gang.node_rank, gang.restart_count]
"""
JOIN = "report([each.made for each in inputs])"
TASKS = """
    tasks = sorted(Flow("GangFlow").latest_run["train"], key=lambda task: task.index)
    answer = [[t.successful, t.metadata_dict.get("multinode-replacement"), t.stdout, t.stderr] for t in tasks]
"""
TRAINING = "steady_training.py"


def start(local, body=UNTIL_RESTARTED, *, nodes=3, spare_nodes=1, env=None, join=JOIN, **options):
    items = f"list('abc'[:{nodes}])"
    flow = gang_flow(local, body, items=items, join=join, spare_nodes=spare_nodes, max_restarts=3, **options)
    run = local.start(flow, "run", env=env)
    run.wait_for("UP in round 0", nodes)
    run.wait_for("A spare is ready", spare_nodes)
    return run


def test_spares_take_the_index_item_and_task_of_the_main_node_and_then_of_another(local):
    with_folder = """
    path = gang.folder() / f"of-{gang.node_rank}"
    if not gang.restart_count:
        path.write_text(self.input)
        gang.save_folder()
    assert path.read_text() == self.input"""
    body = with_folder + UNTIL_RESTARTED.replace("not gang.restart_count", "gang.restart_count < 2")
    run = start(local, body, spare_nodes=2, above=["@card(type='multinode')"])
    local.titled("spare 3")
    local.titled("node 0").kill()
    run.wait_for("UP in round 1", 3)
    run.wait_for("A spare is ready", 3)
    local.titled("node 2").kill()
    assert run.finish().result == [["a", 0, 2], ["b", 1, 2], ["c", 2, 2]]
    assert re.findall(r"Replaced node (\d)", run.output) == ["0", "2"] and "Root cause" not in run.output
    main, kept, replaced = tasks = local.ask(TASKS)
    assert [(task[0], task[2].count("UP in round")) for task in tasks] == [(True, 3)] * 3
    assert "the main node was lost" in main[1] and kept[1] is None and "the node was lost" in replaced[1]
    assert replaced[1] in replaced[3] and replaced[1] in card_data(card_pages(local, nodes=1)[0])


@pytest.mark.slow
def test_weights_are_those_of_a_run_with_no_fault(local):
    local.add(TRAINING)
    body = "self.made = steady_training.train(gang, pause_at=7)"
    options = {"top": "import steady_training", "framework": "torch", "nodes": 2}
    run = start(local, body, **options)
    run.wait_for("PAUSED", 2)
    local.titled("node 1").kill()
    run.finish()
    assert run.reports("START") == [0, 0, 5, 5]
    assert [weights == undisturbed for weights, undisturbed in run.result] == [True, True]


@pytest.mark.slow
def test_silent_node_is_replaced_and_ended(local):
    run = start(local, nodes=2, env={"METAFLOW_MULTINODE_SILENCE_LIMIT": "8"})
    local.titled("node 1").suspend()
    assert run.finish().result == [["a", 0, 1], ["b", 1, 1]]
    assert "Replaced node 1" in run.output and "silent for 8 s" in run.output


@pytest.mark.slow
def test_node_that_is_lost_while_it_stores_its_task_loses_no_artifact(local):
    top = """
        from metaflow.datastore.task_datastore import TaskDataStore
        persist = TaskDataStore.persist

        def die_once(datastore, flow):
            if datastore.task_id.endswith("node-1") and not os.path.exists("struck"):
                open("struck", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            persist(datastore, flow)

        TaskDataStore.persist = die_once
    """
    body = "print('UP in round 0')\nself.made = [self.input, gang.restart_count]"
    run = local.run(gang_flow(local, body, top=top, join=JOIN, spare_nodes=1, max_restarts=1), "run")
    assert run.result == [[0, 0], [1, 0]] and run.output.count("UP in round") == 2
    assert "Replaced node 1" in run.output and "before its artifacts were stored" in run.output


@pytest.mark.slow
def test_users_exception_leaves_the_spare_alone_and_is_stored_on_every_node(local):
    body = "assert gang.rank != 1, 'a bad row'\nwait_for_ever()"
    run = local.run(gang_flow(local, body, spare_nodes=1, max_restarts=1), "run", ok=False)
    assert "node 1, rank 1" in run.root_cause and "Replaced" not in run.output
    errors = local.ask('answer = [str(task.exception) for task in Flow("GangFlow").latest_run["train"]]')
    assert ["a bad row" in error for error in errors] == [True, True]


@pytest.mark.slow
def test_with_no_spare_left_a_retry_takes_over_from_any_node(local):
    body = """
        print("UP in round", gang.restart_count)
        if current.retry_count < 2:
            wait_for_ever()
        self.made = self.input
    """
    run = start(local, body, nodes=2, above=["@retry(times=2)"])
    for attempt, victim in enumerate(["node 0", "node 1"], 1):
        run.wait_for("UP in round 0", 2 * attempt)
        run.wait_for("A spare is ready", attempt)
        local.titled("spare 2").kill()
        run.wait_for("Warning: a spare .* is gone", attempt)
        local.titled(victim).kill()
    assert run.finish().result == ["a", "b"]
    assert re.findall(r"Root cause: (node \d)", run.output) == ["node 0", "node 1"]


def test_spares_need_restarts_and_count_towards_the_limit(local):
    assert (
        "spare_nodes needs max_restarts" in local.run(gang_flow(local, spare_nodes=1), "run", ok=False).output
    )
    flow = gang_flow(local, spare_nodes=2, max_restarts=1)
    run = local.run(flow, "run", env={"METAFLOW_MULTINODE_MAX_LOCAL_RANKS": "3"}, ok=False)
    assert "2 nodes and 2 spare make 4 ranks" in run.output
