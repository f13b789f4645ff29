"""Applies the main configuration and the add-on example to moto, looks at the result, and destroys it."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pytest
from terraform import deployment, harness
from terraform.booting import boot
from terraform.harness import Json, Plan, Stack
from terraform.permissions import allows, role_statements

pytestmark = [pytest.mark.terraform, pytest.mark.slow]

T = TypeVar("T")
NAME = "metaflow-multinode"
GPU_IMAGE = "deep-learning-containers/pytorch:2.13-cu133-amzn2023"
STOP_TIMEOUT = "ECS_CONTAINER_STOP_TIMEOUT=6m >> /etc/ecs/ecs.config"
EFA_RULES = {("in", "itself"), ("out", "itself"), ("out", "0.0.0.0/0")}


@dataclass(frozen=True)
class Applied:
    main: Stack
    add_on: Stack
    their_network: deployment.Network


def side_by_side(action: Callable[[Stack], T], stacks: Iterable[Stack]) -> list[T]:
    """Most of an apply or a destroy is the provider's fixed waits, which two stacks can share."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(action, stacks))


@pytest.fixture(scope="module")
def applied(moto_endpoint: str, tmp_path_factory: pytest.TempPathFactory) -> Applied:
    network = deployment.create_network(moto_endpoint)
    variables = deployment.create_deployment(moto_endpoint, network)
    main = harness.prepare(moto_endpoint, tmp_path_factory.mktemp("main"))
    add_on = harness.prepare(
        moto_endpoint,
        tmp_path_factory.mktemp("add-on"),
        variables,
        root=harness.ADD_ON,
        region=deployment.REGION,
    )
    side_by_side(Stack.apply, [main, add_on])
    return Applied(main, add_on, network)


def profile_of(stack: Stack) -> Json:
    profile: Json = json.loads(stack.outputs()["metaflow_profile_json"])
    return profile


def rules_of(stack: Stack, group_id: str) -> set[tuple[str, str]]:
    in_group = [{"Name": "group-id", "Values": [group_id]}]
    rules = stack.client("ec2").describe_security_group_rules(Filters=in_group)["SecurityGroupRules"]
    assert {rule["IpProtocol"] for rule in rules} == {"-1"}
    return {
        (
            "out" if rule["IsEgress"] else "in",
            rule.get("CidrIpv4") or rule["ReferencedGroupInfo"]["GroupId"].replace(group_id, "itself"),
        )
        for rule in rules
    }


def test_second_plans_find_no_drift(applied: Applied) -> None:
    assert side_by_side(Stack.plan, [applied.main, applied.add_on]) == [Plan([], [], {})] * 2


def test_metaflow_reads_the_profile_and_hands_the_queues_on(applied: Applied, tmp_path: Path) -> None:
    script = (
        "import json; from metaflow.metaflow_config_funcs import config_values, from_conf;"
        "print(json.dumps([from_conf('MULTINODE_QUEUES', {}), dict(config_values())]))"
    )
    environment = {
        "PATH": os.defpath,
        "USER": "test",
        **harness.save_profile(applied.main.outputs(), tmp_path),
    }
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=tmp_path)
    queues, handed_on = json.loads(printed)

    assert queues == {"p3dn.24xlarge": f"{NAME}-p3", "p4d.24xlarge": f"{NAME}-p4d"}
    assert json.loads(handed_on["METAFLOW_MULTINODE_QUEUES"]) == queues
    # Only settings that Metaflow knows are handed on, so this finds a misspelt name.
    assert {key for key in profile_of(applied.main) if "MULTINODE" not in key} <= handed_on.keys()


def test_pool_is_one_private_zone_that_offers_its_type(applied: Applied) -> None:
    batch, ec2 = applied.main.client("batch"), applied.main.client("ec2")
    (queue,) = batch.describe_job_queues(jobQueues=[f"{NAME}-p3"])["jobQueues"]
    arn = queue["computeEnvironmentOrder"][0]["computeEnvironment"]
    (environment,) = batch.describe_compute_environments(computeEnvironments=[arn])["computeEnvironments"]
    resources = environment["computeResources"]
    (subnet,) = ec2.describe_subnets(SubnetIds=resources["subnets"])["Subnets"]
    of_subnet = [{"Name": "association.subnet-id", "Values": resources["subnets"]}]
    (table,) = ec2.describe_route_tables(Filters=of_subnet)["RouteTables"]
    (way_out,) = [route for route in table["Routes"] if route.get("DestinationCidrBlock") == "0.0.0.0/0"]
    (endpoint,) = ec2.describe_vpc_endpoints()["VpcEndpoints"]
    (group,) = ec2.describe_placement_groups(GroupNames=[resources["placementGroup"]])["PlacementGroups"]

    assert subnet["AvailabilityZone"] == "us-east-1c"  # moto offers p3dn.24xlarge in c and d.
    assert "NatGatewayId" in way_out
    assert endpoint["RouteTableIds"] == [table["RouteTableId"]]
    assert group["Strategy"] == "cluster"
    assert (resources["type"], resources["minvCpus"], resources["maxvCpus"]) == ("EC2", 0, 4 * 96)
    assert resources["ec2Configuration"][0]["imageIdOverride"].startswith("ami-")
    assert {
        (limit["action"], limit["reason"], limit["maxTimeSeconds"])
        for limit in queue["jobStateTimeLimitActions"]
    } == {
        ("CANCEL", "CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY", 14400),
        ("CANCEL", "MISCONFIGURATION:COMPUTE_ENVIRONMENT_MAX_RESOURCE", 600),
        ("CANCEL", "MISCONFIGURATION:JOB_RESOURCE_REQUIREMENT", 1800),
    }


@pytest.mark.parametrize("group", ["security_group_id", "default_security_group_id"])
def test_nodes_reach_each_other_under_either_group(applied: Applied, group: str) -> None:
    assert rules_of(applied.main, applied.main.outputs()["network"][group]) == EFA_RULES


def test_datastore_is_private_and_encrypted(applied: Applied) -> None:
    s3, bucket = applied.main.client("s3"), applied.main.outputs()["bucket"]
    blocks = s3.get_public_access_block(Bucket=bucket)["PublicAccessBlockConfiguration"]
    (rule,) = s3.get_bucket_encryption(Bucket=bucket)["ServerSideEncryptionConfiguration"]["Rules"]

    assert list(blocks.values()) == [True] * 4
    assert rule["ApplyServerSideEncryptionByDefault"]["SSEAlgorithm"] == "AES256"


def test_the_regions_job_logs_are_left_to_batch(applied: Applied) -> None:
    assert applied.main.client("logs").describe_log_groups(logGroupNamePrefix="/aws/batch")["logGroups"] == []


def test_every_image_comes_through_a_cache_that_instances_may_fill(applied: Applied) -> None:
    ecr, cache = applied.main.client("ecr"), applied.main.outputs()["image_cache"]
    (rule,) = ecr.describe_pull_through_cache_rules()["pullThroughCacheRules"]
    images = {key: image for key, image in profile_of(applied.main).items() if key.endswith("_IMAGE")}
    repositories = ecr.describe_repositories()["repositories"]
    statements = role_statements(applied.main.client("iam"), f"{NAME}-us-east-1-instance")

    assert (rule["upstreamRegistryUrl"], rule["ecrRepositoryPrefix"]) == (
        "public.ecr.aws",
        cache.split("/")[1],
    )
    assert images == {
        "METAFLOW_BATCH_CONTAINER_IMAGE": f"{cache}/deep-learning-containers/pytorch:2.13-cpu-amzn2023",
        "METAFLOW_MULTINODE_IMAGE": f"{cache}/{GPU_IMAGE}",
        "METAFLOW_MULTINODE_LAUNCHER_IMAGE": f"{cache}/docker/library/python:3.12-slim",
    }
    assert {each["repositoryUri"] for each in repositories} == {
        image.split(":")[0] for image in images.values()
    }
    assert all(
        allows(statements, "ecr:BatchImportUpstreamImage", each["repositoryArn"]) for each in repositories
    )
    assert not allows(
        statements, "ecr:CreateRepository", repositories[0]["repositoryArn"].replace(NAME, "other")
    )


@pytest.mark.parametrize("disks", [0, 1, 8])
def test_a_node_starts_its_pull_and_mounts_only_its_own_disks(
    applied: Applied, tmp_path: Path, disks: int
) -> None:
    devices = [f"/dev/nvme{i + 1}n1" for i in range(disks)]
    pull, *mounting = boot(applied.main, "p4d", devices, tmp_path)

    assert pull.startswith("systemd-run --no-block ")
    assert pull.endswith(f" pull {profile_of(applied.main)['METAFLOW_MULTINODE_IMAGE']}")
    assert json.loads(next(tmp_path.glob("*/config.json")).read_text()) == {"credsStore": "ecr-login"}
    striping = [
        f"mdadm --create /dev/md0 --run --force --level=0 --raid-devices={disks} {' '.join(devices)}",
        "mkfs.xfs -K /dev/md0",
        "mount -o noatime /dev/md0 /scratch",
        "chmod 1777 /scratch",
    ]
    assert mounting == ["install -d -m 1777 /scratch", *(striping if disks else []), STOP_TIMEOUT]


def test_disks_that_cannot_be_mounted_leave_no_writable_scratch(applied: Applied, tmp_path: Path) -> None:
    *_, mounted, last = boot(applied.main, "p4d", ["/dev/nvme1n1"], tmp_path, yum="exit 1")
    assert (mounted, last) == ("mount -t tmpfs -o ro unmounted /scratch", STOP_TIMEOUT)


def test_p3_does_not_pull_an_image_that_it_cannot_run(applied: Applied, tmp_path: Path) -> None:
    assert boot(applied.main, "p3", [], tmp_path) == ["install -d -m 1777 /scratch", STOP_TIMEOUT]


@pytest.mark.parametrize("which", ["main", "add_on"])
def test_each_role_may_do_its_work_and_no_other(applied: Applied, which: str) -> None:
    stack: Stack = getattr(applied, which)
    profile, outputs, iam = profile_of(stack), stack.outputs(), stack.client("iam")
    roles = {
        "task": profile["METAFLOW_ECS_S3_ACCESS_IAM_ROLE"],
        "launcher": profile["METAFLOW_MULTINODE_LAUNCHER_ROLE"],
        "states": profile["METAFLOW_SFN_IAM_ROLE"],
        "events": profile["METAFLOW_EVENTS_SFN_ACCESS_IAM_ROLE"],
    }
    statements = {holder: role_statements(iam, arn) for holder, arn in roles.items()}
    user_policy = iam.get_policy_version(PolicyArn=outputs["user_policy_arn"], VersionId="v1")
    statements["user"] = user_policy["PolicyVersion"]["Document"]["Statement"]

    def arn(service: str, resource: str) -> str:
        return f"arn:aws:{service}:{stack.region}:{deployment.ACCOUNT}:{resource}"

    artifact = profile["METAFLOW_DATASTORE_SYSROOT_S3"].replace("s3://", "arn:aws:s3:::") + "/Train/data"
    checkpoint, snapshot = (
        artifact.replace("/data", f"/multinode/{kind}/1/train/gang/piece")
        for kind in ("checkpoints", "folders")
    )
    map_result = artifact.replace("Train/data", "sfn_distributed_map_output/1/manifest.json")
    table = arn("dynamodb", f"table/{profile['METAFLOW_SFN_DYNAMO_DB_TABLE']}")
    pool = arn("batch", f"job-queue/{outputs['pools']['p4d']['queue']}")
    cpu = arn("batch", f"job-queue/{profile['METAFLOW_BATCH_JOB_QUEUE'].rpartition('/')[2]}")
    definition = arn("batch", "job-definition/metaflow_abc:1")
    flow = f"{profile['METAFLOW_SFN_STATE_MACHINE_PREFIX']}_Train"
    streams = arn("logs", "log-group:/aws/batch/job:log-stream:")
    readers, submitters = {"task", "launcher", "user"}, {"launcher", "states", "user"}
    expected = {
        ("s3:PutObject", artifact): readers,
        ("s3:PutObject", map_result): readers | {"states"},
        ("s3:GetObject", map_result): readers | {"states"},
        ("s3:DeleteObject", artifact): {"user"},
        ("s3:DeleteObject", artifact.replace("/data", "/1/multinode/2/0.DONE.lock")): {"user"},
        ("s3:DeleteObject", checkpoint): {"task", "user"},
        ("s3:DeleteObject", snapshot): {"task", "user"},
        ("s3:ListBucket", artifact.partition("/")[0]): readers,
        ("s3:GetObject", "arn:aws:s3:::another-bucket/key"): set(),
        ("kms:Decrypt", deployment.KEY_ARN): readers | {"states"} if which == "add_on" else set(),
        ("dynamodb:PutItem", table): {"task"},
        ("dynamodb:UpdateItem", table): {"task", "launcher"},
        ("dynamodb:GetItem", table): {"task", "states"},
        ("batch:SubmitJob", pool): submitters,
        ("batch:SubmitJob", cpu): submitters,
        ("batch:SubmitJob", definition): submitters,
        ("batch:TagResource", definition): submitters,
        ("batch:SubmitJob", arn("batch", "job-queue/another")): set(),
        ("batch:SubmitJob", arn("batch", "job-definition/another:1")): set(),
        ("batch:TerminateJob", arn("batch", "job/1234")): submitters,
        ("batch:DescribeJobs", "*"): submitters | {"task"},
        ("batch:ListJobs", "*"): {"launcher", "user"},
        ("ec2:DescribeCapacityReservations", "*"): {"launcher", "user"},
        ("batch:RegisterJobDefinition", definition): {"user"},
        ("logs:GetLogEvents", f"{streams}metaflow_1/default/2"): {"launcher", "user"},
        ("logs:GetLogEvents", f"{streams}payroll/default/2"): set(),
        ("events:PutRule", arn("events", "rule/StepFunctionsGetEventsForBatchJobsRule")): {"states"},
        ("events:DisableRule", arn("events", f"rule/{flow}")): {"user"},
        ("states:CreateStateMachine", arn("states", f"stateMachine:{flow}")): {"user"},
        ("states:StartExecution", arn("states", f"stateMachine:{flow}")): {"events", "states", "user"},
        ("states:StartExecution", arn("states", "stateMachine:another")): set(),
        ("states:StopExecution", arn("states", f"execution:{flow}:1")): {"states", "user"},
        ("states:DescribeExecution", arn("states", f"execution:{flow}/map:1")): {"states", "user"},
        ("states:StopExecution", arn("states", "execution:another:1")): set(),
        ("iam:PassRole", roles["launcher"]): {"user"},
        ("iam:SimulatePrincipalPolicy", roles["task"]): {"user"},
        ("iam:PassRole", f"arn:aws:iam::{deployment.ACCOUNT}:role/admin"): set(),
        ("servicequotas:GetServiceQuota", "*"): {"user"},
    }
    assert {
        call: {holder for holder in statements if allows(statements[holder], *call)} for call in expected
    } == expected


def test_the_user_policy_fits_iams_limit_for_managed_policies(applied: Applied) -> None:
    assert len(applied.main.outputs()["policies"]["user"]) <= 6144


def test_add_on_keeps_the_deployments_settings_and_adds_only_pools(applied: Applied) -> None:
    queues = {"p3dn.24xlarge": "metaflow-gpu-p3", "p4d.24xlarge": "metaflow-gpu-p4d"}
    launcher = f"arn:aws:iam::{deployment.ACCOUNT}:role/metaflow-gpu-us-west-2-launcher"
    cache = f"{deployment.ACCOUNT}.dkr.ecr.us-west-2.amazonaws.com/metaflow-gpu-cache"
    assert profile_of(applied.add_on) == {
        **deployment.PROFILE,
        "METAFLOW_MULTINODE_QUEUES": json.dumps(queues, separators=(",", ":")),
        "METAFLOW_MULTINODE_LAUNCHER_ROLE": launcher,
        "METAFLOW_MULTINODE_IMAGE": f"{cache}/{GPU_IMAGE}",
    }
    created = applied.add_on.client("batch").describe_job_queues()["jobQueues"]
    assert {queue["jobQueueName"] for queue in created} == set(queues.values())
    assert applied.add_on.client("dynamodb").list_tables()["TableNames"] == []
    assert rules_of(applied.add_on, applied.their_network.default_group_id) == EFA_RULES


def test_resizing_a_pool_replaces_nothing(applied: Applied) -> None:
    pools = {
        "p3": {"instance_type": "p3dn.24xlarge"},
        "p4d": {"instance_type": "p4d.24xlarge", "max_nodes": 8, "disk_gib": 500},
    }
    assert applied.main.plan(pools=pools).changes == {
        'module.pool["p4d"].aws_launch_template.this': "update",
        'module.pool["p4d"].aws_batch_compute_environment.this': "update",
        'module.pool["p4d"].terraform_data.last_update': "replace",
    }


# Last in the file, because it takes the applied stacks away.
def test_a_busy_pool_takes_only_changes_that_end_no_gang(applied: Applied) -> None:
    with harness.instance_of(applied.main, f"{NAME}-p4d"):
        assert applied.main.plan("-refresh=false", log_retention_days=7).errors == []
        (refusal,) = applied.main.plan("-refresh=false", tags={"team": "vision"}).errors
    assert f"replaces the instances of {NAME}-p4d, and 1 of them run now" in refusal


def test_destroy_leaves_only_artifacts_and_what_was_there_before(applied: Applied) -> None:
    main, add_on = applied.main, applied.add_on
    s3, bucket = main.client("s3"), main.outputs()["bucket"]
    s3.put_object(Bucket=bucket, Key="metaflow/model", Body=b"weights")

    with ThreadPoolExecutor() as threads:
        refused, finished = threads.submit(main.destroy), threads.submit(add_on.destroy)
    finished.result()
    with pytest.raises(AssertionError, match="BucketNotEmpty"):
        refused.result()
    assert s3.get_object(Bucket=bucket, Key="metaflow/model")["Body"].read() == b"weights"

    s3.delete_object(Bucket=bucket, Key="metaflow/model")
    main.destroy()

    for stack in (main, add_on):
        assert json.loads((stack.directory / "terraform.tfstate").read_text())["resources"] == []
        assert stack.client("batch").describe_compute_environments()["computeEnvironments"] == []
        assert stack.client("ecr").describe_repositories()["repositories"] == []
    assert s3.list_buckets()["Buckets"] == []
    assert rules_of(add_on, applied.their_network.default_group_id) == EFA_RULES - {("out", "itself")}
    assert role_statements(add_on.client("iam"), deployment.PROFILE["METAFLOW_SFN_IAM_ROLE"]) == []
