"""Ranks that meet in different collectives, in real gangs on gloo."""

import pytest
from gang_flow import failures_in_turn, gang_flow, in_turn

# The flow's other processes do without torch.
TOP = "if 'RANK' in os.environ: import torch, torch.distributed as dist"
slow = pytest.mark.slow


def run(workspace, body, nodes=3, ok=False, **options):
    flow = gang_flow(workspace, body, top=TOP, framework="torch", nodes=nodes, **options)
    return workspace.run(flow, "run", ok=ok)


ODD_ONE_OUT = """
    gang.barrier()
    if gang.rank == 2:
        {odd}
    else:
        {usual}
        # This is called once the rank has said that it returned.
        end, mark = dist.destroy_process_group, f"{{gang.restart_count}}-{{gang.rank}}"
        dist.destroy_process_group = lambda: (open(mark, "w").close(), end())
"""
# The call of rank 2, that of the others, and the report. A wrong result ends the gang, so it comes last.
CALLS = {
    "smaller, so that gloo aborts the odd rank": (
        "dist.all_reduce(torch.ones(1))",
        "dist.all_reduce(torch.ones(3000))",
        "rank 2 called all_reduce of 1 float32, while ranks 0-1 called all_reduce of 3000 float32",
    ),
    "larger, so that gloo aborts another": (
        "dist.all_reduce(torch.ones(30000))",
        "dist.all_reduce(torch.ones(3000))",
        "rank 2 called all_reduce of 30000 float32, while ranks 0-1 called all_reduce of 3000 float32",
    ),
    "another operation, with no hang_timeout": (
        "dist.broadcast(torch.ones(3), 0)",
        "dist.barrier()",
        "rank 2 called broadcast of 3 float32, while ranks 0-1 called barrier",
    ),
    "one call more, at the end": (
        "[wait_for_file(f'{gang.restart_count}-{rank}') for rank in (0, 1)], dist.barrier()",
        "pass",
        "rank 2 called barrier, while ranks 0-1 returned",
    ),
    "another type, which ends without an error": (
        "dist.all_reduce(torch.ones(4, dtype=torch.int32))",
        "dist.all_reduce(torch.ones(4))",
        "rank 2 called all_reduce of 4 int32, while ranks 0-1 called all_reduce of 4 float32",
        "wrong result",
    ),
}


@pytest.fixture(scope="module")
def rounds(shared_local):
    bodies = {name: ODD_ONE_OUT.format(odd=odd, usual=usual) for name, (odd, usual, *_) in CALLS.items()}
    lone = {"lone checkpoint": "gang.barrier()\nif gang.is_main:\n    gang.checkpoint(step=1)"}
    return failures_in_turn(shared_local, lone | bodies, top=TOP, framework="torch", nodes=3)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_odd_one_out_is_named_with_both_calls(rounds, name):
    cause, (_, _, *expected) = rounds[name].cause, CALLS[name]
    assert cause.startswith("node 2, rank 2") and all(part in cause for part in expected), cause


@slow
def test_a_checkpoint_of_the_main_rank_alone_fails_when_the_others_have_returned(rounds):
    assert "rank 0 called checkpoint(step), while ranks 1-2 returned" in rounds["lone checkpoint"].cause


@slow
def test_one_call_fewer_in_a_subgroup_of_a_ddp_model(local):
    body = """
        gang.barrier()
        group = dist.new_group([1, 2, 3])
        if gang.rank:
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(9, 10), process_group=group)
            for step in range(5):
                model(torch.ones(9)).sum().backward()
                if (gang.rank, step) != (1, 3):
                    dist.barrier(group)
    """
    cause = run(local, body, nodes=2, procs_per_node=2).root_cause
    assert cause.startswith("Root cause: node 0, rank 1") and "in the group of ranks 1-3" in cause
    assert "rank 1 called all_reduce of 100 float32, while ranks 2-3 called barrier" in cause


DIFFER_BY_RIGHT = """
    from torch.distributed.algorithms.join import Join
    from torch.distributed.optim import ZeroRedundancyOptimizer

    rank, model = gang.rank, gang.ddp(torch.nn.Linear(4, 4))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    with Join([model, optimizer]):
        for _ in range(rank + 1):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    for _ in range(3 if rank < 2 else 0):
        dist.recv(torch.ones(1), 0) if rank else dist.send(torch.ones(1), 1)
    dist.all_to_all_single(torch.ones(6), torch.ones(3 * rank + 3), [1, 2, 3], [rank + 1] * 3)
    dist.scatter(torch.ones(1), None if rank else [torch.ones(1)] * 3)
    dist.gather_object("x" * 100 * rank, None if rank else [None] * 3)
    dist.all_reduce(torch.ones(2, 3) if rank else torch.ones(6))
    dist.all_reduce(torch.eye(3)[rank].to_sparse())
    dist.monitored_barrier()
    for pair in (dist.new_group([0, 1]), dist.new_group([1, 2])):
        if dist.get_rank(pair) >= 0:
            dist.all_reduce(torch.ones(sum(dist.get_process_group_ranks(pair))), group=pair)
    gang.barrier()
"""
OWN_WORLD = """
    if gang.rank == 1:
        time.sleep(3)  # Rank 0 waits meanwhile, for longer than it takes to find an abandoned wait.
    if gang.rank < 2:
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=gang.rank, world_size=2)
        dist.barrier()
    if gang.rank == 1:
        open("passed", "w").close()
    if gang.rank == 0:
        wait_for_file("passed")
        raise ValueError("on to the next round")
"""


@pytest.fixture(scope="module")
def rightful(shared_local):
    body = in_turn([OWN_WORLD, DIFFER_BY_RIGHT])
    return run(shared_local, body, ok=None, max_restarts=1)


@pytest.mark.slow
def test_ranks_may_form_a_world_of_their_own_while_another_returns(rightful):
    first_round = rightful.output.partition("Restarting all ranks")[0]
    assert "raised ValueError: on to the next round" in first_round and "Before that" not in first_round


@pytest.mark.slow
def test_calls_that_differ_by_right_raise_no_alarm(rightful):
    assert rightful.process.returncode == 0, rightful.output
