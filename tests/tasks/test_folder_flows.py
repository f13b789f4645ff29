"""gang.folder(), gang.save_folder() and download_folder() in real flows."""

import pytest
from gang_flow import gang_flow

from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.options import Options
from metaflow_extensions.multinode.gang.spec import GangSpec, Hardware, StepSpec, Tuning
from metaflow_extensions.multinode.tasks.node_folders import NodeFolders
from metaflow_extensions.multinode.tasks.stored_folders import folder_name

TOP = """
import atexit, shutil, tempfile
from metaflow_extensions.multinode.api import GangError, download_folder


def files_in(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


def wait_for_snapshot(names, meanwhile=lambda: None):
    while True:
        meanwhile()
        try:
            with tempfile.TemporaryDirectory() as to:
                if all((download_folder(current.pathspec, to=to) / name).exists() for name in names):
                    return
        except GangError as error:
            assert "has taken no snapshot" in str(error)
        time.sleep(0.3)
"""

# It starts five times: a restart, a retry and another restart all fail, and then the run is resumed.
LIVES = """
out = gang.folder()
life = 4 if current.origin_run_id else 2 * current.retry_count + gang.restart_count
report([life, gang.node_rank, str(out), files_in(out)], "FOUND")
gang.save_folder()  # Nobody writes before all have looked.
if life == 4:
    (gang.folder("extra") / "same").write_text(str(gang.node_rank))
    unclosed = (out / f"end-{gang.rank}").open("w")
    atexit.register(lambda: print("at exit", end="", file=unclosed, flush=True))
else:
    log = (out / f"rank{gang.rank}.log").open("a")
    barrier = gang._link.meet
    if gang.is_main and life:
        shutil.rmtree(out / f"checkpoint-{life - 1}")
    if gang.is_main:
        shutil.rmtree(out / "tmp", ignore_errors=True)
    barrier()
    (out / "tmp").mkdir(exist_ok=True)
    (out / f"tmp/part-{gang.rank}").write_text("whole")
    barrier()
    if gang.is_main:
        (out / "tmp").rename(out / f"checkpoint-{life}")
        (out / "tmp").mkdir()
    barrier()
    (out / f"tmp/fresh-{gang.rank}").write_text("whole")
    parts = [f"checkpoint-{life}/part-{rank}" for rank in range(gang.world_size)]
    if life == 1:
        gang.save_folder(out)
        assert all((out / part).exists() for part in parts)
    elif life == 2:
        wait_for_snapshot(parts, lambda: print("step", file=log, flush=True))
    held = (out / f"held-{gang.rank}").open("w")
    barrier()
    if gang.rank != gang.world_size - 1:
        wait_for_ever()
    (out / f"new-{life}").mkdir()
    torn = (out / (parts[-1] if life == 1 else f"new-{life}/torn")).open("w")
    print("to", file=torn, flush=True)
    print(f"last words of life {life}", file=log, flush=True)
    (out / "last").write_text(str(life))
    if life == 3:
        raise ValueError
    os.kill(os.getpid(), signal.SIGKILL)
"""


def checkpoint(life, ranks=4):
    return {f"checkpoint-{life}/part-{rank}": "whole" for rank in range(ranks)}


def after(life):
    return checkpoint(life) | {f"tmp/fresh-{rank}": "whole" for rank in range(4)} | {"last": str(life)}


def without_logs(files):
    return {name: text for name, text in files.items() if not name.endswith(".log")}


@pytest.fixture(scope="module")
def lives(shared_local):
    flow = gang_flow(
        shared_local,
        LIVES,
        top=TOP,
        above=["@retry(times=1, minutes_between_retries=0)"],
        join="""
        assert not os.environ.get("BREAK_JOIN")
        report(files_in(download_folder(inputs[1])))
        """,
        procs_per_node=2,
        max_restarts=1,
    )
    scratch = shared_local.folder.parent / "scratch disk"
    shared_local.env |= {
        "METAFLOW_MULTINODE_FOLDER_SETTLE": "0.5",
        "METAFLOW_MULTINODE_SCRATCH_DIRECTORY": f"{scratch}/",
    }
    run = shared_local.run(flow, "run", ok=False)
    run.resumed = shared_local.run(flow, "resume", env={"BREAK_JOIN": "1"}, ok=False)
    run.joined = shared_local.run(flow, "resume", "--origin-run-id", run.resumed.run_id)
    run.found, run.scratch = run.reports("FOUND") + run.resumed.reports("FOUND"), scratch
    return run


@pytest.mark.slow
def test_every_rank_finds_all_that_was_whole_after_a_restart_a_retry_and_a_resume(lives):
    assert sorted(life for life, *_ in lives.found) == sorted([*range(5)] * 4)
    for life, _, _, files in lives.found:
        assert without_logs(files) == (after(life - 1) if life else {})
        assert files.get("rank3.log", "").count("last words") == life
    assert lives.output.count("takes back") == 4
    assert "takes back 'held-0', 'held-1', 'held-2', 'held-3', 'new-0/torn' (open for writing" in lives.output


@pytest.mark.slow
def test_each_local_node_has_one_path_of_its_own_which_is_removed_at_the_end(lives):
    places = {(node, path) for _, node, path, _ in lives.found}
    assert len(places) == len({path for _, path in places}) == 2
    assert all(path.startswith(f"{lives.scratch}/") for _, path in places)
    assert list(lives.scratch.glob("*/GangFlow-*")) == []


@pytest.mark.slow
def test_join_gets_what_was_written_until_the_ranks_exited(lives):
    assert without_logs(lives.joined.result) == after(3) | {f"end-{n}": "at exit" for n in range(4)}
    assert lives.resumed.output.count("wrote different bytes to the same path in folder 'extra': 'same'") == 1


@pytest.mark.slow
def test_download_from_the_client(lives, shared_local):
    failed, same, error = shared_local.ask(f"""
        from flow import GangError, download_folder, files_in
        run = Run("GangFlow/{lives.joined.run_id}")
        sources = [run, run.pathspec + "/", run["train"], run["train"].task, run["train"].task.pathspec]
        answer = [
            files_in(download_folder("GangFlow/{lives.run_id}/train", to="a/b")),
            [files_in(download_folder(source, "extra")) for source in sources],
        ]
        try:
            download_folder(run, "extras")
        except GangError as error:
            answer.append(str(error))
    """)
    assert without_logs(failed) == after(3)
    assert failed["rank3.log"].endswith("last words of life 3\n")
    assert same == [{"same": "0", "same.node-1": "1"}] * 5
    assert error == "The gang has no folder named 'extras'. It has 'extra', 'output'."


@pytest.mark.slow
def test_save_folder_on_one_rank_is_named_as_the_cause(local, tmp_path):
    body = """
    if gang.is_main:
        (gang.folder() / "result").write_text("hours of work")
        gang.save_folder()
    """
    env = {"METAFLOW_MULTINODE_SCRATCH_DIRECTORY": str(tmp_path)}
    run = local.run(gang_flow(local, body, top=TOP), "run", env=env, ok=False)
    assert "rank 0 called gang.save_folder('output'), while rank 1 returned" in run.root_cause
    code = "from flow import *; answer = files_in(download_folder(Flow('GangFlow').latest_run))"
    assert local.ask(code, env=env) == {"result": "hours of work"}


@pytest.mark.slow
def test_gang_fails_if_its_last_snapshot_cannot_be_stored(local, tmp_path):
    body = """
    (gang.folder() / "result").write_text("hours of work")
    if gang.is_main:
        place = f".metaflow/GangFlow/multinode/folders/{current.run_id}/train/gang/kept/output"
        os.makedirs(place)
        open(f"{place}/pieces", "x").close()  # where a directory must go
    """
    env = {"METAFLOW_MULTINODE_SCRATCH_DIRECTORY": str(tmp_path), "METAFLOW_MULTINODE_FOLDER_SETTLE": "24h"}
    run = local.run(gang_flow(local, body, max_restarts=1), "run", env=env, ok=False)
    assert "'output' could not be stored at the end of the step: on node 0, FileExistsError" in run.root_cause
    assert "Restarting" not in run.output


@pytest.mark.slow
def test_node_that_cannot_write_is_the_root_cause(local):
    top = """
    import resource
    if b"multinode node 1" in open("/proc/self/cmdline", "rb").read():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))
    """
    body = """
    if gang.is_main:
        (gang.folder() / "shard").write_bytes(os.urandom(2 << 20))
    gang.save_folder()
    """
    run = local.run(gang_flow(local, body, top=top), "run", ok=False)
    assert "node 1, rank 1," in run.root_cause and "File too large" in run.root_cause


@pytest.mark.slow
def test_checkpoint_and_folder_agree_after_a_lost_node_and_a_new_run_starts_from_them(local):
    body = """
    own = gang.folder("own", shared=False)
    done = gang.restore().get("done", 0)
    self.found = done, files_in(gang.folder()), files_in(own)
    if not current.retry_count:
        (own / f"shard-{gang.rank}").write_text("whole")
        rows = (gang.folder() / f"rows-{gang.rank}").open("w")
        print("1,2", end="", file=rows, flush=True)
        gang.checkpoint(done=2, background=True)
        gang.barrier()
        gang.wait_for_checkpoint()
        print("ready to be lost")
        wait_for_ever()
    """
    join = "report([each.found for each in inputs])"
    flow = gang_flow(local, body, top=TOP, join=join, above=["@retry(times=1)"], framework="torch")
    run = local.start(flow, "run", env={"METAFLOW_MULTINODE_FOLDER_SETTLE": "24h"})
    run.wait_for("ready to be lost")
    local.supervisor(1).kill()
    run.finish()
    rows, shards = {"rows-0": "1,2", "rows-1": "1,2"}, [{f"shard-{node}": "whole"} for node in (0, 1)]
    assert run.result == [[2, rows, shard] for shard in shards]
    assert "Folder 'output' goes back to its snapshot of " in run.output
    body = f"""
    source = " GangFlow/{run.run_id} "
    self.found = files_in(gang.folder(source=source)), files_in(gang.folder("own", source=source))
    """
    larger = local.run(gang_flow(local, body, top=TOP, join=join, nodes=3), "run")
    assert larger.result == [[rows, shards[0] | shards[1]]] * 3


def test_on_a_cluster_the_path_is_the_same_on_every_node_and_in_every_attempt_and_resumed_run(tmp_path):
    tuning = Tuning(scratch_directory=str(tmp_path))
    step = StepSpec("Flow", "train", "join", [], [], "local", "", "local", Options(), tuning)

    def open_folder(node, attempt, *runs):
        spec = GangSpec(step, runs[0], "2", "1/start/1", 2, attempt, hardware=Hardware())
        urls = [f"{tmp_path}/multinode/checkpoints/{run}/train/gang" for run in runs]
        folders = NodeFolders(spec, node, urls, pytest.fail, lambda: None)
        path = folders.copy("output").path
        folders.close(has_failed=False)
        return path

    paths = {
        open_folder(0, 0, "1"),
        open_folder(1, 0, "1"),
        open_folder(1, 1, "1"),
        open_folder(0, 0, "2", "1"),
    }
    assert len(paths) == 1 and open_folder(0, 0, "3") not in paths


@pytest.mark.parametrize("name", ["logs", " logs ", "logs/", "./logs"])
def test_name_as_people_type_it(name):
    assert folder_name(name) == "logs"


@pytest.mark.parametrize("name", ["", ".", "..", "../x", "/tmp/x", "a/b", "a\0", "x" * 81, None, 3])
def test_name_that_is_no_plain_name_is_refused(name):
    with pytest.raises(GangError, match="A folder has a plain name"):
        folder_name(name)
