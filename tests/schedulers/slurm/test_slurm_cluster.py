"""Gangs on a real Slurm and over a real ssh. The cluster boots once, so all its tests are in this file."""

import json
import os
import re
import signal

import pytest
from gang_flow import card_pages, gang_flow
from schedulers.slurm import cluster as clusters
from schedulers.slurm.cluster import eventually
from schedulers.test_contract import check_contract

pytestmark = pytest.mark.slow

QUICK_LOSS = {"METAFLOW_MULTINODE_SILENCE_LIMIT": "8"}
SECRET = "hunter2-$(id)"
# It counts on from its folder. The test ends it with a file.
COUNTING = """
    path, host = os.path.join(gang.folder(), f"count-{gang.node_rank}"), os.uname().nodename
    count = first = int(open(path).read()) if os.path.exists(path) else 0
    stops = gang.should_stop()
    report([gang.node_rank, gang.num_nodes, host, first, current.retry_count], "BEGAN")
    while not (stops or os.path.exists(os.environ["ENOUGH"])):
        count += 1
        time.sleep(0.1)
        stops = gang.should_stop()
    with open(path, "w") as file:
        file.write(str(count))
    report(count, "SAVED")
    self.host = host
"""
HOSTS_IN_JOIN = "report([each.host for each in inputs])"


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    with clusters.running(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def login(machines):
    with clusters.login_shell(machines) as shell:
        yield shell


def counting(login, body=COUNTING, above=(), **options):
    above = [*above, f"@environment(vars={{'ENOUGH': {str(login.folder / 'enough')!r}}})"]
    return gang_flow(login, body, above=above, **{"join": HOSTS_IN_JOIN, "scheduler": "slurm"} | options)


def job_of(run):
    return run.wait_for(r"Submitted Slurm job (\d+)")[0]


def hang_up(run):
    os.killpg(run.process.pid, signal.SIGHUP)
    run.finish(ok=False)


def stored_text(login):
    return b"".join(path.read_bytes() for path in (login.folder / ".metaflow").rglob("*.json"))


@pytest.mark.parametrize("scheduler", ["slurm", "ssh"])
def test_keeps_the_contract(request, scheduler):
    check_contract(request, scheduler)


def test_ddp_waits_in_the_queue_with_its_own_code_and_saves_when_preempted(login, machines):
    body = """
        import helper, torch
        model = gang.ddp(torch.nn.Linear(2, 1))
        step = first = gang.restore(model=model).get("step", 0)
        for rows in torch.utils.data.DataLoader(torch.ones(10**5, 2), batch_size=2, num_workers=1):
            model(rows).sum().backward()
            gang.log(step := step + 1, rows=2)
            if (stops := gang.should_stop()) or (first and step == first + 2):
                break
            if step == 3:
                print("TRAINING")
            time.sleep(0.1)
        if stops:
            time.sleep(1)  # The loader's worker was sent SIGTERM too, and its death would raise here.
            gang.checkpoint(model=model, step=step)
        seen = {name for name in os.environ if name.startswith(("SLURM_", "PMI"))}
        self.seen = [first, step, helper.WORD, os.environ["TOKEN"], sorted(seen), gang.main_ip, os.getuid()]
    """
    login.write("helper.py", "WORD = 'as it was'")
    comment = 'it\'s "$(touch x)" `id` #1 \\ %j'
    flow = gang_flow(
        login,
        body,
        framework="torch",
        above=["@metaflow.resources(cpu=2, memory=3000)", "@timeout(hours=1)", "@card(type='multinode')"],
        sbatch={"comment": comment, "hold": True},
        join="report([each.seen for each in inputs])",
    )
    env = {"TOKEN": SECRET, "SBATCH_WAIT": "1", "SLURM_MEM_PER_CPU": "1", "SQUEUE_PARTITION": "brief"}
    run = login.start(flow, "run", "--with", "multinode:scheduler=Slurm", env=env)
    job = job_of(run)
    run.wait_for("held until you say `scontrol release`")
    assert machines.queue("%D|%c|%m|%l|%k") == f"2|2|3000M|1:02:00|{comment}"
    assert SECRET not in machines.call("scontrol", "write", "batch_script", job, "-")
    login.write("helper.py", "WORD = 'edited'")
    machines.call("scontrol", "release", job)
    run.wait_for("TRAINING", 2)
    assert not any(SECRET in line for line in machines.command_lines())
    machines.call("srun", "--partition=urgent", "--nodes=3", "--exclusive", "true")
    run.finish()
    assert f"job {job} is queued again, since it was preempted" in run.output
    assert "Root cause" not in run.output and run.output.count("Submitted") == 1
    first, second = run.result
    assert first == second and 3 <= first[0] == first[1] - 2
    assert first[2:4] == ["as it was", SECRET] and first[5:] == ["10.77.0.1", clusters.UID]
    assert "SLURM_JOB_ID" in first[4] and not re.search("NTASKS|PROCID|LOCALID|NODELIST|PMI", str(first[4]))
    assert SECRET.encode() not in stored_text(login)
    assert "JobState=COMPLETED" in machines.call("scontrol", "show", "job", job)
    tasks = login.ask("""
        from metaflow_extensions.multinode.api import read_metrics
        tasks = Flow("GangFlow").latest_run["train"]
        answer = [[t.current_attempt, "TRAINING" in t.stdout, bool(t.code.flowspec)] for t in tasks]
        answer.append([step for step, _ in read_metrics(tasks)["rows"]])
    """)
    assert tasks == [[0, True, True], [0, True, True], list(range(1, first[1] + 1))]
    assert len(card_pages(login, nodes=1)) == 1


def test_gang_runs_through_the_time_limit_with_no_launcher_and_is_joined(login, machines):
    flow = counting(login, above=["@timeout(hours=168)"], sbatch="--partition brief")
    run = login.start(flow, "run")
    job = job_of(run)
    run.wait_for("BEGAN", 2)
    hang_up(run)
    eventually(lambda: "Restarts=1" in machines.call("scontrol", "show", "job", job))
    resumed = login.start(flow, "resume")
    resumed.wait_for("BEGAN", 4)
    (login.folder / "enough").touch()
    resumed.finish()
    assert f"Slurm job {job}" in resumed.output and "Submitted" not in resumed.output
    saved, began = resumed.reports("SAVED"), sorted(resumed.reports("BEGAN"))
    assert [each[3] for each in began] == [0, min(saved)] * 2 and min(saved) > 0
    assert resumed.result == ["node1", "node2"]


def test_job_is_queued_again_only_while_its_own_files_show_progress(login, machines):
    path = str(login.folder / "own.txt")  # The first lap writes it, and the others find nothing newer.
    body = f"open({path!r}, 'r' if os.path.exists({path!r}) else 'w'); print('BEGAN'); wait_for_ever()"
    flow = gang_flow(
        login,
        body,
        nodes=1,
        scheduler="slurm",
        above=["@catch(var='why')"],
        join="report(str(inputs[0].why))",
    )

    def has_reported(is_read_back):
        records = login.folder.glob(".metaflow/GangFlow/*/train/*/0.multinode_progress.json")
        field = "read_back_at" if is_read_back else "now"
        return any(json.loads(each.read_text())["value"][field] >= os.path.getmtime(path) for each in records)

    run = login.start(flow, "run", env={"METAFLOW_MULTINODE_MAX_IDLE_LAPS": "2"})
    for lap in (1, 2, 3, 4):
        run.wait_for("BEGAN", lap)
        eventually(lambda lap=lap: lap > 2 or has_reported(is_read_back=lap == 2))
        machines.call("scontrol", "requeue", job_of(run))
    assert "made no progress: 2 times in a row" in run.finish().result
    assert run.output.count("BEGAN") == 4


def test_spare_takes_the_place_of_the_first_node_and_the_job_ends_with_no_launcher(login, machines):
    flow = counting(login, spare_nodes=1, max_restarts=1)
    run = login.start(flow, "run", env=QUICK_LOSS)
    run.wait_for("BEGAN", 2)
    machines.power_off("node1")
    run.wait_for("BEGAN", 4)
    hang_up(run)
    (login.folder / "enough").touch()
    eventually(lambda: not machines.queue())
    assert login.run(flow, "resume").result == ["node3", "node2"]


def test_node_that_is_cut_off_ends_and_stores_nothing_beside_the_next_lap(login, machines):
    flow = gang_flow(login, "print('BEGAN'); wait_for_ever()", nodes=1, scheduler="slurm", above=["@retry"])
    run = login.start(flow, "run")
    run.wait_for("BEGAN")
    machines.cut_off("node1")
    run.wait_for("BEGAN", 2)  # Slurm has given the node up, and has started the job again.
    eventually(lambda: machines.command_lines().count("multinode agent") == 1)
    assert not list((login.folder / ".metaflow").glob("GangFlow/*/train/*/0.DONE.lock"))
    machines.call("scancel", job_of(run))
    assert "was cancelled from outside" in run.finish(ok=False).root_cause
    assert run.output.count("Submitted") == 1
    machines.mend()


def test_gang_starts_on_what_is_free_shares_gpus_is_retried_and_leaves_only_a_folder_that_it_wrote_to(
    login, machines
):
    body = """
        if current.retry_count == 0:
            raise ValueError("once") if gang.node_rank == 1 else wait_for_ever()
        self.host = [gang.num_nodes, *map(os.environ.get, ["SLURM_SHARDS_ON_NODE", "TOKEN", "A"])]
        gang.is_main and open("model.txt", "w").write("trained")
    """
    flow = gang_flow(
        login,
        body,
        nodes=4,
        min_nodes=2,
        max_restarts=1,
        gpu_memory=0.5,
        above=[
            "@metaflow.resources(gpu=1)",
            "@retry(minutes_between_retries=0)",
            "@environment(vars={'A': 'x,y'})",
        ],
        join="report([getattr(each, 'host', None) for each in inputs])",
    )
    env = {"METAFLOW_MULTINODE_SCHEDULER": "slurm", "METAFLOW_MULTINODE_SBATCH": '{"export": "NIL"}'}
    run = login.run(flow, "run", env=env | {"TOKEN": SECRET})
    assert "raised ValueError: once" in run.root_cause and "did not come" not in run.output
    assert "from 4 to 3 nodes: the job did not get more machines" in run.output
    assert run.result == [[3, "2", None, "x,y"]] * 3 + [None]
    places = login.ask("""
        tasks = sorted(Flow("GangFlow").latest_run["train"], key=lambda task: task.index)[:2]
        answer = [task.metadata_dict["multinode-directory"].split(":") for task in tasks]
    """)
    eventually(lambda: not (machines.queue() or machines.command_lines()))
    found = [
        machines.call("ssh", host, f"cat {path}/model.txt || ls -d {path} || true") for host, path in places
    ]
    assert found == ["trained", ""]


def test_what_cannot_run_is_refused_and_plan_and_doctor_work(login, machines):
    flow = gang_flow(
        login, "", scheduler="slurm", above=["@metaflow.resources(gpu=1)"], sbatch={"gpu_type": "toy"}
    )
    assert "#SBATCH --gres=gpu:toy:1\n" in login.run(flow, "multinode", "plan").output
    assert (
        "needs 4 nodes, and a job in its partition can have 3"
        in login.run(flow, "multinode", "doctor", "--nodes=4", ok=False).output
    )
    refused = login.run(flow, "run", "--with", "multinode:sbatch=--gpu-type=h100", ok=False)
    assert "Slurm refuses a job" in refused.output and "/start/" not in refused.raw
    unseen = login.run(flow, "run", env={"METAFLOW_DATASTORE_SYSROOT_LOCAL": "/run/own"}, ok=False)
    assert "it cannot read the datastore" in unseen.root_cause
    relative = login.run(flow, "run", env={"METAFLOW_DATASTORE_SYSROOT_LOCAL": "."}, ok=False)
    assert "the datastore has a relative path" in relative.output


def test_ssh_outlives_its_connections_and_a_host_and_leaves_nothing_when_stopped(login, machines):
    hosts = ["login", "node1", "second", "node3"]
    body = f"assert 'TOKEN' not in os.environ and os.environ['KEY'] == {SECRET!r}\n" + re.sub(
        r"(?m)^    ", "", COUNTING
    )
    flow = gang_flow(
        login,
        body,
        above=[f"@environment(vars={{'ENOUGH': '/nowhere', 'KEY': {SECRET!r}}})"],
        scheduler="ssh",
        hosts=hosts,
        max_restarts=1,
    )
    run = login.start(flow, "run", env=QUICK_LOSS | {"TOKEN": SECRET})
    run.wait_for("BEGAN", 2)
    assert "Host login is left out" in run.output
    titles = machines.command_lines()
    assert not any(title.startswith("ssh") or SECRET in title for title in titles)
    machines.power_off("node1")
    run.wait_for("BEGAN", 4)
    assert sorted(each[:3] for each in run.reports("BEGAN")[2:]) == [[0, 2, "node3"], [1, 2, "node2"]]
    (status,) = json.loads(login.spawn(flow, "--quiet", "multinode", "status", "--json").finish().output)
    assert (status["state"], status["spare_nodes"], status["restarts"]) == ("running", 1, 1)
    run.interrupt()
    run.finish(ok=False)
    assert SECRET.encode() not in stored_text(login)
