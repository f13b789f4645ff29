"""A rank ends as a Python program does."""

import pytest
from gang_flow import gang_flow

TOP = """
    import atexit, ctypes, warnings
    from metaflow_extensions.multinode.api import download_folder
    warnings.filterwarnings("ignore", "silenced")

    def after_the_step(work):
        threading.Thread(target=lambda: [threading.main_thread().join(), work()], name="copier").start()
"""
BODY = """
    import h5py, torch, torch.distributed as dist
    global table
    gang.barrier()

    def share():
        dist.all_reduce(total := torch.ones(()))
        (gang.folder() / f"total {gang.rank}").write_text(str(total.item()))

    after_the_step(share)
    if gang.rank == 0:
        table = h5py.File(gang.folder() / "table.h5", "w")
        table["rows"] = list(range(1000))
        torch.nn.functional.mse_loss(torch.ones(8, 1), torch.ones(8))
        warnings.warn("silenced by the flow file")
        gang.run_script("script.py")
    else:
        c = ctypes.CDLL(None)
        c.fopen.restype = ctypes.c_void_p
        c.fputs(b"buffered", ctypes.c_void_p(c.fopen(bytes(gang.folder() / "stdio"), b"w")))
    atexit.register(dist.destroy_process_group)
"""
JOIN = """
    import h5py
    folder = download_folder(inputs[0])
    texts = {name: (folder / name).read_text() for name in ("total 0", "total 1", "stdio")}
    report(texts | {"rows": len(h5py.File(folder / "table.h5")["rows"])})
"""


@pytest.fixture(scope="module")
def run(shared_local):
    pytest.importorskip("h5py")
    shared_local.write("script.py", "import warnings; warnings.warn('from the script', DeprecationWarning)")
    return shared_local.run(gang_flow(shared_local, BODY, top=TOP, join=JOIN, framework="torch"), "run")


@pytest.mark.slow
def test_threads_and_exit_handlers_still_have_the_process_group_and_the_folder(run):
    assert (run.result["total 0"], run.result["total 1"]) == ("2.0", "2.0")
    assert "Traceback" not in run.output


@pytest.mark.slow
def test_native_buffers_are_flushed(run):
    assert (run.result["rows"], run.result["stdio"]) == (1000, "buffered")


@pytest.mark.slow
def test_pythons_warnings_show_under_the_users_own_filters(run):
    assert "incorrect results due to broadcasting" in run.output
    assert "DeprecationWarning: from the script" in run.output
    assert "silenced" not in run.output


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        ("after_the_step(wait_for_ever)", "thread 'copier' was still at work 3 s after the step"),
        ("self.rows = []; after_the_step(lambda: self.rows.append(1))", "a thread changed self.rows after"),
        ("after_the_step(os.abort)", "SIGABRT before its threads and exit handlers ended"),
    ],
)
def test_work_that_is_cut_short_fails_the_step(local, work, cause):
    flow = gang_flow(local, f"if gang.rank: {work}", top=TOP)
    run = local.run(flow, "run", env={"METAFLOW_MULTINODE_EXIT_GRACE": "3"}, ok=False)
    assert "node 1, rank 1" in run.root_cause and cause in run.root_cause


def test_crash_that_can_have_lost_nothing_costs_no_result(local):
    top = "class Library:\n    def __del__(self, leave=os._exit): leave(3)"
    body = "global library\nlibrary, self.value = Library(), 7"
    run = local.run(gang_flow(local, body, top=top, nodes=1, join="report(inputs[0].value)"), "run")
    assert run.result == 7 and "exited with status 3 as Python shut down" in run.output


def test_exit_handlers_of_a_native_library_run(local):
    body = """
        import ctypes, numpy
        c = ctypes.CDLL(None)
        c.strdup.restype = ctypes.c_void_p
        c["__cxa_atexit"](c.puts, ctypes.c_void_p(c.strdup(b"native goodbye")), None)
    """
    assert "native goodbye" in local.run(gang_flow(local, body, nodes=1), "run").output
