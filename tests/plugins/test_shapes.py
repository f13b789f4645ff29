import pytest
from gang_flow import gang_flow


@pytest.mark.core
@pytest.mark.slow
def test_gangs_in_a_row_in_branches_and_in_an_outer_foreach(local):
    assert local.run("shapes_flow.py", "run").result == {
        "left": [[["a", 0, 0, 2], ["b", 1, 1, 2]], [["7", 0, 0, 3], ["8", 1, 1, 3], ["9", 2, 2, 3]]],
        "right": [[["only", 0, 0, 1, [0, 0]]], [["0", 0, 0, 2, [1, 0]], ["1", 1, 1, 2, [1, 1]]]],
    }


TOP = """
    from metaflow.datastore.task_datastore import TaskDataStore
    load, contents = TaskDataStore._load_file, [b""]

    def load_too_early(task, names, *args):
        is_early = contents and "invitation" in names[0]
        if is_early:
            report(names[0], "HALF_WRITTEN")
            return {names[0]: contents.pop()}
        return load(task, names, *args)

    TaskDataStore._load_file = load_too_early
    sys.path += ["image"] if "step" in sys.argv else []
"""


@pytest.fixture(scope="module")
def eleven(shared_local):
    (shared_local.folder / "image").mkdir()
    shared_local.write("image/shards.py", "class Shard:\n    size = 7")
    flow = gang_flow(
        shared_local,
        "assert sys.executable == self.python\nself.n = gang.node_rank\nreport(self.input.size, 'SIZE')",
        top=TOP,
        start="import shards\nself.python = sys.executable",
        items="[shards.Shard()] * 11",
        join="report([i.n for i in inputs])",
    )
    return shared_local.run(flow, "run", env={"PATH": "/nonexistent"})


@pytest.mark.core
@pytest.mark.slow
def test_join_gets_more_than_ten_nodes_in_order_with_no_python_on_the_path(eleven):
    assert eleven.result == list(range(11))


@pytest.mark.core
@pytest.mark.slow
def test_items_need_not_open_where_run_was_typed(eleven):
    """As with an array that a step made in its image or under @pypi."""
    assert eleven.reports("SIZE") == [7] * 11


@pytest.mark.slow
def test_node_that_reads_a_half_written_invitation_looks_again(eleven):
    assert eleven.reports("HALF_WRITTEN")


@pytest.mark.slow
def test_two_runs_at_once_keep_apart(local):
    body = """
        report([gang.gather(current.run_id), gang.main_port], "JOINED")
        wait_for_file("both-are-up")
        gang.barrier()
    """
    flow = gang_flow(local, body, framework="torch")
    runs = [local.start(flow, "run"), local.start(flow, "run")]
    for run in runs:
        run.wait_for("JOINED", 2)
    (local.folder / "both-are-up").touch()
    first, second = (run.finish().reports("JOINED")[0] for run in runs)
    assert [first[0], second[0]] == [[run.run_id] * 2 for run in runs]
    assert first[1] != second[1]
