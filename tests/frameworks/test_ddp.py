import pytest


@pytest.mark.parametrize(("nodes", "ranks"), [(5, 1), pytest.param(2, 2, marks=pytest.mark.core), (1, 1)])
def test_ddp_ends_with_the_weights_of_one_process(local, nodes, ranks):
    attached = f"multinode:procs_per_node={ranks}"
    result = local.run("ddp_flow.py", "run", "--nodes", nodes, "--with", attached, "--max-workers", 1).result
    assert result["world_size"] == nodes * ranks
    assert result["synced"] < 1e-9
    # The same comparison fails once gradients are not shared.
    assert (result["unsynced"] > 1e-3) == (nodes * ranks > 1)
