"""A gang on this machine goes on with the nodes that it has. test_sizes.py has the other orders of events."""

import re

import pytest
from gang_flow import card_data, card_pages, gang_flow
from schedulers.test_inside import status_of

COUNTING = """
    seen = gang.once_per_node(lambda: list(gang.items))
    report(seen, f"ITEMS{gang.num_nodes}")
    (gang.folder() / f"{gang.num_nodes}-{gang.node_rank}").touch()
    gang.save_folder()
    for name in ("input", "index"):
        try:
            report(getattr(self, name), "ONE_ITEM")
        except Exception as error:
            assert "use current.multinode.items" in str(error)
    import elastic_training
    self.covered, self.same = [seen, elastic_training.train(gang, losses=2)], 7
"""
JOIN = """
    from metaflow_extensions.multinode.api import download_folder
    self.merge_artifacts(inputs, include=["same"])
    files = len(list(download_folder(inputs[3]).iterdir()))
    report([[[each.input, getattr(each, "covered", None), each.caught] for each in inputs], self.same, files])
    assert os.path.exists("mended")
"""
TRAINING = "import elastic_training\nself.is_right = elastic_training.train(gang, losses=2, grows_to={})"
FOUR_TO_TWO = {
    "framework": "torch",
    "nodes": 4,
    "min_nodes": 2,
    "max_restarts": 2,
    "join": "report([getattr(each, 'is_right', None) for each in inputs])",
}


@pytest.mark.slow
def test_four_nodes_become_two_without_the_main_one_and_the_join_has_every_item_and_the_weights(local):
    local.add("elastic_training.py")
    above = ["@card(type='multinode')", "@catch(var='caught')"]
    options = {"items": "list('abcd')", "min_nodes": 2, "max_restarts": 2, "start": "self.same = 0"}
    run = local.start(gang_flow(local, COUNTING, join=JOIN, above=above, framework="torch", **options), "run")
    run.wait_for("PAUSED with 4", 4)
    local.titled("node 1").kill()
    run.wait_for("PAUSED with 3", 3)
    local.titled("node 0").kill()
    run.finish(ok=False)

    expected = [
        [
            ["a", [["a", "c"], True], None],
            ["b", [["b", "d"], True], None],
            ["c", None, None],
            ["d", None, None],
        ],
        7,
        9,
    ]
    assert run.result == expected and sorted(run.reports("ITEMS3")) == [["a", "d"], ["b"], ["c"]]
    assert re.findall(r"The gang goes from (\d) to (\d)", run.output) == [("4", "3"), ("3", "2")]
    assert run.reports("START") == [[4, 0], [3, 3], [2, 6]] and not run.reports("ONE_ITEM")
    (gang,) = status_of(local)
    assert (gang["state"], gang["nodes"], gang["restarts"]) == ("succeeded", 2, 2)
    assert "from 3 to 2 nodes" in card_data(card_pages(local, nodes=1)[0])
    (local.folder / "mended").touch()
    resumed = local.run("flow.py", "resume")
    assert resumed.result == expected and not resumed.reports("START")


def test_more_min_nodes_than_items_are_refused(local):
    run = local.run(gang_flow(local, min_nodes=3, max_restarts=1), "run", ok=False)
    assert "min_nodes is 3, but the foreach has only 2 items" in run.output
