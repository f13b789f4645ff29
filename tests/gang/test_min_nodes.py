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
    print("UP with", gang.num_nodes)
    if gang.num_nodes > 2:
        wait_for_ever()
    self.covered, self.same = seen, 7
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


def test_four_nodes_become_two_without_the_main_one_and_the_join_has_every_item(local):
    above = ["@card(type='multinode')", "@catch(var='caught')"]
    options = {"items": "list('abcd')", "min_nodes": 2, "max_restarts": 2, "start": "self.same = 0"}
    run = local.start(gang_flow(local, COUNTING, join=JOIN, above=above, **options), "run")
    run.wait_for("UP with 4", 4)
    local.titled("node 1").kill()
    run.wait_for("UP with 3", 3)
    local.titled("node 0").kill()
    run.finish(ok=False)

    expected = [
        [["a", ["a", "c"], None], ["b", ["b", "d"], None], ["c", None, None], ["d", None, None]],
        7,
        9,
    ]
    assert run.result == expected and sorted(run.reports("ITEMS3")) == [["a", "d"], ["b"], ["c"]]
    assert re.findall(r"The gang goes from (\d) to (\d)", run.output) == [("4", "3"), ("3", "2")]
    (gang,) = status_of(local)
    assert (gang["state"], gang["nodes"], gang["restarts"]) == ("succeeded", 2, 2)
    assert "from 3 to 2 nodes" in card_data(card_pages(local, nodes=1)[0])
    (local.folder / "mended").touch()
    resumed = local.run("flow.py", "resume")
    assert resumed.result == expected and "UP with" not in resumed.output


@pytest.mark.parametrize(
    ("body", "options", "words"),
    [
        ("try: self.input\nexcept Exception: self.index", {}, "use current.multinode.items"),
        ("", {"min_nodes": 3}, "min_nodes is 3, but the foreach has only 2 items"),
    ],
)
def test_refusal(local, body, options, words):
    flow = gang_flow(local, body, **{"min_nodes": 1, "max_restarts": 1} | options)
    assert words in local.run(flow, "run", ok=False).output


@pytest.mark.slow
def test_weights_are_those_of_one_process(local):
    local.add("elastic_training.py")
    run = local.start(gang_flow(local, TRAINING.format(0), **FOUR_TO_TWO), "run")
    for size, node in ((4, 0), (3, 2)):
        run.wait_for(f"PAUSED with {size}", size)
        local.titled(f"node {node}").kill()
    assert run.finish().result == [True, True, None, None]
    assert run.reports("START") == [[4, 0], [3, 3], [2, 6]]
