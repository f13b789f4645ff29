import re

import pytest
from gang_flow import gang_flow

BUSY_AT_IMPORT = """
    if "train" in sys.argv:  # The other steps do without torch.
        import random, numpy, torch
        torch.set_num_threads(2)
        AT_IMPORT = (torch.ones(500, 500) @ torch.ones(500, 500)).sum().item()
        ticks = __import__("queue").Queue(1)
        threading.Thread(target=lambda: [ticks.put(i) for i in range(10**9)], daemon=True).start()
        torch.cuda.is_available()
"""
BODY = """
    again = (torch.ones(500, 500) @ torch.ones(500, 500)).sum().item()
    assert again == AT_IMPORT and [ticks.get(), ticks.get(), ticks.get()] == [0, 1, 2]
    draws = gang.gather([random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()])
    if gang.is_main:
        report({"draws": draws, "command": sys.orig_argv})
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_flow_file_that_computes_and_starts_threads_at_import(local, method):
    flow = gang_flow(local, BODY, top=BUSY_AT_IMPORT, framework="torch", nodes=1, procs_per_node=2)
    result = local.run(flow, "run", env={"METAFLOW_MULTINODE_START_METHOD": method}).result
    assert ("child" in result["command"]) == (method == "spawn")
    assert all(first != second for first, second in zip(*result["draws"], strict=True))


@pytest.mark.slow
def test_variables_that_the_flow_file_sets_reach_torch_and_late_ones_draw_a_warning(local):
    # As in a container, where the fork server starts before any process has run the flow file.
    top = """
        if "train" in sys.argv:
            os.environ["TORCHINDUCTOR_MAX_AUTOTUNE"] = "1"
            os.environ.setdefault("OMP_NUM_THREADS", "1")
    """
    body = """
        import torch._inductor.config
        report([torch._inductor.config.max_autotune, torch.get_num_threads()])
        assert os.environ["TORCH_NCCL_ENABLE_TIMING"] == "1", "the card's stragglers need it"
        os.environ["TORCHDYNAMO_VERBOSE"] = "1"
    """
    flow = gang_flow(local, body, top=top, framework="torch", nodes=1, above=["@card(type='multinode')"])
    run = local.run(flow, "run")
    assert run.result == [True, 1]
    assert re.findall(r"Warning: (\w+) may have had no effect", run.output) == ["TORCHDYNAMO_VERBOSE"]


def test_spawned_ranks_restart_and_store_like_forked_ones(local):
    body = "assert gang.restart_count == 1 or gang.rank == 0\nself.rank = gang.rank"
    flow = gang_flow(local, body, max_restarts=1, join="report([i.rank for i in inputs])")
    assert local.run(flow, "run", env={"METAFLOW_MULTINODE_START_METHOD": "spawn"}).result == [0, 1]


def test_flow_file_with_workers_a_socket_timeout_and_modules_named_as_standard_ones(local):
    """So a data loader's workers start on macOS, and since Python 3.14 on Linux."""
    for name in ("secrets", "statistics"):
        local.write(f"{name}.py", "OWN = True")
    top = "import secrets, socket\nsocket.setdefaulttimeout(60)\ndef double(x):\n    return 2 * x"
    body = """
        import multiprocessing
        gang.log(loss=1)
        with multiprocessing.get_context(self.input).Pool(1) as pool:
            self.doubled = pool.map(double, [1, 2])
    """
    options = {"items": ["spawn", "forkserver"], "join": "report([i.doubled for i in inputs])"}
    run = local.run(gang_flow(local, body, top=top, above=["@card(type='multinode')"], **options), "run")
    assert run.result == [[2, 4]] * 2 and "Step 1, loss 1" in run.output
