"""What is asked of Batch. The queue is dry, so no node starts."""

import json

import pytest
from gang_flow import gang_flow

from metaflow_extensions.multinode.schedulers.batch.definition import Container, job_definition
from metaflow_multinode_sandbox import account


@pytest.fixture
def submit(aws, on_batch):
    aws.faults.dry_queue()

    def submit(start=on_batch, **arguments):
        run = start(**arguments)
        (job_id,) = run.wait_for(r"Submitted Batch job (\S+):")
        run.interrupt()
        run.finish(ok=False)
        return aws.wait_for_job(job_id)

    return submit


def container(job):
    (only_range,) = job.definition["nodeProperties"]["nodeRangeProperties"]
    return only_range["container"]


def resources(job):
    return {entry["type"]: int(entry["value"]) for entry in container(job)["resourceRequirements"]}


def overrides(job):
    return job.request["nodeOverrides"]["nodePropertyOverrides"][0]["containerOverrides"]


@pytest.mark.parametrize("may_ask_ec2", [True, False])
@pytest.mark.slow
def test_instance_type_fills_in_the_container_and_picks_the_queue(aws, submit, may_ask_ec2):
    if not may_ask_ec2:
        aws.faults.deny("ec2:*")
    job = submit(instance_type="p4d.24xlarge")
    assert job.request["jobQueue"] == "sandbox-p4d"
    assert resources(job) == {"VCPU": 96, "GPU": 8, "MEMORY": int(1152 * 1024 * 0.95)}
    linux = container(job)["linuxParameters"]
    assert [device["hostPath"] for device in linux["devices"]] == [
        f"/dev/infiniband/uverbs{i}" for i in range(4)
    ]
    assert linux["sharedMemorySize"] > 100_000
    limits = {limit["name"]: limit["softLimit"] for limit in container(job)["ulimits"]}
    assert limits["memlock"] == -1 and limits["nofile"] > 65536
    ((volume,), (mount,)) = container(job)["volumes"], container(job)["mountPoints"]
    assert (volume["host"]["sourcePath"], mount["containerPath"]) == ("/scratch", "/scratch")


@pytest.mark.parametrize(("efa", "paths"), [(8, ["/dev/infiniband"]), (0, [])])
def test_p6_gets_every_rdma_device_since_efas_are_not_numbered_first(efa, paths):
    asked = Container("image", "role", 1, 1, 1, instance_type="p6-b200.48xlarge", efa_devices=efa)
    (nodes,) = job_definition(asked)["nodeProperties"]["nodeRangeProperties"]
    assert [
        device["hostPath"] for device in nodes["container"]["linuxParameters"].get("devices", [])
    ] == paths


@pytest.mark.slow
def test_settings_of_batch_and_resources_are_honoured_with_batch_below_multinode(cloud, submit):
    batch = (
        "queue='sandbox-p4d', image='my/image:1', cpu=8, shared_memory=2048, efa=1, inferentia=1,"
        "swappiness=5, max_swap=100, use_tmpfs=True, tmpfs_size=512, host_volumes=['/scratch'],"
        "efs_volumes=['fs-1:/data'], log_driver='awslogs',"
        "log_options=['awslogs-group:mine'], aws_batch_tags={'team': 'vision'}"
    )
    above = [
        "@metaflow.resources(gpu=2, memory=30000)",
        "@timeout(minutes=7)",
        "@environment(vars={'A': '$(b) c'})",
    ]
    env = {
        "METAFLOW_MULTINODE_QUEUES": '{"p4d.24xlarge": "sandbox-cpu"}',
        "METAFLOW_MULTINODE_IMAGE": "other:1",
    }
    flow = gang_flow(cloud, instance_type="p4d.24xlarge", above=above, below=[f"@metaflow.batch({batch})"])
    job = submit(lambda: cloud.start(flow, "--datastore", "s3", "run", env=env))
    asked, linux = container(job), container(job)["linuxParameters"]
    assert (job.request["jobQueue"], asked["image"]) == ("sandbox-p4d", "my/image:1")
    assert resources(job) == {"VCPU": 8, "GPU": 2, "MEMORY": 30000}
    assert [device["hostPath"] for device in linux["devices"]] == ["/dev/neuron0", "/dev/infiniband/uverbs0"]
    assert [linux["sharedMemorySize"], linux["swappiness"], linux["maxSwap"]] == [2048, 5, 100]
    assert linux["tmpfs"][0]["size"] == 512
    assert [mount["containerPath"] for mount in asked["mountPoints"]] == ["/scratch", "/data"]
    assert asked["logConfiguration"] == {"logDriver": "awslogs", "options": {"awslogs-group": "mine"}}
    assert asked["jobRoleArn"] == account.JOB_ROLE
    assert job.request["tags"]["team"] == "vision"
    assert job.request["timeout"] == {"attemptDurationSeconds": 420}
    assert {"name": "A", "value": "$(b) c"} in overrides(job)["environment"]


@pytest.mark.slow
def test_one_definition_and_one_size_of_request_for_any_gang(aws, submit):
    small, large = submit(items="[0]"), submit(items="['x' * 100_000] * 64")
    assert [job.request["nodeOverrides"]["numNodes"] for job in (small, large)] == [1, 64]
    assert small.request["jobDefinition"] == large.request["jobDefinition"]
    assert len(aws.calls("batch:RegisterJobDefinition")) <= 1
    assert len(json.dumps(large.request)) - len(json.dumps(small.request)) < 10


@pytest.mark.slow
def test_more_than_1000_nodes_is_refused(aws, on_batch):
    output = on_batch(nodes=1001).finish(ok=False).output
    assert "Step train: the foreach has 1001 items, and a Batch job has at most 1000" in output
    assert aws.jobs() == []
