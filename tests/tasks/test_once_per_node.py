"""The ranks of one node, in one process and one after another."""

import copy
import itertools
import threading
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.framework import Framework
from metaflow_extensions.multinode.tasks.preparation import Preparations


@pytest.fixture
def call(tmp_path):
    (tmp_path / "output").mkdir()
    link = SimpleNamespace(is_steps_thread=lambda: True, preparing=nullcontext)

    def once_per_node(rank, *arguments):
        return rank.once_per_node(*arguments)

    def in_a_new_rank(*arguments, restarts=0, nodes=4):
        scratch, folders = {"path": str(tmp_path), "slot": "node"}, {"output": tmp_path / "output"}
        topology = SimpleNamespace(rank=0, restart_count=restarts, node_rank=0, num_nodes=nodes)
        rank = Preparations(scratch, topology, link, Framework(), folders, [], "0")
        return once_per_node(rank, *arguments)

    return in_a_new_rank


PAIRS = [(0, 1), (["a"], ["b"]), ({"to": Path("0")}, {"to": Path("1")}), (range(5), range(5, 9))]
PAIRS += [(slice(1), slice(2)), (numpy.zeros(2), numpy.ones(2)), (torch.zeros(2), torch.ones(2))]


@pytest.mark.parametrize(("one", "other"), PAIRS)
def test_rank_does_not_get_the_result_for_anothers_arguments(call, one, other):
    assert call(str, one) == call(str, copy.deepcopy(one)) == str(one)
    with pytest.raises(GangError, match="different arguments"):
        call(str, other)


@pytest.mark.parametrize(
    "function_of",
    [lambda rows: lambda: len(rows), lambda rows: lambda own=rows: len(own), partial(partial, len)],
    ids=["variable", "default", "partial"],
)
def test_what_a_lambda_or_partial_holds_counts_as_its_arguments(call, function_of):
    assert call(function_of([0])) == call(function_of([0])) == 1
    with pytest.raises(GangError, match="different arguments"):
        call(function_of([1, 2]))


def test_a_def_may_mention_the_rank_that_does_the_work(call):
    def function_of(rank):
        def prepare():
            return f"by {rank}"

        return prepare

    assert call(function_of(1)) == call(function_of(0)) == "by 1"


def test_work_is_done_again_once_a_list_that_it_reads_has_changed(call):
    scope = {}
    function = eval("lambda: [each * len(FILES) for each in (1, 2)]", scope)
    for restarts, scope["FILES"] in enumerate([["a"], ["a", "b"]]):
        assert call(function, restarts=restarts) == [restarts + 1, 2 * restarts + 2]


def test_a_dict_that_cannot_be_pickled_is_no_reason_to_do_the_work_again(call):
    counter = itertools.count()
    scope = {"CLIENTS": {"s3": threading.Lock()}, "counter": counter}
    function = eval("lambda: CLIENTS and next(counter)", scope)
    assert [call(function, restarts=restarts) for restarts in (0, 1)] == [0, 0]


def test_work_is_done_again_only_once_a_folder_has_lost_it(call, tmp_path, capsys):
    def prepare(file):
        print("call")
        file.write_text("rows")

    file = tmp_path / "output" / "rows"
    call(prepare, file)
    call(prepare, file, restarts=1)
    file.unlink()
    call(prepare, file, restarts=2)
    assert file.read_text() == "rows" and capsys.readouterr().out.count("call") == 2


def test_work_is_done_again_at_each_change_of_size_also_back_to_an_earlier_one(call, capsys):
    for restarts, nodes in enumerate([4, 4, 3, 3, 4, 4]):
        call(print, "call", restarts=restarts, nodes=nodes)
    assert capsys.readouterr().out.count("call") == 3
