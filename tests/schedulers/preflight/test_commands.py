"""The refusals, `plan`, `doctor` and `probe`, as a user types them."""

import json
import re
import shutil
import signal
from functools import partial

import pytest
from harness import WITH_GPUS
from schedulers.preflight.asking import FLOW, decorate, metaflow, printed_json, start, start_on_batch
from schedulers.preflight.pools import P4D, P_QUOTA

from metaflow_extensions.multinode.cmd.probe import default_instance_type

NO_CREDENTIALS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
TROUBLES = {
    "credentials": (NO_CREDENTIALS, "no AWS credentials were found. Run `aws configure`"),
    "region": (
        {"AWS_REGION": None, "AWS_DEFAULT_REGION": None},
        "no AWS region is set. Set AWS_DEFAULT_REGION",
    ),
    "queue": (
        {"METAFLOW_MULTINODE_QUEUES": json.dumps({P4D: "nowhere"})},
        "there is no Batch queue 'nowhere' in us-east-1. Check the region",
    ),
    "stale": ({"AWS_ACCESS_KEY_ID": "AKIAREVOKED"}, "Renew your AWS credentials"),
    "profile": ({"AWS_PROFILE": "absent"}, "(absent) could not be found. Run `aws configure`"),
}
# Each command and each trouble. They all make their clients and calls through batch/api.py.
CASES = [
    ("run --with batch", "credentials"),
    ("run --with batch", "profile"),
    ("run --with batch", "stale"),
    ("step-functions create", "queue"),
    ("multinode plan", "region"),
    ("multinode doctor", "queue"),
    ("doctor", "region"),
    ("resume --with batch --origin-run-id 1", "credentials"),
    ("probe", "credentials"),
    ("step-functions trigger", "stale"),
    ("batch list --my-runs", "region"),
    ("batch kill --my-runs", "credentials"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("command", "trouble"), CASES)
def test_trouble_with_aws_is_one_line(cloud, aws, command, trouble):
    env, line = TROUBLES[trouble]
    assert cloud.env["AWS_EC2_METADATA_DISABLED"] == "true"
    launch = metaflow if command in ("doctor", "probe") else partial(start, instance_type=P4D)
    output = launch(cloud, *command.split(), env=env).finish(ok=False).output
    assert line in output and "Traceback" not in output
    assert aws.jobs() == [] and aws.blocked_requests() == []


@pytest.mark.parametrize("command", ["run --with batch", "step-functions create"])
def test_the_default_image_is_refused_before_any_step(cloud, aws, command):
    env = {"METAFLOW_BATCH_CONTAINER_IMAGE": None}
    output = start(cloud, *command.split(), env=env, framework="torch").finish(ok=False).output
    assert re.search(r"Step work: the image python:3\.\d+ is plain Python, without torch", output)
    assert aws.calls("batch:SubmitJob") == aws.calls("states:CreateStateMachine") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decorator", "environment", "will_do"),
    [
        ("pypi(packages={'lightning': ''})", "pypi", True),
        ("conda(libraries={'pytorch': ''})", "conda", True),
        ("pypi(packages={'torch': ''}, disabled=True)", "pypi", False),
        ("retry", "pypi", False),
    ],
    ids=["pypi", "conda", "disabled", "no-packages"],
)
def test_the_default_image_will_do_only_with_packages(cloud, decorator, environment, will_do):
    decorate(cloud, decorator)
    env = {"METAFLOW_BATCH_CONTAINER_IMAGE": None}
    plan = start(cloud, "--environment", environment, "multinode", "plan", env=env, framework="torch")
    assert ("is plain Python, without torch" in plan.finish(ok=will_do).output) != will_do


@pytest.mark.slow
def test_a_foreach_wider_than_max_vcpus_and_the_quota_is_never_submitted(cloud, aws):
    aws.faults.vcpu_quota(192, P_QUOTA)
    output = start_on_batch(cloud, env={"NODES": "17"}, instance_type=P4D).finish(ok=False).output
    assert "the foreach has 17 items, which would wait for ever: queue 'sandbox-p4d' holds 16" in output
    assert f"raise ec2 {P_QUOTA} from 192 to at least {17 * 96} vCPUs" in output
    assert aws.jobs() == []


def test_plan_shows_each_choice_and_changes_nothing(cloud, aws):
    plan = start(cloud, "multinode", "plan", "--nodes", 3, instance_type=[P4D, "p3dn.24xlarge"]).finish()
    first, second = plan.output.split("Step work, if there is no capacity for that:")
    for row in (
        "3 x p4d.24xlarge",
        "24 (8 a node)",
        "4 devices a node",
        "sandbox-p4d",
        "metaflow-sandbox:latest",
        "$60.00 an hour, an estimate",
    ):
        assert row in first
    assert "3 x p3dn.24xlarge" in second and "sandbox-p3dn (holds 16 such nodes)" in second
    assert "unknown. Set METAFLOW_MULTINODE_PRICE" in second
    assert all(call.action.startswith(("Describe", "Get")) for call in aws.calls())


def test_plan_knows_zones_quotas_shares_and_the_image_for_gangs(cloud, aws, pools):
    fair, g5 = (
        pools.fair_share(pools.environment(efa=0, instanceTypes=["g5"])),
        pools.pool(efa=0, instanceTypes=["g5"]),
    )
    aws.faults.vcpu_quota(192, P_QUOTA)
    settings = {
        "QUEUES": json.dumps({P4D: "sandbox-p4d", "g5.xlarge": [fair, f" {g5} ", fair]}),
        "SHARE": " vision ",
        "PRIORITY": "7",
        "IMAGE": "training:1",
    }
    env = {f"METAFLOW_MULTINODE_{name}": value for name, value in settings.items()}
    env["METAFLOW_BATCH_CONTAINER_REGISTRY"] = "registry.example/"
    plan = start(cloud, "multinode", "plan", "--nodes", 3, env=env, instance_type=[P4D, "g5.xlarge"])
    warned, first, second = plan.finish().output.split("Step work")
    assert re.search(f"sandbox-p4d is passed over .* {P_QUOTA} from 192 to at least 288 vCPUs", warned)
    assert fair in first and "vision, with priority 7" in first
    assert g5 in second and "Share" not in second and "registry.example/training:1" in second


@pytest.mark.parametrize(("queue", "expected"), [(None, P4D), ("b", P4D), ("old", "p3dn.24xlarge")])
def test_probe_takes_a_p3_only_when_asked(monkeypatch, queue, expected):
    monkeypatch.setenv("METAFLOW_MULTINODE_QUEUES", json.dumps({"p3dn.24xlarge": "old", P4D: ["a", "b"]}))
    assert default_instance_type(queue) == expected


def test_plan_without_an_aws_profile_is_for_this_machine(local):
    output = start(local, "multinode", "plan", procs_per_node=3).finish().output
    assert "Step work: 2 nodes on this machine. Ranks a node: 3." in output


def test_metaflows_runner_can_mirror_the_commands(local):
    code = f"""
        runner = Runner({local.add(FLOW)!r})
        answer = runner.api().multinode().plan(nodes=3) + runner.api().multinode().doctor()
    """
    assert {"plan", "--nodes", "doctor"} <= set(local.ask(code))


@pytest.mark.slow
def test_plan_prints_the_very_request(cloud, aws):
    aws.faults.hold("RUNNABLE")
    run = start_on_batch(cloud, "batch(cpu=7)", instance_type=P4D)
    job = aws.wait_for_job(status="RUNNABLE", multinode=True)
    run.interrupt()
    run.finish(ok=False)
    (step,) = printed_json(start(cloud, "multinode", "plan", "--json", instance_type=P4D).finish())
    (choice,) = step["choices"]
    assert choice["job_definition"].items() <= job.definition.items()

    def variables(request):
        overrides = request["nodeOverrides"]["nodePropertyOverrides"][0]["containerOverrides"]
        return {each["name"]: each["value"] for each in overrides["environment"]}

    # What only a run has: its ids, its code package, and the definition's revision.
    sent, planned = variables(job.request), variables(choice["request"])
    bucket, key = sent["METAFLOW_CODE_URL"].removeprefix("s3://").split("/", 1)
    text = json.dumps(choice["request"])
    for stand_in, value in {
        choice["request"]["jobName"]: job.name,
        choice["request"]["jobDefinition"]: job.definition["jobDefinitionArn"],
        planned["METAFLOW_MULTINODE_ORDER"]: sent["METAFLOW_MULTINODE_ORDER"],
        '"CODE_SHA': '"' + sent["METAFLOW_CODE_SHA"],
        "CODE_PACKAGE": key,
        '"***"': json.dumps(sent["OPTIONS"]),  # which @environment gives
        "DATASTORE/": f"{bucket}/",
        'DATASTORE\\"': f'{bucket}\\"',
        '"RUN_ID': '"' + run.run_id,
        '"TASK_ID': '"' + job.request["parameters"]["metaflow.task_id"],
    }.items():
        text = text.replace(stand_in, value)
    assert json.loads(text) == job.request


def test_doctor_passes_on_the_sandbox(cloud):
    output = metaflow(cloud, "doctor").finish().output
    assert "Queue sandbox-p4d" in output and "Queue sandbox-p3dn" in output
    assert re.search(r"ok +launcher role", output) and "0 failed" in output and "0 not checked" in output


@pytest.mark.slow
def test_doctor_of_a_flow_judges_what_its_step_asks_for(cloud, pools):
    queue = pools.pool(efa=1)
    env = {"METAFLOW_MULTINODE_QUEUES": json.dumps({P4D: queue}), "METAFLOW_MULTINODE_REHEARSAL": None}
    output = start(cloud, "multinode", "doctor", env=env, instance_type=P4D).finish(ok=False).output
    (failed,) = re.findall("FAIL +(.*)", output)
    assert failed.startswith("EFA interfaces") and "they ask for 4 EFA devices" in failed


@pytest.mark.slow
def test_probe_measures_a_gang_on_batch(cloud, aws):
    figures = printed_json(metaflow(cloud, "probe", "--nodes", 2, "--megabytes", 1, "--json").finish())
    assert (figures["nodes"], figures["ranks"], figures["transports"]) == (2, 2, ["gloo over TCP"])
    assert figures["latency_us"] > 0 and figures["bus_gb_per_s"] > 0
    (job,) = aws.jobs()
    assert (job.request["jobQueue"], len(job.nodes)) == ("sandbox-p4d", 2)


@pytest.mark.slow
def test_probe_on_this_machine(local):
    output = metaflow(local, "probe", "--local", "--megabytes", 1).finish().output
    assert re.search(r"2 ranks on 2 nodes \(CPU\)\nTransport +gloo over TCP\nLatency +\d+ us", output)


@pytest.mark.slow
def test_a_stopped_probe_leaves_no_job(cloud, aws):
    aws.faults.dry_queue()
    # As a shell starts a script's background job.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        probe = metaflow(cloud, "probe", env={"METAFLOW_BATCH_CONTAINER_IMAGE": None})
    finally:
        signal.signal(signal.SIGINT, handler)
    job = aws.wait_for_job(reason="CAPACITY")
    probe.process.terminate()
    probe.finish(ok=False)
    assert aws.wait_for_job(job.id).status == "FAILED"
    assert "/pytorch:" in job.definition["nodeProperties"]["nodeRangeProperties"][0]["container"]["image"]


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
def test_probe_names_the_gpu_and_the_network_that_nccl_uses(local):
    probe = metaflow(local, "probe", "--local", "--nodes", 1, "--json", env=WITH_GPUS)
    figures = printed_json(probe.finish())
    assert figures["device"] != "CPU"
    assert figures["transports"][0].startswith("NCCL over") and "unknown" not in figures["transports"][0]
