"""A rank ends as a Python program does."""

import gzip

import pytest
from gang_flow import failures_in_turn, gang_flow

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


def test_thread_that_outlasts_the_grace_fails_the_step(local):
    flow = gang_flow(local, "after_the_step(wait_for_ever)", top=TOP, nodes=1)
    cause = local.run(flow, "run", env={"METAFLOW_MULTINODE_EXIT_GRACE": "3"}, ok=False).root_cause
    assert "node 0, rank 0" in cause and "thread 'copier' was still at work 3 s after the step" in cause


def test_thread_that_crashes_or_changes_an_artifact_after_the_step_fails_it(local):
    works = {
        "SIGABRT before its threads and exit handlers ended": "after_the_step(os.abort)",
        "a thread changed self.rows after": "self.rows = []; after_the_step(lambda: self.rows.append(1))",
    }
    bodies = {words: f"if gang.rank: {work}" for words, work in works.items()}
    for words, (cause, _) in failures_in_turn(local, bodies, top=TOP).items():
        assert cause.startswith("node 1, rank 1") and words in cause, cause


ENDINGS_TOP = """
    import atexit, gzip, pickle
    NEVER_CLOSED = open("results", "a")

    class Writer:
        def __del__(self):
            os.write(1, b"FINALISED\\n")

    class Library:
        def __del__(self, leave=os._exit):
            leave(3)
"""
ENDINGS = """
    global KEPT
    if gang.rank == 0:
        NEVER_CLOSED.write("kept")
        atexit.register(lambda: report(bool(pickle.dumps(Writer)), "PICKLED"))
        KEPT = [open("plain", "w"), gzip.open("text.gz", "wt"), gzip.open("bytes.gz", "wb")]
        for file, content in zip(KEPT, ("body ", "text", b"bytes")):
            file.write(content)
        last = lambda: [threading.main_thread().join(), KEPT[0].write("thread ")]
        threading.Thread(target=last).start()
        atexit.register(KEPT[0].write, "handler")
    if gang.rank == 1:
        KEPT = Writer()
        KEPT.cycle, KEPT.file = KEPT, gzip.open("held.gz", "wt")
        KEPT.file.write("held")
    if gang.rank == 2:
        NEVER_CLOSED.close()
        KEPT, self.value = Library(), 7
    if gang.rank == 3:
        import ctypes, numpy
        NEVER_CLOSED.close()
        c = ctypes.CDLL(None)
        c.strdup.restype = ctypes.c_void_p
        c["__cxa_atexit"](c.puts, ctypes.c_void_p(c.strdup(b"native goodbye")), None)
"""


@pytest.fixture(scope="module")
def endings(shared_local):
    flow = gang_flow(shared_local, ENDINGS, top=ENDINGS_TOP, procs_per_node=2, join="report(inputs[1].value)")
    return shared_local.run(flow, "run")


def test_forked_rank_ends_as_a_script_does(endings, shared_local):
    folder = shared_local.folder
    assert endings.reports("PICKLED") == [True] and "[rank 1] FINALISED" in endings.output
    assert (folder / "results").read_text() == "kept"
    assert (folder / "plain").read_text() == "body thread handler"
    for name in ("text", "bytes", "held"):
        assert gzip.decompress((folder / f"{name}.gz").read_bytes()).decode() == name


def test_crash_that_can_have_lost_nothing_costs_no_result(endings):
    assert endings.result == 7 and "rank 2 exited with status 3 as Python shut down" in endings.output


def test_exit_handlers_of_a_native_library_run(endings):
    assert "[rank 3] native goodbye" in endings.output
