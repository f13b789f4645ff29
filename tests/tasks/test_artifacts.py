import os
import sys
from types import SimpleNamespace

import pytest
from gang_flow import card_data, card_pages, gang_flow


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
def test_node_keeps_the_value_of_each_rank_that_set_an_artifact(run):
    assert run.reports("ITEMS") == [[["a", 0], ["b", 1], ["c", 2]]]
    assert run.result == {
        "by_all": [[0, 1], [2, 3], [4, 5]],
        "by_second": [[1], [3], [5]],
        "changed": [[[1]], [[3]], [[5]]],
        "replaced": [["main"], ["parent"], ["parent"]],
        "count": [[5, 5]] * 3,
    }
    assert run.reports("PLAIN") == [[[rank, [rank], 5] for rank in (1, 3, 5)]]
    assert run.output.count("ranks gave self.by_all different contents") == 3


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
    assert seen["merged"] == ["by_main", "count", "name", "only_read", "rate", "settings", "shards", "text"]
    assert len(seen["hashes"]) == 1


ODD_TOP = """
    from metaflow_extensions.multinode.api import rank_values

    class Box:
        def __init__(self, value):
            self.value = value
"""
ODD_BODY = """
    self.part, self.count = [gang.local_rank], 3
    self.box, self.name = Box(self.box.value + gang.node_rank), "resnet"
"""
ODD_JOIN = """
    report([i.box.value for i in inputs], "BOXES")
    self.merge_artifacts(inputs, exclude=["box"])
    self.kept = inputs[0].part
    assert os.path.exists("again"), "once more"
    report([rank_values(self, "part"), rank_values(inputs[1], "count")])
    len(self.part)
"""


@pytest.fixture(scope="module")
def odd(shared_local):
    local, options = shared_local, {"start": "self.box = Box(10)", "procs_per_node": 2, "above": ["@card"]}
    flow = gang_flow(local, ODD_BODY, top=ODD_TOP, join=ODD_JOIN, **options)
    first, pages = local.run(flow, "run", ok=False), card_pages(local, nodes=1)
    local.write("again", "")
    resumed = local.run(flow, "resume", ok=False)
    seen = local.ask("""
        from metaflow_extensions.multinode.api import rank_values
        task = Flow("GangFlow").latest_run["train"].task
        answer = {name: rank_values(task, name) for name in ("part", "count")}
        answer |= {"shown": str(task.data.part), "all": str(task.data), "name": task["name"].data}
    """)
    return SimpleNamespace(first=first, pages=pages, resumed=resumed, **seen)


@pytest.mark.slow
def test_ambiguous_artifact_passes_cards_merges_and_resume_and_raises_only_when_used(odd):
    assert "AssertionError: once more" in odd.first.output
    assert ["part differs between ranks" in card_data(page) for page in odd.pages] == [True]
    assert odd.resumed.result == [odd.part, odd.count] == [[[0], [1]], [3, 3]]
    assert "api.rank_values(input, 'part') lists them all" in odd.resumed.output
    assert "rank_values" in odd.shown


@pytest.mark.slow
def test_class_of_the_flow_file_and_an_artifact_called_name_are_stored_as_in_any_step(odd):
    assert odd.first.reports("BOXES") == [[10, 11]] and odd.name == "resnet"


MODELS = """
    if {"train", "join"} & set(sys.argv):  # The other steps do without torch.
        import torch
        from torch import nn

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 1))

    def train(model):
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        model(torch.ones(2, 3)).sum().backward()
        optimizer.step()
        return optimizer
"""


@pytest.mark.slow
def test_replicated_and_sharded_models_on_self_reach_the_join_whole(local):
    body = """
        from torch.distributed.fsdp import MixedPrecisionPolicy
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        replica = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
        replica.register_buffer("seen", torch.zeros(()))
        wrapper = gang.ddp(replica)
        wrapper(torch.rand(4, 3)).sum().backward()
        replica.seen += gang.rank
        self.replica, self.replicas_weights = wrapper.module, gang.full_state_dict(wrapper)

        self.model = gang.shard(build())
        self.optimizer = train(self.model)
        self.result = {"rank": gang.rank, "weights": [self.model.state_dict()]}

        halved = gang.shard(build(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        with torch.no_grad():
            halved(torch.ones(1, 3))
        mesh = gang.mesh(dp=2, tp=2)
        split = parallelize_module(build(), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        gang.shard(split, mesh=mesh)
        if gang.is_main:
            self.halved, self.split = halved, split
        torch.distributed.destroy_process_group()
    """
    join = """
        from metaflow_extensions.multinode.api import rank_values
        same, fresh, optimizer = torch.testing.assert_close, build(), train(trained := build())
        assert [float(node.replica.seen) for node in inputs] == [0, 2]
        assert [float(node.replicas_weights["seen"]) for node in inputs] == [0, 2]
        self.merge_artifacts(inputs, exclude=["replica", "replicas_weights", "result"])
        for model, expected in (self.model, trained), (self.halved, fresh), (self.split, fresh):
            assert type(model) is nn.Sequential
            same(model.state_dict(), expected.state_dict())
            same(model(torch.ones(3)), expected(torch.ones(3)))
        same(self.optimizer.state_dict()["state"], optimizer.state_dict()["state"])
        results = [result for node in inputs for result in rank_values(node, "result")]
        for result in results:
            same(result["weights"][0], trained.state_dict())
        report([result["rank"] for result in results])
    """
    run = local.run(gang_flow(local, body, top=MODELS, join=join, framework="torch", procs_per_node=2), "run")
    assert run.result == [0, 1, 2, 3]
    assert run.output.count("ranks gave self.result different contents") == 2


@pytest.mark.slow
def test_shard_whose_other_parts_are_gone_is_not_stored_as_the_whole(local):
    body = """
        model = gang.shard(build())
        if gang.is_main:
            self.result = {"weights": [model[0].weight.clone()]}
    """
    cause = local.run(gang_flow(local, body, top=MODELS, framework="torch"), "run", ok=False).root_cause
    assert "self.result holds this rank's shard" in cause and "Set self.result on every rank" in cause


LARGE = """
    import numpy
    self.table = {"rows": numpy.arange(5_000_000), "name": "table"}
    self.kept = numpy.asfortranarray(numpy.arange(5_000_000).reshape(1000, -1))
    self.worded = {"rows": numpy.zeros(5_000_000), "words": {7, 15}}  # Each pickling swaps the two.
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_ranks_share_a_large_array_a_write_stays_the_ranks_own_and_a_set_keeps_its_order(local):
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
        report(list(self.worded["words"]), "ORDER")
    """
    join = """
        report([int(inputs[0].table["rows"][5]), inputs[0].table["name"]])
        report(list(inputs[0].worded["words"]), "ALONE")
    """
    run = local.run(gang_flow(local, body, nodes=1, procs_per_node=3, start=LARGE, join=join), "run")
    seen = sorted(run.reports("SEEN"))
    assert [each[2:] for each in seen] == [[value, 4_999_999, 5000, True] for value in (5, -1, 5)]
    [file] = {each[1] for each in seen}
    assert file.startswith("/") and not os.path.exists(file)
    assert run.result == [-1, "table"]
    assert run.reports("ORDER") == run.reports("ALONE") * 3
    hashes = local.ask("""
        run = Flow("GangFlow").latest_run
        answer = [run[name].task["kept"].sha for name in ("start", "train")]
    """)
    assert hashes[0] == hashes[1]
