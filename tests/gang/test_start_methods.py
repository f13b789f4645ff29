import gzip
import re

import pytest
from gang_flow import gang_flow

BUSY_AT_IMPORT = """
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


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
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


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.slow
def test_a_ranks_own_workers_find_what_the_flow_file_defines(local, method):
    """So a data loader's workers start on macOS, and since Python 3.14 on Linux."""
    body = f"""
        import multiprocessing
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            report(pool.map(double, [1, 2]))
    """
    flow = gang_flow(local, body, nodes=1, top="def double(x):\n    return 2 * x")
    assert local.run(flow, "run").result == [2, 4]


def test_forked_rank_finishes_its_threads_exit_handlers_and_open_files(local):
    body = """
        import atexit, gzip
        global FILES
        FILES = [open("plain", "w"), gzip.open("text.gz", "wt"), gzip.open("bytes.gz", "wb")]
        FILES[0].write("body ")
        FILES[1].write("text")
        FILES[2].write(b"bytes")
        threading.Thread(target=lambda: [threading.main_thread().join(), FILES[0].write("thread ")]).start()
        atexit.register(FILES[0].write, "handler")
    """
    local.run(gang_flow(local, body, nodes=1), "run")
    assert (local.folder / "plain").read_text() == "body thread handler"
    for name in ("text", "bytes"):
        assert gzip.decompress((local.folder / f"{name}.gz").read_bytes()).decode() == name


def test_flow_file_that_sets_a_default_timeout_for_sockets(local):
    top = "import socket\nsocket.setdefaulttimeout(60)"
    flow = gang_flow(local, "self.rank = gang.rank", top=top, join="report([i.rank for i in inputs])")
    assert local.run(flow, "run").result == [0, 1]


def test_rank_ends_as_a_script_does(local):
    top = """
        import atexit, pickle
        NEVER_CLOSED = open("results", "a")

        class Net:
            pass
    """
    body = """
        NEVER_CLOSED.write("kept")
        atexit.register(lambda: report(bool(pickle.dumps(Net()))))
    """
    assert local.run(gang_flow(local, body, top=top, nodes=1), "run").result
    assert (local.folder / "results").read_text() == "kept"


def test_forked_rank_finalises_what_is_still_alive(local):
    top = """
        class Writer:
            def __del__(self, write=os.write):
                write(1, b"FINALISED")
    """
    run = local.run(gang_flow(local, "global WRITER\nWRITER = Writer()", top=top, nodes=1), "run")
    assert "[rank 0] FINALISED" in run.output


def test_users_modules_may_have_the_names_of_standard_ones(local):
    for name in ("secrets", "statistics"):
        local.write(f"{name}.py", "OWN = True")
    flow = gang_flow(
        local, "gang.log(loss=1)", nodes=1, above=["@card(type='multinode')"], top="import secrets"
    )
    assert "Step 1, loss 1" in local.run(flow, "run").output
