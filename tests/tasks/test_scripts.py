import os
import subprocess
import sys
import textwrap
import threading

import pytest
from gang_flow import gang_flow

from metaflow_extensions.multinode.gang.errors import GangError, ScriptError
from metaflow_extensions.multinode.gang.failure import from_exception
from metaflow_extensions.multinode.tasks.launch_lines import put_stand_ins, refusal_of
from metaflow_extensions.multinode.tasks.scripts import run_script

SHOW = """
    import pickle, sys, sibling
    class Point: pass
    point = pickle.loads(pickle.dumps(Point()))
    print(__name__, __file__, __package__, sys.argv, sys.path[0], type(point) is Point, sibling.NAME)
"""
TRAIN = """
    import gc, sys, weakref, torch, torch.distributed as dist

    class Rows(torch.utils.data.Dataset):
        def __len__(self): return 2
        def __getitem__(self, index): return Row(index)

    class Row:
        def __init__(self, index): self.index = index

    if __name__ == "__main__":
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        start = "spawn" if sys.argv[1] == "spawn" and dist.get_rank() == 0 else "fork"
        loader = torch.utils.data.DataLoader(Rows(), None, num_workers=1, multiprocessing_context=start)
        print("SCRIPT", [total.item(), *(row.index for row in loader)])
        if sys.argv[1] != "leave":
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
            group = weakref.ref(model.process_group)
            dist.destroy_process_group()
            del model
            gc.collect()
            assert group(), "DDP has freed its group, which can deadlock gloo"
        sys.exit(0)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    def write(files):
        for name, source in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(source))
        return tmp_path

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__mp_main__", sys.modules["__main__"])
    return write


def run(*command, flow_directory="/nowhere", exit_grace=600):
    run_script(command, flow_directory, exit_grace)


@pytest.mark.parametrize("command", [["code/show.py"], ["-m", "tools.show"], ["-m", "tools"], ["linked.py"]])
def test_script_sees_what_python_would_show_it(folder, capsys, command):
    shows = dict.fromkeys(["code/show.py", "tools/show.py", "tools/__main__.py"], SHOW)
    root = folder(shows | {"code/sibling.py": "NAME = 1", "sibling.py": "NAME = 2", "tools/__init__.py": ""})
    (root / "linked.py").symlink_to("code/show.py")
    expected = subprocess.check_output([sys.executable, *command, "0.1", "a b", "x/y", "None"], text=True)
    run(*command, 0.1, "a b", root.joinpath("x/y").relative_to(root), None)
    assert capsys.readouterr().out == expected


def test_each_script_has_its_own_modules_and_leaves_the_step_as_it_was(folder, capsys, monkeypatch):
    script = "import os, utils; print(utils.SEEN); os.chdir('/'); os.environ['LEFT_BEHIND'] = '1'"
    seen = "import sys; SEEN = [{!r}, *sys.argv[1:]]".format
    root = folder({"a/run.py": script, "b/run.py": script, "a/utils.py": seen("a"), "b/utils.py": seen("b")})
    monkeypatch.setitem(sys.modules, "utils", textwrap)
    before = [list(sys.argv), list(sys.path), sys.modules["__main__"], os.getcwd(), dict(os.environ)]
    for command in (["a/run.py", 1], ["a/run.py", 2], ["run.py", 3]):
        run(*command, flow_directory=str(root / "b"))
    assert capsys.readouterr().out.splitlines() == ["['a', '1']", "['a', '2']", "['b', '3']"]
    assert [sys.argv, sys.path, sys.modules["__main__"], os.getcwd(), dict(os.environ)] == before
    assert sys.modules["utils"] is textwrap


def test_script_has_ended_when_the_call_returns(folder):
    script = """
        import atexit, concurrent.futures, sys, threading
        log = open("log", "w")
        idle = concurrent.futures.ThreadPoolExecutor()
        idle.submit(int)
        atexit.register(lambda: log.write("handler"))
        threading.Timer(0.05, log.write, ["thread, "]).start()
        sys.exit()
    """
    root = folder({"script.py": script})
    run("script.py")
    assert (root / "log").read_text() == "thread, handler"


@pytest.mark.parametrize(
    "start",
    [
        "threading.Timer(0.05, threading.Thread(target=write).start).start()",
        "(pool := futures.ThreadPoolExecutor(1)).map(lambda work: work(), [pause, pause, write])",
        "(pool := futures.ThreadPoolExecutor()).submit(pause).add_done_callback(write)",
        "(pool := futures.ProcessPoolExecutor(1, multiprocessing.get_context('fork'))).submit(write)",
        "multiprocessing.get_context('fork').Process(target=write).start()",
        "sys.kept = [open('out', 'w')]; sys.kept[0].write('whole')",
        "c.fopen.restype = ctypes.c_void_p; c.fputs(b'whole', ctypes.c_void_p(c.fopen(b'out', b'w')))",
    ],
)
def test_what_a_script_left_under_way_is_on_disk_when_the_call_returns(folder, monkeypatch, start):
    script = f"""
        import ctypes, multiprocessing, pathlib, sys, threading, time
        from concurrent import futures
        c = ctypes.CDLL(None)
        def pause():
            time.sleep(0.1)
        def write(*_):
            pause()
            pathlib.Path("out").write_text("whole")
        {start}
    """
    monkeypatch.setattr(sys, "kept", None, raising=False)
    root = folder({"script.py": script})
    run("script.py")
    assert (root / "out").read_text() == "whole"


def test_thread_that_outlasts_the_grace_fails_the_call_by_its_name(folder, monkeypatch):
    monkeypatch.setattr(sys, "released", threading.Event(), raising=False)
    folder(
        {"script.py": "import sys, threading; threading.Thread(None, sys.released.wait, 'copier').start()"}
    )
    try:
        with pytest.raises(GangError, match=r"thread 'copier' was still at work.*EXIT_GRACE"):
            run("script.py", exit_grace=0.05)
    finally:
        sys.released.set()


@pytest.mark.parametrize(
    ("source", "status", "text"),
    [
        ("raise SystemExit(3)", 3, "script.py exited with status 3"),
        ("raise SystemExit('no data')", 1, "script.py exited with status 1: no data"),
    ],
)
def test_other_exit_status_is_an_error(folder, source, status, text):
    folder({"script.py": source})
    with pytest.raises(ScriptError) as raised:
        run("script.py")
    assert (raised.value.status, str(raised.value)) == (status, text)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["trian.py"], "no script 'trian.py' in .* or in /nowhere"),
        (["train.py --lr 1"], "one argument a word"),
        (["python", "train.py"], "script first"),
        (["torchrun", "--nnodes", 2, "train.py", 1], r"Write gang.run_script\('train.py', '1'\)"),
        (["-m"], "needs the name of a module"),
        (["-m", "no.such"], "no module 'no.such'"),
    ],
)
def test_wrong_command_is_explained(folder, command, message):
    with pytest.raises(GangError, match=message):
        run(*command)


def test_exception_that_a_script_prints_before_it_exits_is_the_cause(folder):
    """As under @hydra.main."""
    folder({"script.py": "try:\n    {}['lr']\nexcept Exception:\n    raise SystemExit(1)"})
    with pytest.raises(ScriptError) as raised:
        run("script.py")
    cause = from_exception(raised.value)
    assert cause.summary == "raised KeyError: 'lr' (script.py exited with status 1)"
    assert cause.exception_type == "builtins.KeyError" and 'script.py", line 2' in cause.details


@pytest.mark.parametrize(
    ("command", "line"),
    [
        (["/env/bin/torchrun", "--nproc-per-node", "8", "train.py", "--lr", "1"], "'train.py', '--lr', '1'"),
        ([sys.executable, "-u", "-m", "torch.distributed.run", "--module", "a.b"], "'-m', 'a.b'"),
        (["uv", "run", "deepspeed", "--num_gpus=8", "train.py"], "'train.py'"),
        (b"cd x && A=1 accelerate launch \\\n 'a b.py'|tee log", "'accelerate', 'launch', 'a b.py'"),
        (["bash", "-lc", "set -e\ntorchrun train.py; echo done"], "'train.py'"),
        (["accelerate", "env"], None),
        (["torchrun", "--help"], None),
        ([sys.executable, "-m", "pip", "install", "deepspeed", "torch"], None),
        ("echo 'a; torchrun train.py' && grep torchrun log", None),
        ("echo 'unclosed", None),
    ],
)
def test_launcher_in_a_command_is_refused_with_the_line_to_write(command, line):
    refusal = refusal_of(command)
    assert (refusal and str(refusal).partition("Write ")[2]) == (line and f"gang.run_script({line}).")


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("timeout 9 accelerate launch --cpu a.py", "'accelerate', 'launch', 'train.py'"),
        ("accelerate-launch a.py", "'accelerate', 'launch', 'train.py'"),
        ("deepspeed --num_gpus 8 a.py", "'train.py'"),
        ("accelerate merge-weights 'a b' c", None),
        ("accelerate launch --help", None),
        ("env -u TORCHELASTIC_USE_AGENT_STORE deepspeed a.py", None),
    ],
)
def test_launcher_in_a_shell_script_is_stopped(tmp_path, monkeypatch, line, cure):
    for name in ("accelerate", "accelerate-launch", "deepspeed"):
        (tmp_path / name).write_text("#!/bin/sh\necho started")
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    put_stand_ins(tmp_path / "a rank's")
    ended = subprocess.run(["sh"], input=line, capture_output=True, text=True)
    expected = (2, "", f"gang.run_script({cure}).\n") if cure else (0, "started\n", "")
    assert (ended.returncode, ended.stdout, ended.stderr.partition("Write ")[2]) == expected


@pytest.mark.slow
def test_accelerate_takes_each_scripts_own_file_and_none_that_nodes_lack(folder, monkeypatch):
    launch = pytest.importorskip("accelerate.commands.launch", reason="it is in requirements-workloads.txt")
    script = "import accelerate, sys; sys.seen.append(accelerate.Accelerator().mixed_precision)"
    fsdp = "distributed_type: FSDP\nfsdp_config: {fsdp_sync_module_states: true}"
    files = {f"{each}.yaml": f"{fsdp}\nmixed_precision: '{each}'" for each in ("bf16", "no")}
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    folder({**files, "train.py": script})
    monkeypatch.setattr(sys, "seen", [], raising=False)
    monkeypatch.setattr(launch, "default_config_file", "bf16.yaml")
    for name in files:
        run("accelerate", "launch", "--config_file", name, "train.py")
    assert sys.seen == ["bf16", "no"]
    with pytest.raises(GangError, match=r"would read bf16\.yaml.*--config_file"):
        run("accelerate", "launch", "train.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            "distributed_type: FSDP\nfsdp_config: {fsdp_version: 2, fsdp_offload_params: true}",
            {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_OFFLOAD_PARAMS": "true"},
        ),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}",
            {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"},
        ),
        ("distributed_type: MULTI_GPU\ngpu_ids: '6,7'", {}),
        ("distributed_type: 'NO'", {}),
    ],
)
def test_accelerates_file_decides_how_to_train_and_the_gang_where(folder, monkeypatch, settings, expected):
    pytest.importorskip("accelerate", reason="it is in requirements-workloads.txt")
    place = "num_machines: 4\nnum_processes: 32\nmachine_rank: 3\nmain_process_ip: 127.0.0.9"
    script = "import os, sys; sys.seen = sys.argv, dict(os.environ)"
    folder({"a.yaml": f"{settings}\n{place}\nmixed_precision: bf16", "train.py": script})
    gangs = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "3",
    }
    for name, value in gangs.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "seen", None, raising=False)
    run("accelerate", "launch", "--config_file", "a.yaml", "train.py", "--debug")
    argv, environ = sys.seen
    assert argv == ["train.py", "--debug"] and "ACCELERATE_MIXED_PRECISION" not in os.environ
    assert environ.items() >= (gangs | expected | {"ACCELERATE_MIXED_PRECISION": "bf16"}).items()
    with pytest.raises(GangError, match="required: training_script"):
        run("accelerate", "launch", "--config_file", "a.yaml")


@pytest.mark.slow
def test_scripts_and_the_step_take_turns_with_the_process_group(local):
    local.write("train.py", TRAIN)
    local.write("launch.py", "from torch.distributed import run; run.main(['--standalone', 'train.py'])")
    local.write("alone.py", "print('ALONE')")
    body = """
        gang.run_script("train.py", "spawn")
        gang.run_script("-m", "train", "leave")
        gang.barrier()
        if gang.is_main:
            gang.run_script("alone.py")
        gang.barrier()
        gang.run_script("train.py", "destroy")
        import torch.distributed as dist
        assert gang.main_port == int(os.environ["MASTER_PORT"])
        dist.init_process_group("gloo")
        report(gang.gather(gang.rank))
        if gang.is_main:
            try:
                os.system("torchrun --standalone train.py")
            except Exception as error:
                print(error)
            try:
                gang.run_script("launch.py")
            except Exception as error:
                report(error.status, "STATUS")
    """
    run = local.run(gang_flow(local, body, framework="torch", hang_timeout=600), "run")
    assert run.reports("SCRIPT") == [[3, 0, 1]] * 6
    assert run.reports() == [[0, 1]] * 2
    assert run.output.count("ALONE") == 1 and "Warning" not in run.output
    assert "Write gang.run_script('train.py')" in run.output
    assert run.reports("STATUS") == [2] and "Write gang.run_script(SCRIPT" in run.output


@pytest.mark.slow
def test_root_cause_is_the_scripts_own_error_however_it_was_started(local):
    script = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float)
        parser.parse_args()
        def fit():
            raise ValueError("the loss is nan")
        fit()
    """
    local.write("train.py", script)
    body = """
        if gang.restart_count == 0 and gang.rank == 1:
            gang.run_script("train.py")
        if gang.restart_count == 1 and gang.rank == 1:
            gang.run_script("train.py", "--lr", "fast")
        if gang.restart_count > 1 and gang.rank == 0:
            subprocess.run([sys.executable, "train.py"], check=True, capture_output=gang.restart_count == 2)
        wait_for_ever()
    """
    run = local.run(gang_flow(local, body, max_restarts=3, hang_timeout=600), "run", ok=False)
    in_rank, usage, captured, last = run.output.split("Restarting all ranks")
    assert "rank 1" in in_rank and "raised ValueError: the loss is nan" in in_rank and "in fit" in in_rank
    assert "train.py exited with status 2" in usage
    assert "invalid float value: 'fast'" in usage.partition("Failure:")[2]
    for report in (captured.partition("Failure:")[2], run.root_cause):
        assert "ran `python train.py`, which raised ValueError: the loss is nan" in report
        assert 'raise ValueError("the loss is nan")' in report
    assert all('train.py", line 7, in fit' in output for output in (captured, last))
    assert "CalledProcessError" not in run.output
    assert local.ask('answer = Flow("GangFlow").latest_run["train"].task.id') == "2"
    assert "hang_timeout cannot see into the subprocess `python train.py`" in captured
