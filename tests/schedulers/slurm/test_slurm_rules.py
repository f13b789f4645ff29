"""What is asked of Slurm, how its answers are read, and when a job runs again. No process is started."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from metaflow_extensions.multinode.gang.control.stopping import OUT_OF_TIME
from metaflow_extensions.multinode.gang.errors import GangError
from metaflow_extensions.multinode.gang.failure import Failure
from metaflow_extensions.multinode.gang.metrics.read_back import ReadBack
from metaflow_extensions.multinode.gang.options import parse_options
from metaflow_extensions.multinode.gang.spec import Past
from metaflow_extensions.multinode.schedulers.slurm import agent, commands, laps, reasons, script
from metaflow_extensions.multinode.schedulers.slurm.commands import Job, Partition
from metaflow_extensions.multinode.schedulers.ssh import SshScheduler

FOUR_HOURS = Partition("gpu", 240, 8, {})
SHARDS, MPS = replace(FOUR_HOURS, shares={"shard": 4}), replace(FOUR_HOURS, shares={"mps": 100})
RUNNING = Job("7", "RUNNING", ends_at=1000)
RAISED, SIGNALLED = Failure("raised", "raised ValueError"), Failure("stopped", "node 1 was sent SIGTERM")


def chosen(profile=None, resources=None, timeout=None, partition=FOUR_HOURS, **given):
    options = parse_options(given)
    weak, own = script.parse(parse_options({"sbatch": profile}).sbatch), script.parse(options.sbatch)
    return script.choose(weak, own, resources or {}, options, timeout, [partition])


@pytest.mark.parametrize(
    "given",
    [
        {"partition": "gpu", "mail_type": ["END", "FAIL"], "exclusive": True, "qos": None},
        '{"--Partition": " gpu ", "mail-type": "END,FAIL", "exclusive": true, "qos": false}',
        "--partition gpu --mail-type=END,FAIL --exclusive --qos=",
        ["partition=gpu", "--mail-type", "END,FAIL", "--exclusive"],
    ],
)
def test_options_as_people_write_them(given):
    assert chosen(sbatch=given) == {"partition": "gpu", "mail-type": "END,FAIL", "exclusive": True}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {}),
        ({"resources": {"cpu": "1.5", "disk": "1GB"}}, {"cpus-per-task": "2", "tmp": "1024M"}),
        ({"procs_per_node": 4}, {"cpus-per-task": "4"}),
        ({"procs_per_node": 4, "profile": "cpus-per-gpu=6"}, {"cpus-per-gpu": "6"}),
        ({"resources": {"memory": 10}, "profile": "mem-per-cpu=1G qos=a"}, {"mem": "10M", "qos": "a"}),
        ({"resources": {"memory": 10}, "sbatch": "mem-per-gpu=1G"}, {"mem-per-gpu": "1G"}),
        ({"profile": "qos=a account=b", "sbatch": {"qos": None, "account": "c"}}, {"account": "c"}),
        ({"resources": {"gpu": 2}, "profile": "gpu_type=t4 gres=ssd:1,gpu:8"}, {"gres": "ssd:1,gpu:t4:2"}),
        ({"profile": "gpu_type=a100"}, {}),
        ({"resources": {"gpu": 2}, "sbatch": "gpus-per-node=h100:2"}, {"gpus-per-node": "h100:2"}),
        ({"resources": {"gpu": 1}, "gpu_memory": 0.3, "partition": SHARDS}, {"gres": "shard:2"}),
        ({"resources": {"gpu": 1}, "gpu_memory": 0.07, "partition": MPS}, {"gres": "mps:7"}),
        ({"resources": {"gpu": 1}, "gpu_memory": 0.9, "partition": SHARDS}, {"gres": "gpu:1"}),
        ({"resources": {"gpu": 1}, "gpu_memory": "8GiB", "partition": SHARDS}, {"gres": "gpu:1"}),
        ({"resources": {"gpu": 1}, "gpu_memory": 0.3}, {"gres": "gpu:1"}),
        ({"timeout": 90}, {"time": "4"}),
        ({"timeout": 7 * 86400}, {"time": "240"}),
        ({"timeout": 7 * 86400, "sbatch": "time=1:30:00"}, {"time": "90"}),
        ({"sbatch": "time=2h"}, {"time": "120"}),
        ({"sbatch": "time=unlimited"}, {"time": "240"}),
    ],
)
def test_request(given, expected):
    assert chosen(**given) == expected


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"sbatch": "-p gpu"}, "long options"),
        ({"sbatch": {"comment": "a\n#SBATCH --hold"}}, "long options"),
        ({"sbatch": "--node=3"}, "a node for each item"),
        ({"sbatch": "--signal=USR1@90"}, "decides when it saves"),
        ({"sbatch": "export=KEY=secret"}, "@environment"),
        ({"sbatch": "time=soon"}, "--time must be"),
        ({"sbatch": "gpu_type=a100"}, "needs @resources"),
        ({"account": "lab"}, "as in sbatch="),
        ({"hosts": ["-v"]}, "a list of hosts"),
        ({"hosts": {"a", "b"}}, "a list of hosts"),
    ],
)
def test_refusals(given, said):
    with pytest.raises(GangError, match=said):
        chosen(**given)


def test_time_limits_in_each_of_slurms_forms():
    forms = {"5": 5, "5:01": 6, "2:00:00": 120, "1-2": 1560, "1-0:30": 1470, "infinite": None}
    assert {text: commands.parse_minutes(text) for text in forms} == forms


def test_partitions_with_several_kinds_of_node():
    text = (
        "gpu*|4:00:00|1-infinite|6|gpu:a100:4(S:0-1),shard:a100:16(S:0,1)\n"
        "gpu*|4:00:00|1-infinite|2|gpu:2,shard:16,mps:200\n"
        "cpu|infinite|1-4|90|(null)\n"
    )
    assert commands.parse_partitions(text, None) == [Partition("gpu", 240, 8, {"shard": 8, "mps": 100})]
    assert commands.parse_partitions(text, "cpu,other") == [Partition("cpu", None, 4, {})]


@pytest.mark.parametrize(
    ("reason", "is_for_ever"),
    [
        ("Priority", False),
        ("QOSMaxGRESPerUser", False),
        ("AssocGrpGRES", False),
        ("PartitionNodeLimit", False),
        ("ReqNodeNotAvail, Reserved for maintenance", False),
        ("Nodes required for job are DOWN, DRAINED or reserved", False),
        ("QOSMaxWallDurationPerJobLimit", True),
        ("AssocMaxGRESPerJob", True),
        ("DependencyNeverSatisfied", True),
        ("InvalidAccount", True),
    ],
)
def test_reasons(reason, is_for_ever):
    words, cure = reasons.explain(reason)
    assert words.endswith(f" ({reason})") and bool(cure) == is_for_ever


@pytest.mark.parametrize(
    ("job", "verdict", "now", "why"),
    [
        (RUNNING, RAISED, 900, None),
        (RUNNING, RAISED, 999, None),
        (RUNNING, None, 900, None),
        (RUNNING, None, 998, "time limit"),
        (None, OUT_OF_TIME, 900, "time limit"),
        (replace(RUNNING, state="COMPLETING"), SIGNALLED, 1000, None),  # scancel
        (replace(RUNNING, state="COMPLETING", reason="TimeLimit"), SIGNALLED, 1020, "time limit"),
        (replace(RUNNING, is_preempted=True), RAISED, 0, "preempted"),
        (replace(RUNNING, is_preempted=True), Failure("garbled", ""), 0, None),
        (replace(RUNNING, is_preempted=True), Failure("timeout", ""), 0, None),
        (replace(RUNNING, state="COMPLETING", restarts=1), SIGNALLED, 0, "took its nodes back"),
    ],
)
def test_which_ends_are_followed_by_another_lap(job, verdict, now, why):
    found = laps.why_interrupted(job, 0, verdict, now)
    assert why in found if why else found is None


@pytest.mark.parametrize(
    ("reports", "idle"),
    [
        ([{}, {}], [1, 2]),
        ([{"checkpoint_at": 1}, {"snapshot_at": 2}, {}, {"checkpoint_at": 4}], [0, 0, 1, 0]),
        ([{"checkpoint_at": 1}, None, {"checkpoint_at": 1}], [0, 1, 2]),
        ([{"numbered_step": 5}, {"numbered_step": 9}, None], [0, 0, 1]),
        # It keeps files of its own, which the lap after reads.
        ([{}, {"read_back_at": 50}, {"read_back_at": 150}, {"read_back_at": 150}, {}], [1, 0, 0, 1, 2]),
        # It saves, but starts from nothing each time.
        ([{"numbered_step": step, "checkpoint_at": step} for step in (9, 8, 9)], [0, 1, 2]),
    ],
)
def test_progress(reports, idle):
    """None is a lap that ended before its main node reported."""
    past, progress, found = Past(), {}, []
    for lap, report in enumerate(reports):
        if report is not None:
            progress = {"now": 100 * lap + 60, "checkpoint_at": 0, "snapshot_at": 0} | report
        past = laps.after_lap(past, 100 * lap, progress)
        found.append(past.idle_laps)
    assert found == idle
    assert past.seconds == 60 * sum(report is not None for report in reports)
    assert bool(laps.fruitless(past, 2)) == (idle[-1] == 2)


@pytest.mark.parametrize(
    ("name", "written_at", "flags", "counts"),
    [
        ("last.pt", 150, os.O_RDONLY | os.O_CLOEXEC, True),
        ("data.csv", 50, os.O_RDONLY, False),
        ("of_this_lap.pt", 300, os.O_RDONLY, False),
        ("train.log", 150, os.O_WRONLY | os.O_APPEND, False),
        ("model.pyc", 150, os.O_RDONLY, False),
        ("datastore/record", 150, os.O_RDONLY, False),
    ],
)
def test_which_files_show_that_a_lap_carries_on(tmp_path, name, written_at, flags, counts):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.touch()
    os.utime(path, (written_at, written_at))
    read_back = ReadBack(Past(read_back_at=100, reported_at=200), str(tmp_path / "datastore"))
    for opened in (0, "missing", "\0", path):
        read_back.hear("open", (opened, "r", flags))
    assert read_back.written_at == (written_at if counts else 100)


def test_real_gpus_are_not_left_idle_for_want_of_nvidia_smi(tmp_path):
    environ, driver = {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}, tmp_path / "nvidiactl"
    assert "Warning" in agent.check_gpus(environ, [driver])
    driver.touch()
    with pytest.raises(SystemExit, match="no nvidia-smi"):
        agent.check_gpus(environ, [driver])
    assert agent.check_gpus(environ | {"CUDA_VISIBLE_DEVICES": ""}, [driver]) is None
    (tmp_path / "nvidia-smi").touch(0o755)
    assert agent.check_gpus(environ, [driver]) is None


@pytest.mark.parametrize(("gpu", "count"), [(None, 0), ("0", 0), (2, 2)])
def test_hosts_must_have_the_gpus_that_the_step_asks_for(gpu, count):
    step = SimpleNamespace(decorators=[SimpleNamespace(name="resources", attributes={"gpu": gpu})])
    config = SshScheduler.describe(step, parse_options({"hosts": "a, me@b"}), print)
    assert config == {"hosts": ["a", "me@b"], "gpus": count}
