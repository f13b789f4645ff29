"""Gangs on a real cluster. After each test, its namespace must be empty."""

import json
import os
import signal

import pytest
from gang_flow import card_data, card_pages, gang_flow
from harness import EXAMPLES, PATIENCE
from schedulers.kubernetes.cluster import TYPE_LABEL
from schedulers.test_contract import check_contract
from schedulers.test_inside import status_of

pytestmark = pytest.mark.slow

RETRY = "@retry(times=1, minutes_between_retries=0)"
# Counts its steps in the gang's folder. It ends in round ROUNDS, and saves when it is asked to stop.
COUNTING = """
    count = gang.folder() / f"count-{gang.node_rank}"
    self.saves = int(count.read_text()) if count.exists() else 0
    self.pod = os.environ["METAFLOW_KUBERNETES_POD_NAME"]
    gang.should_stop()
    report(self.saves, "SAVES")
    print("UP in round", gang.restart_count)
    while gang.restart_count < ROUNDS and not current.origin_run_id:
        if gang.should_stop():
            count.write_text(str(self.saves + 1))
            gang.save_folder()
            break
        time.sleep(0.05)
"""
SAVES_AND_PODS = "report([[each.input, each.saves, each.pod] for each in inputs])"
TEXT = '$(HOSTNAME) $$ it\'s `odd` \\ "here"'
LOOK_AROUND = """
    import importlib.util
    shm = os.statvfs("/dev/shm")
    seen = [
        *(os.environ[name] for name in ("TEXT", "OWN", "METAFLOW_KUBERNETES_SERVICE_ACCOUNT_NAME")),
        shm.f_blocks * shm.f_frsize >> 20,
        os.path.ismount("/metaflow_temp"),
        importlib.util.find_spec("kubernetes") is None,
    ]
    report(seen, "SEEN")
    print("hello from", self.input)
"""


def test_keeps_the_contract(request):
    check_contract(request, "kubernetes")


def test_example_runs_unchanged_with_every_step_on_the_cluster(kubernetes):
    with kubernetes.cluster.posing_as_p4d():
        env = {"METAFLOW_MULTINODE_REHEARSAL": "1"}
        run = kubernetes.run(EXAMPLES / "digits_ddp.py", "run", "--with", "kubernetes", env=env)
    assert "2 x p4d.24xlarge" in run.output
    assert run.output.count("Created Kubernetes Job") == 1
    assert float(run.wait_for(r"accuracy\D+([\d.]+)")[-1]) > 0.9
    kubernetes.kubectl("delete", "jobs", "--all")  # Metaflow keeps those of ordinary steps for a week.


def test_pods_get_what_the_decorators_say_and_evicted_ones_save_and_are_replaced_while_others_stay(
    kubernetes,
):
    kubernetes.kubectl("create", "secret", "generic", "own", "--from-literal=OWN=secret")
    run = kubernetes.start_gang(
        LOOK_AROUND + COUNTING,
        kubernetes="secrets='own', service_account='user', tmpfs_size=10, image_pull_secrets=['none']",
        above=["@card(type='multinode')", f"@environment(vars={{'TEXT': {TEXT!r}}})"],
        arguments=["--tag", "$(HOSTNAME)"],
        top="ROUNDS = 2",
        join=SAVES_AND_PODS,
        nodes=3,
        max_restarts=2,
    )
    run.wait_for("UP in round 0", 3)
    kept, evicted = kubernetes.pod(2)["metadata"]["name"], [kubernetes.evict(1)]
    run.wait_for("UP in round 1", 3)
    evicted.append(kubernetes.evict(0))
    items, saves, pods = zip(*run.finish().result, strict=True)
    assert (items, saves, pods[2]) == ((0, 1, 2), (2, 2, 2), kept) and not {*pods} & {*evicted}
    assert "Root cause" not in run.output and run.output.count("Created Kubernetes Job") == 1
    assert run.reports("SEEN") == [[TEXT, "secret", "user", 500, True, True]] * 9
    assert "[rank 1] hello from 1" in run.output and kubernetes.items("jobs,pods") == []
    tasks = kubernetes.ask("""
        tasks = sorted(Flow("GangFlow").latest_run["train"], key=lambda task: task.index)
        answer = [[task.metadata_dict, task.stdout, [*task.user_tags]] for task in tasks]
    """)
    for node, (fields, log, tags) in enumerate(tasks):
        assert f"-{node}-" in fields["kubernetes-pod-name"] and tags == ["$(HOSTNAME)"]
        assert f"hello from {node}" in log
    replaced, log = tasks[1][0]["multinode-replacement"], tasks[1][1]
    assert f"its pod {evicted[0]} was evicted" in replaced and log.count("UP in round") == 3
    cards = list(map(card_data, card_pages(kubernetes, nodes=1)))
    assert any(replaced in card and "Node-hours" in card for card in cards)


def test_pod_on_a_lost_node_is_replaced_and_a_killed_run_leaves_no_job(kubernetes):
    run = kubernetes.start_gang("print('UP in round', gang.restart_count)\nwait_for_ever()", max_restarts=1)
    run.wait_for("UP in round 0", 2)
    with kubernetes.cluster.cut_off(kubernetes.pod(1)["spec"]["nodeName"]):
        run.wait_for("Replaced node 1, .* was lost with its Kubernetes node")
    run.wait_for("UP in round 1", 2)
    run.process.kill()
    assert kubernetes.survivors(PATIENCE) == [] == kubernetes.items("jobs")


def test_gang_shrinks_while_a_pod_finds_no_room_and_grows_back(kubernetes):
    kubernetes.add("elastic_training.py")
    run = kubernetes.start_gang(
        "import elastic_training\nself.is_right = elastic_training.train(gang, losses=1, grows_to=3)",
        join="report([each.is_right for each in inputs])",
        framework="torch",
        nodes=3,
        min_nodes=2,
        max_restarts=1,
    )
    run.wait_for("PAUSED with 3", 3)
    kubernetes.kubectl("cordon", "--selector=kubernetes.io/os")
    try:
        kubernetes.evict(0)
        run.wait_for("SMALL at step 4")
    finally:
        kubernetes.kubectl("uncordon", "--selector=kubernetes.io/os")
    assert run.finish().result == [True] * 3
    assert run.reports("START") == [[3, 0], [2, 3], [3, 4]]


def test_spare_steps_in_with_no_wait_for_a_new_pod_and_commands_look_inside(kubernetes):
    body = """
        print("UP")
        if not gang.restart_count:
            wait_for_ever()
        self.pod = os.environ["JOB_COMPLETION_INDEX"]
    """
    join = "report([each.pod for each in inputs])"
    run = kubernetes.start_gang(body, join=join, spare_nodes=1, max_restarts=1)
    run.wait_for("UP", 2)
    assert [(gang["state"], gang["nodes"]) for gang in status_of(kubernetes, run.run_id)] == [("running", 2)]
    assert "in train" in kubernetes.run("flow.py", "multinode", "stacks", run.run_id).output
    (spare,) = run.wait_for(r"A spare is ready: machine (\d)")
    kubernetes.evict(3 - int(spare))
    assert run.finish().result == ["0", spare]


def test_eviction_with_no_restart_left_is_the_root_cause_and_a_job_finishes_with_no_launcher(kubernetes):
    run = kubernetes.start_gang(COUNTING, above=[RETRY], top="ROUNDS = 1")
    run.wait_for("UP in round 0", 2)
    kubernetes.evict(1)
    run.wait_for("UP in round 0", 4)
    assert run.reports("SAVES") == [0, 0, 1, 1]  # The retry carries on.
    assert "node 1 was sent SIGTERM" in run.root_cause and run.output.count("Created Kubernetes Job") == 2

    run.process.send_signal(signal.SIGHUP)
    run.finish(ok=False)
    kubernetes.evict(1)
    kubernetes.kubectl("wait", "--for=condition=Complete", "--timeout=600s", "jobs", "--all")
    kubernetes.kubectl("delete", "jobs", "--all")  # and does not wait for its time to live


def test_pod_that_dies_while_it_sets_up_is_named_with_its_log(kubernetes):
    script = 'if [ "$JOB_COMPLETION_INDEX" = 1 ]; then echo no disk here; exit 3; fi'
    run = kubernetes.start_gang(env={"METAFLOW_KUBERNETES_SANDBOX_INIT_SCRIPT": script}, max_restarts=1)
    cause = run.finish(ok=False).root_cause
    assert (
        cause.startswith("Root cause: node 1") and "exited with status 3" in cause and "no disk here" in cause
    )


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("", "exceeded quota: one-pod"),
        ("image='tests.invalid/absent:1'", "tests.invalid/absent:1"),
    ],
    ids=["quota", "image"],
)
def test_gang_that_does_not_fit_says_why_and_lets_go(kubernetes, given, words):
    if not given:
        kubernetes.kubectl("create", "quota", "one-pod", "--hard=pods=1")
        kubernetes.kubectl("wait", "--for=jsonpath={.status.hard.pods}=1", "--timeout=600s", "quota/one-pod")
    # A gang that holds some of its nodes needs no queue_timeout to let go.
    limit = {"queue_timeout" if given else "start_timeout": 12}
    run = kubernetes.start_gang("print('BODY')", kubernetes=given, **limit)
    assert "no capacity" in run.finish(ok=False).root_cause and words in run.root_cause
    assert "Waiting for Kubernetes" in run.output and "BODY" not in run.output
    assert kubernetes.items("jobs,pods") == []


def test_formed_gang_needs_no_launcher_and_resume_joins_it_through_a_preemption(kubernetes):
    options = {"top": "ROUNDS = 1", "join": SAVES_AND_PODS, "max_restarts": 1}
    run = kubernetes.start_gang(COUNTING, above=["@timeout(hours=2)"], **options)
    run.wait_for("UP in round 0", 2)
    os.killpg(run.process.pid, signal.SIGKILL)
    (job,) = kubernetes.items("jobs")
    assert 7200 < job["spec"]["activeDeadlineSeconds"] < 10800
    resumed = kubernetes.start("flow.py", "resume")
    resumed.wait_for("UP in round 0", 2)

    def suspend(value):  # as Kueue does
        kubernetes.kubectl(
            "patch", "job", job["metadata"]["name"], f'--patch={{"spec": {{"suspend": {value}}}}}'
        )

    suspend("true")
    resumed.wait_for("The gang was preempted")
    kubernetes.until_there_are_no("pods")
    suspend("false")
    assert [saves for _, saves, _ in resumed.finish().result] == [1, 1]
    assert "Created Kubernetes Job" not in resumed.output


def test_kueue_holds_the_job_a_lapsed_wait_goes_on_and_sidecars_neither_lose_a_pod_nor_keep_the_run(
    kubernetes,
):
    run = kubernetes.start_gang(
        "print('UP')\nwait_for_ever() if not gang.restart_count else None",
        max_restarts=1,
        env={"METAFLOW_MULTINODE_KUEUE_QUEUE": "research"},
    )
    (name,) = run.wait_for(r"Created Kubernetes Job (\S+):")
    run.wait_for("suspended until Kueue admits it")
    (job,) = kubernetes.items("jobs,pods")
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    kubernetes.kubectl(
        "patch", "job", name, '--patch={"spec": {"suspend": false, "activeDeadlineSeconds": 0}}'
    )
    run.wait_for("again, after its wait had lapsed")

    # The Job is made again with the containers that a service mesh would add to its pods.
    (job,) = kubernetes.items("jobs")
    pod = job["spec"]["template"]["spec"]
    idle = {"image": pod["containers"][0]["image"], "command": ["bash", "-c", "exec sleep 9999"]}
    never_ready = {"restartPolicy": "Always", "readinessProbe": {"tcpSocket": {"port": 9}}}
    pod["containers"].append(idle | {"name": "proxy"})
    pod["initContainers"] = [idle | never_ready | {"name": "native"}]
    job["metadata"], job["spec"]["suspend"] = {key: job["metadata"][key] for key in ("name", "labels")}, False
    job["spec"]["manualSelector"] = True
    launcher = kubernetes.titled("launcher")
    launcher.suspend()
    kubernetes.kubectl("replace", "--force", "--filename=-", given=job)
    launcher.resume()
    run.wait_for("UP", 2)
    kubernetes.evict(1)
    assert "Root cause" not in run.finish().output


def test_doctor_passes_and_a_missing_permission_is_refused_before_the_first_step(kubernetes):
    flow = gang_flow(kubernetes, start="print('BODY')", above=["@metaflow.kubernetes"])
    assert (
        "3 passed, 0 failed, 0 in doubt, 1 not checked" in kubernetes.run(flow, "multinode", "doctor").output
    )
    as_admin = {"KUBECONFIG": kubernetes.cluster.environ["KUBECONFIG"]}
    doctor = kubernetes.run(
        flow, "--with", "multinode:instance_type=x9.absent", "multinode", "doctor", env=as_admin
    )
    assert "0 nodes match" in doctor.output
    without_events = json.dumps([{"op": "remove", "path": "/rules/2"}])
    kubernetes.kubectl("patch", "role", "metaflow-multinode", "--type=json", f"--patch={without_events}")
    refusal = kubernetes.run(flow, "run", ok=False).output
    assert "you may not list events" in refusal and "BODY" not in refusal


def test_timeout_is_the_root_cause(kubernetes):
    # Metaflow allows no less on Kubernetes.
    run = kubernetes.start_gang("wait_for_ever()", nodes=1, above=["@timeout(seconds=60)"])
    assert "@timeout" in run.finish(ok=False).root_cause


def test_next_instance_type_is_tried_and_its_network_policy_lasts_from_the_ranks_start_to_the_last_pod(
    kubernetes,
):
    node = kubernetes.items("nodes")[0]["metadata"]
    if not (present := node["labels"].get(TYPE_LABEL)):
        kubernetes.kubectl("label", "node", node["name"], f"{TYPE_LABEL}={(present := 'm5.large')}")
    kubernetes.write("../above.txt", "above")
    body = """
        gang.should_stop()
        print("UP with", open("../above.txt").read())
        while not gang.should_stop():
            time.sleep(0.05)
        print("SAVING")
        wait_for_ever()
    """
    choices = {"instance_type": ["x9.absent", present], "queue_timeout": 20}
    run = kubernetes.start_gang(body, files="../above.txt", above=[RETRY], max_restarts=1, **choices)
    run.wait_for("UP with above", 2)
    assert "didn't match Pod's node affinity/selector" in run.output
    assert "No capacity for x9.absent" in run.output
    (job,), pods = map(kubernetes.items, ("jobs", "pods"))

    def policies():  # That of the first choice may not have been collected yet.
        found = kubernetes.items("networkpolicies")
        return [each for each in found if each["metadata"]["name"] == job["metadata"]["name"]]

    (policy,) = policies()
    own = policy["spec"]["podSelector"]
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": own}]}]
    assert own["matchLabels"] and all(
        own["matchLabels"].items() <= p["metadata"]["labels"].items() for p in pods
    )
    owners = {owner["uid"] for owner in policy["metadata"]["ownerReferences"]}
    assert owners == {each["metadata"]["uid"] for each in (job, *pods)} and len(pods) == 2

    kubernetes.kubectl("delete", "jobs", "--all")
    run.wait_for("SAVING", 2)
    assert len(policies()) == 1
    # A kubelet does not shorten a grace that has begun.
    kubernetes.kubectl("delete", "pods", "--all", "--force")
    assert "deleted or emptied from outside" in run.finish(ok=False).root_cause
    assert run.output.count("Created Kubernetes Job") == 2  # one for each choice, and no retry
