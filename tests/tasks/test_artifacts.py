import os
import sys

import pytest
from gang_flow import gang_flow


@pytest.fixture(scope="module")
def run(shared_local):
    return shared_local.run("inputs_flow.py", "run", "--rate", "0.25")


@pytest.mark.core
def test_every_rank_reads_as_in_any_step(run):
    ranks = sorted(run.reports("RANK"), key=lambda seen: seen["rank"])
    assert [seen["item"] for seen in ranks] == [[item, i] for i, item in enumerate("abc") for _ in range(2)]
    assert [seen["given"] for seen in ranks] == [[0.25, 3, True, 4]] * 6
    assert [seen["parallel"] for seen in ranks] == [["127.0.0.1", 3, rank // 2] for rank in range(6)]


@pytest.mark.core
def test_artifact_comes_from_the_lowest_local_rank_that_set_it(run):
    assert run.reports("ITEMS") == [[["a", 0], ["b", 1], ["c", 2]]]
    assert run.result == {
        "by_all": [0, 2, 4],
        "by_second": [1, 3, 5],
        "changed": [[1], [3], [5]],
        "replaced": ["main", "parent", "parent"],
    }


@pytest.mark.core
def test_client_sees_one_task_a_node_and_nothing_of_ours(run, shared_local):
    seen = shared_local.ask("""
        run = Flow("InputsFlow").latest_run
        answer = {
            "tasks": {task.pathspec: task.successful for task in run["train"]},
            "merged": sorted(artifact.id for artifact in run["join"].task),
            "hashes": list({task["only_read"].sha for name in ("start", "train") for task in run[name]}),
        }
    """)
    assert seen["tasks"] == {rank["task"]: True for rank in run.reports("RANK")}
    assert len(seen["tasks"]) == 3
    assert seen["merged"] == ["by_main", "name", "only_read", "rate", "settings", "shards", "text"]
    assert len(seen["hashes"]) == 1


@pytest.mark.slow
def test_class_of_the_flow_file_is_stored_and_read(local):
    flow = gang_flow(
        local,
        "self.box = Box(self.box.value + gang.rank)",
        top="class Box:\n    def __init__(self, value): self.value = value",
        start="self.box = Box(10)",
        join="report([i.box.value for i in inputs])",
    )
    assert local.run(flow, "run").result == [10, 11]


@pytest.mark.slow
def test_artifact_that_cannot_be_stored_fails_the_gang(local):
    flow = gang_flow(local, "self.lock = threading.Lock() if gang.rank == 1 else None")
    cause = local.run(flow, "run", ok=False).root_cause
    assert "node 1, rank 1" in cause and "lock" in cause
    assert local.ask('answer = [t.successful for t in Flow("GangFlow").latest_run["train"]]') == [False] * 2


@pytest.mark.slow
def test_artifact_called_name_is_stored_as_in_any_step(local):
    local.run(gang_flow(local, "self.name = 'resnet'", nodes=1, above=["@card"]), "run")
    assert local.ask('answer = Flow("GangFlow").latest_run["train"].task["name"].data') == "resnet"


@pytest.mark.slow
def test_sharded_model_on_self_costs_no_other_result_and_passes_for_nothing(local):
    body = """
        from torch.distributed.tensor import DTensor, Replicate
        model = gang.shard(self.model)
        self.optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.ones(2, 4)).sum().backward()
        self.optimizer.step()
        weights = gang.full_state_dict(model)
        if gang.is_main:
            self.weights = weights
            self.norm = DTensor.from_local(torch.ones(3), model[0].weight.device_mesh, [Replicate()])
    """
    join = """
        self.merge_artifacts(inputs)
        report([list(self.weights["0.weight"].shape), type(self.norm).__name__, self.norm.tolist()])
        for use in lambda: self.model(1), lambda: self.model.state_dict(), lambda: self.optimizer.state:
            try:
                use()
            except Exception as error:
                report(str(error), "REFUSED")
    """
    start = "self.model = torch.nn.Sequential(torch.nn.Linear(4, 8))"
    run = local.run(
        gang_flow(local, body, top="import torch", start=start, join=join, framework="torch"), "run"
    )
    assert run.result == [[8, 4], "Tensor", [1, 1, 1]]
    assert ["full_state_dict" in text for text in run.reports("REFUSED")] == [True] * 3
    assert "Warning: self.model was not stored" in run.output


@pytest.mark.slow
def test_shard_of_a_tensor_is_not_stored_as_the_whole(local):
    body = """
        import torch
        model = gang.shard(torch.nn.Linear(4, 8))
        if gang.is_main:
            self.result = {"weights": [model.state_dict()]}
    """
    cause = local.run(gang_flow(local, body, framework="torch"), "run", ok=False).root_cause
    assert "self.result holds only this rank's shard" in cause and "full_state_dict" in cause


LARGE = """
    import numpy
    self.table = {"rows": numpy.arange(5_000_000), "name": "table"}
    self.kept = numpy.asfortranarray(numpy.arange(5_000_000).reshape(1000, -1))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_ranks_share_a_large_array_and_a_write_stays_the_ranks_own(local):
    body = """
        import psutil
        rows, kept = self.table["rows"], self.kept
        if gang.rank == 1:
            rows[:10] = -1
            open("written", "w").close()
        wait_for_file("written")
        maps = psutil.Process().memory_maps(grouped=False)
        spans = [(each.path, *(int(end, 16) for end in each.addr.split("-"))) for each in maps]
        [file] = [path for path, first, last in spans if first <= rows.ctypes.data < last]
        report([gang.rank, file, int(rows[5]), int(rows[-1]), int(kept[1, 0]), kept.flags.fnc], "SEEN")
    """
    join = 'report([int(inputs[0].table["rows"][5]), inputs[0].table["name"]])'
    run = local.run(gang_flow(local, body, nodes=1, procs_per_node=3, start=LARGE, join=join), "run")
    seen = sorted(run.reports("SEEN"))
    assert [each[2:] for each in seen] == [[value, 4_999_999, 5000, True] for value in (5, -1, 5)]
    [file] = {each[1] for each in seen}
    assert file.startswith("/") and not os.path.exists(file)
    assert run.result == [-1, "table"]
    hashes = local.ask("""
        run = Flow("GangFlow").latest_run
        answer = [run[name].task["kept"].sha for name in ("start", "train")]
    """)
    assert hashes[0] == hashes[1]


def test_a_set_in_a_large_artifact_has_one_order_for_any_number_of_ranks(local):
    start = """
        import numpy
        self.table = {"rows": numpy.arange(5_000_000), "words": {7, 15}}
    """
    body = 'report(list(self.table["words"]), "SEEN")'
    one, two = (
        local.run(gang_flow(local, body, nodes=1, procs_per_node=ranks, start=start), "run").reports("SEEN")
        for ranks in (1, 2)
    )
    assert two == one * 2 and sorted(*one) == [7, 15]
